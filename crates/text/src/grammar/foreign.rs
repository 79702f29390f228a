//! Prices a caller's regular expressions and Lark grammars before llguidance reads them, since it cannot be interrupted.

use std::collections::{HashMap, HashSet};

use regex_syntax::ast::{self, Ast, ClassSetItem, Flag, Visitor};
use serde_json::Value;

use super::budget::Budget;

/// A Unicode class has up to 800 ranges.
const UNICODE_CLASS_STEPS: usize = 15_000;
/// Case folding visits each character of a class.
const ALL_CHARACTERS: usize = char::MAX as usize;
/// The parser's first row can hold an item for each, and every item is compared with those before it.
const MAX_RULE_PARTS: usize = 40_000;

/// What follows a `&` is put between these, which is [`super::regexes::Regexes::condition`] in Lark's syntax.
const OPERAND: [&str; 2] = [" ~(~(", r#") | (~"") /\x{10ffff}/) "#];

#[derive(Default)]
struct Price {
    steps: usize,
    folding_steps: usize,
    ignores_case: bool,
    /// Each open bracket has the number of its members, and of the characters in them.
    brackets: Vec<(usize, usize)>,
}

impl Price {
    fn close_bracket(&mut self, is_negated: bool) -> usize {
        let (members, characters) = self.brackets.pop().unwrap_or_default();
        // The ranges are sorted again for each member.
        self.steps += members * members / 2;
        self.folding_steps += characters;
        if is_negated { ALL_CHARACTERS } else { characters.min(ALL_CHARACTERS) }
    }
}

impl Visitor for Price {
    type Output = usize;
    type Err = std::convert::Infallible;

    fn finish(self) -> Result<usize, Self::Err> {
        Ok(self.steps + if self.ignores_case { self.folding_steps } else { 0 })
    }

    fn visit_pre(&mut self, node: &Ast) -> Result<(), Self::Err> {
        let flags = match node {
            Ast::Flags(set) => Some(&set.flags),
            Ast::Group(group) => group.flags(),
            _ => None,
        };
        self.ignores_case |= flags.is_some_and(|flags| flags.flag_state(Flag::CaseInsensitive) == Some(true));
        self.steps += if let Ast::Literal(_) = node { 20 } else { 200 };
        self.folding_steps += 200;
        match node {
            Ast::ClassBracketed(_) => self.brackets.push((0, 0)),
            Ast::ClassPerl(_) => self.steps += UNICODE_CLASS_STEPS,
            Ast::ClassUnicode(_) => {
                self.steps += UNICODE_CLASS_STEPS;
                self.folding_steps += ALL_CHARACTERS;
            }
            _ => {}
        }
        Ok(())
    }

    fn visit_post(&mut self, node: &Ast) -> Result<(), Self::Err> {
        if let Ast::ClassBracketed(class) = node {
            self.close_bracket(class.negated);
        }
        Ok(())
    }

    fn visit_class_set_item_pre(&mut self, item: &ClassSetItem) -> Result<(), Self::Err> {
        if let ClassSetItem::Bracketed(_) = item {
            self.brackets.push((0, 0));
        }
        Ok(())
    }

    fn visit_class_set_item_post(&mut self, item: &ClassSetItem) -> Result<(), Self::Err> {
        let (members, characters) = match item {
            ClassSetItem::Bracketed(class) => (10, self.close_bracket(class.negated)),
            ClassSetItem::Range(range) => (1, range.end.c as usize - range.start.c as usize),
            ClassSetItem::Unicode(_) | ClassSetItem::Perl(_) | ClassSetItem::Ascii(_) => {
                self.steps += UNICODE_CLASS_STEPS;
                self.folding_steps += ALL_CHARACTERS;
                (200, ALL_CHARACTERS)
            }
            _ => (1, 1),
        };
        if let Some(bracket) = self.brackets.last_mut() {
            *bracket = (bracket.0 + members, ALL_CHARACTERS.min(bracket.1 + characters));
        }
        Ok(())
    }

    fn visit_class_set_binary_op_post(&mut self, _: &ast::ClassSetBinaryOp) -> Result<(), Self::Err> {
        let (members, characters) = self.brackets.last().copied().unwrap_or_default();
        self.steps += 100 + members;
        self.folding_steps += 2 * characters;
        Ok(())
    }
}

/// Charges what parsing an expression in the syntax of Rust's `regex` will cost.
pub(super) fn charge_regex(regex: &str, budget: &Budget) -> Result<(), String> {
    budget.spend(100 * regex.len())?;
    let ast = ast::parse::Parser::new().parse(regex).map_err(|error| {
        format!("the regex is not valid at character {}: {}", error.span().start.column, error.kind())
    })?;
    let Ok(steps) = ast::visit(&ast, Price::default());
    budget.spend(steps)
}

/// Charges what reading a Lark grammar will cost, and returns it with each `%json` replaced by what `link` makes of it.
pub(super) fn prepare_lark(
    grammar: &str,
    budget: &Budget,
    mut link: impl FnMut(Value) -> Result<String, String>,
) -> Result<String, String> {
    let grammar = format!("{grammar}\n");
    let (mut rest, mut prepared, mut depth, mut open_operands) = (grammar.as_str(), String::new(), 0, Vec::new());
    // Each definition has its own length, and the names that it uses.
    let mut definitions: HashMap<&str, (usize, Vec<&str>)> = HashMap::new();
    let (mut defined, mut last_name, mut atoms, mut rule_parts) = ("", "", HashSet::new(), 0);
    while let Some(first) = rest.chars().next() {
        let (token, after) = rest.split_at(token_len(rest));
        rest = after;
        budget.spend(50 + 10 * token.len())?;
        if token == "%json" || token == "%regex" {
            let mut values = serde_json::Deserializer::from_str(rest).into_iter::<Value>();
            let value = values
                .next()
                .unwrap_or(Ok(Value::Null))
                .map_err(|error| format!("its `{token}` is not JSON: {error}"))?;
            let (json, after) = rest.split_at(values.byte_offset());
            rest = after;
            if token == "%json" {
                prepared += &format!(" {} ", link(value)?);
            } else {
                budget.spend(1000 * json.len())?;
                prepared.extend([token, json]);
            }
            continue;
        }
        let ends_operand =
            "&|)]}#".contains(first) || token.starts_with("//") || first.is_whitespace() && token.contains('\n');
        if ends_operand && open_operands.pop_if(|at| *at == depth).is_some() {
            prepared += OPERAND[1];
        }
        prepared += token;
        match first {
            '(' | '[' | '{' => depth += 1,
            ')' | ']' | '}' => depth -= 1,
            '&' => {
                open_operands.push(depth);
                prepared += OPERAND[0];
            }
            _ => {}
        }
        if first.is_whitespace() || first == '#' || token.starts_with("//") {
            continue;
        }
        match first {
            ':' if token == ":" => defined = last_name,
            '/' => {
                let (regex, flags) = token[1..].rsplit_once('/').unwrap_or_default();
                let flags: String = flags.chars().filter(|flag| "ix".contains(*flag)).collect();
                charge_regex(&format!("(?s{flags}){regex}"), budget)?;
            }
            '"' if token.ends_with('i') => budget.spend(300 * token.len())?,
            // llguidance spells out a rule's count in further rules.
            '0'..='9' if !is_terminal(defined) => budget.spend(token.len().saturating_pow(3).saturating_mul(1000))?,
            '%' if token == "%lark" => budget.spend(100_000)?,
            '_' | 'A'..='Z' | 'a'..='z' => last_name = token,
            _ => {}
        }
        if "\"/<".contains(first) || is_terminal(token) && !is_terminal(defined) {
            atoms.insert(token);
        }
        let (len, names) = definitions.entry(defined).or_default();
        *len += token.len();
        // A name just before a colon is the next definition's own.
        names.extend(Some(token).filter(|token| is_terminal(token) && !rest.trim_start().starts_with(':')));
        rule_parts += usize::from(!is_terminal(defined));
        if rule_parts > MAX_RULE_PARTS {
            return Err(format!(
                "its rules have more than {MAX_RULE_PARTS} parts; put long lists of options into a terminal"
            ));
        }
    }
    // llguidance compares each lexeme with all others, and may pass over all rules once for each that is nullable.
    budget.spend(atoms.len().pow(2) / 4 + definitions.len() * rule_parts / 2)?;
    // A terminal is copied into each terminal that uses it, so a few lines can stand for gigabytes.
    let mut lengths = HashMap::new();
    for name in definitions.keys().filter(|name| is_terminal(name)) {
        budget.spend(written_out_len(name, &definitions, &mut lengths).saturating_mul(10))?;
    }
    Ok(prepared)
}

fn is_terminal(name: &str) -> bool {
    name.trim_start_matches('_').starts_with(|first: char| first.is_ascii_uppercase())
}

fn written_out_len<'a>(
    name: &'a str,
    definitions: &HashMap<&'a str, (usize, Vec<&'a str>)>,
    lengths: &mut HashMap<&'a str, usize>,
) -> usize {
    if let Some(&known) = lengths.get(name) {
        return known;
    }
    // llguidance refuses a terminal that refers to itself.
    lengths.insert(name, 0);
    let (own, names) = definitions.get(name).map_or((0, &[][..]), |(own, names)| (*own, names));
    let len = names.iter().fold(own, |len, name| len.saturating_add(written_out_len(name, definitions, lengths)));
    lengths.insert(name, len);
    len
}

