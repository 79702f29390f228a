//! Parses GBNF, the `root ::= ...` notation that vLLM's clients send, into a list of nodes.

use std::collections::HashMap;

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

const MAX_NESTING: usize = 24;

/// One expression of a grammar. Its parts are indices into the list of all nodes, so rules can refer to each other.
pub(super) enum Node {
    Class(ClassUnicode),
    /// The text has at least one character.
    Text(String),
    Sequence(Vec<usize>),
    Options(Vec<usize>),
    Repeat(usize, u32, Option<u32>),
}

impl Node {
    pub fn parts(&self) -> &[usize] {
        match self {
            Self::Class(_) | Self::Text(_) => &[],
            Self::Sequence(parts) | Self::Options(parts) => parts,
            Self::Repeat(part, ..) => std::slice::from_ref(part),
        }
    }
}

pub(in crate::grammar) fn is_gbnf(grammar: &str) -> bool {
    Reader::new(grammar).rule_start().is_some()
}

/// Returns the nodes, of which the first is the root.
pub(super) fn read(grammar: &str) -> Result<Vec<Node>, String> {
    let mut reader = Reader::new(grammar);
    let failed = |reader: &Reader| {
        let line = grammar[..grammar.len() - reader.rest.len()].matches('\n').count() + 1;
        format!("line {line} is not valid GBNF at {:?}", reader.rest.chars().take(20).collect::<String>())
    };
    reader.rule("root");
    while let Some(name) = reader.rule_start() {
        let (rule, body) = (reader.rule(name), reader.options(0).ok_or_else(|| failed(&reader))?);
        if !std::mem::replace(&mut reader.nodes[rule], body).parts().is_empty() {
            return Err(format!("it defines the rule `{name}` twice"));
        }
    }
    if !reader.rest.is_empty() {
        return Err(failed(&reader));
    }
    let undefined = reader.rules.iter().filter(|&(_, &rule)| reader.nodes[rule].parts().is_empty());
    match undefined.min_by_key(|&(_, rule)| rule) {
        Some((name, _)) => Err(format!("it has no rule `{name}`")),
        None => Ok(reader.nodes),
    }
}

struct Reader<'a> {
    rest: &'a str,
    nodes: Vec<Node>,
    rules: HashMap<&'a str, usize>,
}

impl<'a> Reader<'a> {
    fn new(rest: &'a str) -> Self {
        Self { rest, nodes: Vec::new(), rules: HashMap::new() }
    }

    fn add(&mut self, node: Node) -> usize {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    /// Returns the node of the rule with this name, which has no options until its definition has been read.
    fn rule(&mut self, name: &'a str) -> usize {
        *self.rules.entry(name).or_insert_with(|| {
            self.nodes.push(Node::Options(Vec::new()));
            self.nodes.len() - 1
        })
    }

    fn skip_blanks(&mut self) {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') {
            self.rest = self.rest.split_once('\n').map_or("", |(_, rest)| rest.trim_start());
        }
    }

    fn take(&mut self, len: usize) -> Option<&'a str> {
        let (taken, rest) = self.rest.split_at_checked(len)?;
        self.rest = rest;
        Some(taken)
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.starts_with(text) && self.take(text.len()).is_some()
    }

    fn name(&mut self) -> Option<&'a str> {
        let end = self.rest.find(|next: char| !next.is_ascii_alphanumeric() && !"-_".contains(next));
        self.take(end.unwrap_or(self.rest.len())).filter(|name| !name.is_empty())
    }

    /// Consumes `name ::=` and returns the name. If no rule starts here, it consumes only blanks.
    fn rule_start(&mut self) -> Option<&'a str> {
        self.skip_blanks();
        let mut ahead = Self::new(self.rest);
        let name = ahead.name()?;
        self.rest = ahead.rest.trim_start().strip_prefix("::=")?;
        Some(name)
    }

    fn options(&mut self, nesting: usize) -> Option<Node> {
        let (mut options, mut items) = (Vec::new(), Vec::new());
        loop {
            self.skip_blanks();
            let has_ended =
                self.rest.is_empty() || self.rest.starts_with(')') || Self::new(self.rest).rule_start().is_some();
            if has_ended || self.eat("|") {
                let items = std::mem::take(&mut items);
                options.push(if let [item] = items[..] { item } else { self.add(Node::Sequence(items)) });
            } else {
                items.push(self.item(nesting)?);
            }
            if has_ended {
                return Some(Node::Options(options));
            }
        }
    }

    fn item(&mut self, nesting: usize) -> Option<usize> {
        let item = match self.name() {
            Some(name) => self.rule(name),
            None => self.unnamed(nesting).map(|node| self.add(node))?,
        };
        self.skip_blanks();
        let (min, max) = if self.eat("*") {
            (0, None)
        } else if self.eat("+") {
            (1, None)
        } else if self.eat("?") {
            (0, Some(1))
        } else if self.eat("{") {
            let (bounds, rest) = self.rest.split_once('}')?;
            let (min, max) = bounds.split_once(',').unwrap_or((bounds, bounds));
            let number = |text: &str| (!text.trim().is_empty()).then(|| text.trim().parse::<u32>()).transpose().ok();
            let bounds = Some((number(min)?, number(max)?)).filter(|(min, max)| max.is_none() || min <= max)?;
            self.rest = rest;
            (bounds.0.unwrap_or(0), bounds.1)
        } else {
            return Some(item);
        };
        Some(self.add(Node::Repeat(item, min, max)))
    }

    fn unnamed(&mut self, nesting: usize) -> Option<Node> {
        if nesting < MAX_NESTING && self.eat("(") {
            self.options(nesting + 1).filter(|_| self.eat(")"))
        } else if self.eat("\"") {
            let mut text = String::new();
            while !self.eat("\"") {
                text.push(self.character()?);
            }
            Some(if text.is_empty() { Node::Sequence(Vec::new()) } else { Node::Text(text) })
        } else if self.eat("[") {
            let (is_negated, mut ranges) = (self.eat("^"), Vec::new());
            while !self.eat("]") {
                let first = self.character()?;
                let last = if !self.rest.starts_with("-]") && self.eat("-") { self.character()? } else { first };
                ranges.push((first <= last).then(|| ClassUnicodeRange::new(first, last))?);
            }
            let mut class = ClassUnicode::new(ranges);
            if is_negated {
                class.negate();
            }
            Some(Node::Class(class))
        } else {
            self.eat(".").then(|| Node::Class(ClassUnicode::new([ClassUnicodeRange::new('\0', char::MAX)])))
        }
    }

    fn character(&mut self) -> Option<char> {
        let is_escaped = self.eat("\\");
        let next = self.rest.chars().next()?;
        self.take(next.len_utf8());
        let mut code = |digits| char::from_u32(u32::from_str_radix(self.take(digits)?, 16).ok()?);
        match (is_escaped, next) {
            (true, 'x') => code(2),
            (true, 'u') => code(4),
            (true, 'U') => code(8),
            (true, 'n') => Some('\n'),
            (true, 'r') => Some('\r'),
            (true, 't') => Some('\t'),
            (true, _) if next.is_alphanumeric() => None,
            _ => Some(next),
        }
    }
}
