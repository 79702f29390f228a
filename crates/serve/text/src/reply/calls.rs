//! Parses a run of tool calls. It reads the punctuation between them, and hands each call to `json` or `xml`.

use super::arguments::Arguments;
use super::json::JsonCall;
use super::scan::Scanned;
use super::xml::XmlCall;
use super::{Part, Parts, SPACES, Syntax};
use crate::ToolFormat;
use crate::formats::{ARGS, CALL_END, CALL_ID, FUNCTION, MAX_NAME_BYTES};

/// The effect of one character on the call that is being parsed.
pub(super) enum Progress {
    More,
    Ended,
    /// The character does not belong to the call.
    Unexpected,
}

#[derive(Clone)]
enum Place {
    /// The parser is between calls. The string is the start of a marker, or of a name in Mistral's newer format.
    Gap(String),
    Json(JsonCall),
    Xml(XmlCall),
    /// The parser is in the arguments of a call whose name stood outside the JSON.
    Arguments(Arguments),
}

#[derive(Clone)]
pub(super) struct Calls {
    place: Place,
    /// What has been read since the last call, and is text after all unless it leads to another.
    tentative: String,
    /// Whether a call has been announced and has not yet begun.
    expects_call: bool,
    is_in_call: bool,
    /// Whether a marker announced the calls. Without one, JSON is a call only if it fits one of the tools.
    has_marker: bool,
    has_ended_on_a_call: bool,
}

impl Calls {
    pub fn new(read: String, has_marker: bool) -> Self {
        let place = Place::Gap(String::new());
        Self { place, tentative: read, expects_call: true, is_in_call: false, has_marker, has_ended_on_a_call: false }
    }

    pub fn is_between_calls(&self) -> bool {
        !self.is_in_call
    }

    pub fn has_ended_on_a_call(&self) -> bool {
        self.has_ended_on_a_call
    }

    /// Takes one character, and adds new calls to `count`. Once the run has ended, returns what to read again as text.
    pub fn push(&mut self, character: char, syntax: &Syntax, count: &mut usize, parts: &mut Parts) -> Option<String> {
        let mut found = Parts::default();
        let progress = match &mut self.place {
            Place::Gap(_) => self.push_in_gap(character, syntax.format, &mut found),
            Place::Json(call) => call.push(character, syntax, self.has_marker, &mut found),
            Place::Xml(call) => call.push(character, syntax, self.has_marker, &mut found),
            Place::Arguments(arguments) => match arguments.push(character, &mut found) {
                Some(Scanned::Inside) => Progress::More,
                Some(Scanned::Last) | None => Progress::Ended,
                Some(Scanned::Past) => Progress::Unexpected,
            },
        };
        if matches!(found.0.first(), Some(Part::Call(_))) {
            self.is_in_call = true;
            self.expects_call = false;
            *count += 1;
            self.tentative.clear();
        }
        parts.append(found);
        if !self.is_in_call {
            self.tentative.push(character);
        }
        match (progress, &self.place) {
            (Progress::More, _) => None,
            (progress, _) if self.is_in_call => {
                (self.is_in_call, self.place) = (false, Place::Gap(String::new()));
                matches!(progress, Progress::Unexpected).then(|| self.push(character, syntax, count, parts)).flatten()
            }
            (Progress::Ended, _) => self.end(""),
            (Progress::Unexpected, Place::Gap(held)) if !self.expects_call => self.end(&held.clone()),
            (Progress::Unexpected, place) => {
                // It was no call after all. Its last characters are read again, since they may open a real one.
                let unread = if let Place::Gap(held) = place { held.len() } else { character.len_utf8() };
                let unread = self.tentative.split_off(self.tentative.len() - unread);
                parts.push(Part::Text(std::mem::take(&mut self.tentative)));
                Some(unread)
            }
        }
    }

    fn end(&mut self, unread: &str) -> Option<String> {
        self.has_ended_on_a_call = true;
        Some(unread.into())
    }

    fn push_in_gap(&mut self, character: char, format: ToolFormat, found: &mut Parts) -> Progress {
        let Place::Gap(held) = &mut self.place else { unreachable!("the caller has matched this") };
        let punctuation: &[char] = if self.expects_call { &['['] } else { &[',', ';', ']'] };
        if held.is_empty() && (SPACES.contains(&character) || punctuation.contains(&character)) {
            return Progress::More;
        }
        if character == '{' && held.is_empty() {
            self.place = Place::Json(JsonCall::default());
            return Progress::More;
        }
        held.push(character);
        if self.expects_call && format.is_mistral() {
            let (name, rest) = held.split_at(held.find(['[', '{']).unwrap_or(held.len()));
            // The model's own id is dropped, since a call's id follows from that of its reply.
            let after_id = rest.strip_prefix(CALL_ID).map(|id| id.trim_start_matches(is_id_character));
            let is_name = name.len() <= MAX_NAME_BYTES && rest.len() <= MAX_NAME_BYTES && !name.contains(SPACES);
            let may_begin_id = after_id.is_none() && CALL_ID.starts_with(rest);
            let rest = after_id.unwrap_or(rest);
            if is_name && rest.strip_prefix(ARGS).unwrap_or(rest).trim_start_matches(' ') == "{" {
                found.push(Part::Call(name.into()));
                let mut arguments = Arguments::default();
                arguments.push('{', found);
                self.place = Place::Arguments(arguments);
                return Progress::More;
            }
            let may_go_on = is_name && (may_begin_id || ARGS.starts_with(rest) || rest.strip_suffix(' ') == Some(ARGS));
            return if may_go_on { Progress::More } else { Progress::Unexpected };
        }
        let after_a_call = format.openers().iter().copied().chain([CALL_END]).filter(|_| !self.expects_call);
        let mut markers = (format == ToolFormat::Qwen3Coder).then_some(FUNCTION).into_iter().chain(after_a_call);
        match markers.find(|marker| marker.starts_with(held.as_str())) {
            None => return Progress::Unexpected,
            Some(marker) if marker != held => {}
            Some(FUNCTION) => self.place = Place::Xml(XmlCall::default()),
            Some(CALL_END) => return Progress::Ended,
            Some(_) => (self.place, self.expects_call, self.has_marker) = (Place::Gap(String::new()), true, true),
        }
        Progress::More
    }

    pub fn finish(self, syntax: &Syntax, is_cut: bool, parts: &mut Parts) {
        match self.place {
            Place::Xml(call) if self.is_in_call => call.finish(syntax, is_cut, parts),
            Place::Gap(_) if !self.expects_call => {}
            _ => parts.push(Part::Text(self.tentative)),
        }
    }
}

fn is_id_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || ['_', '-'].contains(&character)
}
