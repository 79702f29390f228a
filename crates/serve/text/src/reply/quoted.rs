//! Parses a string in Gemma 4's quotes or in Python's, from after its opening quote, and streams it as JSON.

use super::MAX_PADDING;
use super::scan::Seeker;
use crate::formats::{BARE_KEY_MARKS, GEMMA_QUOTE, escaped};

/// This ends a call whose last string the model has left open.
const UNCLOSED_GEMMA_CALL: &str = "}<tool_call|>";

/// Where a string stands, which limits what can follow it. LFM2's template does not escape the quotes within a string,
/// so nor does the model, and only the text after a quote shows whether it is the last.
#[derive(Clone, Copy)]
pub(super) enum Role {
    Key,
    /// It is a value in a container that has this closing bracket.
    Item(char),
    /// It is the value of a keyword argument.
    Argument,
}

impl Role {
    /// Whether `text` can follow the string, or `None` if more of it is needed to tell.
    fn can_precede(self, text: &str) -> Option<bool> {
        let mut characters = text.trim_start().chars();
        let (first, rest) = (characters.next()?, characters.as_str().trim_start());
        let is_in_keyword = |character: char| character.is_alphanumeric() || BARE_KEY_MARKS.contains(character);
        let begins_with = |text: &str, marks: &str| text.trim_start().chars().next().map(|next| marks.contains(next));
        match (self, first) {
            (Self::Key, _) => Some(",:=)]}".contains(first)),
            (Self::Item(closer), _) => Some(first == ',' || first == closer),
            (Self::Argument, ')') => begins_with(rest, ",]<"),
            (Self::Argument, ',') => begins_with(rest.trim_start_matches(is_in_keyword), "=:)\"*"),
            (Self::Argument, _) => Some(false),
        }
    }
}

/// How a string has ended.
pub(super) enum Ending {
    /// It has its closing quote, after which this text has been read.
    Quote(String),
    /// The whole call has been closed.
    Call,
}

#[derive(Clone)]
pub(super) enum Quoted {
    Gemma(Seeker),
    Python(PythonString),
}

#[derive(Clone)]
pub(super) struct PythonString {
    /// This is one quote, or three.
    quote: String,
    role: Role,
    is_raw: bool,
    /// The quotes that may end the string.
    held: String,
    /// What has come after those quotes.
    after: String,
    /// What has come after a backslash.
    escape: Option<String>,
    has_text: bool,
}

impl Quoted {
    pub fn of_gemma() -> Self {
        Self::Gemma(Seeker::default())
    }

    pub fn of_python(quote: char, role: Role, is_raw: bool) -> Self {
        let (held, after) = (String::new(), String::new());
        Self::Python(PythonString { quote: quote.into(), role, is_raw, held, after, escape: None, has_text: false })
    }

    /// Takes one character, and says how the string has ended, if it has.
    pub fn push(&mut self, character: char, json: &mut String) -> Option<Ending> {
        let ending = match self {
            Self::Python(string) => string.push(character, json),
            Self::Gemma(seeker) => {
                let (text, marker) = seeker.push(character, &[GEMMA_QUOTE, UNCLOSED_GEMMA_CALL], &[]);
                *json += &escaped(&text);
                marker.map(|marker| if marker == GEMMA_QUOTE { Ending::Quote(String::new()) } else { Ending::Call })
            }
        };
        json.extend(ending.is_some().then_some('"'));
        ending
    }

    pub fn finish(self, json: &mut String) {
        *json += &match self {
            Self::Gemma(seeker) => escaped(&seeker.into_held()),
            Self::Python(string) => escaped(string.held.strip_suffix(&string.quote).unwrap_or(&string.held)),
        };
        json.push('"');
    }
}

impl PythonString {
    fn push(&mut self, character: char, json: &mut String) -> Option<Ending> {
        if let Some(escape) = &mut self.escape {
            escape.push(character);
            *json += &if self.is_raw { escaped(&format!("\\{escape}")) } else { unescaped(escape)? };
            self.escape = None;
            return None;
        }
        let is_quote = self.quote.starts_with(character);
        if let Some(text) = self.held.strip_suffix(&self.quote).filter(|_| !is_quote || !self.after.is_empty()) {
            self.after.push(character);
            let is_last = self.role.can_precede(&self.after);
            if is_last.or((self.after.len() > MAX_PADDING).then_some(true))? {
                *json += &escaped(text);
                return Some(Ending::Quote(std::mem::take(&mut self.after)));
            }
            self.after.pop();
            self.release(json);
        }
        if is_quote {
            self.held.push(character);
            if !self.has_text && self.quote.len() == 1 && self.held == self.quote.repeat(2) {
                self.quote += &std::mem::take(&mut self.held);
            }
            return None;
        }
        self.release(json);
        if character == '\\' {
            self.escape = Some(String::new());
        } else {
            *json += &escaped(&character.to_string());
        }
        None
    }

    /// Writes what was held back, which has turned out to be part of the string.
    fn release(&mut self, json: &mut String) {
        self.has_text = true;
        *json += &escaped(&[&mut self.held, &mut self.after].map(std::mem::take).concat());
    }
}

/// Returns the JSON for what follows a backslash, once that is complete. As in Python, an unknown escape stays text.
fn unescaped(escape: &str) -> Option<String> {
    let mut characters = escape.chars();
    let (letter, digits) = (characters.next()?, characters.as_str());
    let as_text = || Some(escaped(&format!("\\{escape}")));
    let digit_count = match letter {
        '"' | '\\' | 'b' | 'f' | 'n' | 'r' | 't' => return Some(format!("\\{letter}")),
        '\'' => return Some(letter.into()),
        '\n' => return Some(String::new()),
        'x' => 2,
        'u' => 4,
        'U' => 8,
        _ => return as_text(),
    };
    if !digits.chars().all(|digit| digit.is_ascii_hexdigit()) {
        return as_text();
    }
    if digits.len() < digit_count {
        return None;
    }
    match u32::from_str_radix(digits, 16).ok().and_then(char::from_u32) {
        Some(character) => Some(escaped(&character.to_string())),
        // This is half of a surrogate pair, which JSON spells alike.
        None if letter == 'u' => Some(format!("\\{escape}")),
        None => as_text(),
    }
}
