//! Parses a run of tool calls. It reads the punctuation between them, and hands each call to `json` or `named`.

use super::arguments::Arguments;
use super::json::JsonCall;
use super::named::NamedCall;
use super::scan::Scanned;
use super::{Part, Parts, SPACES, Syntax};
use crate::formats::{ARGS, CALL_ID, Head, Layout, MAX_NAME_BYTES};

/// The effect of one character on the call that is being parsed.
pub(super) enum Progress {
    More,
    Ended,
    /// The character does not belong to the call.
    Unexpected,
}

impl From<Option<Scanned>> for Progress {
    fn from(in_arguments: Option<Scanned>) -> Self {
        match in_arguments {
            Some(Scanned::Inside) => Self::More,
            Some(Scanned::Last) | None => Self::Ended,
            Some(Scanned::Past) => Self::Unexpected,
        }
    }
}

#[derive(Clone)]
enum Place {
    /// The parser is between calls. The string is the start of a marker, or of a name in Mistral's newer format.
    Gap(String),
    Json(JsonCall),
    Named(Box<NamedCall>),
    /// The parser is in the arguments of a call in Mistral's newer format.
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

    /// Begins a run at the marker that ends `found`. If that is a call's start, it is returned to be read.
    pub fn after(found: &str, layout: &Layout) -> (Self, &'static str) {
        let unread = layout.call_start().filter(|marker| found.ends_with(marker)).unwrap_or_default();
        (Self::new(found[..found.len() - unread.len()].into(), unread.is_empty()), unread)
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
        if self.begins_name(character, syntax.format.layout()) {
            self.place = Place::Named(Box::default());
        }
        let progress = match &mut self.place {
            Place::Gap(_) => self.push_in_gap(character, syntax.format.layout(), &mut found),
            Place::Json(call) => call.push(character, syntax, self.has_marker, &mut found),
            Place::Named(call) => call.push(character, syntax, self.has_marker, &mut found),
            Place::Arguments(arguments) => arguments.push(character, &mut found).into(),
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

    /// Whether a call begins with this character, in a format that has no marker between the opener and a name.
    fn begins_name(&self, character: char, layout: &Layout) -> bool {
        matches!(&self.place, Place::Gap(held) if held.is_empty())
            && !layout.name_ends.contains(character)
            && (self.expects_call || layout.gap == ", " && self.tentative.trim_end().ends_with(','))
            && layout.head == Head::BeforeArguments
            && layout.call_start().is_none()
    }

    fn end(&mut self, unread: &str) -> Option<String> {
        self.has_ended_on_a_call = true;
        Some(unread.into())
    }

    fn push_in_gap(&mut self, character: char, layout: &Layout, found: &mut Parts) -> Progress {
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
        if self.expects_call && layout.head == Head::Mistral {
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
        let after_a_call = layout.openers.iter().chain(layout.skipped).chain([&layout.closer]).copied();
        let mut markers = layout.call_start().into_iter().chain(after_a_call.filter(|_| !self.expects_call));
        match markers.find(|marker| marker.starts_with(held.as_str())) {
            None => return Progress::Unexpected,
            Some(marker) if marker != held => {}
            marker if marker == layout.call_start() => self.place = Place::Named(Box::default()),
            Some(marker) if marker == layout.closer => return Progress::Ended,
            Some(marker) if layout.skipped.contains(&marker) => held.clear(),
            Some(_) => (self.place, self.expects_call, self.has_marker) = (Place::Gap(String::new()), true, true),
        }
        Progress::More
    }

    pub fn finish(self, syntax: &Syntax, is_cut: bool, parts: &mut Parts) {
        match self.place {
            Place::Named(call) if self.is_in_call && !is_cut => call.finish(syntax, parts),
            Place::Gap(_) if !self.expects_call => {}
            _ => parts.push(Part::Text(self.tentative)),
        }
    }
}

fn is_id_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || ['_', '-'].contains(&character)
}
