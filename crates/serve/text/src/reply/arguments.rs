//! Streams a tool call's JSON arguments as the model writes them, and mends the commonest faults.

use super::scan::{JsonScanner, Scanned, Seeker};
use super::{Part, Parts};
use crate::formats::escaped;

/// This text cannot be part of a valid JSON string, so it ends a call whose quotes do not match.
const LINE_THAT_CLOSES: &str = "\n</tool_call>";

#[derive(Clone, Default)]
pub(super) struct Arguments {
    scanner: JsonScanner,
    seeker: Seeker,
}

impl Arguments {
    /// Takes one character, and says where it lies in the value. Returns `None` if the whole call has been closed.
    pub fn push(&mut self, character: char, found: &mut Parts) -> Option<Scanned> {
        let was_in_string = self.scanner.in_string;
        let scanned = self.scanner.push(character);
        if !was_in_string {
            found.push(Part::Arguments(if scanned == Scanned::Past { String::new() } else { character.into() }));
            return Some(scanned);
        }
        let (text, marker) = self.seeker.push(character, &[LINE_THAT_CLOSES], &[]);
        // Models write raw line breaks and tabs into strings, which JSON does not allow.
        let escape = |character: char| if character < ' ' { escaped(&character.to_string()) } else { character.into() };
        found.push(Part::Arguments(text.chars().map(escape).collect()));
        marker.is_none().then_some(scanned)
    }
}
