//! Estimates the cost of a user's regular expression or Lark grammar before llguidance reads it, because llguidance
//! cannot be interrupted once it has begun. The estimates are charged to the request's [`Budget`].

use std::collections::{HashMap, HashSet};

use regex_syntax::ast::{self, Ast, ClassSetItem, Flag, Visitor};
use serde_json::Value;

use super::budget::Budget;

/// A Unicode class is costly because it has up to 800 ranges.
const UNICODE_CLASS_COST: usize = 15_000;
/// Case folding visits each character of a class.
const ALL_CHARACTERS: usize = char::MAX as usize;
/// A sequence is a chain of links, which is copied into each sequence around it. A link is one class or one literal.
const LINK_COST: usize = 100;
const LITERAL_BYTE_COST: usize = 10;
/// This is the most that it costs to copy any terminal that Lark can import.
const IMPORTED_COST: usize = 20 * LINK_COST;
/// llguidance numbers in one byte the grammars that need a lexer class of their own.
const MAX_NESTED_GRAMMARS: usize = 250;
/// The parser's first row can hold an item for each, and every item is compared with those before it.
const MAX_RULE_PARTS: usize = 40_000;

/// The operand after a `&` is put between these, which is [`super::regexes::Regexes::condition`] in Lark's syntax.
const OPERAND: [&str; 2] = [" ~(~(", r#") | (~"") /\x{10ffff}/) "#];

/// Adds up the cost of a regular expression while it visits the syntax tree.
#[derive(Default)]
struct Price {
    cost: usize,
    folding_cost: usize,
    ignores_case: bool,
    /// This counts the sequences around the current node.
    sequences: usize,
    literals: usize,
    links: usize,
    /// Each open bracket has the number of its members, and of the characters in them.
    brackets: Vec<(usize, usize)>,
}

impl Price {
    fn close_bracket(&mut self, is_negated: bool) -> usize {
        let (members, characters) = self.brackets.pop().unwrap_or_default();
        // The ranges are sorted again for each member.
        self.cost += members * members / 2;
        self.folding_cost += characters;
        if is_negated { ALL_CHARACTERS } else { characters.min(ALL_CHARACTERS) }
    }
}

impl Visitor for Price {
    /// The output is the cost of parsing the expression, and that of each copy of it.
    type Output = (usize, usize);
    type Err = std::convert::Infallible;

    fn finish(self) -> Result<Self::Output, Self::Err> {
        let (folding, literal) =
            if self.ignores_case { (self.folding_cost, LINK_COST) } else { (0, LITERAL_BYTE_COST) };
        Ok((self.cost + folding, self.links * LINK_COST + self.literals * literal))
    }

    fn visit_pre(&mut self, node: &Ast) -> Result<(), Self::Err> {
        let flags = match node {
            Ast::Flags(set) => Some(&set.flags),
            Ast::Group(group) => group.flags(),
            _ => None,
        };
        self.ignores_case |= flags.is_some_and(|flags| flags.flag_state(Flag::CaseInsensitive) == Some(true));
        self.cost += if let Ast::Literal(_) = node { 20 } else { 200 };
        self.folding_cost += 200;
        let copies = self.sequences.saturating_sub(1);
        if let Ast::Literal(_) = node {
            self.literals += 1;
            self.cost += copies * LITERAL_BYTE_COST;
            self.folding_cost += copies * LINK_COST;
        } else {
            self.links += 1;
            self.cost += copies * LINK_COST;
        }
        match node {
            Ast::Concat(_) => self.sequences += 1,
            Ast::ClassBracketed(_) => self.brackets.push((0, 0)),
            Ast::ClassPerl(_) => self.cost += UNICODE_CLASS_COST,
            Ast::ClassUnicode(_) => {
                self.cost += UNICODE_CLASS_COST;
                self.folding_cost += ALL_CHARACTERS;
            }
            _ => {}
        }
        Ok(())
    }

    fn visit_post(&mut self, node: &Ast) -> Result<(), Self::Err> {
        self.sequences -= usize::from(matches!(node, Ast::Concat(_)));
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
                self.cost += UNICODE_CLASS_COST;
                self.folding_cost += ALL_CHARACTERS;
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
        self.cost += 100 + members;
        self.folding_cost += 2 * characters;
        Ok(())
    }
}

/// Charges what parsing an expression in the syntax of Rust's `regex` will cost, and returns what a copy of it will.
pub(super) fn charge_regex(regex: &str, budget: &Budget) -> Result<usize, String> {
    budget.spend(100 * regex.len())?;
    let ast = ast::parse::Parser::new().parse(regex).map_err(|error| {
        format!("the regex is not valid at character {}: {}", error.span().start.column, error.kind())
    })?;
    let Ok((cost, copy_cost)) = ast::visit(&ast, Price::default());
    budget.spend(cost).map(|()| copy_cost)
}

/// A name comes with the number of its grammar, since each `%lark` has names of its own.
type Name<'a> = (usize, &'a str);

