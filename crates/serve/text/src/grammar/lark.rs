//! Writes a reply's [`Shape`] as a Lark grammar, with placeholders for the schemas and the user's own constraint.

use std::collections::HashMap;
use std::rc::Rc;

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::Value;

use super::budget::Budget;
use super::parts::{self, Part};
use super::schema::Spacing;
use super::{Constraint, Shape, calls, channels, foreign, gbnf};
use crate::{Thought, Tokenizer, ToolFormat, harmony};

/// The limit holds for all the schemas and grammars in one shape together.
const MAX_BYTES: usize = 512 << 10;
/// llguidance builds a lexer for Lark anew for each grammar that it reads.
const SUBGRAMMAR_COST: usize = 200_000;
/// The cost of each Qwen3-Coder parameter, whose rules llguidance reads without a way to interrupt it.
const PARAMETER_COST: usize = 22_000;
pub(super) const ANY_TEXT: &str = "/(?s:.*)/";

/// The Lark grammar so far. Its methods add rules, and return expressions that refer to them.
pub(super) struct LarkWriter<'a> {
    tokenizer: &'a Tokenizer,
    budget: &'a Budget<'a>,
    rules: String,
    subgrammars: Vec<GrammarWithLexer>,
    parts: Vec<Part<'a>>,
    /// Tools that have the same schema share its rule.
    schemas: HashMap<(String, Spacing), String>,
    bytes: usize,
}

/// Returns the grammar, the parts that have yet to be linked into it, and the size of what the caller gave.
pub(super) fn grammar<'a>(
    tokenizer: &'a Tokenizer,
    shape: Shape<'a>,
    budget: &'a Budget,
) -> Result<(TopLevelGrammar, Vec<Part<'a>>, usize), String> {
    let mut writer = LarkWriter {
        tokenizer,
        budget,
        rules: String::new(),
        subgrammars: Vec::new(),
        parts: Vec::new(),
        schemas: HashMap::new(),
        bytes: 0,
    };
    let answer = shape.answer.map(|answer| writer.answer(answer)).transpose()?;
    let start = match shape.format {
        ToolFormat::Harmony if mentions(shape, harmony::MESSAGE) => answer.unwrap_or_default(),
        ToolFormat::Harmony => channels::rule(&mut writer, shape, answer)?,
        _ => thought_and_body(&mut writer, shape, answer)?,
    };
    let main = GrammarWithLexer::from_lark(format!("start: {start}\n{}", writer.rules));
    Ok((
        TopLevelGrammar { grammars: [vec![main], writer.subgrammars].concat(), max_tokens: None },
        writer.parts,
        writer.bytes,
    ))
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
            format!("({} {} {LINE_BREAKS})? ({body})", writer.marker(format.open), writer.text_through(format.close))
        }
        _ => body,
    })
}

const LINE_BREAKS: &str = r"/\n{1,2}/?";

pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

impl<'a> LarkWriter<'a> {
    /// Adds a definition, and returns its name. That starts with `kind`, whose case tells a rule from a terminal.
    pub fn define(&mut self, kind: &str, attributes: &str, body: &str) -> String {
        let name = format!("{kind}_{}", self.rules.len());
        self.rules += &format!("{name}{attributes}: {body}\n");
        name
    }

    pub fn special_token(&self, marker: &str) -> Option<String> {
        self.tokenizer.id(marker).filter(|&id| self.tokenizer.is_special(id)).map(|id| format!("<[{id}]>"))
    }

    pub fn marker(&self, marker: &str) -> String {
        self.special_token(marker).unwrap_or_else(|| literal(marker))
    }

    /// Returns an expression for any text, up to and including the first `marker`.
    pub fn text_through(&mut self, marker: &str) -> String {
        match self.special_token(marker) {
            Some(token) => format!("{ANY_TEXT} {token}"),
            None => self.define("through", "[lazy]", &format!("{ANY_TEXT} {}", literal(marker))),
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
    pub fn json(&mut self, schema: Value, spacing: Spacing, tool: Option<&'a str>) -> Result<String, String> {
        let key = (schema.to_string(), spacing);
        self.count(key.0.len()).map_err(|reason| parts::in_tool(tool, reason))?;
        if !self.schemas.contains_key(&key) {
            let name = self.part(Part::Json { schema: Rc::new(schema), property: None, spacing, tool });
            self.schemas.insert(key.clone(), name);
        }
        Ok(self.schemas[&key].clone())
    }

    /// Returns the rule for one property of a tool's schema, whose size the caller has counted.
    pub fn property(&mut self, schema: &Rc<Value>, key: &str, tool: &'a str) -> String {
        let (schema, property) = (Rc::clone(schema), Some(key.into()));
        self.part(Part::Json { schema, property, spacing: Spacing::AsInTemplates, tool: Some(tool) })
    }

    fn answer(&mut self, constraint: &'a Constraint) -> Result<String, String> {
        let (part, bytes) = match constraint {
            Constraint::Json(schema) => return self.json(schema.clone(), Spacing::Free, None),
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
            self.parts.push(Part::Json { schema: Rc::new(schema), property: None, spacing: Spacing::Free, tool: None });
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
