//! Parses a string in Gemma 4's quotes or in Python's, from after its opening quote, and streams it as JSON.

use super::scan::{Scanned, Seeker};
use super::{MAX_PADDING, SPACES};
use crate::formats::{GEMMA_QUOTE, escaped};

/// This ends a call whose last string the model has left open.
const UNCLOSED_GEMMA_CALL: &str = "}<tool_call|>";
/// Only one of these can follow a string. Some templates do not escape the quotes within one, so nor do their models.
const AFTER_STRING: &str = ",:=)]}";

#[derive(Clone)]
pub(super) enum Quoted {
    Gemma(Seeker),
    Escaping(Escaping),
}

#[derive(Clone, Default)]
pub(super) struct Escaping {
    /// This is one quote, or three.
    quote: String,
    /// The quotes that may end the string, and the white space after them.
    held: String,
    /// What has come after a backslash.
    escape: Option<String>,
    has_text: bool,
}

impl Quoted {
    pub fn of_gemma() -> Self {
        Self::Gemma(Seeker::default())
    }

    pub fn escaping(quote: char) -> Self {
        Self::Escaping(Escaping { quote: quote.into(), ..Escaping::default() })
    }

    /// Takes one character, and says where it lies in the string. Returns `None` if the whole call has been closed.
    pub fn push(&mut self, character: char, json: &mut String) -> Option<Scanned> {
        let scanned = match self {
            Self::Escaping(string) => Some(string.push(character, json)),
            Self::Gemma(seeker) => {
                let (text, marker) = seeker.push(character, &[GEMMA_QUOTE, UNCLOSED_GEMMA_CALL], &[]);
                *json += &escaped(&text);
                marker.map_or(Some(Scanned::Inside), |marker| (marker == GEMMA_QUOTE).then_some(Scanned::Last))
            }
        };
        json.extend((scanned != Some(Scanned::Inside)).then_some('"'));
        scanned
    }

    pub fn finish(self, json: &mut String) {
        *json += &match self {
            Self::Gemma(seeker) => escaped(&seeker.into_held()),
            Self::Escaping(string) => escaped(string.before_closing_quote().unwrap_or(&string.held)),
        };
        json.push('"');
    }
}

impl Escaping {
    fn before_closing_quote(&self) -> Option<&str> {
        self.held.trim_end().strip_suffix(&self.quote)
    }

    fn push(&mut self, character: char, json: &mut String) -> Scanned {
        if let Some(escape) = &mut self.escape {
            escape.push(character);
            if let Some(text) = unescaped(escape) {
                *json += &text;
                self.escape = None;
            }
            return Scanned::Inside;
        }
        let closed = self.before_closing_quote();
        if let Some(text) = closed.filter(|_| AFTER_STRING.contains(character)) {
            *json += &escaped(text);
            return Scanned::Past;
        }
        let is_padding = closed.is_some() && SPACES.contains(&character) && self.held.len() < MAX_PADDING;
        if is_padding || self.quote.starts_with(character) {
            self.held.push(character);
            if !self.has_text && self.quote.len() == 1 && self.held == self.quote.repeat(2) {
                self.quote += &std::mem::take(&mut self.held);
            }
            return Scanned::Inside;
        }
        self.has_text = true;
        *json += &escaped(&std::mem::take(&mut self.held));
        if character == '\\' {
            self.escape = Some(String::new());
        } else {
            *json += &escaped(&character.to_string());
        }
        Scanned::Inside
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
