//! Writes a shape as a Lark grammar, with each schema or caller's grammar as a named part.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::regex_to_lark;
use serde_json::Value;

use super::schema::{self, Spacing};
use super::{Constraint, Shape, calls, channels, gbnf};
use crate::{Thought, Tokenizer, ToolFormat, harmony};

/// Of all the schemas and grammars in one shape.
const MAX_BYTES: usize = 512 << 10;
pub(super) const ANY_TEXT: &str = "/(?s:.*)/";

pub(super) struct Source<'a> {
    tokenizer: &'a Tokenizer,
    rules: String,
    parts: Vec<GrammarWithLexer>,
    bytes: usize,
}

/// With the size of what the caller gave.
pub(super) fn grammar(tokenizer: &Tokenizer, shape: Shape) -> Result<(TopLevelGrammar, usize), String> {
    let mut source = Source { tokenizer, rules: String::new(), parts: Vec::new(), bytes: 0 };
    let answer = shape.answer.map(|answer| source.answer(answer)).transpose()?;
    let start = match shape.format {
        ToolFormat::Harmony if names(shape, harmony::MESSAGE) => answer.unwrap_or_default(),
        ToolFormat::Harmony => channels::rule(&mut source, shape, answer)?,
        _ => thought_and_body(&mut source, shape, answer)?,
    };
    let main = GrammarWithLexer::from_lark(format!("start: {start}\n{}", source.rules));
    Ok((TopLevelGrammar { grammars: [vec![main], source.parts].concat(), max_tokens: None }, source.bytes))
}

/// A constraint that names the marker before the answer describes the whole reply.
fn names(shape: Shape, marker: &str) -> bool {
    match shape.answer {
        Some(Constraint::Regex(text) | Constraint::Grammar(text)) => text.contains(marker),
        Some(Constraint::Choice(texts)) => texts.iter().any(|text| text.contains(marker)),
        Some(Constraint::Json(_)) | None => false,
    }
}

fn thought_and_body(source: &mut Source, shape: Shape, answer: Option<String>) -> Result<String, String> {
    let body = match (shape.calls, answer) {
        (Some(calls), answer) => calls::rule(source, shape.format, calls, answer)?,
        (None, answer) => answer.unwrap_or(ANY_TEXT.into()),
    };
    Ok(match shape.thought {
        Thought::Open(format) if !names(shape, format.close) => {
            format!("{} {LINE_BREAKS} ({body})", source.text_through(format.close))
        }
        Thought::Possible(format) if !names(shape, format.close) => {
            format!("({} {} {LINE_BREAKS})? ({body})", source.marker(format.open), source.text_through(format.close))
        }
        _ => body,
    })
}

const LINE_BREAKS: &str = r"/\n{1,2}/?";

pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

impl Source<'_> {
    /// `kind` is the start of the name, whose case tells a rule from a terminal. Returns the name.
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

    /// Any text, up to and including the first `marker`.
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

    fn part(&mut self, part: GrammarWithLexer) -> String {
        let name = format!("part_{}", self.parts.len());
        self.parts.push(GrammarWithLexer { name: Some(name.clone()), ..part });
        format!("@{name}")
    }

    pub fn json(&mut self, schema: &Value, spacing: Spacing) -> Result<String, String> {
        self.count(schema.to_string().len())?;
        Ok(self.part(GrammarWithLexer::from_json_schema(schema::prepare(schema, spacing)?)))
    }

    fn answer(&mut self, constraint: &Constraint) -> Result<String, String> {
        let lark = match constraint {
            Constraint::Json(schema) => return self.json(schema, Spacing::Free),
            Constraint::Choice(texts) => {
                format!("start: CHOICE\nCHOICE: {}", Vec::from_iter(texts.iter().map(|text| literal(text))).join(" | "))
            }
            // Classes such as `\d` mean ASCII.
            Constraint::Regex(regex) => format!("start: /{}/", regex_to_lark(regex, "dws")),
            Constraint::Grammar(grammar) => grammar.clone(),
        };
        self.count(lark.len())?;
        let is_gbnf = matches!(constraint, Constraint::Grammar(_)) && gbnf::is_gbnf(&lark);
        Ok(self.part(GrammarWithLexer::from_lark(if is_gbnf { gbnf::to_lark(&lark)? } else { lark })))
    }
}
