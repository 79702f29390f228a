//! Passes a call's JSON arguments on as they are written, and mends the commonest faults.

use serde_json::Value;

use super::scan::{JsonScanner, Scanned, Seeker};
use super::{Part, Parts};

/// It cannot be part of a valid string, so it ends a call whose quotes do not match.
const LINE_THAT_CLOSES: &str = "\n</tool_call>";

#[derive(Clone, Default)]
pub(super) struct Arguments {
    scanner: JsonScanner,
    seeker: Seeker,
}

impl Arguments {
    /// `None` if the whole call has been closed.
    pub fn push(&mut self, character: char, found: &mut Parts) -> Option<Scanned> {
        let (was_in_string, scanned) = (self.scanner.in_string, self.scanner.push(character));
        if !was_in_string {
            found.push(Part::Arguments(if scanned == Scanned::Past { String::new() } else { character.into() }));
            return Some(scanned);
        }
        let (text, marker) = self.seeker.push(character, &[LINE_THAT_CLOSES], &[]);
        // Models write line breaks and tabs into strings as they are.
        let escape = |character: char| if character < ' ' { escaped(&character.to_string()) } else { character.into() };
        found.push(Part::Arguments(text.chars().map(escape).collect()));
        marker.is_none().then_some(scanned)
    }
}

/// As it stands inside a JSON string.
pub(super) fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}
