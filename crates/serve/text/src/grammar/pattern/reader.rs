//! Parses a schema's `pattern`: ECMA-262's syntax with its lenient annex, and the Python and Rust forms in common use.

use std::sync::LazyLock;

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, HirKind};

use crate::grammar::budget::Budget;

const MAX_NESTING: usize = 64;

#[derive(Clone)]
pub(super) enum Node {
    Character(Characters),
    Sequence(Vec<Node>),
    Options(Vec<Node>),
    Repeat(Box<Node>, u32, Option<u32>),
    Start,
    End,
    /// A look-ahead. Here and in a look-behind, the flag says whether the inner expression must match, or must not.
    Ahead(bool, Box<Node>),
    Behind(bool, Box<Node>),
}

/// Validators disagree on `\d`, `\w`, `\s` and the dot, so a class is kept under both readings.
#[derive(Clone)]
pub(super) struct Characters {
    ecma: ClassUnicode,
    /// The reading of Python and Rust, where the classes are Unicode's.
    unicode: ClassUnicode,
}

impl Characters {
    fn new(class: ClassUnicode) -> Self {
        Self { ecma: class.clone(), unicode: class }
    }

    fn range(first: char, last: char) -> Self {
        Self::new(ClassUnicode::new([ClassUnicodeRange::new(first, last)]))
    }

    pub fn any() -> Self {
        Self::range('\0', char::MAX)
    }

    fn negated(mut self, is_negated: bool) -> Self {
        if is_negated {
            self.ecma.negate();
            self.unicode.negate();
        }
        self
    }

    /// Returns what every validator matches if `is_sure`, and else what any does.
    pub fn class(&self, is_sure: bool) -> ClassUnicode {
        let mut class = self.ecma.clone();
        if is_sure {
            class.intersect(&self.unicode);
        } else {
            class.union(&self.unicode);
        }
        class
    }
}

fn parse_class(class: &str) -> Option<ClassUnicode> {
    match regex_syntax::parse(class).ok()?.into_kind() {
        HirKind::Class(Class::Unicode(class)) => Some(class),
        HirKind::Literal(literal) => {
            Some(ClassUnicode::new(str::from_utf8(&literal.0).ok()?.chars().map(|c| ClassUnicodeRange::new(c, c))))
        }
        _ => None,
    }
}

fn shorthand(letter: char) -> Characters {
    static CLASSES: LazyLock<[Characters; 4]> = LazyLock::new(|| {
        let readings = [
            ["[0-9]", r"\d"],
            ["[0-9A-Za-z_]", r"[\w\p{N}]"],
            [r"[[\s\x{feff}]--\x85]", r"[\s\x1c-\x1f]"],
            [r"[^\n\r\x{2028}\x{2029}]", r"[^\n]"],
        ];
        readings.map(|readings| {
            let [ecma, unicode] = readings.map(|class| parse_class(class).expect("the class is valid"));
            Characters { ecma, unicode }
        })
    });
    let index = "dws.".find(letter.to_ascii_lowercase()).expect("the letter names a class");
    CLASSES[index].clone().negated(letter.is_ascii_uppercase())
}

#[derive(Clone, Copy, Default)]
struct Flags {
    ignores_case: bool,
    is_multiline: bool,
    dot_is_any: bool,
    is_verbose: bool,
}

enum Escape {
    /// The code may be that of a lone surrogate, which is no character but can bound a range.
    Code(u32),
    Class(Characters),
}

/// Returns the range of the characters between two codes, if there are any.
fn between(first: u32, last: u32) -> Option<ClassUnicodeRange> {
    let (first, last) = (char::from_u32(first).unwrap_or('\u{e000}'), char::from_u32(last).unwrap_or('\u{d7ff}'));
    (first <= last).then(|| ClassUnicodeRange::new(first, last))
}

struct Reader<'a> {
    rest: &'a str,
    flags: Flags,
    budget: &'a Budget<'a>,
}

pub(super) fn read(pattern: &str, budget: &Budget) -> Result<Node, String> {
    let mut reader = Reader { rest: pattern, flags: Flags::default(), budget };
    let node = reader.options(0)?;
    if reader.rest.is_empty() { Ok(node) } else { Err("has an unmatched `)`".into()) }
}

impl<'a> Reader<'a> {
    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn next(&mut self) -> Result<char, String> {
        let next = self.rest.chars().next().ok_or("ends within a group, a class or an escape")?;
        self.rest = &self.rest[next.len_utf8()..];
        Ok(next)
    }

