//! Carries a conversation's pictures through its fitting, and hands them to the chat template.
//!
//! The fitting moves text between messages. So while it runs, a picture is a *stand-in* in the text: its *marker*,
//! such as `<image>`, and one character that holds its number. A caller cannot write one, since a marker is masked.

use serde_json::{Value, json};

use super::ContentFormat;
use super::probe::{MessageForm, Prober, ROLES, role_index};

/// The number of a stand-in counts from this character, where a plane for private use begins.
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
    /// Whether the template shows a picture in its place, for each of [`ROLES`].
    is_shown: [bool; ROLES.len()],
}

impl PictureForm {
    pub fn probe(prober: &Prober, marker: &str) -> Self {
        let whole = if QWEN_PICTURE.contains(marker) { QWEN_PICTURE } else { marker };
        let shown = prober.pictures().map(|text| text.filter(|text| text.matches(marker).count() == 1));
        Self {
            marker: marker.into(),
            whole: shown[0].as_deref().unwrap_or(whole).into(),
            is_shown: shown.map(|text| text.is_some()),
        }
    }

    /// Turns each picture into a part of text that holds its stand-in.
    pub fn write_stand_ins(&self, messages: &mut [Value]) {
        let parts = messages.iter_mut().filter_map(|message| message.get_mut("content")?.as_array_mut()).flatten();
        for (part, number) in parts.filter(|part| is_picture(part)).zip((FIRST_NUMBER..).map_while(char::from_u32)) {
            *part = json!({"type": "text", "text": format!("{}{number}", self.marker)});
        }
    }

    /// Replaces the stand-ins in messages that have their final form, and returns their numbers in order. Where the
    /// template would refuse or drop a picture, it goes into the text, so that it keeps its place in the conversation.
    pub fn restore(&self, messages: &mut [Value], form: &MessageForm, format: Option<ContentFormat>) -> Vec<usize> {
        let mut order = Vec::new();
        for message in messages {
            let reads_parts =
                matches!(format.unwrap_or(form.of(message)), ContentFormat::Parts | ContentFormat::Either);
            let is_shown = reads_parts && self.is_shown[role_index(message)];
            let content = &mut message["content"];
            let mut restore = |text: &Value| Some(self.cut(text.as_str()?, &mut order)).filter(|texts| texts.len() > 1);
            if let Value::Array(parts) = content {
                let restore_part = |mut part: Value| match restore(&part["text"]) {
                    Some(texts) if is_shown => with_pictures_between(texts),
                    Some(texts) => {
                        part["text"] = texts.join(&self.whole).into();
                        vec![part]
                    }
                    None => vec![part],
                };
                *parts = parts.drain(..).flat_map(restore_part).collect();
            } else if let Some(texts) = restore(content) {
                *content = if is_shown { with_pictures_between(texts).into() } else { texts.join(&self.whole).into() };
            }
        }
        order
    }

    /// Returns the texts around the stand-ins in `text`, and adds their numbers to `order`.
    fn cut(&self, text: &str, order: &mut Vec<usize>) -> Vec<String> {
        let mut pieces = text.split(&self.marker);
        let mut texts = Vec::from_iter(pieces.next().map(String::from));
        for piece in pieces {
            let mut characters = piece.chars();
            if let Some(number) = characters.next().and_then(|number| u32::from(number).checked_sub(FIRST_NUMBER)) {
                order.push(number as usize);
                texts.push(characters.collect());
            } else if let Some(last) = texts.last_mut() {
                last.extend([&self.marker, piece]);
            }
        }
        texts
    }
}

fn with_pictures_between(texts: Vec<String>) -> Vec<Value> {
    let parts = texts.into_iter().flat_map(|text| [picture_part(), json!({"type": "text", "text": text})]);
    parts.skip(1).filter(|part| part["text"] != "").collect()
}
