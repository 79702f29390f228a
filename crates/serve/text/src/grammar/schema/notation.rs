//! The notations in which a schema's values can be written: JSON, and those in which Gemma 4 and LFM2 write arguments.
//!
//! The parser of those two reads JSON as well. So they fall back on it for what they cannot spell, and within a set,
//! whose items [`distinct`](crate::grammar::distinct) compares as JSON.

use llguidance::derivre::{ExprRef, RegexAst};

use super::expand::Kind;
use super::objects::Objects;
use super::strings::Strings;
use super::{Compiler, Count, Term};
use crate::formats::{BARE_KEY_MARKS, GEMMA_CALL_END, GEMMA_QUOTE, escaped};
use crate::grammar::distinct::PROBE;
use crate::grammar::rules::Symbol;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::grammar) enum Notation {
    /// A space, or a line break with its indentation, may stand wherever JSON allows one.
    FreeJson,
    /// The spacing is a chat template's, so that the next turn finds the call in the cache.
    TemplateJson,
    /// `quote` is the id of its quote, if that is a special token.
    Gemma { quote: Option<u32> },
    /// The outermost object is the keyword arguments of a call.
    Python,
}

/// A container's brackets, and what stands between a key and its value.
pub(super) type Marks = [&'static str; 3];
pub(super) const ARRAY: Marks = ["[", "", "]"];
pub(super) const OBJECT: Marks = ["{", ":", "}"];
const CALL: Marks = ["(", "=", ")"];

pub(super) struct Punctuation {
    pub open: Symbol,
    pub comma: Symbol,
    pub colon: Symbol,
    pub close: Symbol,
}

impl<'a> Compiler<'a, '_, '_> {
    pub(super) fn is_json(&self, is_in_set: bool) -> bool {
        is_in_set || matches!(self.notation, Notation::FreeJson | Notation::TemplateJson)
    }

    /// Whether an object has to be JSON, because a repeated key would leave it with too few.
    pub(super) fn needs_json(&self, objects: &Objects) -> bool {
        !self.is_json(false) && objects.count.min > 1
    }

    /// Returns a container's punctuation. The lexemes include white space, and for a set the [`PROBE`] that marks it.
    pub(super) fn punctuation(&mut self, marks: Marks, is_set: bool) -> Punctuation {
        self.has_sets |= is_set;
        let regexes = &mut self.rules.regexes;
        let free = regexes.parse(r"( |\n[ \t]{0,32})?");
        let [gap, space] = match self.notation {
            Notation::FreeJson => [free, free],
            Notation::TemplateJson | Notation::Python => ["", " "].map(|text| regexes.literal(text)),
            Notation::Gemma { .. } => [ExprRef::EMPTY_STRING; 2],
        };
        let probe = regexes.build(if is_set { RegexAst::Byte(PROBE) } else { RegexAst::NoMatch });
        let [open, colon, close] = marks.map(|text| regexes.literal(text));
        let comma = regexes.literal(",");
        let [after_open, after_comma] = [gap, space].map(|blank| regexes.or(&[blank, probe]));
        let after_colon = if marks == CALL { gap } else { space };
        let all = [&[open, after_open][..], &[gap, comma, after_comma], &[gap, colon, after_colon], &[gap, close]];
        let [open, comma, colon, close] = all.map(|parts| regexes.concat(parts)).map(|regex| self.rules.lexeme(regex));
        Punctuation { open, comma, colon, close }
    }

    /// Returns the expression for `null`, `true` or `false`, which Python may also spell as `python`.
    pub(super) fn keyword(&mut self, json: &str, python: &str, is_in_set: bool) -> ExprRef {
        let is_python = self.notation == Notation::Python && !is_in_set;
        self.rules.regexes.literals([json, if is_python { python } else { json }].map(String::from))
    }

    /// Returns the symbol for the objects that meet a term, as the arguments of a call in Python.
    pub(super) fn call_arguments(&mut self, term: Term<'a>) -> Result<Symbol, String> {
        let symbol = self.rules.symbol();
        for kind in self.expand(&[term])?.expect("no expansion is under way").iter() {
            let Kind::Object(objects) = kind else { continue };
            let sequence = if self.needs_json(objects) {
                let unpacking = self.punctuation(["(**", "", ")"], false);
                vec![unpacking.open, self.write_objects(objects, OBJECT, true)?, unpacking.close]
            } else {
                vec![self.write_objects(objects, CALL, false)?]
            };
            self.rules.add(symbol, &sequence);
        }
        Ok(symbol)
    }

    fn has_bare_keys(&self, marks: Marks, is_in_set: bool) -> bool {
        marks == CALL || matches!(self.notation, Notation::Gemma { .. }) && !is_in_set
    }

    pub(super) fn listed_key(&mut self, key: &str, marks: Marks, is_in_set: bool) -> Symbol {
        let is_bare = self.has_bare_keys(marks, is_in_set)
            && !key.is_empty()
            && key.chars().all(|character| character.is_alphanumeric() || BARE_KEY_MARKS.contains(character));
        let text = self.rules.regexes.literal(&if is_bare { key.into() } else { format!("\"{}\"", escaped(key)) });
        self.rules.lexeme(text)
    }

    pub(super) fn other_keys(&mut self, keys: &Strings<'a>, marks: Marks, is_in_set: bool) -> Result<Symbol, String> {
        let mut regex = self.strings_regex(keys)?;
        if self.has_bare_keys(marks, is_in_set) {
            let contents = self.contents_regex(keys)?;
            let regexes = &mut self.rules.regexes;
            let word = regexes.parse(&format!("[0-9A-Za-z{}]+", regex_syntax::escape(BARE_KEY_MARKS)));
            let word = regexes.condition(word, true);
            let bare = regexes.and(&[contents, word]);
            regex = regexes.or(&[regex, bare]);
        }
        Ok(self.rules.lexeme(regex))
    }

    /// Adds to `symbol` the strings in the notation's own quotes. Patterns are translated for JSON's spelling, so a
    /// string that has one is offered in these quotes only if it needs no escape.
    pub(super) fn add_own_strings(&mut self, symbol: Symbol, strings: &Strings<'a>) -> Result<(), String> {
        let (quote, token, character, needs_escape) = match self.notation {
            Notation::FreeJson | Notation::TemplateJson => return Ok(()),
            Notation::Gemma { quote } => (GEMMA_QUOTE, quote, "(?s:.)", r"\\"),
            Notation::Python => ("'", None, r#"[^'\\\x00-\x1f]|\\['"\\nrt]"#, r"[\\']"),
        };
        let Count { min, max } = strings.length;
        let markers = [GEMMA_QUOTE, GEMMA_CALL_END].map(regex_syntax::escape).join("|");
        let (contents, unwanted) = if *strings == (Strings { length: strings.length, ..Strings::default() }) {
            let character = self.rules.regexes.parse(character);
            (self.rules.regexes.repeat(character, min, max), markers)
        } else {
            (self.contents_regex(strings)?, format!("{markers}|{needs_escape}"))
        };
        let regexes = &mut self.rules.regexes;
        let unwanted = regexes.parse(&format!("(?s:.*)({unwanted})(?s:.*)"));
        let wanted = regexes.without(unwanted);
        let contents = regexes.and(&[contents, wanted]);
        let sequence = match token {
            Some(id) => vec![self.rules.token(id), self.rules.lexeme(contents), self.rules.token(id)],
            None => {
                let quote = regexes.literal(quote);
                let quoted = regexes.concat(&[quote, contents, quote]);
                vec![self.rules.lexeme(quoted)]
            }
        };
        self.rules.add(symbol, &sequence);
        Ok(())
    }
}
