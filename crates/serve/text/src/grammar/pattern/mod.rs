//! Translates a JSON schema's `pattern` to a regular expression for the text between a JSON string's quotes.
//!
//! Every string is written in the one spelling that `serde_json` gives it, so equal strings are equal texts. The lexer
//! has no look-around, but it can intersect: a look-ahead is a second condition on all the rest of the string. So a
//! pattern is translated from its end, and each node is translated knowing the expression for what follows.

mod reader;

use llguidance::derivre::ExprRef;
use reader::{Characters, Node};
use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

use super::budget::Budget;
use super::regexes::Regexes;
use crate::formats::escaped;

/// A repetition that holds an assertion is unrolled, at most this many times unless its minimum is higher.
const MAX_UNROLLED: u32 = 64;
const MAX_CONTEXTS: usize = 8;

pub(super) fn any_character(regexes: &mut Regexes) -> ExprRef {
    regexes.parse(r#"[^"\\\x00-\x1f]|\\(["\\bfnrt]|u00(0[0-7bef]|1[0-9a-f]))"#)
}

fn character(regexes: &mut Regexes, mut class: ClassUnicode) -> ExprRef {
    let mut special =
        ClassUnicode::new([('\0', '\x1f'), ('"', '"'), ('\\', '\\')].map(|(a, b)| ClassUnicodeRange::new(a, b)));
    special.intersect(&class);
    class.difference(&special);
    let escapes = special.iter().flat_map(|range| range.start()..=range.end()).map(|c| escaped(&c.to_string()));
    let options = [regexes.class(class), regexes.literals(escapes)];
    regexes.or(&options)
}

/// Translates a pattern. Validators read patterns differently, so with `is_sure` the result matches the strings that
/// all of them accept, and without it those that any may. A negated pattern needs the latter.
pub(super) fn translate(regexes: &mut Regexes, pattern: &str, is_sure: bool) -> Result<ExprRef, String> {
    let node = reader::read(pattern, regexes.budget)?;
    let mut contexts = vec![Characters::any().class(true)];
    split_contexts(&node, &mut contexts, regexes.budget)?;
    let any = any_character(regexes);
    let any_text = regexes.repeat(any, 0, None);
    let mut translator = Translator { regexes, contexts, any_text };
    let found = translator.search(node, is_sure)?;
    if is_sure {
        return Ok(found);
    }
    // In Python, `$` also matches before a last line break.
    let line_break = regexes.parse(r"(\\n)?");
    Ok(regexes.concat(&[found, line_break]))
}

/// Splits the characters into classes within which every look-behind of one character gives the same answer.
fn split_contexts(node: &Node, contexts: &mut Vec<ClassUnicode>, budget: &Budget) -> Result<(), String> {
    match node {
        Node::Behind(_, inner) => {
            for class in
                inner.as_character().iter().flat_map(|characters| [true, false].map(|sure| characters.class(sure)))
            {
                budget
                    .spend(contexts.iter().map(|context| 10 + context.ranges().len() + class.ranges().len()).sum())?;
                let halves = |context: &ClassUnicode| {
                    let [mut inside, mut outside] = [context.clone(), context.clone()];
                    inside.intersect(&class);
                    outside.difference(&class);
                    [inside, outside]
                };
                *contexts = contexts.iter().flat_map(halves).filter(|half| !half.ranges().is_empty()).collect();
            }
            if contexts.len() > MAX_CONTEXTS { Err("has too many different look-behinds".into()) } else { Ok(()) }
        }
        Node::Sequence(nodes) | Node::Options(nodes) => {
            nodes.iter().try_for_each(|node| split_contexts(node, contexts, budget))
        }
        Node::Repeat(inner, ..) | Node::Ahead(_, inner) => split_contexts(inner, contexts, budget),
        Node::Character(_) | Node::Start | Node::End => Ok(()),
    }
}

impl Node {
    fn as_character(&self) -> Option<&Characters> {
        match self {
            Self::Character(characters) => Some(characters),
            Self::Sequence(nodes) if nodes.len() == 1 => nodes[0].as_character(),
            _ => None,
        }
    }

    fn has_assertions(&self) -> bool {
        match self {
            Self::Character(_) => false,
            Self::Sequence(nodes) | Self::Options(nodes) => nodes.iter().any(Self::has_assertions),
            Self::Repeat(inner, ..) => inner.has_assertions(),
            Self::Start | Self::End | Self::Ahead(..) | Self::Behind(..) => true,
        }
    }
}

/// What the rest of the string must match: first at the string's start, and then after a character of each context.
type Rest = Vec<ExprRef>;

fn are_equal(regexes: &[ExprRef]) -> bool {
    regexes.iter().all(|regex| *regex == regexes[0])
}

struct Translator<'r, 'a> {
    regexes: &'r mut Regexes<'a>,
    contexts: Vec<ClassUnicode>,
    any_text: ExprRef,
}

impl Translator<'_, '_> {
    fn everywhere(&self, regex: ExprRef) -> Rest {
        vec![regex; 1 + self.contexts.len()]
    }

    fn search(&mut self, mut node: Node, is_sure: bool) -> Result<ExprRef, String> {
        // A look-behind of any length is a condition on the whole string if it stands just before the final `$`.
        let mut conditions = Vec::new();
        while let Node::Sequence(items) = &mut node
            && let [.., Node::Behind(is_wanted, inner), Node::End] = &items[..]
            && !inner.has_assertions()
        {
            let ending = self.plain(inner, is_sure == *is_wanted);
            let ends = self.regexes.concat(&[self.any_text, ending]);
            conditions.push(self.regexes.condition(ends, *is_wanted));
            items.remove(items.len() - 2);
        }
        let rest = self.before(&node, self.everywhere(self.any_text), is_sure)?;
        conditions.push(self.prepend(self.any_text, &rest)[0]);
        Ok(self.regexes.and(&conditions))
    }

    /// Translates a node that has no assertions.
    fn plain(&mut self, node: &Node, is_sure: bool) -> ExprRef {
        let mut all = |nodes: &[Node]| Vec::from_iter(nodes.iter().map(|node| self.plain(node, is_sure)));
        match node {
            Node::Character(characters) => character(self.regexes, characters.class(is_sure)),
            Node::Sequence(nodes) => {
                let parts = all(nodes);
                self.regexes.concat(&parts)
            }
            Node::Options(nodes) => {
                let options = all(nodes);
                self.regexes.or(&options)
            }
            Node::Repeat(inner, min, max) => {
                let inner = self.plain(inner, is_sure);
                self.regexes.repeat(inner, *min, *max)
            }
            Node::Start | Node::End | Node::Ahead(..) | Node::Behind(..) => unreachable!("the node has no assertions"),
        }
    }

    fn prepend(&mut self, regex: ExprRef, rest: &Rest) -> Rest {
        if are_equal(rest) {
            let joined = self.regexes.concat(&[regex, rest[0]]);
            return self.everywhere(joined);
        }
        let mut options = Vec::new();
        for (context, &rest) in self.contexts.iter().zip(&rest[1..]).filter(|(_, rest)| **rest != ExprRef::NO_MATCH) {
            let mut ending = ExprRef::NON_EMPTY_BYTE_STRING;
            if self.contexts.len() > 1 {
                let last = character(self.regexes, context.clone());
                let ends = self.regexes.concat(&[self.any_text, last]);
                ending = self.regexes.condition(ends, true);
            }
            let text = self.regexes.and(&[regex, ending]);
            options.push(self.regexes.concat(&[text, rest]));
        }
        let after_text = self.regexes.or(&options);
        let after_text = self.everywhere(after_text);
        if self.regexes.is_nullable(regex) { self.either(&after_text, rest) } else { after_text }
    }

    fn either(&mut self, one: &Rest, other: &Rest) -> Rest {
        one.iter().zip(other).map(|(&one, &other)| self.regexes.or(&[one, other])).collect()
    }

    /// Returns what matches `node` and then `rest`.
    fn before(&mut self, node: &Node, mut rest: Rest, is_sure: bool) -> Result<Rest, String> {
        self.regexes.budget.spend(100)?;
        if !node.has_assertions() {
            let regex = self.plain(node, is_sure);
            return Ok(self.prepend(regex, &rest));
        }
        match node {
            Node::Character(_) => unreachable!("a character is no assertion"),
            Node::Start => rest[1..].fill(ExprRef::NO_MATCH),
            Node::End => {
                rest.iter_mut().for_each(|rest| *rest = self.regexes.and(&[*rest, ExprRef::EMPTY_STRING]));
            }
            Node::Sequence(nodes) => {
                for node in nodes.iter().rev() {
                    rest = self.before(node, rest, is_sure)?;
                }
            }
            Node::Options(nodes) => {
                let mut all = self.everywhere(ExprRef::NO_MATCH);
                for node in nodes {
                    let option = self.before(node, rest.clone(), is_sure)?;
                    all = self.either(&all, &option);
                }
                rest = all;
            }
            Node::Ahead(is_wanted, inner) => {
                let found = self.before(inner, self.everywhere(ExprRef::ANY_BYTE_STRING), is_sure == *is_wanted)?;
                for (rest, found) in rest.iter_mut().zip(found) {
                    let condition = self.regexes.condition(found, *is_wanted);
                    *rest = self.regexes.and(&[*rest, condition]);
                }
            }
            Node::Behind(is_wanted, inner) => {
                let inner =
                    inner.as_character().ok_or("has a look-behind of several characters that is not at its end")?;
                let class = inner.class(is_sure == *is_wanted);
                let is_within = |context: &ClassUnicode| {
                    class.iter().any(|range| (range.start()..=range.end()).contains(&context.ranges()[0].start()))
                };
                let is_found = [false].into_iter().chain(self.contexts.iter().map(is_within));
                for (rest, _) in rest.iter_mut().zip(is_found).filter(|(_, is_found)| is_found != is_wanted) {
                    *rest = ExprRef::NO_MATCH;
                }
            }
            Node::Repeat(inner, min, max) => rest = self.repeat(inner, *min, *max, rest, is_sure)?,
        }
        Ok(rest)
    }

    fn repeat(&mut self, inner: &Node, min: u32, max: Option<u32>, rest: Rest, is_sure: bool) -> Result<Rest, String> {
        // `((?!word).)*$` is how patterns say that a string does not contain a word, and it needs no limit.
        if let Node::Sequence(nodes) = inner
            && let [Node::Ahead(false, word), Node::Character(characters)] = &nodes[..]
            && rest == self.everywhere(ExprRef::EMPTY_STRING)
            && let found = self.before(word, self.everywhere(ExprRef::ANY_BYTE_STRING), !is_sure)?
            && are_equal(&found)
        {
            let found = self.regexes.and(&[found[0], ExprRef::NON_EMPTY_BYTE_STRING]);
            let contains = self.regexes.concat(&[self.any_text, found]);
            let one = character(self.regexes, characters.class(is_sure));
            let conditions = [self.regexes.repeat(one, min, max), self.regexes.without(contains)];
            let text = self.regexes.and(&conditions);
            return Ok(self.everywhere(text));
        }
        let most = max.unwrap_or(u32::MAX).min(MAX_UNROLLED.max(min));
        if !is_sure && max != Some(most) {
            return Err("repeats an assertion without a limit, so what it does not match cannot be expressed".into());
        }
        let mut repeated = rest.clone();
        for count in (0..most).rev() {
            repeated = self.before(inner, repeated, is_sure)?;
            if count >= min {
                repeated = self.either(&repeated, &rest);
            }
        }
        Ok(repeated)
    }
}
