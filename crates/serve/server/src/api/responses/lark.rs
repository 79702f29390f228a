//! Writes a Lark grammar without recursion as one regex.
//!
//! A custom tool's input stands inside a JSON string, where a schema can hold it to a regex but not to a grammar.

use std::collections::HashMap;

/// The grammars of a request's tools, and the regexes that their rules expand to, may take this many bytes in all. A
/// rule that uses another twice doubles the regex, so the grammar's size alone bounds nothing.
const MAX_BYTES: usize = 1 << 20;
const MAX_DEPTH: usize = 64;

/// The terminals that Lark's `%import common` offers.
const COMMON: &[(&str, &str)] = &[
    ("CNAME", "[A-Za-z_][A-Za-z0-9_]*"),
    ("CR", r"\r"),
    ("DECIMAL", r"[0-9]+\.[0-9]*|\.[0-9]+"),
    ("DIGIT", "[0-9]"),
    ("ESCAPED_STRING", r#""(?:[^"\\\n]|\\.)*""#),
    ("FLOAT", r"(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|[0-9]+[eE][+-]?[0-9]+"),
    ("HEXDIGIT", "[0-9A-Fa-f]"),
    ("INT", "[0-9]+"),
    ("LCASE_LETTER", "[a-z]"),
    ("LETTER", "[A-Za-z]"),
    ("LF", r"\n"),
    ("NEWLINE", r"(?:\r?\n)+"),
    ("NUMBER", r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"),
    ("SIGNED_FLOAT", r"[+-]?(?:(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|[0-9]+[eE][+-]?[0-9]+)"),
    ("SIGNED_INT", "[+-]?[0-9]+"),
    ("SIGNED_NUMBER", r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"),
    ("UCASE_LETTER", "[A-Z]"),
    ("WORD", "[A-Za-z]+"),
    ("WS", r"[ \t\f\r\n]+"),
    ("WS_INLINE", r"[ \t]+"),
];

/// Counts what the grammars of one request have taken of [`MAX_BYTES`].
#[derive(Default)]
pub(super) struct Budget(usize);

impl Budget {
    fn spend(&mut self, bytes: usize) -> Result<(), String> {
        self.0 += bytes;
        if self.0 > MAX_BYTES { Err(format!("it expands to over {} KiB", MAX_BYTES >> 10)) } else { Ok(()) }
    }
}

#[derive(PartialEq)]
enum Token<'a> {
    Name(&'a str),
    /// A string, a range of characters or a regex, written as a regex.
    Pattern(String),
    /// A repetition in the syntax of a regex, such as `+` or `{2,5}`.
    Repeat(String),
    Mark(&'a str),
}

use Token::{Mark, Name, Pattern, Repeat};

pub(super) fn to_regex(grammar: &str, budget: &mut Budget) -> Result<String, String> {
    budget.spend(grammar.len())?;
    let tokens = tokenize(grammar)?;
    let mut rules = HashMap::new();
    let mut ignored = Vec::new();
    for statement in tokens.split(|token| *token == Mark("\n")) {
        // A `?` or `!` before a rule's name only shapes the parse tree.
        match &statement[usize::from(matches!(statement, [Repeat(_) | Mark("!"), ..]))..] {
            [Name("%import"), .., original @ Name(_), Mark("->"), Name(name)] => {
                rules.insert(*name, std::slice::from_ref(original));
            }
            [] | [Name("%import"), ..] => {}
            [Name("%ignore"), body @ ..] => ignored.push(body),
            [Name(name), Mark(":"), body @ ..] | [Name(name), Mark("."), Name(_), Mark(":"), body @ ..] => {
                rules.insert(*name, body);
            }
            [Name(name), ..] => return Err(format!("the line that begins with `{name}` is not supported")),
            _ => return Err("a line does not begin with a name".into()),
        }
    }
    let mut expander = Expander { rules, open: Vec::new(), gap: String::new(), budget };
    let ignored = ignored.into_iter().map(|body| expander.body(body, false, 0)).collect::<Result<Vec<_>, _>>()?;
    if !ignored.is_empty() {
        expander.gap = format!("(?:{})*", ignored.join("|"));
    }
    expander.rule("start", 0)
}

struct Expander<'a> {
    rules: HashMap<&'a str, &'a [Token<'a>]>,
    /// These rules are being expanded, so a use of one of them is recursion.
    open: Vec<&'a str>,
    /// This regex matches what `%ignore` allows before each terminal of a rule.
    gap: String,
    budget: &'a mut Budget,
}

fn is_terminal(name: &str) -> bool {
    !name.contains(|character: char| character.is_ascii_lowercase())
}

impl<'a> Expander<'a> {
    fn rule(&mut self, name: &'a str, depth: usize) -> Result<String, String> {
        let Some(&body) = self.rules.get(name) else {
            let common = COMMON.iter().find(|(common, _)| *common == name);
            return common.map(|(_, regex)| (*regex).into()).ok_or_else(|| format!("`{name}` is not defined"));
        };
        if self.open.contains(&name) {
            return Err(format!("the rule `{name}` is recursive; write it with `*` or `+`"));
        }
        self.open.push(name);
        let regex = self.body(body, !is_terminal(name), depth);
        self.open.pop();
        regex
    }

    fn body(&mut self, mut tokens: &'a [Token<'a>], has_gaps: bool, depth: usize) -> Result<String, String> {
        self.group(&mut tokens, None, has_gaps, depth)
    }

    /// Reads alternatives up to and including `closer`, or to the end of `tokens` if there is none.
    fn group(
        &mut self,
        tokens: &mut &'a [Token<'a>],
        closer: Option<&str>,
        has_gaps: bool,
        depth: usize,
    ) -> Result<String, String> {
        if depth > MAX_DEPTH {
            return Err(format!("its rules and brackets are nested more than {MAX_DEPTH} deep"));
        }
        let mut regex = String::new();
        let mut can_repeat = false;
        while let Some(token) = tokens.split_off_first() {
            let is_gapped =
                has_gaps && (matches!(token, Pattern(_)) || matches!(token, Name(name) if is_terminal(name)));
            let atom = match token {
                Name(name) => Some(self.rule(name, depth + 1)?),
                Pattern(pattern) => Some(pattern.clone()),
                Mark("(") => Some(self.group(tokens, Some(")"), has_gaps, depth + 1)?),
                Mark("[") => Some(format!("(?:{})?", self.group(tokens, Some("]"), has_gaps, depth + 1)?)),
                _ => None,
            };
            let piece = match (&atom, token) {
                (Some(atom), _) if is_gapped && !self.gap.is_empty() => format!("(?:{}(?:{atom}))", self.gap),
                (Some(atom), _) => format!("(?:{atom})"),
                (_, Repeat(repeat)) if can_repeat => repeat.clone(),
                (_, Mark("|")) => "|".into(),
                // An alias only names a node of the parse tree.
                (_, Mark("->")) if matches!(tokens.split_off_first(), Some(Name(_))) => String::new(),
                (_, Mark(mark)) if Some(*mark) == closer => return Ok(regex),
                (_, Mark(mark)) => return Err(format!("`{mark}` is not supported where it stands")),
                _ => return Err("a repetition has nothing to repeat".into()),
            };
            self.budget.spend(piece.len() + 1)?;
            regex += &piece;
            can_repeat = atom.is_some();
        }
        closer.map_or(Ok(regex), |closer| Err(format!("a `{closer}` is missing")))
    }
}

/// Splits a grammar into tokens. A line break is kept, as a `Mark`, only where it ends a statement.
fn tokenize(mut text: &str) -> Result<Vec<Token<'_>>, String> {
    let mut tokens = Vec::new();
    let mut brackets = 0usize;
    let is_in_name = |character: char| character.is_ascii_alphanumeric() || character == '_';
    while let Some(first) = text.chars().next() {
        let token = match first {
            _ if first == '#' || text.starts_with("//") => {
                take_while(&mut text, 0, |character| character != '\n');
                continue;
            }
            '"' => Pattern(string(&mut text)?),
            '/' => Pattern(regex(&mut text)?),
            '?' | '*' | '+' => Repeat(take_while(&mut text, 1, |_| false).into()),
            '~' | '{' => Repeat(counts(&mut text)?),
            '-' if text.starts_with("->") => Mark(take_while(&mut text, 2, |_| false)),
            _ if first == '%' || is_in_name(first) => Name(take_while(&mut text, 1, is_in_name)),
            _ => Mark(take_while(&mut text, first.len_utf8(), |_| false)),
        };
        match token {
            Mark("(" | "[") => brackets += 1,
            Mark(")" | "]") => brackets = brackets.saturating_sub(1),
            Mark("|") => _ = tokens.pop_if(|last| *last == Mark("\n")),
            Mark("\n") if brackets == 0 && tokens.last() != Some(&token) => {}
            Mark(mark) if mark.trim().is_empty() => continue,
            _ => {}
        }
        tokens.push(token);
    }
    Ok(tokens)
}

/// Takes `start` bytes off `text`, and the characters after them that belong to the same token.
fn take_while<'a>(text: &mut &'a str, start: usize, belongs: impl Fn(char) -> bool) -> &'a str {
    let taken;
    (taken, *text) = text.split_at(text.len() - text[start..].trim_start_matches(belongs).len());
    taken
}

