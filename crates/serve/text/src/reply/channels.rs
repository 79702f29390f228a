//! Parses a reply that is a series of messages, where each one's header says if it is reasoning, text or a call.

use super::arguments::Arguments;
use super::calls::Calls;
use super::scan::{Scanned, Seeker};
use super::{Part, Parts, SPACES, Syntax};
use crate::formats::MAX_NAME_BYTES;
use crate::messages::{CHANNEL, CONSTRAIN, FUNCTIONS, MESSAGE, Protocol, START, TO, recipient};
use crate::{Stops, Thought, ToolFormat};

/// A longer header is taken for a body whose `<|message|>` the model has left out.
const MAX_HEADER_BYTES: usize = 2 * MAX_NAME_BYTES;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Body {
    Thought,
    Text,
}

#[derive(Clone)]
enum Place {
    /// The string is the header so far, with its markers.
    Header(String),
    Body(Body),
    BeforeArguments,
    Arguments(Arguments),
    /// The parser is in a message to a tool, whose text is dropped.
    BesideCalls,
    /// Muse has its calls in tags, which name the tool again.
    Calls(Box<Calls>),
}

#[derive(Clone)]
pub(super) struct Channels {
    protocol: &'static Protocol,
    /// The markers of the protocol, and then those at which calls in tags begin.
    markers: Vec<&'static str>,
    place: Place,
    seeker: Seeker,
    /// For each kind of `Body`, the text that separates its next piece from an earlier message, or `None` if it had
    /// none.
    gaps: [Option<&'static str>; 2],
    /// Whether any marker has been seen. From then on, white space between messages is dropped.
    has_met_marker: bool,
}

impl Channels {
    pub fn new(protocol: &'static Protocol, syntax: &Syntax) -> Self {
        let openers = if syntax.format == ToolFormat::Atem { syntax.openers() } else { Vec::new() };
        let markers = [protocol.markers, &openers].concat();
        let place = match syntax.thought {
            Thought::Possible(_) | Thought::None => Place::Header(String::new()),
            Thought::Open(_) => Place::Body(Body::Thought),
            Thought::Answering => Place::Body(Body::Text),
        };
        Self { protocol, markers, place, seeker: Seeker::default(), gaps: [None; 2], has_met_marker: false }
    }

    pub fn is_thinking(&self) -> bool {
        matches!(self.place, Place::Body(Body::Thought))
    }

    pub fn is_in_header(&self) -> bool {
        matches!(self.place, Place::Header(_))
    }

    pub fn is_inside_call(&self) -> bool {
        match &self.place {
            Place::Calls(calls) => !calls.is_between_calls(),
            place => matches!(place, Place::BeforeArguments | Place::Arguments(_)),
        }
    }

    /// Whether the token that comes next is a marker or in a header, while none of the `stops` names a marker.
    pub fn hides_from(&self, stops: &Stops, token: &[u8]) -> bool {
        let is_in_header = matches!(&self.place, Place::Header(header) if self.last_marker_end(header).is_some());
        (is_in_header || self.protocol.is_marker(token))
            && !stops.strings.iter().any(|stop| self.last_marker_end(stop).is_some())
    }

    fn last_marker_end(&self, text: &str) -> Option<usize> {
        self.protocol.markers.iter().filter_map(|marker| Some(text.rfind(marker)? + marker.len())).max()
    }

    fn body(&self, header: &str, syntax: &Syntax) -> Body {
        if self.protocol.is_thought(header) && syntax.thought != Thought::None { Body::Thought } else { Body::Text }
    }