/// Returns the length of the first token of a text that is not empty, as llguidance's Lark syntax splits it.
fn token_len(text: &str) -> usize {
    let run = |from: usize, belongs: fn(char) -> bool| {
        text[from..].find(|next| !belongs(next)).map_or(text.len(), |len| from + len)
    };
    let closed = |quote: char| {
        let mut is_escaped = false;
        let mut is_end = |next: char| {
            let was_escaped = std::mem::replace(&mut is_escaped, false);
            is_escaped = next == '\\' && !was_escaped;
            next == quote && !was_escaped
        };
        text[1..].find(&mut is_end).map_or(text.len(), |len| len + 2)
    };
    let first = text.chars().next().expect("the text is not empty");
    match first {
        _ if first == '#' || text.starts_with("//") => run(0, |next| next != '\n'),
        _ if first.is_whitespace() => run(0, char::is_whitespace),
        '"' => closed('"') + usize::from(text[closed('"')..].starts_with('i')),
        '/' => run(closed('/'), |next| "imslux".contains(next)),
        '<' => text.len().min(run(1, |next| next != '>' && next != '<' && !next.is_whitespace())),
        ':' if text.starts_with("::") => 2,
        '%' => ["%json", "%regex", "%lark"]
            .iter()
            .find(|name| text.starts_with(*name))
            .map_or(run(1, |next| next.is_ascii_lowercase()), |name| name.len()),
        '0'..='9' => run(0, |next| next.is_ascii_digit()),
        'a'..='z' => run(0, |next| next.is_ascii_lowercase() || next.is_ascii_digit() || "_-".contains(next)),
        '_' | 'A'..='Z' => run(0, |next| next.is_ascii_uppercase() || next.is_ascii_digit() || "_-".contains(next)),
        _ => first.len_utf8(),
    }
}