/// Takes what stands between a delimiter and its next occurrence that is not escaped.
fn delimited<'a>(text: &mut &'a str, delimiter: char) -> Result<&'a str, String> {
    let rest = text.strip_prefix(delimiter).ok_or(format!("a `{delimiter}` is missing"))?;
    let mut characters = rest.char_indices();
    while let Some((index, character)) = characters.next() {
        if character == delimiter {
            *text = &rest[index + 1..];
            return Ok(&rest[..index]);
        } else if character == '\\' {
            characters.next();
        }
    }
    Err(format!("a `{delimiter}` is not closed"))
}

fn string(text: &mut &str) -> Result<String, String> {
    let escaped = |text: &mut &str| {
        let quoted = format!("\"{}\"", delimited(text, '"')?);
        let string: String = serde_json::from_str(&quoted).map_err(|_| format!("{quoted} is not a valid string"))?;
        Ok::<String, String>(string.chars().map(escape).collect())
    };
    let first = escaped(text)?;
    if let Some(rest) = text.trim_start_matches(' ').strip_prefix("..") {
        *text = rest.trim_start_matches(' ');
        return Ok(format!("[{first}-{}]", escaped(text)?));
    }
    Ok(with_flags(text, first))
}

fn regex(text: &mut &str) -> Result<String, String> {
    let regex = delimited(text, '/')?.into();
    Ok(with_flags(text, regex))
}

