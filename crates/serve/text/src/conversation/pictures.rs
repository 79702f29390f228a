//! Carries a conversation's pictures through its fitting, and hands them to the chat template.
//!
//! The fitting moves text between messages. So while it runs, a picture is a *stand-in* in the text: its *marker*,
//! such as `<image>`, and then its number. A caller cannot write one, since a marker is masked.

use serde_json::{Value, json};

use super::ContentFormat;
use super::probe::{MessageForm, Prober, ROLES, role_index};

/// The number of a stand-in is this noncharacter, and then one that counts from the start of a plane for private use.
const NUMBER_SIGN: char = '\u{fdd5}';
const FIRST_NUMBER: u32 = 0xf0000;
/// Only Qwen's processors leave the tokens around a picture to the template. This serves one that shows no pictures.
const QWEN_PICTURE: &str = "<|vision_start|><|image_pad|><|vision_end|>";

/// Returns the part of a message's content that stands for a picture, as Transformers gives it to templates.
pub fn picture_part() -> Value {
    json!({"type": "image"})
}

pub(super) fn is_picture(part: &Value) -> bool {
    part["type"] == "image" && part.as_object().is_some_and(|fields| fields.len() == 1)
}

/// How a template writes pictures.
pub(super) struct PictureForm {
    /// The template writes this token once for each picture, and the model's processor replaces it.
    pub marker: String,
    /// This is all that the template writes for a picture, such as the marker between two other tokens.
    whole: String,
    /// Whether the template shows a picture, for each of [`ROLES`].
    is_shown: [bool; ROLES.len()],
}

impl PictureForm {
    pub fn probe(prober: &Prober, marker: &str) -> Self {
        let texts = ["probefirst", "probesecond"];
        let shown = prober.pictures(texts).map(|text| text.filter(|text| text.matches(marker).count() == 1));
        let between = shown[0].as_ref().and_then(|text| Some(text.split_once(texts[0])?.1.split_once(texts[1])?.0));
        let default = if QWEN_PICTURE.contains(marker) { QWEN_PICTURE } else { marker };
        Self {
            marker: marker.into(),
            whole: between.filter(|text| text.contains(marker)).unwrap_or(default).into(),
            is_shown: shown.each_ref().map(Option::is_some),
        }
    }

    /// Turns each picture into a part of text that holds its stand-in.
    pub fn write_stand_ins(&self, messages: &mut [Value]) {
        let parts = messages.iter_mut().filter_map(|message| message.get_mut("content")?.as_array_mut()).flatten();
        for (part, number) in parts.filter(|part| is_picture(part)).zip((FIRST_NUMBER..).map_while(char::from_u32)) {
            let stand_in = format!("{}{NUMBER_SIGN}{number}", self.marker);
            *part = json!({"type": "text", "text": self.whole.replace(&self.marker, &stand_in)});
        }
    }

    /// Turns stand-ins back into parts, in messages that have their final form, and returns their numbers in order.
    /// Where the template would refuse or drop a picture, it stays in the text, and so keeps its place.
    pub fn restore(&self, messages: &mut [Value], form: &MessageForm, format: Option<ContentFormat>) -> Vec<usize> {
        let mut numbers = Vec::new();
        for message in messages {
            let reads_parts =
                matches!(format.unwrap_or(form.of(message)), ContentFormat::Parts | ContentFormat::Either);
            if !reads_parts || !self.is_shown[role_index(message)] {
                continue;
            }
            let content = &mut message["content"];
            if let Value::Array(parts) = content {
                let restore = |part: Value| self.parts(&part["text"], &mut numbers).unwrap_or_else(|| vec![part]);
                *parts = parts.drain(..).flat_map(restore).collect();
            } else if let Some(parts) = self.parts(content, &mut numbers) {
                *content = parts.into();
            }
        }
        numbers
    }

    /// Returns the parts that a text stands for, if it has stand-ins, and adds their `numbers`.
    fn parts(&self, text: &Value, numbers: &mut Vec<usize>) -> Option<Vec<Value>> {
        let (before, after) = self.whole.split_once(&self.marker)?;
        let start = format!("{before}{}{NUMBER_SIGN}", self.marker);
        let mut pieces = text.as_str().filter(|text| text.contains(&start))?.split(&start);
        let text_part = |text: &str| (!text.is_empty()).then(|| json!({"type": "text", "text": text}));
        let mut parts = Vec::from_iter(pieces.next().and_then(text_part));
        for piece in pieces {
            let (number, rest) = split_number(piece)?;
            numbers.push(number);
            parts.push(picture_part());
            parts.extend(text_part(rest.strip_prefix(after).unwrap_or(rest)));
        }
        Some(parts)
    }

    /// Takes the numbers out of a rendered text, and returns one for each marker in it. A template may have moved the
    /// pictures that were text. Those that were parts have the numbers `of_parts`.
    pub fn take_numbers(&self, text: &mut String, of_parts: Vec<usize>) -> Vec<usize> {
        let mut of_parts = of_parts.into_iter();
        let mut numbers = Vec::new();
        let rendered = std::mem::take(text);
        let mut pieces = rendered.split(&self.marker);
        text.extend(pieces.next());
        for piece in pieces {
            let own = piece.strip_prefix(NUMBER_SIGN).and_then(split_number);
            numbers.extend(own.map(|(number, _)| number).or_else(|| of_parts.next()));
            text.extend([self.marker.as_str(), own.map_or(piece, |(_, rest)| rest)]);
        }
        numbers
    }
}

fn split_number(text: &str) -> Option<(usize, &str)> {
    let mut characters = text.chars();
    Some((u32::from(characters.next()?).checked_sub(FIRST_NUMBER)? as usize, characters.as_str()))
}
