//! Parses a tool call that is one JSON object, such as `{"name": "f", "arguments": {}}`, from after its first brace.

use super::arguments::Arguments;
use super::calls::Progress;
use super::scan::{JsonScanner, Scanned};
use super::{Part, Parts, SPACES, Syntax};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Place {
    #[default]
    BeforeKey,
    Key,
    BeforeColon,
    BeforeValue,
    Value,
    /// The parser is in the arguments' value, which is streamed as it comes.
    Arguments,
    AfterValue,
}

#[derive(Clone, Default)]
pub(super) struct JsonCall {
    place: Place,
    scanner: JsonScanner,
    streamed: Arguments,
    /// The key or value that is being read.
    text: String,
    key: String,
    name: Option<String>,
    /// Arguments that could not be streamed, because they came before the name or were not an object.
    arguments: Option<String>,
    has_other_keys: bool,
    has_begun: bool,
}

impl JsonCall {
    pub fn push(&mut self, character: char, syntax: &Syntax, has_marker: bool, found: &mut Parts) -> Progress {
        let is_arguments = ["arguments", "parameters"].contains(&self.key.as_str());
        self.place = match (self.place, character) {
            (Place::Key | Place::Value | Place::Arguments, _) => {
                return self.read(character, syntax, has_marker, found);
            }
            (place, _) if SPACES.contains(&character) => place,
            (Place::BeforeColon, ':') => Place::BeforeValue,
            (Place::AfterValue, ',') => Place::BeforeKey,
            (Place::AfterValue | Place::BeforeKey, '}') => {
                // Other keys may be arguments in the wrong place, and a call without them would be another call.
                if has_marker && !self.has_other_keys {
                    self.begin("{}", found);
                }
                return if self.has_begun { Progress::Ended } else { Progress::Unexpected };
            }
            (Place::BeforeKey, '"') | (Place::BeforeValue, _) => {
                self.place = if self.place == Place::BeforeKey {
                    Place::Key
                } else if is_arguments && character == '{' && self.begin("", found) {
                    Place::Arguments
                } else {
                    Place::Value
                };
                return self.read(character, syntax, has_marker, found);
            }
            _ => return Progress::Unexpected,
        };
        Progress::More
    }

    /// Emits the start of the call. Returns false if there is no name yet, or the call has already begun.
    fn begin(&mut self, arguments: &str, found: &mut Parts) -> bool {
        let Some(name) = self.name.take().filter(|_| !self.has_begun) else { return false };
        found.push(Part::Call(name));
        found.push(Part::Arguments(arguments.into()));
        self.has_begun = true;
        true
    }

    fn read(&mut self, character: char, syntax: &Syntax, has_marker: bool, found: &mut Parts) -> Progress {
        let scanned = match self.place {
            Place::Arguments => self.streamed.push(character, found),
            _ => Some(self.scanner.push(character)),
        };
        let Some(scanned) = scanned else { return Progress::Ended };
        if scanned != Scanned::Past && self.place != Place::Arguments {
            self.text.push(character);
        }
        if scanned == Scanned::Inside {
            return Progress::More;
        }
        let text = std::mem::take(&mut self.text);
        let string = serde_json::from_str::<String>(&text).ok();
        if self.place == Place::Key {
            (self.key, self.place) = (string.unwrap_or_default(), Place::BeforeColon);
            self.has_other_keys |= !["name", "arguments", "parameters", "type", "id"].contains(&self.key.as_str());
            let is_an_answer = self.has_other_keys && !has_marker && !self.has_begun;
            return if is_an_answer { Progress::Unexpected } else { Progress::More };
        }
        match self.key.as_str() {
            _ if self.has_begun => {}
            "name" => {
                let is_name = |name: &String| syntax.tool(name).is_some() || has_marker && syntax.format.can_name(name);
                self.name = string.filter(is_name);
                if self.name.is_none() {
                    return Progress::Unexpected;
                }
            }
            // Some models write the arguments as a string of JSON.
            "arguments" | "parameters" => {
                self.arguments = Some(if text.trim() == "null" { "{}".into() } else { string.unwrap_or(text) });
            }
            _ => {}
        }
        if let Some(arguments) = self.arguments.take_if(|_| self.name.is_some()) {
            self.begin(&arguments, found);
        }
        self.place = Place::AfterValue;
        if scanned == Scanned::Past { self.push(character, syntax, has_marker, found) } else { Progress::More }
    }
}
