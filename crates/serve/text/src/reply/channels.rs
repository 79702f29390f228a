//! Parses a reply in gpt-oss's harmony format, where each message's header says if it is reasoning, text or a call.

use super::arguments::Arguments;
use super::scan::{Scanned, Seeker};
use super::{Part, Parts, SPACES, Syntax};
use crate::Thought;
use crate::formats::MAX_NAME_BYTES;
use crate::harmony::{self, CHANNEL, CONSTRAIN, FUNCTIONS, MARKERS, MESSAGE, START, TO};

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
    AfterArguments,
}

#[derive(Clone)]
pub(super) struct Channels {
    place: Place,
    seeker: Seeker,
    /// For each kind of `Body`, the text that separates its next piece from an earlier message, or `None` if it had
    /// none.
    gaps: [Option<&'static str>; 2],
    /// Whether any marker has been seen. From then on, white space between messages is dropped.
    has_met_marker: bool,
}

impl Channels {
    pub fn new(thought: Thought) -> Self {
        let place = match thought {
            Thought::Possible(_) | Thought::None => Place::Header(String::new()),
            Thought::Open(_) => Place::Body(Body::Thought),
            Thought::Answering => Place::Body(Body::Text),
        };
        Self { place, seeker: Seeker::default(), gaps: [None; 2], has_met_marker: false }
    }

    pub fn is_thinking(&self) -> bool {
        matches!(self.place, Place::Body(Body::Thought))
    }

    pub fn is_in_header(&self) -> bool {
        matches!(self.place, Place::Header(_))
    }

    pub fn is_inside_call(&self) -> bool {
        matches!(self.place, Place::BeforeArguments | Place::Arguments(_))
    }

    /// Whether the token that comes next is a marker or in a header.
    pub fn is_frame(&self, token: &[u8]) -> bool {
        MARKERS.iter().any(|marker| marker.as_bytes() == token)
            || matches!(&self.place, Place::Header(header) if last_marker_end(header).is_some())
    }

    pub fn push(&mut self, character: char, syntax: &Syntax, count: &mut usize, parts: &mut Parts) {
        match &mut self.place {
            Place::BeforeArguments if SPACES.contains(&character) => return,
            Place::BeforeArguments if character == '<' => {
                parts.push(Part::Arguments("{}".into()));
                self.place = Place::AfterArguments;
            }
            Place::BeforeArguments => {
                self.place = Place::Arguments(Arguments::default());
                return self.push(character, syntax, count, parts);
            }
            // Markers are not sought here, since a JSON string may quote one.
            Place::Arguments(arguments) => match arguments.push(character, parts) {
                Some(Scanned::Inside) => return,
                Some(Scanned::Last | Scanned::Past) | None => self.place = Place::AfterArguments,
            },
            Place::Header(_) | Place::Body(_) | Place::AfterArguments => {}
        }
        let (text, marker) = self.seeker.push(character, &MARKERS, &[]);
        self.write(&text, syntax, parts);
        self.has_met_marker |= marker.is_some();
        match (&mut self.place, marker.as_deref()) {
            (_, None) => {}
            (Place::Header(header), Some(MESSAGE)) => {
                self.place = match called(header, syntax) {
                    Some(name) => {
                        parts.push(Part::Call(name.into()));
                        *count += 1;
                        Place::BeforeArguments
                    }
                    None => Place::Body(body(header, syntax)),
                };
            }
            (Place::Header(header), Some(marker @ (CHANNEL | CONSTRAIN))) => *header += marker,
            (_, Some(MESSAGE | CONSTRAIN)) => {}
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
                let may_be_header = TO.starts_with(start) || start.starts_with(TO) || last_marker_end(start).is_some();
                if !may_be_header || header.len() > MAX_HEADER_BYTES {
                    self.give_up_header(syntax, parts);
                }
            }
            &mut Place::Body(body) => {
                let text = [self.gaps[body as usize].replace("").unwrap_or_default(), text].concat();
                parts.push(if body == Body::Thought { Part::Reasoning(text) } else { Part::Text(text) });
            }
            Place::BeforeArguments | Place::Arguments(_) | Place::AfterArguments => {}
        }
    }

    /// Turns a header that has not led to a body into text, apart from the words that headers are made of.
    fn give_up_header(&mut self, syntax: &Syntax, parts: &mut Parts) {
        let Place::Header(header) = &mut self.place else { return };
        let header = std::mem::take(header);
        let text = match last_marker_end(&header) {
            None if self.has_met_marker && header.trim().is_empty() => "",
            None => &header,
            Some(_) if harmony::recipient(&header).is_some() => "",
            Some(end) => {
                let (rest, words) = (&header[end..], ["assistant", "analysis", "commentary", "final", "json"]);
                words.iter().find_map(|word| rest.strip_prefix(word)).unwrap_or(rest).trim_start()
            }
        };
        self.place = Place::Body(body(&header, syntax));
        self.write(text, syntax, parts);
    }

    pub fn finish(mut self, syntax: &Syntax, is_cut: bool, parts: &mut Parts) {
        match self.place {
            Place::Header(_) | Place::BeforeArguments if is_cut => {}
            Place::BeforeArguments => parts.push(Part::Arguments("{}".into())),
            _ => {
                let held = std::mem::take(&mut self.seeker).into_held();
                self.write(&held, syntax, parts);
                self.give_up_header(syntax, parts);
            }
        }
    }
}

fn last_marker_end(header: &str) -> Option<usize> {
    MARKERS.iter().filter_map(|marker| Some(header.rfind(marker)? + marker.len())).max()
}

/// Returns the tool that a message calls, on any channel. A message to anything else, such as `python`, is no call.
fn called<'a>(header: &'a str, syntax: &Syntax) -> Option<&'a str> {
    let recipient = harmony::recipient(header).filter(|_| !syntax.tools.is_empty())?;
    let name = recipient.strip_prefix(FUNCTIONS).or(syntax.tool(recipient).and(Some(recipient)));
    name.filter(|name| syntax.format.can_name(name))
}

fn body(header: &str, syntax: &Syntax) -> Body {
    if harmony::is_analysis(header) && syntax.thought != Thought::None { Body::Thought } else { Body::Text }
}