    pub fn push(&mut self, character: char, syntax: &Syntax, count: &mut usize, parts: &mut Parts) {
        match &mut self.place {
            Place::BeforeArguments if SPACES.contains(&character) => return,
            Place::BeforeArguments if character == '<' => {
                parts.push(Part::Arguments("{}".into()));
                self.place = Place::BesideCalls;
            }
            Place::BeforeArguments => {
                self.place = Place::Arguments(Arguments::default());
                return self.push(character, syntax, count, parts);
            }
            // Markers are not sought here, since a JSON string may quote one.
            Place::Arguments(arguments) => match arguments.push(character, parts) {
                Some(Scanned::Inside) => return,
                Some(Scanned::Last | Scanned::Past) | None => self.place = Place::BesideCalls,
            },
            Place::Calls(calls) => {
                if let Some(unread) = calls.push(character, syntax, count, parts) {
                    self.place = Place::BesideCalls;
                    unread.chars().for_each(|character| self.push(character, syntax, count, parts));
                }
                return;
            }
            Place::Header(_) | Place::Body(_) | Place::BesideCalls => {}
        }
        let markers = if let Place::BesideCalls = self.place { &self.markers } else { self.protocol.markers };
        let (text, marker) = self.seeker.push(character, markers, &[]);
        self.write(&text, syntax, parts);
        self.has_met_marker |= marker.is_some();
        match (&mut self.place, marker.as_deref()) {
            (_, None) => {}
            (Place::Header(header), Some(MESSAGE)) => {
                let header = std::mem::take(header);
                self.place = match called(&header, syntax) {
                    Some(_) if syntax.format == ToolFormat::Atem => Place::BesideCalls,
                    Some(name) => {
                        parts.push(Part::Call(name.into()));
                        *count += 1;
                        Place::BeforeArguments
                    }
                    None => Place::Body(self.body(&header, syntax)),
                };
            }
            (Place::Header(header), Some(marker @ (CHANNEL | CONSTRAIN))) => *header += marker,
            (_, Some(MESSAGE | CONSTRAIN)) => {}
            (_, Some(marker)) if !self.protocol.markers.contains(&marker) => {
                let (calls, unread) = Calls::after(marker, syntax.format.layout());
                self.place = Place::Calls(Box::new(calls));
                unread.chars().for_each(|character| self.push(character, syntax, count, parts));
            }
            (_, Some(marker)) => {
                self.give_up_header(syntax, parts);
                self.gaps = self.gaps.map(|gap| gap.and(Some("\n")));
                self.place = Place::Header(if [START, CHANNEL].contains(&marker) { marker } else { "" }.into());
            }
        }
    }

    fn write(&mut self, text: &str, syntax: &Syntax, parts: &mut Parts) {
        match &mut self.place {
            _ if text.is_empty() => {}
            Place::Header(header) => {
                *header += text;
                let start = header.trim_start();
                let has_marker = self.protocol.markers.iter().any(|marker| start.contains(marker));
                let may_be_header = TO.starts_with(start) || start.starts_with(TO) || has_marker;
                if !may_be_header || header.len() > MAX_HEADER_BYTES {
                    self.give_up_header(syntax, parts);
                }
            }
            &mut Place::Body(body) => {
                let text = [self.gaps[body as usize].replace("").unwrap_or_default(), text].concat();
                parts.push(if body == Body::Thought { Part::Reasoning(text) } else { Part::Text(text) });
            }
            Place::BeforeArguments | Place::Arguments(_) | Place::BesideCalls | Place::Calls(_) => {}
        }
    }

    /// Turns a header that has not led to a body into text, apart from the words that headers are made of.
    fn give_up_header(&mut self, syntax: &Syntax, parts: &mut Parts) {
        let Place::Header(header) = &mut self.place else { return };
        let header = std::mem::take(header);
        let text = match self.last_marker_end(&header) {
            None if self.has_met_marker && header.trim().is_empty() => "",
            None => &header,
            Some(_) if recipient(&header).is_some() => "",
            Some(end) => {
                let (rest, words) = (&header[end..], ["assistant", "analysis", "commentary", "final", "json"]);
                words.iter().find_map(|word| rest.strip_prefix(word)).unwrap_or(rest).trim_start()
            }
        };
        self.place = Place::Body(self.body(&header, syntax));
        self.write(text, syntax, parts);
    }

    pub fn finish(mut self, syntax: &Syntax, is_cut: bool, parts: &mut Parts) {
        match self.place {
            Place::Header(_) | Place::BeforeArguments if is_cut => {}
            Place::BeforeArguments => parts.push(Part::Arguments("{}".into())),
            Place::Calls(calls) => calls.finish(syntax, is_cut, parts),
            _ => {
                let held = std::mem::take(&mut self.seeker).into_held();
                self.write(&held, syntax, parts);
                self.give_up_header(syntax, parts);
            }
        }
    }
}

/// Returns the tool that a message calls, on any channel. A message to gpt-oss's own `python` is no call.
fn called<'a>(header: &'a str, syntax: &Syntax) -> Option<&'a str> {
    let recipient = recipient(header).filter(|_| !syntax.tools.is_empty())?;
    let is_known = syntax.format == ToolFormat::Atem || syntax.tool(recipient).is_some();
    let name = recipient.strip_prefix(FUNCTIONS).or(is_known.then_some(recipient));
    name.filter(|name| syntax.format.can_name(name))
}
