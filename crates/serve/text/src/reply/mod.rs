//! Splits a reply into its reasoning, its text and its tool calls, as the model writes it.
//!
//! Every parser here takes one character at a time, so a streamed reply cannot differ from a whole one.

mod arguments;
mod budget;
mod calls;
mod channels;
mod json;
mod literal;
mod named;
mod quoted;
mod scan;
mod syntax;
mod tags;

use std::sync::Arc;

pub use budget::ThinkingBudget;
use calls::Calls;
use channels::Channels;
use scan::Seeker;
pub use syntax::Syntax;

use crate::{Stops, Thought, ToolFormat};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    Reasoning(String),
    Text(String),
    /// This part begins a call of the tool with this name.
    Call(String),
    /// This part continues the JSON arguments of the latest call.
    Arguments(String),
}

/// A list of parts in which no text is empty, and neighbours of one kind are joined.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Parts(pub Vec<Part>);

impl Parts {
    pub fn push(&mut self, part: Part) {
        use Part::*;
        match (self.0.last_mut(), part) {
            (_, Reasoning(more) | Text(more) | Arguments(more)) if more.is_empty() => {}
            (Some(Reasoning(text)), Reasoning(more))
            | (Some(Text(text)), Text(more))
            | (Some(Arguments(text)), Arguments(more)) => *text += &more,
            (_, part) => self.0.push(part),
        }
    }

    pub fn append(&mut self, other: Self) {
        other.0.into_iter().for_each(|part| self.push(part));
    }

    pub fn text(&self) -> String {
        self.0.iter().map(|part| if let Part::Text(text) = part { text.as_str() } else { "" }).collect()
    }

    pub fn reasoning(&self) -> String {
        self.0.iter().map(|part| if let Part::Reasoning(text) = part { text.as_str() } else { "" }).collect()
    }
}

#[derive(Clone)]
enum State {
    /// The reply has just begun. The string is its text so far, which may still open a thought.
    Opening(String),
    Thought(Seeker),
    /// The answer is about to begin, perhaps with a call that has no marker. The string is the white space so far.
    Start(String),
    Text(Seeker),
    Calls(Box<Calls>),
    /// A reply that is a series of messages stays in this state, and `Channels` does all the parsing.
    Channels(Box<Channels>),
    /// The last call that is allowed has ended.
    Done,
}

/// The incremental parser of one choice's reply.
#[derive(Clone)]
pub struct ReplyParser {
    syntax: Arc<Syntax>,
    markers_in_text: Vec<&'static str>,
    call_in_thought: Option<String>,
    state: State,
    /// Characters to drop for as long as they follow the marker that has just ended.
    padding: &'static [char],
    calls: usize,
    /// The text of the calls with which the thought ends so far. A model may call without closing its thought, but also
    /// quotes calls in it. So they count only if the reply ends with them, and are held back until that is known.
    calls_in_thought: String,
}

const LINE_BREAKS: &[char] = &['\n', '\r'];
const SPACES: &[char] = &['\n', '\r', ' ', '\t'];
/// At most this many bytes of white space are held back to see whether a marker follows.
const MAX_PADDING: usize = 64;

impl ReplyParser {
    pub fn new(syntax: Arc<Syntax>) -> Self {
        let (state, padding) = match (syntax.format.protocol(), syntax.thought) {
            (Some(protocol), _) => (State::Channels(Box::new(Channels::new(protocol, &syntax))), &[][..]),
            (None, Thought::Possible(_)) => (State::Opening(String::new()), &[][..]),
            (None, Thought::Open(_)) => (State::Thought(Seeker::default()), LINE_BREAKS),
            (None, Thought::Answering | Thought::None) => (State::Start(String::new()), &[][..]),
        };
        let (markers_in_text, call_in_thought) = (syntax.markers_in_text(), syntax.call_in_thought());
        Self { syntax, markers_in_text, call_in_thought, state, padding, calls: 0, calls_in_thought: String::new() }
    }

    pub fn is_thinking(&self) -> bool {
        match &self.state {
            State::Channels(channels) => channels.is_thinking(),
            state => matches!(state, State::Thought(_)),
        }
    }

    pub fn has_calls(&self) -> bool {
        self.calls > 0
    }

    pub fn is_inside_call(&self) -> bool {
        match &self.state {
            State::Calls(calls) => !calls.is_between_calls(),
            State::Channels(channels) => channels.is_inside_call(),
            // A call in a thought is only a quotation until the model itself ends the reply with it.
            State::Thought(_) => !self.calls_in_thought.is_empty(),
            _ => false,
        }
    }

    /// Whether the next token is to be kept from `stops`: it only frames a message, and no stop names a marker.
    pub fn hides_from(&self, stops: &Stops, token: &[u8]) -> bool {
        matches!(&self.state, State::Channels(channels) if channels.hides_from(stops, token))
    }