fn with_flags(text: &mut &str, regex: String) -> String {
    match take_while(text, 0, |flag| "is".contains(flag)) {
        "" => regex,
        flags => format!("(?{flags}:{regex})"),
    }
}

fn escape(character: char) -> String {
    match character {
        _ if character.is_ascii_control() || character == '-' => format!(r"\x{:02x}", character as u8),
        _ if r"\^$.|?*+()[]{}".contains(character) => format!(r"\{character}"),
        _ => character.into(),
    }
}

/// Reads `~ 2`, `~ 2..5`, `{2}`, `{2,5}`, `{2,}` or `{,5}`.
fn counts(text: &mut &str) -> Result<String, String> {
    let is_braced = text.starts_with('{');
    let written = take_while(text, 1, |character| character.is_ascii_digit() || " .,".contains(character));
    let bounds = written[1..].replace(' ', "").replace("..", ",");
    if is_braced {
        *text = text.strip_prefix('}').ok_or("braces hold something other than a count")?;
    }
    if bounds.is_empty() {
        return Err("a repetition has no count".into());
    }
    Ok(format!("{{{}{bounds}}}", if bounds.starts_with(',') { "0" } else { "" }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn convert(grammar: &str) -> Result<String, String> {
        to_regex(grammar, &mut Budget::default())
    }

    #[test]
    fn each_construct_becomes_its_regex() {
        for (grammar, regex) in [
            (r#"start: "a.\n"i+ | /b\/+/s ~ 2..3 -> alias"#, r"(?:(?i:a\.\x0a))+|(?:(?s:b\/+)){2,3}"),
            (
                "?start: a // first\n\n  | [A]\n!a.2: (\n\"0\"..\"9\"\n){,4}\nA: \"é\"",
                "(?:(?:(?:[0-9])){0,4})|(?:(?:(?:(?:é)))?)",
            ),
            ("%import common.INT -> N\n%import common (LF, CR)\nstart: N LF", r"(?:(?:[0-9]+))(?:\n)"),
            ("start: A\nA: \"a\" \"b\"\n%ignore \" \"", "(?:(?:(?: ))*(?:(?:a)(?:b)))"),
        ] {
            assert_eq!(convert(grammar).as_deref(), Ok(regex));
        }
    }

    #[test]
    fn what_no_regex_can_say_and_what_is_too_large_is_refused() {
        let doubling = String::from_iter((0..40).map(|level| format!("r{level}: r{0} r{0}\n", level + 1)));
        for (grammar, words) in [
            ("start: \"(\" start \")\" | \"a\"", "`start` is recursive"),
            ("start: missing", "`missing` is not defined"),
            ("start[lazy]: /a/", "begins with `start`"),
            ("start: /a/ & /b/", "`&`"),
            ("start: (\"a\"", "`)` is missing"),
            ("start: \"a", "not closed"),
            ("start: +", "nothing to repeat"),
            (&format!("start: {}", "(".repeat(10_000)), "nested"),
            (&format!("start: r0\n{doubling}r40:"), "expands"),
        ] {
            assert!(convert(grammar).is_err_and(|problem| problem.contains(words)), "{words}: {:?}", convert(grammar));
        }
    }
}
