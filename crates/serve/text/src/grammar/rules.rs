//! A context-free grammar over lexemes. Schemas, GBNF, regular expressions and choices are all compiled to this, and it
//! is then added to llguidance's grammar without the rules that could never end.

use std::collections::HashMap;

use llguidance::derivre::{ExprRef, RegexAst};
use llguidance::earley::lexerspec::{LexemeClass, LexerSpec};
use llguidance::earley::{Grammar, SymIdx, SymbolProps};

use super::regexes::Regexes;

/// llguidance numbers its symbols in 16 bits.
const MAX_SYMBOLS: usize = 60_000;
/// llguidance compares each new lexeme with all the earlier ones.
const MAX_LEXEMES: usize = 12_000;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Symbol(usize);

enum Definition {
    Lexeme(ExprRef),
    /// A special token, which no expression matches.
    Token(u32),
    Options(Vec<Vec<Symbol>>),
}

pub(super) struct Rules<'a> {
    pub regexes: Regexes<'a>,
    definitions: Vec<Definition>,
    lexemes: HashMap<ExprRef, Symbol>,
}

impl<'a> Rules<'a> {
    pub fn new(regexes: Regexes<'a>) -> Self {
        Self { regexes, definitions: Vec::new(), lexemes: HashMap::new() }
    }

    pub fn lexeme(&mut self, regex: ExprRef) -> Symbol {
        *self.lexemes.entry(regex).or_insert_with(|| {
            self.definitions.push(Definition::Lexeme(regex));
            Symbol(self.definitions.len() - 1)
        })
    }

    pub fn token(&mut self, id: u32) -> Symbol {
        self.definitions.push(Definition::Token(id));
        Symbol(self.definitions.len() - 1)
    }

    /// Returns a symbol that matches nothing until [`Self::add`] gives it options.
    pub fn symbol(&mut self) -> Symbol {
        self.regexes.budget.spend(100).ok();
        self.definitions.push(Definition::Options(Vec::new()));
        Symbol(self.definitions.len() - 1)
    }

    pub fn add(&mut self, symbol: Symbol, sequence: &[Symbol]) {
        self.regexes.budget.spend(100 + 30 * sequence.len()).ok();
        let Definition::Options(options) = &mut self.definitions[symbol.0] else {
            unreachable!("a lexeme has no rules")
        };
        options.push(sequence.to_vec());
    }

    pub fn options(&mut self, options: &[&[Symbol]]) -> Symbol {
        let symbol = self.symbol();
        options.iter().for_each(|sequence| self.add(symbol, sequence));
        symbol
    }

    /// Returns a symbol for `min` to `max` items. It counts in binary, so it takes only a logarithmic number of rules.
    pub fn repeat(&mut self, item: Symbol, min: u32, max: Option<u32>) -> Symbol {
        if max.is_some_and(|max| max < min) {
            return self.symbol();
        }
        let counts = max.map(|max| u64::from(max - min) + 1);
        // These match exactly 2^k items, and fewer than 2^k items.
        let (mut exactly, mut fewer) = (vec![item], vec![self.options(&[&[]])]);
        for k in 0..u64::from(min).max(counts.unwrap_or(1)).ilog2() as usize {
            fewer.push(self.options(&[&[fewer[k]], &[exactly[k], fewer[k]]]));
            exactly.push(self.options(&[&[exactly[k], exactly[k]]]));
        }
        let bits = |number: u64| (0..u64::BITS as usize).filter(move |bit| number >> bit & 1 == 1);
        let mut optional = self.symbol();
        match counts {
            Some(counts) => {
                bits(counts).for_each(|k| optional = self.options(&[&[fewer[k]], &[exactly[k], optional]]));
            }
            None => {
                self.add(optional, &[]);
                self.add(optional, &[optional, item]);
            }
        }
        self.options(&[&Vec::from_iter(bits(min.into()).map(|k| exactly[k]).chain([optional]))])
    }

