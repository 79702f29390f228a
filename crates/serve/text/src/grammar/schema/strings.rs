//! Gathers what a JSON schema demands of a string, and builds the regular expression for the strings that meet it.

use std::collections::HashMap;
use std::rc::Rc;

use llguidance::derivre::{ExprRef, RegexBuilder};

use super::document::Node;
use super::{Compiler, Count, formats};
use crate::formats::escaped;
use crate::grammar::pattern;
use crate::grammar::regexes::{Automaton, Regexes};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Pattern<'a> {
    /// The node is the place that an error names.
    Regex(&'a str, Node<'a>),
    Format(&'a str),
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Strings<'a> {
    pub length: Count,
    /// Each pattern comes with whether a string must match it, or must not.
    pub patterns: Vec<(Pattern<'a>, bool)>,
    pub excluded: Vec<&'a str>,
    /// An `enum` or a `const` leaves only these.
    pub members: Option<Rc<[&'a str]>>,
}

/// The patterns that have been translated, by their text and by whether the match has to be sure.
#[derive(Default)]
pub(super) struct Patterns<'a> {
    regexes: HashMap<(PatternText<'a>, bool), ExprRef>,
    automata: HashMap<(PatternText<'a>, bool), Automaton>,
}

/// The flag tells a format's name from a regular expression.
type PatternText<'a> = (&'a str, bool);

impl<'a> Pattern<'a> {
    pub fn text(self) -> PatternText<'a> {
        match self {
            Self::Regex(regex, _) => (regex, false),
            Self::Format(name) => (name, true),
        }
    }

    fn translate(self, regexes: &mut Regexes, is_sure: bool) -> Result<ExprRef, String> {
        match self {
            Self::Regex(regex, _) => pattern::translate(regexes, regex, is_sure),
            Self::Format(name) => pattern::translate(regexes, &formats::pattern(name).unwrap_or_default(), is_sure),
        }
    }
}

impl<'a> Compiler<'a, '_, '_> {
    fn blame(&self, pattern: Pattern<'a>, problem: String) -> String {
        match pattern {
            Pattern::Regex(_, node) if self.spend(0).is_ok() => {
                self.refuse(node, &format!("is a pattern that {problem}"))
            }
            _ => problem,
        }
    }

    /// Says whether every validator finds the pattern in `text` if `is_sure`, and else whether any may.
    pub(super) fn is_found(&mut self, pattern: Pattern<'a>, text: &str, is_sure: bool) -> Result<bool, String> {
        let (budget, key) = (self.rules.regexes.budget, (pattern.text(), is_sure));
        budget.spend(20 + key.0.0.len() / 4)?;
        if !self.patterns.automata.contains_key(&key) {
            budget.spend(50_000)?;
            let mut regexes = Regexes::new(RegexBuilder::new(), budget);
            let regex = pattern.translate(&mut regexes, is_sure).map_err(|problem| self.blame(pattern, problem))?;
            self.patterns.automata.insert(key, regexes.into_automaton(regex)?);
        }
        self.patterns.automata.get_mut(&key).expect("it has just been added").matches(&escaped(text), budget)
    }

    pub(super) fn admits(&mut self, strings: &Strings<'a>, text: &str) -> Result<bool, String> {
        self.spend(
            text.len() / 4 + strings.excluded.len() + strings.members.as_ref().map_or(0, |members| members.len()),
        )?;
        let mut admits = strings.length.contains(text.chars().count())
            && !strings.excluded.contains(&text)
            && strings.members.as_ref().is_none_or(|members| members.contains(&text));
        for &(pattern, is_wanted) in &strings.patterns {
            admits = admits && self.is_found(pattern, text, is_wanted)? == is_wanted;
        }
        Ok(admits)
    }

    /// Applies the other conditions to the members. Returns whether any string may be left.
    pub(super) fn simplify_strings(&mut self, strings: &mut Strings<'a>) -> Result<bool, String> {
        let Some(members) = strings.members.take() else {
            self.spend(strings.patterns.len().pow(2))?;
            let has = |wanted: PatternText| strings.patterns.iter().any(|&(other, is)| is && other.text() == wanted);
            let is_denied = strings.patterns.iter().any(|&(pattern, is_wanted)| !is_wanted && has(pattern.text()));
            return Ok(!strings.length.is_empty() && !is_denied);
        };
        let mut kept = Vec::new();
        for &member in members.iter() {
            kept.extend(self.admits(strings, member)?.then_some(member));
        }
        *strings = Strings { members: Some(kept.as_slice().into()), ..Strings::default() };
        Ok(!kept.is_empty())
    }

    /// Returns the expression for the strings with their quotes.
    pub(super) fn strings_regex(&mut self, strings: &Strings<'a>) -> Result<ExprRef, String> {
        if let Some(members) = &strings.members {
            return Ok(self.rules.regexes.literals(members.iter().map(|member| format!("\"{}\"", escaped(member)))));
        }
        let inside = self.contents_regex(strings)?;
        let quote = self.rules.regexes.literal("\"");
        Ok(self.rules.regexes.concat(&[quote, inside, quote]))
    }

    /// Returns the expression for what stands between the quotes.
    pub(super) fn contents_regex(&mut self, strings: &Strings<'a>) -> Result<ExprRef, String> {
        if let Some(members) = &strings.members {
            return Ok(self.rules.regexes.literals(members.iter().map(|member| escaped(member))));
        }
        let (mut wanted, mut unwanted) = (Vec::new(), Vec::new());
        for &(pattern, is_wanted) in &strings.patterns {
            let key = (pattern.text(), is_wanted);
            self.spend(20 + key.0.0.len() / 4)?;
            if !self.patterns.regexes.contains_key(&key) {
                let regex = pattern.translate(&mut self.rules.regexes, is_wanted);
                self.patterns.regexes.insert(key, regex.map_err(|problem| self.blame(pattern, problem))?);
            }
            if is_wanted { &mut wanted } else { &mut unwanted }.push(self.patterns.regexes[&key]);
        }
        let regexes = &mut self.rules.regexes;
        // Nothing idle is added, since llguidance is fastest for a plain repetition, perhaps less some literals.
        wanted.iter_mut().skip(1).for_each(|pattern| *pattern = regexes.condition(*pattern, true));
        if wanted.is_empty() || strings.length != Count::default() {
            let character = pattern::any_character(regexes);
            wanted.push(regexes.repeat(character, strings.length.min, strings.length.max));
        }
        if !unwanted.is_empty() {
            let unwanted = regexes.or(&unwanted);
            wanted.push(regexes.without(unwanted));
        }
        let excluded = regexes.literals(strings.excluded.iter().map(|text| escaped(text)));
        wanted.push(regexes.not(excluded));
        Ok(regexes.and(&wanted))
    }
}