    /// Whether all further text would be dropped.
    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    pub fn push(&mut self, text: &str, parts: &mut Parts) {
        for (index, character) in text.char_indices() {
            if self.padding.contains(&character) {
                continue;
            }
            self.padding = &[];
            if matches!(self.state, State::Start(_) | State::Text(_)) && self.markers_in_text.is_empty() {
                return parts.push(Part::Text(text[index..].into()));
            }
            self.take(character, parts);
        }
    }

    /// Ends the reply, and emits what was held back. If it `is_cut` short, its last call is left unclosed.
    pub fn finish(&mut self, is_cut: bool, parts: &mut Parts) {
        match std::mem::replace(&mut self.state, State::Done) {
            State::Opening(text) | State::Start(text) => parts.push(Part::Text(text)),
            State::Thought(seeker) => {
                let text = std::mem::take(&mut self.calls_in_thought) + &seeker.into_held();
                if is_cut || !text.trim_end().ends_with(self.syntax.format.layout().closer) {
                    return parts.push(Part::Reasoning(text));
                }
                self.restart(State::Text(Seeker::default()), &text, parts);
                self.finish(is_cut, parts);
            }
            State::Text(seeker) => parts.push(Part::Text(seeker.into_held())),
            State::Calls(calls) => calls.finish(&self.syntax, is_cut, parts),
            State::Channels(channels) => channels.finish(&self.syntax, is_cut, parts),
            State::Done => {}
        }
    }

    fn take(&mut self, character: char, parts: &mut Parts) {
        let (format, thought) = (self.syntax.format, self.syntax.thought.format());
        match &mut self.state {
            State::Opening(text) => {
                text.push(character);
                let open = thought.map_or("", |format| format.open);
                if text.trim_start() == open {
                    (self.state, self.padding) = (State::Thought(Seeker::default()), LINE_BREAKS);
                } else if !open.starts_with(text.trim_start()) || text.len() > MAX_PADDING {
                    let text = std::mem::take(text);
                    self.restart(State::Start(String::new()), &text, parts);
                }
            }
            State::Thought(seeker) => {
                let markers = Vec::from_iter(
                    thought.map(|format| format.close).into_iter().chain(self.call_in_thought.as_deref()),
                );
                let (text, found) = seeker.push(character, &markers, LINE_BREAKS);
                self.think(&text, found, parts);
            }
            State::Start(text) if SPACES.contains(&character) && text.len() < MAX_PADDING => text.push(character),
            State::Start(text) => {
                let mut text = std::mem::take(text);
                let is_bare_list = character == '[' && format == ToolFormat::Granite && self.syntax.may_lack_marker();
                if is_bare_list || Some(character) == format.layout().bare_start && !self.syntax.tools.is_empty() {
                    self.state = State::Calls(Box::new(Calls::new(text, false)));
                    self.take(character, parts);
                } else {
                    text.push(character);
                    self.restart(State::Text(Seeker::default()), &text, parts);
                }
            }
            State::Text(seeker) => {
                let (text, found) = seeker.push(character, &self.markers_in_text, SPACES);
                parts.push(Part::Text(text));
                let Some(found) = found else { return };
                let (space, marker) = found.split_at(found.len() - found.trim_start().len());
                if let Some(thought) = thought.filter(|thought| [thought.open, thought.close].contains(&marker)) {
                    parts.push(Part::Text(space.into()));
                    if marker == thought.open {
                        (self.state, self.padding) = (State::Thought(Seeker::default()), LINE_BREAKS);
                    }
                } else {
                    let (calls, unread) = Calls::after(&found, format.layout());
                    self.restart(State::Calls(Box::new(calls)), unread, parts);
                }
            }
            State::Calls(calls) => {
                let unread = calls.push(character, &self.syntax, &mut self.calls, parts);
                if calls.is_between_calls() && self.calls >= self.syntax.max_calls {
                    self.state = State::Done;
                } else if let Some(unread) = unread {
                    self.padding = if calls.has_ended_on_a_call() { SPACES } else { &[] };
                    self.restart(State::Text(Seeker::default()), &unread, parts);
                }
            }
            State::Channels(channels) => {
                channels.push(character, &self.syntax, &mut self.calls, parts);
                if !channels.is_inside_call() && self.calls >= self.syntax.max_calls {
                    self.state = State::Done;
                }
            }
            State::Done => {}
        }
    }

    /// Takes more `text` of a thought, and the marker after it, which either begins a call or closes the thought.
    fn think(&mut self, text: &str, marker: Option<String>, parts: &mut Parts) {
        let held = &mut self.calls_in_thought;
        let is_past_calls = held.is_empty() || held.ends_with(self.syntax.format.layout().closer) && !text.is_empty();
        let is_closed = marker
            .as_ref()
            .zip(self.syntax.thought.format())
            .is_some_and(|(marker, format)| marker.ends_with(format.close));
        *held += text;
        if is_past_calls || is_closed {
            parts.push(Part::Reasoning(std::mem::take(held)));
        }
        if is_closed {
            (self.state, self.padding) = (State::Start(String::new()), LINE_BREAKS);
        } else {
            held.extend(marker);
        }
    }

    fn restart(&mut self, state: State, unread: &str, parts: &mut Parts) {
        self.state = state;
        self.push(unread, parts);
    }
}