    /// Finds the symbols that match some finite text. A reply that entered any other could never end.
    pub fn prune(self) -> Result<Pruned<'a>, String> {
        let (mut ready, mut regexes) = (Vec::new(), Vec::new());
        // For each option, this has its symbol and how many of its parts are not yet known to end.
        let mut waiting = Vec::new();
        let mut users = vec![Vec::new(); self.definitions.len()];
        for (index, definition) in self.definitions.iter().enumerate() {
            match definition {
                Definition::Lexeme(regex) => regexes.push((index, *regex)),
                Definition::Token(_) => ready.push(index),
                Definition::Options(options) => {
                    for sequence in options {
                        sequence.iter().for_each(|part| users[part.0].push(waiting.len()));
                        waiting.push((index, sequence.len()));
                        ready.extend(sequence.is_empty().then_some(index));
                    }
                }
            }
        }
        let matches = self.regexes.match_anything(&Vec::from_iter(regexes.iter().map(|&(_, regex)| regex)))?;
        ready.extend(regexes.iter().zip(matches).filter(|(_, matches)| *matches).map(|(&(index, _), _)| index));
        let mut can_end = vec![false; self.definitions.len()];
        while let Some(index) = ready.pop() {
            if !std::mem::replace(&mut can_end[index], true) {
                for &user in &users[index] {
                    let (owner, missing) = &mut waiting[user];
                    *missing -= 1;
                    ready.extend((*missing == 0).then_some(*owner));
                }
            }
        }
        Ok(Pruned { rules: self, can_end })
    }
}

pub(super) struct Pruned<'a> {
    rules: Rules<'a>,
    can_end: Vec<bool>,
}

impl Pruned<'_> {
    /// Returns a chain of symbols from `start` down, each unable to end for want of the next, or none if it can end.
    pub fn dead_ends(&self, start: Symbol) -> Vec<Symbol> {
        let mut is_done = self.can_end.clone();
        let mut visit = |symbol: &Symbol| !std::mem::replace(&mut is_done[symbol.0], true);
        let first = Some(start).filter(&mut visit);
        let next = |symbol: &Symbol| match &self.rules.definitions[symbol.0] {
            Definition::Lexeme(_) | Definition::Token(_) => None,
            Definition::Options(options) => options.iter().flatten().copied().find(&mut visit),
        };
        std::iter::successors(first, next).collect()
    }

    /// Makes each start symbol an option of the rule that stands for it in `grammar`.
    pub fn link(self, grammar: &mut Grammar, lexer: &mut LexerSpec, starts: &[(SymIdx, Symbol)]) -> Result<(), String> {
        let Rules { regexes, definitions, .. } = self.rules;
        lexer.regex_builder = regexes.builder;
        // The class of the main grammar skips no white space.
        lexer.current_class = LexemeClass::ROOT;
        let (mut linked, mut pending) = (HashMap::new(), Vec::new());
        let mut link = |grammar: &mut Grammar, pending: &mut Vec<_>, symbol: Symbol| {
            *linked.entry(symbol).or_insert_with(|| {
                let index = grammar.fresh_symbol_ext(&format!("#{}", symbol.0), SymbolProps::default());
                pending.push((index, symbol));
                index
            })
        };
        for &(rule, start) in starts {
            let start = link(grammar, &mut pending, start);
            grammar.add_rule(rule, vec![start]).map_err(|error| error.to_string())?;
        }
        loop {
            if grammar.num_symbols() > MAX_SYMBOLS || lexer.lexemes.len() > MAX_LEXEMES {
                return Err(format!("it needs more than {MAX_SYMBOLS} rules or {MAX_LEXEMES} distinct lexemes"));
            }
            let Some((index, symbol)) = pending.pop() else { return Ok(()) };
            match &definitions[symbol.0] {
                Definition::Lexeme(regex) => lexer
                    .add_greedy_lexeme(String::new(), RegexAst::ExprRef(*regex), false, None, usize::MAX)
                    .and_then(|lexeme| grammar.make_terminal(index, lexeme, lexer)),
                &Definition::Token(id) => lexer
                    .add_special_token(format!("<[{id}]>"), vec![id..=id])
                    .and_then(|lexeme| grammar.make_terminal(index, lexeme, lexer)),
                Definition::Options(options) => {
                    let mut options = options.iter().filter(|option| option.iter().all(|part| self.can_end[part.0]));
                    options.try_for_each(|option| {
                        let option = option.iter().map(|&part| link(grammar, &mut pending, part)).collect();
                        grammar.add_rule(index, option)
                    })
                }
            }
            .map_err(|error| error.to_string())?;
        }
    }
}
