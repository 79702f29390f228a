//! Writes a reply's [`Shape`] as a Lark grammar, with placeholders for the schemas and the user's own constraint.

use std::collections::HashMap;
use std::rc::Rc;

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::Value;

use super::budget::Budget;
use super::parts::{self, Part};
use super::schema::Notation;
use super::{Constraint, Shape, calls, channels, foreign, gbnf};
use crate::formats::Layout;
use crate::messages::MESSAGE;
use crate::{Thought, Tokenizer};

/// The limit holds for all the schemas and grammars in one shape together.
const MAX_BYTES: usize = 512 << 10;
/// llguidance builds a lexer for Lark anew for each grammar that it reads.
const SUBGRAMMAR_COST: usize = 200_000;
/// The cost of each parameter in tags, whose rules llguidance reads without a way to interrupt it.
const PARAMETER_COST: usize = 22_000;
pub(super) const ANY_TEXT: &str = "/(?s:.*)/";

/// The Lark grammar so far. Its methods add rules, and return expressions that refer to them.
pub(super) struct LarkWriter<'a> {
    /// The special tokens that the formats' markers have in them, each with its id.
    special_tokens: Vec<(&'a str, u32)>,
    budget: &'a Budget<'a>,
    rules: String,
    subgrammars: Vec<GrammarWithLexer>,
    parts: Vec<Part<'a>>,
    /// Tools that have the same schema share its rule.
    schemas: HashMap<(String, Notation), String>,
    bytes: usize,
}

/// Returns the grammar, the parts that have yet to be linked into it, and the size of what the caller gave.
pub(super) fn grammar<'a>(
    tokenizer: &'a Tokenizer,
    shape: Shape<'a>,
    budget: &'a Budget,
) -> Result<(TopLevelGrammar, Vec<Part<'a>>, usize), String> {
    let mut writer = LarkWriter {
        special_tokens: special_tokens(tokenizer, shape),
        budget,
        rules: String::new(),
        subgrammars: Vec::new(),
        parts: Vec::new(),
        schemas: HashMap::new(),
        bytes: 0,
    };
    let answer = shape.answer.map(|answer| writer.answer(answer)).transpose()?;
    let start = match shape.format.protocol() {
        Some(_) if mentions(shape, MESSAGE) => answer.unwrap_or_default(),
        Some(protocol) => channels::rule(&mut writer, protocol, shape, answer)?,
        None => thought_and_body(&mut writer, shape, answer)?,
    };
    let main = GrammarWithLexer::from_lark(format!("start: {start}\n{}", writer.rules));
    Ok((
        TopLevelGrammar { grammars: [vec![main], writer.subgrammars].concat(), max_tokens: None },
        writer.parts,
        writer.bytes,
    ))
}

fn special_tokens<'a>(tokenizer: &'a Tokenizer, shape: Shape) -> Vec<(&'a str, u32)> {
    let of_thoughts = shape.thought.format().into_iter().flat_map(|format| [format.open, format.close]);
    let of_messages = shape.format.protocol().into_iter().flat_map(|protocol| protocol.markers).copied();
    let texts = shape.format.layout().texts().chain(of_thoughts).chain(of_messages);
    let ids = texts.flat_map(|text| tokenizer.encode(text, false).unwrap_or_default());
    let named = |id| Some((std::str::from_utf8(tokenizer.bytes(id)).ok().filter(|text| !text.is_empty())?, id));
    ids.filter(|&id| tokenizer.is_special(id)).filter_map(named).collect()
}

/// Whether the user's constraint mentions `marker`. If that precedes the answer, the constraint covers the whole reply.
fn mentions(shape: Shape, marker: &str) -> bool {
    match shape.answer {
        Some(Constraint::Regex(text) | Constraint::Grammar(text)) => text.contains(marker),
        Some(Constraint::Choice(texts)) => texts.iter().any(|text| text.contains(marker)),
        Some(Constraint::Json(_)) | None => false,
    }
}

fn thought_and_body<'a>(
    writer: &mut LarkWriter<'a>,
    shape: Shape<'a>,
    answer: Option<String>,
) -> Result<String, String> {
    let body = match (shape.calls, answer) {
        (Some(calls), answer) => calls::rule(writer, shape.format, calls, answer)?,
        (None, answer) => answer.unwrap_or(ANY_TEXT.into()),
    };
    Ok(match shape.thought {
        Thought::Open(format) if !mentions(shape, format.close) => {
            format!("{} {LINE_BREAKS} ({body})", writer.text_through(format.close))
        }
        Thought::Possible(format) if !mentions(shape, format.close) => {
            let open = format!("{} {}", lead(shape.format.layout()), writer.marker(format.open));
            format!("({open} {} {LINE_BREAKS})? ({body})", writer.text_through(format.close))
        }
        _ => body,
    })
}

const LINE_BREAKS: &str = r"/\n{1,2}/?";

/// Returns the expression for the white space with which a model may begin.
pub(super) fn lead(layout: &Layout) -> String {
    if layout.lead.is_empty() { String::new() } else { format!("{}?", literal(layout.lead)) }
}

pub(super) fn literal(text: &str) -> String {
    if text.is_empty() { String::new() } else { Value::from(text).to_string().replace('\x7f', "\\u007f") }
}

