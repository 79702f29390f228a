//! Translates GBNF, the `root ::= ...` notation that vLLM's clients send, to Lark.
//!
//! Whatever needs no recursion becomes a terminal, which llguidance matches far faster than a rule.

use std::collections::HashMap;

const MAX_NESTING: usize = 24;

enum Expression<'a> {
    /// A string or a regular expression, in Lark's syntax.
    Atom(String),
    Name(&'a str),
    Sequence(Vec<Self>),
    Options(Vec<Self>),
    Repeated(Box<Self>, &'a str),
}

pub(super) fn is_gbnf(grammar: &str) -> bool {
    Reader(grammar).rule_start().is_some()
}

pub(super) fn to_lark(grammar: &str) -> Result<String, String> {
    let (mut reader, mut rules) = (Reader(grammar), Vec::new());
    let failed = |reader: &Reader| {
        let line = grammar[..grammar.len() - reader.0.len()].matches('\n').count() + 1;
        format!("line {line} is not valid GBNF at {:?}", reader.0.chars().take(20).collect::<String>())
    };
    while let Some(name) = reader.rule_start() {
        rules.push((name, reader.options(0).ok_or_else(|| failed(&reader))?));
    }
    if !reader.0.is_empty() {
        return Err(failed(&reader));
    }
    let indices = rules.iter().enumerate().map(|(index, (name, _))| (*name, index)).collect();
    let mut writer = Writer { rules: &rules, indices, regular: HashMap::new(), lark: String::new(), terminals: 0 };
    let root = writer.write(&Expression::Name("root"), false)?;
    for (name, body) in &rules {
        let name = Expression::Name(name);
        let is_terminal = writer.is_regular(&name);
        let line = format!("{}: {}\n", writer.write(&name, false)?, writer.write(body, is_terminal)?);
        writer.lark += &line;
    }
    Ok(format!("start: {root}\n{}", writer.lark))
}

struct Reader<'a>(&'a str);

impl<'a> Reader<'a> {
    fn skip_blanks(&mut self) {
        self.0 = self.0.trim_start();
        while self.0.starts_with('#') {
            self.0 = self.0.split_once('\n').map_or("", |(_, rest)| rest.trim_start());
        }
    }

    fn take(&mut self, len: usize) -> Option<&'a str> {
        let (taken, rest) = self.0.split_at_checked(len)?;
        self.0 = rest;
        Some(taken)
    }

    fn eat(&mut self, text: &str) -> bool {
        self.0.starts_with(text) && self.take(text.len()).is_some()
    }

    fn name(&mut self) -> Option<&'a str> {
        let end = self.0.find(|next: char| !next.is_ascii_alphanumeric() && !"-_".contains(next));
        self.take(end.unwrap_or(self.0.len())).filter(|name| !name.is_empty())
    }

    /// Takes only blanks if no rule starts here.
    fn rule_start(&mut self) -> Option<&'a str> {
        self.skip_blanks();
        let mut ahead = Self(self.0);
        let name = ahead.name()?;
        self.0 = ahead.0.trim_start().strip_prefix("::=")?;
        Some(name)
    }

    fn options(&mut self, nesting: usize) -> Option<Expression<'a>> {
        let (mut options, mut items) = (Vec::new(), Vec::new());
        loop {
            self.skip_blanks();
            let has_ended = self.0.is_empty() || self.0.starts_with(')') || Self(self.0).rule_start().is_some();
            if has_ended || self.eat("|") {
                options.push(Expression::Sequence(std::mem::take(&mut items)));
            } else {
                items.push(self.item(nesting)?);
            }
            if has_ended {
                return Some(Expression::Options(options));
            }
        }
    }

    fn item(&mut self, nesting: usize) -> Option<Expression<'a>> {
        let item = if nesting < MAX_NESTING && self.eat("(") {
            self.options(nesting + 1).filter(|_| self.eat(")"))?
        } else if self.eat("\"") {
            let mut text = String::new();
            while !self.eat("\"") {
                text.push(self.character()?);
            }
            Expression::Atom(super::source::literal(&text))
        } else if self.eat("[") {
            let mut class = String::from(if self.eat("^") { "^" } else { "" });
            while !self.eat("]") {
                class += &format!("\\x{{{:x}}}", u32::from(self.character()?));
                if !self.0.starts_with("-]") && self.eat("-") {
                    class += &format!("-\\x{{{:x}}}", u32::from(self.character()?));
                }
            }
            Expression::Atom(format!("/[{class}]/"))
        } else if self.eat(".") {
            Expression::Atom("/(?s:.)/".into())
        } else {
            Expression::Name(self.name()?)
        };
        self.skip_blanks();
        let count = match self.0.chars().next() {
            Some('*' | '+' | '?') => self.take(1)?,
            Some('{') => self.take(self.0.find(|next: char| !next.is_ascii_digit() && !"{, ".contains(next))? + 1)?,
            _ => return Some(item),
        };
        Some(Expression::Repeated(Box::new(item), count))
    }

    fn character(&mut self) -> Option<char> {
        let is_escaped = self.eat("\\");
        let next = self.0.chars().next()?;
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

struct Writer<'a> {
    rules: &'a [(&'a str, Expression<'a>)],
    indices: HashMap<&'a str, usize>,
    regular: HashMap<usize, bool>,
    lark: String,
    terminals: usize,
}

impl Writer<'_> {
    fn is_regular(&mut self, expression: &Expression) -> bool {
        match expression {
            Expression::Atom(_) => true,
            Expression::Repeated(item, _) => self.is_regular(item),
            Expression::Sequence(items) | Expression::Options(items) => items.iter().all(|item| self.is_regular(item)),
            Expression::Name(name) => {
                let Some(&index) = self.indices.get(name) else { return false };
                if let Some(&is_regular) = self.regular.get(&index) {
                    return is_regular;
                }
                // A rule that is reached again from its own body is recursive.
                self.regular.insert(index, false);
                let is_regular = self.is_regular(&self.rules[index].1);
                self.regular.insert(index, is_regular);
                is_regular
            }
        }
    }

    fn write(&mut self, expression: &Expression, in_terminal: bool) -> Result<String, String> {
        Ok(match expression {
            Expression::Atom(atom) => atom.clone(),
            Expression::Name(name) => {
                let index = *self.indices.get(name).ok_or_else(|| format!("it has no rule `{name}`"))?;
                format!("{}_{index}", if self.is_regular(expression) { "RULE" } else { "rule" })
            }
            Expression::Repeated(..) if !in_terminal && self.is_regular(expression) => {
                self.terminals += 1;
                let (body, name) = (self.write(expression, true)?, format!("RUN_{}", self.terminals));
                self.lark += &format!("{name}: {body}\n");
                name
            }
            Expression::Repeated(item, count) => self.write(item, in_terminal)? + &count.replace(' ', ""),
            Expression::Sequence(items) if items.is_empty() => "\"\"".into(),
            Expression::Sequence(items) => self.write_all(items, in_terminal)?.join(" "),
            Expression::Options(items) => format!("({})", self.write_all(items, in_terminal)?.join(" | ")),
        })
    }

    fn write_all(&mut self, items: &[Expression], in_terminal: bool) -> Result<Vec<String>, String> {
        items.iter().map(|item| self.write(item, in_terminal)).collect()
    }
}
