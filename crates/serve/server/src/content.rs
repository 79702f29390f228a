//! Reads the parts of a message's content, as any of the APIs writes them. Each is a text or a picture.

use flowrig_text::picture_part;
use serde_json::{Value, json};

/// As in vLLM, a part without a `type` may be known by one of these fields.
const TYPED_BY_FIELD: [&str; 8] =
    ["image_url", "image_pil", "image_embeds", "audio_url", "input_audio", "audio_embeds", "video_url", "video_embeds"];

/// Gathers texts and pictures into one message's content. Texts that follow each other are joined by line breaks.
#[derive(Default)]
pub(crate) struct Content(Vec<Value>);

impl Content {
    /// Reads a string or a list of parts.
    pub fn of(content: Value) -> Result<Self, String> {
        let mut gathered = Self::default();
        gathered.add(content)?;
        Ok(gathered)
    }

    pub fn add(&mut self, content: Value) -> Result<(), String> {
        match content {
            Value::Array(parts) => parts.into_iter().try_for_each(|part| self.add_part(part))?,
            content => self.add_text(text_of(&content)?),
        }
        Ok(())
    }

    pub fn add_part(&mut self, part: Value) -> Result<(), String> {
        if is_picture(&part) {
            self.0.push(part);
        } else {
            self.add_text(part_text(&part)?.into());
        }
        Ok(())
    }

    pub fn add_text(&mut self, text: String) {
        match self.0.last_mut() {
            Some(Value::String(last)) => last.extend(["\n", &text]),
            _ => self.0.push(text.into()),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns a string, or a list of parts if there is a picture.
    pub fn into_value(mut self) -> Value {
        if self.0.iter().any(is_picture) { self.0.into() } else { self.0.pop().unwrap_or("".into()) }
    }
}

fn part_type(part: &Value) -> Option<&str> {
    let by_field = || TYPED_BY_FIELD.into_iter().find(|name| !part[name].is_null());
    part["type"].as_str().or_else(by_field)
}

fn is_picture(part: &Value) -> bool {
    matches!(part_type(part), Some("image_url" | "input_image" | "image"))
}

/// Gives a part the form that templates read. A text keeps its other fields, which some templates read too. A picture's
/// URL moves to `urls`, so that no template and no error can quote it.
pub(crate) fn normalise_part(part: &mut Value, urls: &mut Vec<String>) -> Result<(), String> {
    if is_picture(part) {
        urls.push(picture_url(std::mem::replace(part, picture_part()))?);
        return Ok(());
    }
    let text = part_text(part)?.into();
    if !part.is_object() {
        *part = json!({});
    }
    part["type"] = "text".into();
    part["text"] = text;
    Ok(())
}

fn picture_url(mut part: Value) -> Result<String, String> {
    let source = &part["source"];
    if !part["file_id"].is_null() || source["type"] == "file" {
        return Err("a picture cannot be given by its `file_id`, since no files are stored; send its data".into());
    }
    if source["type"] == "base64" {
        // The decoder knows a format by its first bytes, so the `media_type` does not matter.
        let data = source["data"].as_str().ok_or("a picture's `source` needs a `data` string")?;
        return Ok(format!("data:image/*;base64,{data}"));
    }
    let mut take = |place| if let Value::String(url) = part.pointer_mut(place)?.take() { Some(url) } else { None };
    let url = ["/image_url/url", "/image_url", "/source/url", "/url", "/image"].into_iter().find_map(&mut take);
    url.ok_or("a picture needs its data or its URL, in `image_url` or `source`".into())
}

fn part_text(part: &Value) -> Result<&str, String> {
    let text = match part_type(part) {
        None | Some("text" | "input_text" | "output_text" | "reasoning_text") => part.get("text").unwrap_or(part),
        Some("refusal") => &part["refusal"],
        Some(_) if is_picture(part) => return Err("a picture cannot stand here; send only text".into()),
        Some(kind) => return Err(format!("parts of type `{kind}` are not supported; send only text and pictures")),
    };
    text.as_str().ok_or("a part needs a `text` string".into())
}

/// Returns the text of a string, or of a list of text parts.
pub(crate) fn text_of(content: &Value) -> Result<String, String> {
    match content {
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) => Ok(parts.iter().map(part_text).collect::<Result<Vec<_>, _>>()?.join("\n")),
        _ => Err("`content` must be a string or a list of parts".into()),
    }
}

/// Returns the text of a string or a list of parts, and leaves out its pictures.
pub(crate) fn text_beside_pictures(content: &Value) -> String {
    match content {
        Value::Array(parts) => Vec::from_iter(parts.iter().filter_map(|part| part_text(part).ok())).join("\n"),
        content => content.as_str().unwrap_or_default().into(),
    }
}
