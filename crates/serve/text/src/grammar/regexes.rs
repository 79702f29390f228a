//! Builds the regular expressions of llguidance's lexer, which can also be intersected and negated, within a budget.

use std::collections::HashMap;
use std::sync::LazyLock;

use llguidance::derivre::raw::{DerivCache, ExprSet, RelevanceCache};
use llguidance::derivre::{ExprRef, RegexAst, RegexBuilder};
use regex_syntax::hir::{Class, ClassUnicode, Hir};

use super::budget::Budget;

/// The budget's cost for one unit of fuel, which is llguidance's own count of its work.
const COST_PER_FUEL: usize = 15;
/// A derivative of `a?b?c?...` has a term for each part, and so has the derivative of each of its tails. This limit on
/// the sum lets a run have about 700 optional parts.
const MAX_OPTIONAL_TERMS: usize = 250_000;
/// Nesting is limited because a derivative of nested repetitions is copied at each level.
const MAX_NESTING: usize = 300;

struct Tags {
    concat: u8,
    union: u8,
    literal: u8,
}

/// The library does not export the type of its tags, so they are taken from samples.
static TAGS: LazyLock<Tags> = LazyLock::new(|| {
    let mut samples = RegexBuilder::new();
    let [concat, union, literal] = ["a*b*", "a*|b*", "ab"].map(|sample| {
        let sample = samples.mk_regex(sample).expect("the sample is valid");
        samples.exprset().get_tag(sample) as u8
    });
    Tags { concat, union, literal }
});

/// A builder that charges a budget. Once that is spent, what it builds matches nothing, and [`Budget::spend`] fails.
pub(super) struct Regexes<'a> {
    pub builder: RegexBuilder,
    pub budget: &'a Budget<'a>,
    parsed: HashMap<String, ExprRef>,
}

impl<'a> Regexes<'a> {
    pub fn new(builder: RegexBuilder, budget: &'a Budget<'a>) -> Self {
        Self { builder, budget, parsed: HashMap::new() }
    }

    fn charge<T>(&mut self, build: impl FnOnce(&mut RegexBuilder) -> Result<ExprRef, T>) -> Result<ExprRef, T> {
        if self.budget.spend(20).is_err() {
            return Ok(ExprRef::NO_MATCH);
        }
        let before = self.builder.exprset().cost();
        let built = build(&mut self.builder);
        self.budget.spend((self.builder.exprset().cost() - before) as usize * COST_PER_FUEL).ok();
        built
    }

    pub fn build(&mut self, ast: RegexAst) -> ExprRef {
        self.charge(|builder| builder.mk(&ast)).expect("the expression is one of flowrig's own")
    }

    /// Parses a user's expression. Its cost must have been charged already, with [`super::foreign::charge_regex`].
    pub fn parse_foreign(&mut self, pattern: &str) -> Result<ExprRef, String> {
        self.charge(|builder| builder.mk_regex(pattern)).map_err(|error| error.to_string())
    }

    /// Parses one of flowrig's own expressions.
    pub fn parse(&mut self, pattern: &str) -> ExprRef {
        let is_new = !self.parsed.contains_key(pattern);
        self.budget.spend(pattern.len() * if is_new { 30 } else { 1 }).ok();
        if is_new {
            let built = self.build(RegexAst::Regex(pattern.into()));
            self.parsed.insert(pattern.into(), built);
        }
        self.parsed[pattern]
    }

    pub fn class(&mut self, class: ClassUnicode) -> ExprRef {
        if class.ranges().is_empty() {
            return ExprRef::NO_MATCH;
        }
        self.parse(&Hir::class(Class::Unicode(class)).to_string())
    }

    pub fn literal(&mut self, text: &str) -> ExprRef {
        self.budget.spend(text.len()).ok();
        self.build(RegexAst::Literal(text.into()))
    }

    /// Matches any one of `texts`.
    pub fn literals(&mut self, texts: impl IntoIterator<Item = String>) -> ExprRef {
        let mut branches = Vec::from_iter(texts.into_iter().map(|text| (text.into_bytes(), ExprRef::EMPTY_STRING)));
        branches.sort_unstable();
        branches.dedup();
        self.budget.spend(branches.iter().map(|(text, _)| 50 + 5 * text.len()).sum()).ok();
        self.charge(|builder| builder.mk_prefix_tree(branches)).expect("the branches are distinct")
    }

    /// Concatenates `parts`. The library copies all but the last link by link without counting, so that is charged too.
    pub fn concat(&mut self, parts: &[ExprRef]) -> ExprRef {
        let Some((&last, parts)) = parts.split_last() else { return ExprRef::EMPTY_STRING };
        parts.iter().rfold(last, |rest, &part| {
            let set = self.builder.exprset();
            let is_link = |link: &ExprRef| [TAGS.concat, TAGS.literal].contains(&(set.get_tag(*link) as u8));
            let links = std::iter::successors(Some(part).filter(is_link), |link| {
                set.get_args(*link).last().copied().filter(is_link)
            });
            self.budget.spend(150 * links.take(self.budget.left()).count()).ok();
            self.build(RegexAst::Concat(refs(&[part, rest])))
        })
    }

    pub fn or(&mut self, options: &[ExprRef]) -> ExprRef {
        let options = self.affordable(options);
        self.build(RegexAst::Or(options))
    }

    pub fn and(&mut self, parts: &[ExprRef]) -> ExprRef {
        let parts = self.affordable(parts);
        self.build(RegexAst::And(parts))
    }