impl<'a> LarkWriter<'a> {
    /// Adds a definition, and returns its name. That starts with `kind`, whose case tells a rule from a terminal.
    pub fn define(&mut self, kind: &str, attributes: &str, body: &str) -> String {
        let name = format!("{kind}_{}", self.rules.len());
        self.rules += &format!("{name}{attributes}: {body}\n");
        name
    }

    pub fn special_token(&self, marker: &str) -> Option<u32> {
        self.special_tokens.iter().find(|(token, _)| *token == marker).map(|&(_, id)| id)
    }

    /// Returns a format's `text` up to its first special token, and the expression for the rest if there is one.
    fn split<'t>(&self, text: &'t str) -> (&'t str, Option<String>) {
        let found = self.special_tokens.iter().filter_map(|&(token, id)| Some((text.split_once(token)?, id)));
        match found.min_by_key(|((before, _), _)| before.len()) {
            Some(((before, after), id)) => (before, Some(format!("<[{id}]> {}", self.marker(after)))),
            None => (text, None),
        }
    }

    /// Returns the expression for a format's `text`, which may have special tokens in it.
    pub fn marker(&self, text: &str) -> String {
        let (plain, rest) = self.split(text);
        format!("{} {}", literal(plain), rest.unwrap_or_default())
    }

    /// Returns the expression for a `terminal` and then a `marker`. One lexeme has to reach as far into the marker as
    /// it can, or the terminal would swallow the marker's start.
    pub fn ending_with(&mut self, terminal: &str, marker: &str) -> String {
        let (plain, rest) = self.split(marker);
        format!("{} {}", self.define("TEXT", "", &format!("{terminal} {}", literal(plain))), rest.unwrap_or_default())
    }

    /// Returns an expression for any text, up to and including the first `marker`.
    pub fn text_through(&mut self, marker: &str) -> String {
        match self.split(marker) {
            ("", Some(tokens)) => format!("{ANY_TEXT} {tokens}"),
            (_, Some(_)) => self.ending_with(ANY_TEXT, marker),
            (_, None) => self.define("through", "[lazy]", &format!("{ANY_TEXT} {}", literal(marker))),
        }
    }

    pub fn count(&mut self, bytes: usize) -> Result<(), String> {
        self.bytes += bytes;
        if self.bytes > MAX_BYTES { Err(format!("it is larger than {} KiB", MAX_BYTES >> 10)) } else { Ok(()) }
    }

    pub fn charge_parameters(&self, count: usize) -> Result<(), String> {
        self.budget.spend(count * PARAMETER_COST)
    }

    /// Returns the name of the rule that stands for the part.
    fn part(&mut self, part: Part<'a>) -> String {
        let name = format!("part_{}", self.parts.len());
        self.rules += &parts::placeholder(&name, self.parts.len());
        self.parts.push(part);
        name
    }

    /// Returns the rule for a JSON schema. An error names `tool`, if the schema is one's.
    pub fn json(&mut self, schema: Value, notation: Notation, tool: Option<&'a str>) -> Result<String, String> {
        let key = (schema.to_string(), notation);
        self.count(key.0.len()).map_err(|reason| parts::in_tool(tool, reason))?;
        if !self.schemas.contains_key(&key) {
            let name = self.part(Part::Json { schema: Rc::new(schema), property: None, notation, tool });
            self.schemas.insert(key.clone(), name);
        }
        Ok(self.schemas[&key].clone())
    }

    /// Returns the rule for one property of a tool's schema, whose size the caller has counted.
    pub fn property(&mut self, schema: &Rc<Value>, key: &str, tool: &'a str) -> String {
        let (schema, property) = (Rc::clone(schema), Some(key.into()));
        self.part(Part::Json { schema, property, notation: Notation::TemplateJson, tool: Some(tool) })
    }

    fn answer(&mut self, constraint: &'a Constraint) -> Result<String, String> {
        let (part, bytes) = match constraint {
            Constraint::Json(schema) => return self.json(schema.clone(), Notation::FreeJson, None),
            Constraint::Choice(texts) => (Part::Choice(texts), texts.iter().map(|text| text.len() + 1).sum()),
            Constraint::Regex(regex) => (Part::Regex(regex), regex.len()),
            Constraint::Grammar(grammar) if gbnf::is_gbnf(grammar) => (Part::Gbnf(grammar), grammar.len()),
            Constraint::Grammar(grammar) => return self.lark(grammar),
        };
        self.count(bytes)?;
        Ok(self.part(part))
    }

    /// Adds a user's grammar, and each schema in it, as a subgrammar, so that its names and `%ignore` stay within it.
    fn lark(&mut self, grammar: &str) -> Result<String, String> {
        self.count(grammar.len())?;
        let budget = self.budget;
        let grammar = foreign::prepare_lark(grammar, budget, |schema| {
            budget.spend(SUBGRAMMAR_COST)?;
            let lark = format!("start: json\n{}", parts::placeholder("json", self.parts.len()));
            self.parts.push(Part::Json {
                schema: Rc::new(schema),
                property: None,
                notation: Notation::FreeJson,
                tool: None,
            });
            Ok(self.subgrammar(lark))
        })?;
        Ok(self.subgrammar(grammar))
    }

    fn subgrammar(&mut self, lark: String) -> String {
        let name = format!("grammar_{}", self.subgrammars.len());
        self.subgrammars.push(GrammarWithLexer { name: Some(name.clone()), ..GrammarWithLexer::from_lark(lark) });
        format!("@{name}")
    }
}