    fn until(&mut self, end: &str) -> Result<&'a str, String> {
        let (text, rest) = self.rest.split_once(end).ok_or_else(|| format!("lacks a `{end}`"))?;
        self.rest = rest;
        Ok(text)
    }

    fn options(&mut self, nesting: usize) -> Result<Node, String> {
        let (mut options, mut items) = (Vec::new(), Vec::new());
        loop {
            self.skip_comments();
            let has_ended = self.rest.is_empty() || self.rest.starts_with(')');
            if has_ended || self.eat("|") {
                options.push(Node::Sequence(std::mem::take(&mut items)));
            } else {
                let mut item = self.item(nesting)?;
                self.skip_comments();
                // In Rust's syntax a second count, as in `a{2}{3}`, repeats the first.
                for _ in 0..2 {
                    if let Some((min, max)) = self.count()? {
                        item = Node::Repeat(Box::new(item), min, max);
                    }
                }
                match item {
                    Node::Sequence(inner) => items.extend(inner),
                    item => items.push(item),
                }
            }
            if has_ended {
                return Ok(if options.len() == 1 { options.remove(0) } else { Node::Options(options) });
            }
        }
    }

    fn skip_comments(&mut self) {
        while self.flags.is_verbose {
            self.rest = self.rest.trim_start();
            if !self.rest.starts_with('#') {
                break;
            }
            self.rest = self.rest.split_once('\n').map_or("", |(_, rest)| rest);
        }
    }

    /// Reads a quantifier, if there is one, as its bounds. A brace that opens none is an ordinary character.
    fn count(&mut self) -> Result<Option<(u32, Option<u32>)>, String> {
        let count = if self.eat("*") {
            (0, None)
        } else if self.eat("+") {
            (1, None)
        } else if self.eat("?") {
            (0, Some(1))
        } else if let Some(inside) = self.rest.strip_prefix('{')
            && let rest = inside.trim_start_matches(|next: char| next.is_ascii_digit() || next == ',')
            && let bounds = &inside[..inside.len() - rest.len()]
            && !bounds.is_empty()
            && let Some(rest) = rest.strip_prefix('}')
        {
            self.rest = rest;
            let (min, max) = bounds.split_once(',').unwrap_or((bounds, bounds));
            let number = |text: &str| (!text.is_empty()).then(|| text.parse::<u32>()).transpose();
            match (number(min), number(max)) {
                (Ok(min), Ok(max)) if max.is_none() || min <= max => (min.unwrap_or(0), max),
                _ => return Err(format!("has the invalid count `{{{bounds}}}`")),
            }
        } else {
            return Ok(None);
        };
        // A lazy count matches the same texts.
        self.eat("?");
        Ok(Some(count))
    }

    fn item(&mut self, nesting: usize) -> Result<Node, String> {
        let line_break = || Box::new(Node::Character(Characters::range('\n', '\n')));
        let characters = match self.next()? {
            '(' => return self.group(nesting + 1),
            '^' if self.flags.is_multiline => {
                return Ok(Node::Options(vec![Node::Start, Node::Behind(true, line_break())]));
            }
            '$' if self.flags.is_multiline => {
                return Ok(Node::Options(vec![Node::End, Node::Ahead(true, line_break())]));
            }
            '^' => return Ok(Node::Start),
            '$' => return Ok(Node::End),
            '\\' if self.eat("A") => return Ok(Node::Start),
            '\\' if self.eat("z") || self.eat("Z") => return Ok(Node::End),
            '\\' if self.eat("b") => return self.word_boundary(true),
            '\\' if self.eat("B") => return self.word_boundary(false),
            '\\' => match self.escape()? {
                Escape::Code(code) => self.folded(Characters::new(ClassUnicode::new(between(code, code))))?,
                Escape::Class(class) => class,
            },
            '[' => self.class()?,
            '.' if self.flags.dot_is_any => Characters::any(),
            '.' => shorthand('.'),
            sign @ ('*' | '+' | '?') => return Err(format!("has a `{sign}` with nothing to repeat")),
            character => self.folded(Characters::range(character, character))?,
        };
        self.budget.spend(150 + 20 * characters.unicode.ranges().len())?;
        Ok(Node::Character(characters))
    }

    fn word_boundary(&self, is_wanted: bool) -> Result<Node, String> {
        self.budget.spend(100_000)?;
        let side =
            |is_word: bool, look: fn(bool, Box<Node>) -> Node| look(is_word, Box::new(Node::Character(shorthand('w'))));
        let option = |after_word| {
            Node::Sequence(vec![side(after_word, Node::Behind), side(after_word != is_wanted, Node::Ahead)])
        };
        Ok(Node::Options(vec![option(true), option(false)]))
    }

    fn group(&mut self, nesting: usize) -> Result<Node, String> {
        if nesting > MAX_NESTING {
            return Err(format!("has groups that are nested more than {MAX_NESTING} levels deep"));
        }
        let outer_flags = self.flags;
        let look = ["?=", "?!", "?<=", "?<!"].into_iter().find(|opener| self.eat(opener));
        if look.is_none() && (self.eat("?<") || self.eat("?P<")) {
            self.until(">")?;
        } else if look.is_none() && self.eat("?") {
            let mut is_on = true;
            loop {
                match self.next()? {
                    'i' => self.flags.ignores_case = is_on,
                    'm' => self.flags.is_multiline = is_on,
                    's' => self.flags.dot_is_any = is_on,
                    'x' => self.flags.is_verbose = is_on,
                    'u' => {}
                    '-' => is_on = false,
                    ':' => break,
                    // These flags hold to the end of the enclosing group.
                    ')' => return Ok(Node::Sequence(Vec::new())),
                    other => return Err(format!("has the unknown group `(?{other}`")),
                }
            }
        }
        let inner = self.options(nesting)?;
        self.next()?;
        self.flags = outer_flags;
        Ok(match look {
            None => inner,
            Some(look) if look.contains('<') => Node::Behind(look.ends_with('='), Box::new(inner)),
            Some(look) => Node::Ahead(look.ends_with('='), Box::new(inner)),
        })
    }

    fn class(&mut self) -> Result<Characters, String> {
        let is_negated = self.eat("^");
        let (mut ranges, mut classes) = (Vec::new(), Vec::new());
        while !self.eat("]") {
            match self.class_member()? {
                Escape::Class(class) => classes.push(class),
                Escape::Code(first) if !self.rest.starts_with("-]") && self.eat("-") => match self.class_member()? {
                    Escape::Code(last) if last < first => {
                        let [first, last] =
                            [first, last].map(|code| char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER));
                        return Err(format!("has the empty range `{first}-{last}`"));
                    }
                    Escape::Code(last) => ranges.extend(between(first, last)),
                    Escape::Class(class) => {
                        ranges.extend([first, '-'.into()].into_iter().filter_map(|code| between(code, code)));
                        classes.push(class);
                    }
                },
                Escape::Code(code) => ranges.extend(between(code, code)),
            }
        }
        let mut all = self.folded(Characters::new(ClassUnicode::new(ranges)))?;
        for class in classes {
            self.budget.spend(5 * all.unicode.ranges().len())?;
            all.ecma.union(&class.ecma);
            all.unicode.union(&class.unicode);
        }
        Ok(all.negated(is_negated))
    }

    fn class_member(&mut self) -> Result<Escape, String> {
        let posix =
            self.rest.strip_prefix("[:").map(|name| name.trim_start_matches(|next: char| next.is_ascii_lowercase()));
        if let Some(rest) = posix.and_then(|rest| rest.strip_prefix(":]")) {
            let class = format!("[{}]", &self.rest[..self.rest.len() - rest.len()]);
            self.rest = rest;
            return self.named_class(&class, false);
        }
        match self.next()? {
            '\\' if self.eat("b") => Ok(Escape::Code(0x08)),
            '\\' => self.escape(),
            character => Ok(Escape::Code(character.into())),
        }
    }

    fn named_class(&self, class: &str, is_negated: bool) -> Result<Escape, String> {
        self.budget.spend(30_000)?;
        let class = parse_class(class).ok_or_else(|| format!("has the unknown class `{class}`"))?;
        Ok(Escape::Class(self.folded(Characters::new(class))?.negated(is_negated)))
    }

    fn escape(&mut self) -> Result<Escape, String> {
        let character = match self.next()? {
            letter @ ('d' | 'D' | 'w' | 'W' | 's' | 'S') => {
                let class = shorthand(letter);
                self.budget.spend(20 * class.unicode.ranges().len())?;
                return Ok(Escape::Class(class));
            }
            letter @ ('p' | 'P') => {
                let name = if self.eat("{") { self.until("}")?.into() } else { self.next()?.to_string() };
                return self.named_class(&format!(r"\p{{{name}}}"), letter == 'P');
            }
            'a' => '\x07',
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            'f' => '\x0c',
            'v' => '\x0b',
            '0' if !self.rest.starts_with(|next: char| next.is_ascii_digit()) => '\0',
            'c' if self.rest.starts_with(|next: char| next.is_ascii_alphabetic()) => {
                char::from(self.next()? as u8 % 32)
            }
            'x' => return self.code(2),
            'u' => return self.code(4),
            'U' => return self.code(8),
            '0'..='9' | 'k' => return Err("has a back-reference, which no grammar can express".into()),
            letter if letter.is_ascii_alphabetic() => return Err(format!("has the unknown escape `\\{letter}`")),
            character => character,
        };
        Ok(Escape::Code(character.into()))
    }

    fn code(&mut self, digits: usize) -> Result<Escape, String> {
        let number = |text: Option<&str>| u32::from_str_radix(text?, 16).ok();
        let mut code = if self.eat("{") {
            number(Some(self.until("}")?))
        } else {
            number(self.rest.get(..digits)).inspect(|_| self.rest = &self.rest[digits..])
        };
        if let Some(high @ 0xd800..0xdc00) = code
            && let Some(low @ 0xdc00..0xe000) = number(self.rest.strip_prefix("\\u").and_then(|rest| rest.get(..4)))
        {
            self.rest = &self.rest[6..];
            code = Some(0x10000 + ((high - 0xd800) << 10) + (low - 0xdc00));
        }
        code.filter(|&code| code <= char::MAX.into()).map(Escape::Code).ok_or("has an invalid character code".into())
    }

    fn folded(&self, mut characters: Characters) -> Result<Characters, String> {
        if self.flags.ignores_case {
            // Folding visits every character of a range.
            self.budget.spend(characters.ecma.ranges().iter().map(ClassUnicodeRange::len).sum())?;
            characters.ecma.case_fold_simple();
            characters.unicode = characters.ecma.clone();
        }
        Ok(characters)
    }
}