    /// The library flattens nested unions and intersections in one go, so that work is charged beforehand.
    fn affordable(&self, parts: &[ExprRef]) -> Vec<RegexAst> {
        self.budget.spend(parts.iter().map(|&part| 10 * self.builder.exprset().get_args(part).len()).sum()).ok();
        refs(parts)
    }

    /// Returns the complement. It matches bytes that are not UTF-8, so it is of use only in an intersection.
    pub fn not(&mut self, regex: ExprRef) -> ExprRef {
        self.build(RegexAst::Not(Box::new(RegexAst::ExprRef(regex))))
    }

    /// Returns the complement in the form for an intersection of a caller's expressions.
    ///
    /// The library multiplies the branches of an intersection's parts, without looking at its fuel, except those of a
    /// complement, which never overlap. It would simplify some complements away, and a second option prevents that.
    /// That option ends in a byte which no text has.
    pub fn without(&mut self, regex: ExprRef) -> ExprRef {
        let no_text = self.build(RegexAst::Byte(0xfe));
        let no_text = self.concat(&[ExprRef::ANY_BYTE_STRING, no_text]);
        let either = self.or(&[regex, no_text]);
        self.not(either)
    }

    /// Returns the expression itself if `is_wanted`, and else its complement, in the form of [`Self::without`].
    pub fn condition(&mut self, regex: ExprRef, is_wanted: bool) -> ExprRef {
        let unwanted = if is_wanted { self.not(regex) } else { regex };
        self.without(unwanted)
    }

    pub fn repeat(&mut self, regex: ExprRef, min: u32, max: Option<u32>) -> ExprRef {
        match max.unwrap_or(u32::MAX) {
            max if max < min => ExprRef::NO_MATCH,
            max => self.build(RegexAst::Repeat(Box::new(RegexAst::ExprRef(regex)), min, max)),
        }
    }

    pub fn is_nullable(&self, regex: ExprRef) -> bool {
        self.builder.is_nullable(regex)
    }

    /// Says of each expression whether it matches any text. They are asked together, since a search copies the set.
    pub fn match_anything(&self, regexes: &[ExprRef]) -> Result<Vec<bool>, String> {
        self.check_derivatives()?;
        let (mut set, mut cache) = (self.builder.exprset().clone(), RelevanceCache::new());
        let search = |&regex: &ExprRef| {
            let before = set.cost();
            let found = cache.is_non_empty_limited(&mut set, regex, (self.budget.left() / COST_PER_FUEL) as u64);
            self.budget.spend(found.as_ref().map_or(usize::MAX, |_| (set.cost() - before) as usize * COST_PER_FUEL))?;
            found.map_err(|error| error.to_string())
        };
        regexes.iter().map(search).collect()
    }

    pub fn into_automaton(self, regex: ExprRef) -> Result<Automaton, String> {
        self.check_derivatives()?;
        Ok(Automaton { set: self.builder.into_exprset(), derivatives: DerivCache::new(), start: regex })
    }

    /// Refuses expressions of which one derivative is too costly, since the lexer checks its limits only between two.
    fn check_derivatives(&self) -> Result<(), String> {
        let set = self.builder.exprset();
        self.budget.spend(10 * set.len())?;
        let Tags { concat, union, literal } = *TAGS;
        let (mut terms, mut nesting) = (vec![1; set.len()], vec![0; set.len()]);
        let mut optional_terms = 0;
        // The parts of an expression have lower numbers than it has.
        for index in 1..set.len() {
            let regex = ExprRef::new(index as u32);
            let (tag, parts) = (set.get_tag(regex) as u8, set.get_args(regex));
            let deepest = parts.iter().map(|part| nesting[part.as_usize()]).max().unwrap_or(0);
            if tag == concat && set.is_nullable(parts[0]) {
                terms[index] += terms[parts[1].as_usize()];
                optional_terms += terms[index];
            } else if tag == union {
                terms[index] = parts.iter().map(|part| terms[part.as_usize()]).sum::<usize>().min(set.len());
            }
            nesting[index] = deepest + usize::from(![concat, union, literal].contains(&tag));
            if optional_terms > MAX_OPTIONAL_TERMS {
                return Err("it has too many optional parts in a row; write a count, as in `a{0,1000}`".into());
            }
            if nesting[index] > MAX_NESTING {
                return Err(format!("its repetitions are nested more than {MAX_NESTING} levels deep"));
            }
        }
        Ok(())
    }
}

/// Matches texts against one expression. llguidance's own automaton would search on from each state, without a limit.
pub(super) struct Automaton {
    set: ExprSet,
    derivatives: DerivCache,
    start: ExprRef,
}

impl Automaton {
    pub fn matches(&mut self, text: &str, budget: &Budget) -> Result<bool, String> {
        let mut rest = self.start;
        for byte in text.bytes() {
            let before = (self.set.cost(), self.derivatives.num_bytes());
            rest = self.derivatives.derivative(&mut self.set, rest, byte);
            let grown = self.derivatives.num_bytes().saturating_sub(before.1);
            budget.spend(5 + (self.set.cost() - before.0) as usize * COST_PER_FUEL + grown)?;
        }
        Ok(self.set.is_nullable(rest))
    }
}

fn refs(regexes: &[ExprRef]) -> Vec<RegexAst> {
    regexes.iter().copied().map(RegexAst::ExprRef).collect()
}
