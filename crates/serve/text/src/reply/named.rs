//! Parses a tool call whose name stands before its arguments, from the name's first character.

use super::arguments::Arguments;
use super::calls::Progress;
use super::literal::LiteralArguments;
use super::tags::TaggedArguments;
use super::{Part, Parts, SPACES, Syntax};
use crate::ToolFormat;
use crate::formats::{ArgumentForm, MAX_NAME_BYTES};

#[derive(Clone, Default)]
enum Place {
    #[default]
    Name,
    /// The string is what has come of the marker after the name, without its white space and quotes.
    AfterName(String),
    BeforeJson,
    Json(Arguments),
    Tags(TaggedArguments),
    Literal(LiteralArguments),
}

#[derive(Clone, Default)]
pub(super) struct NamedCall {
    place: Place,
    name: String,
}

/// Models vary in how they space and quote what is around a name.
fn is_loose(character: char) -> bool {
    SPACES.contains(&character) || ['"', '\''].contains(&character)
}

impl NamedCall {
    /// Without a marker before it, a call counts only if it names one of the tools.
    pub fn push(&mut self, character: char, syntax: &Syntax, has_marker: bool, found: &mut Parts) -> Progress {
        let layout = syntax.format.layout();
        let parameters = |name| syntax.tool(name).map_or(&serde_json::Value::Null, |tool| &tool.parameters);
        match &mut self.place {
            Place::Name if !layout.name_ends.contains(character) => {
                self.name.push(character);
                // The name may come with a namespace and an id.
                if self.name.len() > 2 * MAX_NAME_BYTES { Progress::Unexpected } else { Progress::More }
            }
            Place::Name if self.name.is_empty() && is_loose(character) && !layout.before_name.ends_with('=') => {
                Progress::More
            }
            Place::Name => {
                self.name = plain_name(&self.name, syntax).into();
                if !syntax.format.can_name(&self.name) || !has_marker && syntax.tool(&self.name).is_none() {
                    return Progress::Unexpected;
                }
                self.place = Place::AfterName(String::new());
                self.push(character, syntax, has_marker, found)
            }
            Place::AfterName(_) if is_loose(character) => Progress::More,
            Place::AfterName(held) => {
                let marker = layout.after_name.replace(is_loose, "");
                held.push(character);
                // Where no marker follows the name, only the start of the arguments shows that this is a call.
                let starts = match layout.arguments {
                    ArgumentForm::Tags(_) => "<{",
                    ArgumentForm::Gemma if syntax.tool(&self.name).is_some() => "{(<",
                    _ => "{(",
                };
                let has_begun = marker.is_empty() && starts.contains(character);
                if !has_begun && *held != marker {
                    return if marker.starts_with(held.as_str()) { Progress::More } else { Progress::Unexpected };
                }
                found.push(Part::Call(self.name.clone()));
                self.place = match layout.arguments {
                    ArgumentForm::Json => Place::BeforeJson,
                    ArgumentForm::Tags(tags) => {
                        let is_strict = syntax.tool(&self.name).is_some_and(|tool| tool.is_strict);
                        Place::Tags(TaggedArguments::new(layout, tags, is_strict))
                    }
                    ArgumentForm::Gemma | ArgumentForm::Python => Place::Literal(LiteralArguments::default()),
                };
                if has_begun { self.push(character, syntax, has_marker, found) } else { Progress::More }
            }
            Place::BeforeJson if SPACES.contains(&character) => Progress::More,
            Place::BeforeJson if character != '{' => {
                found.push(Part::Arguments("{}".into()));
                Progress::Unexpected
            }
            Place::BeforeJson => {
                self.place = Place::Json(Arguments::default());
                self.push(character, syntax, has_marker, found)
            }
            Place::Json(arguments) => arguments.push(character, found).into(),
            Place::Tags(arguments) => arguments.push(character, || parameters(&self.name), found),
            Place::Literal(arguments) => arguments.push(character, || parameters(&self.name), found),
        }
    }

    /// Closes the arguments of a call with which the model has ended its reply.
    pub fn finish(self, syntax: &Syntax, found: &mut Parts) {
        let parameters = syntax.tool(&self.name).map_or(&serde_json::Value::Null, |tool| &tool.parameters);
        match self.place {
            Place::Name | Place::AfterName(_) | Place::Json(_) => {}
            Place::BeforeJson => found.push(Part::Arguments("{}".into())),
            Place::Tags(arguments) => arguments.finish(parameters, found),
            Place::Literal(arguments) => arguments.finish(parameters, found),
        }
    }
}

/// Takes the namespace and the id off a name.
fn plain_name<'a>(written: &'a str, syntax: &Syntax) -> &'a str {
    let layout = syntax.format.layout();
    // Gemma may write only the colon of its `call:`.
    let only_colon = || written.strip_prefix(':').filter(|_| layout.namespace.ends_with(':'));
    let name = written.strip_prefix(layout.namespace).or_else(only_colon).unwrap_or(written);
    let without_id = layout.id.and_then(|id| name.rsplit_once(id.marker)).filter(|(_, id)| id.parse::<u64>().is_ok());
    let name = without_id.map_or(name, |(name, _)| name);
    match name.split_once('.') {
        // Muse's template offers a tool `f` as `f.*`, so the model may make up a suffix.
        Some((tool, _)) if syntax.format == ToolFormat::Atem && syntax.tool(name).is_none() => {
            syntax.tool(tool).map_or(name, |_| tool)
        }
        _ => name,
    }
}
