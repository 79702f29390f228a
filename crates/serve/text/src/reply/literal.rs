//! Parses a tool call's arguments as Gemma 4 or Python spells them, from their first bracket, and streams JSON.
//!
//! One parser reads both, and JSON too, since models mix them: keys may be bare, and strings have any of the quotes.

use serde_json::Value;

use super::calls::Progress;
use super::quoted::{Ending, Quoted, Role};
use super::tags::typed;
use super::{Part, Parts, SPACES};
use crate::formats::GEMMA_QUOTE;

#[derive(Clone)]
struct Container {
    is_object: bool,
    /// The bracket that the model should close it with.
    closer: char,
    has_items: bool,
}

#[derive(Clone, Default)]
pub(super) struct LiteralArguments {
    /// The containers around this place, from the outermost on.
    containers: Vec<Container>,
    /// The key whose value is awaited, as JSON.
    key: Option<String>,
    /// The text so far of a key or a value without quotes.
    bare: String,
    /// The string that is being read, and the last one in the place of a key, as JSON.
    string: Option<Quoted>,
    quoted_key: String,
    /// Whether the call is Python's `f(**{...})`, whose dictionary is the arguments.
    is_unpacked: bool,
}

impl LiteralArguments {
    /// `parameters` finds the tool's schema.
    pub fn push<'a>(&mut self, character: char, parameters: impl Fn() -> &'a Value, found: &mut Parts) -> Progress {
        let mut json = String::new();
        let progress = self.read(character, parameters, &mut json);
        found.push(Part::Arguments(json));
        progress
    }

    fn awaits_key(&self) -> bool {
        self.key.is_none() && self.containers.last().is_some_and(|container| container.is_object)
    }

    fn role(&self) -> Role {
        match &self.containers[..] {
            _ if self.awaits_key() => Role::Key,
            [_] if self.is_unpacked => Role::Item('}'),
            [] | [Container { closer: ')', .. }] => Role::Argument,
            [.., container] => Role::Item(container.closer),
        }
    }

    fn read<'a>(&mut self, character: char, parameters: impl Fn() -> &'a Value, json: &mut String) -> Progress {
        let Some(string) = &mut self.string else { return self.read_outside_strings(character, parameters, json) };
        let ending = string.push(character, if self.quoted_key.is_empty() { json } else { &mut self.quoted_key });
        self.string.take_if(|_| ending.is_some());
        match ending {
            None => Progress::More,
            Some(Ending::Call) => {
                self.close_all(json);
                Progress::Ended
            }
            Some(Ending::Quote(after)) => {
                let mut unread = after.chars();
                let has_ended =
                    unread.any(|next| matches!(self.read_outside_strings(next, &parameters, json), Progress::Ended));
                match (has_ended, unread.next()) {
                    (false, _) => Progress::More,
                    (true, None) => Progress::Ended,
                    (true, Some(_)) => Progress::Unexpected,
                }
            }
        }
    }

    fn read_outside_strings<'a>(
        &mut self,
        character: char,
        parameters: impl Fn() -> &'a Value,
        json: &mut String,
    ) -> Progress {
        let awaits_key = self.awaits_key();
        match character {
            _ if self.containers.is_empty() => {
                self.open(character, true, json);
                // Gemma may leave out the braces of a call without arguments, so that its closing marker begins here.
                self.bare.extend((character == '<').then_some(character));
            }
            '{' if awaits_key && self.bare == "**" => (self.bare, self.is_unpacked) = (String::new(), true),
            _ if self.bare.is_empty() && SPACES.contains(&character) => {}
            '"' | '\'' if ["", "r"].contains(&self.bare.as_str()) => {
                let is_raw = self.bare.pop().is_some();
                self.open_string(Quoted::of_python(character, self.role(), is_raw), json);
            }
            ':' | '=' if awaits_key => {
                let [bare, quoted] = [&mut self.bare, &mut self.quoted_key].map(std::mem::take);
                self.key = Some(if quoted.is_empty() { Value::from(bare.trim_end()).to_string() } else { quoted });
            }
            '{' | '[' | '(' if self.bare.is_empty() => {
                // A container in the place of a key is a positional argument, which still has to be valid JSON.
                self.key = self.key.take().or(awaits_key.then(|| "\"\"".into()));
                self.begin_value(json);
                self.open(character, character == '{', json);
            }
            ',' => self.end_bare(parameters, json),
            '}' if self.containers.len() == 1 && self.is_unpacked => {
                self.end_bare(parameters, json);
                self.is_unpacked = false;
            }
            '}' | ']' | ')' => {
                self.end_bare(parameters, json);
                self.close(json);
                if self.containers.is_empty() {
                    return Progress::Ended;
                }
            }
            _ => {
                self.bare.push(character);
                if self.bare == GEMMA_QUOTE {
                    self.bare.clear();
                    self.open_string(Quoted::of_gemma(), json);
                } else if let Some(value) = self.bare.strip_suffix(GEMMA_QUOTE) {
                    // The model has left out the opening quote.
                    self.bare.truncate(value.len());
                } else if let Some(start) = self.bare.ends_with("|>").then(|| self.bare.rfind('<')).flatten() {
                    // Any other marker ends a call whose brackets the model has left open.
                    self.bare.truncate(start);
                    self.end_bare(parameters, json);
                    self.close_all(json);
                    return Progress::Ended;
                }
            }
        }
        Progress::More
    }

    /// Writes what comes before a value: a comma, and its key.
    fn begin_value(&mut self, json: &mut String) {
        if self.containers.last_mut().is_some_and(|container| std::mem::replace(&mut container.has_items, true)) {
            *json += ", ";
        }
        json.extend(self.key.take().map(|key| key + ": "));
    }

    fn open_string(&mut self, string: Quoted, json: &mut String) {
        self.string = Some(string);
        if self.awaits_key() {
            self.quoted_key = "\"".into();
        } else {
            self.begin_value(json);
            json.push('"');
        }
    }

    fn open(&mut self, bracket: char, is_object: bool, json: &mut String) {
        let closer = match bracket {
            '(' => ')',
            '[' => ']',
            _ => '}',
        };
        self.quoted_key.clear();
        self.containers.push(Container { is_object, closer, has_items: false });
        json.push(if is_object { '{' } else { '[' });
    }

    fn close(&mut self, json: &mut String) {
        json.extend(self.containers.pop().map(|container| if container.is_object { '}' } else { ']' }));
    }

    fn close_all(&mut self, json: &mut String) {
        while !self.containers.is_empty() {
            self.close(json);
        }
    }

    /// Ends an item, and writes its value if that has no quotes. A key without a value is dropped.
    fn end_bare<'a>(&mut self, parameters: impl Fn() -> &'a Value, json: &mut String) {
        let bare = std::mem::take(&mut self.bare);
        self.quoted_key.clear();
        if !bare.is_empty() && !self.awaits_key() {
            let key = self.key.as_deref().filter(|_| self.containers.len() == 1).map(|key| key.trim_matches('"'));
            let is_string = key.is_some_and(|key| parameters()["properties"][key]["type"] == "string");
            self.begin_value(json);
            *json += &scalar(bare.trim_end(), is_string);
        }
        self.key = None;
    }

    pub fn finish(mut self, parameters: &Value, found: &mut Parts) {
        let mut json = String::new();
        if let Some(string) = self.string.take().filter(|_| self.quoted_key.is_empty()) {
            string.finish(&mut json);
        }
        self.end_bare(|| parameters, &mut json);
        self.close_all(&mut json);
        found.push(Part::Arguments(json));
    }
}

/// Returns a value without quotes as JSON. Python has more spellings of a number, such as `007`, `.5` and `1_000`.
fn scalar(text: &str, is_string: bool) -> String {
    let json = typed(text, &Value::Null, "");
    if is_string && json != "null" {
        return Value::from(text).to_string();
    }
    let digits = text.replace('_', "");
    let float = || digits.parse().ok().and_then(serde_json::Number::from_f64);
    let number = digits.parse::<i64>().ok().map(Into::into).or_else(float).filter(|_| json.starts_with('"'));
    number.map_or(json, |number| number.to_string())
}