#[derive(Default)]
struct Definition<'a> {
    /// This is what a copy of it costs, without the terminals that it uses.
    own_cost: usize,
    /// Each terminal that it uses comes with the number of brackets around it.
    terminals: Vec<(Name<'a>, usize)>,
    /// Terminals are joined into one expression in a terminal, in `%ignore`, after a `~` and in a rule with attributes.
    is_joined: bool,
}

/// Charges what reading a Lark grammar will cost, and returns it with each `%json` replaced by what `link` makes of it.
pub(super) fn prepare_lark(
    grammar: &str,
    budget: &Budget,
    mut link: impl FnMut(Value) -> Result<String, String>,
) -> Result<String, String> {
    let grammar = format!("{grammar}\n");
    let mut rest = grammar.as_str();
    let mut prepared = String::new();
    let mut open_operands = Vec::new();
    let mut definitions: HashMap<Name, Definition> = HashMap::new();
    let mut defined: Name = (0, "");
    let (mut last_name, mut previous) = ("", "");
    let mut atoms = HashSet::new();
    let mut rule_parts = 0;
    // Each open bracket has the definition and the name that came before it.
    let mut brackets = Vec::new();
    let mut nested_grammars = 0;
    let mut needs_classes = false;
    while let Some(first) = rest.chars().next() {
        let (token, after) = rest.split_at(token_len(rest));
        rest = after;
        budget.spend(50 + 10 * token.len())?;
        nested_grammars += usize::from(["%json", "%lark"].contains(&token));
        needs_classes |= ["%lark", "max_tokens", "temperature"].contains(&token);
        if needs_classes && nested_grammars > MAX_NESTED_GRAMMARS {
            return Err(format!("it has more than {MAX_NESTED_GRAMMARS} nested grammars"));
        }
        if ["%json", "%regex", "%llguidance"].contains(&token) {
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
        if ends_operand && open_operands.pop_if(|at| *at == brackets.len()).is_some() {
            prepared += OPERAND[1];
        }
        prepared += token;
        match first {
            '(' | '[' | '{' => brackets.push((defined, last_name)),
            ')' | ']' | '}' => (defined, last_name) = brackets.pop().unwrap_or((defined, last_name)),
            '&' => {
                open_operands.push(brackets.len());
                prepared += OPERAND[0];
            }
            _ => {}
        }
        if first.is_whitespace() || first == '#' || token.starts_with("//") {
            continue;
        }
        let mut copy_cost = LITERAL_BYTE_COST * token.len();
        match first {
            ':' if token == ":" => defined.1 = last_name,
            '%' if token == "%ignore" => defined.1 = token,
            '{' if previous == "%lark" => defined = (nested_grammars, ""),
            '/' => {
                let (regex, flags) = token[1..].rsplit_once('/').unwrap_or_default();
                let flags: String = flags.chars().filter(|flag| "ix".contains(*flag)).collect();
                copy_cost = charge_regex(&format!("(?s{flags}){regex}"), budget)?;
            }
            '"' if token.ends_with('i') => {
                copy_cost = LINK_COST * token.len();
                budget.spend(3 * copy_cost)?;
            }
            '.' | '*' | '+' | '?' | '~' | '{' | '[' | '|' => copy_cost = LINK_COST,
            // llguidance spells out a rule's count in further rules.
            '0'..='9' if !is_terminal(defined.1) => budget.spend(token.len().saturating_pow(3).saturating_mul(1000))?,
            '%' if token == "%lark" => budget.spend(100_000)?,
            '_' | 'A'..='Z' | 'a'..='z' => last_name = token,
            _ => {}
        }
        if "\"/<".contains(first) || is_terminal(token) && !is_terminal(defined.1) {
            atoms.insert(token);
        }
        budget.spend(copy_cost.saturating_mul(brackets.len()))?;
        let definition = definitions.entry(defined).or_default();
        definition.own_cost += copy_cost;
        definition.is_joined |= is_terminal(defined.1)
            || token == "%ignore"
            || [("]", ":"), ("~", "("), ("~", "[")].contains(&(previous, token));
        // A name just before a colon is the next definition's own.
        if is_terminal(token) && !rest.trim_start().starts_with(':') {
            definition.terminals.push(((defined.0, token), brackets.len()));
        }
        previous = token;
        rule_parts += usize::from(!is_terminal(defined.1));
        if rule_parts > MAX_RULE_PARTS {
            return Err(format!(
                "its rules have more than {MAX_RULE_PARTS} parts; put long lists of options into a terminal"
            ));
        }
    }
    // llguidance compares each lexeme with all others, and may pass over all rules once for each that is nullable.
    budget.spend(atoms.len().pow(2) / 4 + definitions.len() * rule_parts / 2)?;
    // A terminal is copied into each terminal that uses it, so a few lines can stand for gigabytes.
    let mut known = HashMap::new();
    let joined = definitions.values().filter(|definition| definition.is_joined);
    for &(name, brackets) in joined.flat_map(|definition| &definition.terminals) {
        budget.spend(written_out_cost(name, &definitions, &mut known).saturating_mul(1 + brackets))?;
    }
    Ok(prepared)
}

fn is_terminal(name: &str) -> bool {
    name.trim_start_matches('_').starts_with(|first: char| first.is_ascii_uppercase())
}

/// Returns what a copy of a terminal costs, with all the terminals within it written out.
fn written_out_cost<'a>(
    name: Name<'a>,
    definitions: &HashMap<Name<'a>, Definition<'a>>,
    known: &mut HashMap<Name<'a>, usize>,
) -> usize {
    if let Some(&cost) = known.get(&name) {
        return cost;
    }
    let Some(Definition { own_cost, terminals, .. }) = definitions.get(&name) else { return IMPORTED_COST };
    // llguidance refuses a terminal that refers to itself.
    known.insert(name, 0);
    let inner = terminals.iter().map(|&(name, _)| written_out_cost(name, definitions, known));
    let cost = inner.fold(*own_cost, usize::saturating_add);
    known.insert(name, cost);
    cost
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
        '%' => ["%json", "%regex", "%lark", "%llguidance", "%ignore"]
            .iter()
            .find(|name| text.starts_with(*name))
            .map_or(run(1, |next| next.is_ascii_lowercase()), |name| name.len()),
        '0'..='9' => run(0, |next| next.is_ascii_digit()),
        'a'..='z' => run(0, |next| next.is_ascii_lowercase() || next.is_ascii_digit() || "_-".contains(next)),
        '_' | 'A'..='Z' => run(0, |next| next.is_ascii_uppercase() || next.is_ascii_digit() || "_-".contains(next)),
        _ => first.len_utf8(),
    }
}
