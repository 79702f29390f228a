//! Compiles the parts of a grammar that flowrig handles itself, and links them into the grammar that llguidance read.

use std::rc::Rc;

use llguidance::derivre::RegexBuilder;
use llguidance::earley::lexerspec::LexerSpec;
use llguidance::earley::{Grammar, SymbolProps};
use llguidance::regex_to_lark;
use serde_json::Value;

use super::budget::Budget;
use super::regexes::Regexes;
use super::rules::Rules;
use super::schema::{self, Node, Notation};
use super::{foreign, gbnf};

/// The rule that stands for a part is found by its capture, whose name is this and the part's index.
const CAPTURE: &str = "flowrig part ";

pub(super) enum Part<'a> {
    /// A JSON schema, or with `property` only the schema of that property.
    Json {
        schema: Rc<Value>,
        property: Option<String>,
        notation: Notation,
        tool: Option<&'a str>,
    },
    Regex(&'a str),
    Choice(&'a [String]),
    Gbnf(&'a str),
}

/// Returns the Lark rule that stands for a part. It matches nothing until the part is linked.
pub(super) fn placeholder(name: &str, index: usize) -> String {
    format!("{name}[capture=\"{CAPTURE}{index}\"]: /[^\\x00-\\x{{10ffff}}]/ | /[^\\x00-\\x{{10ffff}}]/\n")
}

pub(super) fn in_tool(tool: Option<&str>, reason: String) -> String {
    match tool {
        Some(tool) => format!("{reason}, in the tool `{tool}`"),
        None => reason,
    }
}

/// Compiles `parts` in place of their placeholders. Returns whether any needs the filter in [`super::distinct`].
pub(super) fn link(
    parts: &[Part],
    grammar: &mut Grammar,
    lexer: &mut LexerSpec,
    budget: &Budget,
) -> Result<bool, String> {
    let builder = std::mem::replace(&mut lexer.regex_builder, RegexBuilder::new());
    let mut rules = Rules::new(Regexes::new(builder, budget));
    let (mut starts, mut schemas) = (Vec::new(), Vec::new());
    for part in parts {
        starts.push(match part {
            Part::Json { schema, property, notation, tool } => {
                let inner = property.as_ref().map_or(&**schema, |property| &schema["properties"][property]);
                let compiled = schema::compile(&mut rules, Node(schema), Node(inner), *notation);
                schemas.push((compiled.map_err(|reason| in_tool(*tool, reason))?, *tool));
                schemas[schemas.len() - 1].0.start
            }
            Part::Regex(regex) => {
                // Classes such as `\d` mean ASCII.
                let regex = regex_to_lark(regex, "dws");
                foreign::charge_regex(&regex, budget)?;
                let regex = rules.regexes.parse_foreign(&regex)?;
                rules.lexeme(regex)
            }
            Part::Choice(texts) => {
                let regex = rules.regexes.literals(texts.iter().cloned());
                rules.lexeme(regex)
            }
            Part::Gbnf(source) => gbnf::compile(&mut rules, source)?,
        });
    }
    let rules = rules.prune()?;
    for (compiled, tool) in &schemas {
        compiled.check(&rules).map_err(|reason| in_tool(*tool, reason))?;
    }
    if starts.iter().any(|&start| !rules.dead_ends(start).is_empty()) {
        return Err("it is unsatisfiable: no text of finite length matches it".into());
    }
    // A symbol is only an index, but llguidance gives one out only for a new symbol, so a scratch grammar counts them.
    let (mut scratch, mut placeholders) = (Grammar::new(None), Vec::new());
    for _ in 0..grammar.num_symbols() {
        let symbol = scratch.fresh_symbol_ext("", SymbolProps::default());
        let capture = &mut grammar.sym_props_mut(symbol).capture_name;
        // No capture is ever read, and each would copy a part of the reply.
        if let Some(index) = capture.take().and_then(|name| name.strip_prefix(CAPTURE)?.parse::<usize>().ok()) {
            placeholders.extend(starts.get(index).map(|&start| (symbol, start)));
        }
    }
    rules.link(grammar, lexer, &placeholders)?;
    Ok(schemas.iter().any(|(compiled, _)| compiled.has_sets))
}
