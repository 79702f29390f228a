//! Two small scanners for the reply parsers: one finds markers in a stream, and the other the end of a JSON value.

use super::MAX_PADDING;

/// Searches a stream for markers. It holds back the text that may turn out to begin one.
#[derive(Clone, Default)]
pub(super) struct Seeker(String);

impl Seeker {
    /// Returns the text that is now certain and, if one has just ended, the first of `markers` with its `padding`.
    pub fn push(&mut self, character: char, markers: &[&str], padding: &[char]) -> (String, Option<String>) {
        self.0.push(character);
        let text = &self.0;
        let found = markers.iter().find_map(|marker| text.strip_suffix(marker)).map(str::len);
        let may_begin = |&start: &usize| markers.iter().any(|marker| marker.starts_with(&text[start..]));
        let start = found.or_else(|| text.char_indices().map(|(start, _)| start).find(may_begin)).unwrap_or(text.len());
        // Padding is ASCII, so this is a character boundary.
        let certain = text[..start].trim_end_matches(padding).len().max(start.saturating_sub(MAX_PADDING));
        (self.0.drain(..certain).collect(), found.map(|_| std::mem::take(&mut self.0)))
    }

    pub fn into_held(self) -> String {
        self.0
    }
}

/// Where a character lies in a JSON value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scanned {
    Inside,
    Last,
    /// The value ended before this character.
    Past,
}

/// Finds the end of a JSON value by following its strings and brackets. It validates nothing.
#[derive(Clone, Default)]
pub(super) struct JsonScanner {
    depth: usize,
    pub in_string: bool,
    is_escaped: bool,
}

impl JsonScanner {
    pub fn push(&mut self, character: char) -> Scanned {
        match character {
            _ if self.is_escaped => self.is_escaped = false,
            '\\' if self.in_string => self.is_escaped = true,
            '"' => self.in_string = !self.in_string,
            _ if self.in_string => {}
            // A closing tag ends a value whose brackets the model has left open.
            '<' => return Scanned::Past,
            '{' | '[' => self.depth += 1,
            '}' | ']' | ',' if self.depth == 0 => return Scanned::Past,
            '}' | ']' => self.depth -= 1,
            _ => return Scanned::Inside,
        }
        if self.depth == 0 && !self.in_string { Scanned::Last } else { Scanned::Inside }
    }
}
