//! The custom tools of the Responses API, which take free text. The model writes that text as the one string argument
//! of a function.

use serde_json::Value;

use super::lark::{self, Budget};

/// This is the name of the function's one argument.
pub(super) const INPUT: &str = "input";

/// The grammar of a custom tool's input.
pub(super) struct Format {
    /// This tells the model of the grammar, in the tool's description.
    pub hint: String,
    /// This enforces the grammar, as the `pattern` of a JSON schema.
    pub pattern: String,
}

/// Reads a custom tool's `format`. Returns `None` for a tool that takes any text.
pub(super) fn read_format(format: &Value, budget: &mut Budget) -> Result<Option<Format>, String> {
    if format.is_null() || format["type"] == "text" {
        return Ok(None);
    }
    let (syntax, definition, regex) = match (format["syntax"].as_str(), format["definition"].as_str()) {
        (Some(syntax @ "regex"), Some(definition)) => (syntax, definition, Ok(definition.into())),
        (Some(syntax @ "lark"), Some(definition)) => (syntax, definition, lark::to_regex(definition, budget)),
        _ => return Err("its `format` must be text, or a grammar with a `definition` in `lark` or `regex`".into()),
    };
    let regex = regex.map_err(|problem| format!("the grammar in its `format` cannot be enforced: {problem}"))?;
    let hint = format!("`{INPUT}` must match this {syntax} grammar:\n{definition}");
    Ok(Some(Format { hint, pattern: format!("^(?:{regex})$") }))
}

/// Takes the input out of a call's arguments while those are being written.
#[derive(Default)]
pub(super) struct InputReader {
    /// This many bytes of the string have been read.
    offset: usize,
}

impl InputReader {
    /// Returns the input of a call that has ended, or has been cut off.
    pub fn whole(arguments: &str) -> String {
        Self::default().read(arguments, true)
    }

    /// Takes all of the call's arguments so far, and returns the part of the input that is new.
    pub fn read(&mut self, arguments: &str, is_last: bool) -> String {
        let key = format!("\"{INPUT}\"");
        let opening = ["{", &key, ":", "\""];
        let Some(string) = opening.iter().try_fold(arguments, |rest, mark| rest.trim_start().strip_prefix(mark)) else {
            return if is_last { from_other_arguments(arguments) } else { String::new() };
        };
        let mut text = String::new();
        while let Some((character, len)) = next_character(&string[self.offset..]) {
            text.push(character);
            self.offset += len;
        }
        text
    }
}

/// Decodes the start of a JSON string's content. Returns `None` at its end, and where an escape is not complete yet.
fn next_character(content: &str) -> Option<(char, usize)> {
    let len = match content.as_bytes() {
        [b'\\', b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', ..] => r"\ud83d\ude00".len(),
        [b'\\', b'u', ..] => r"\u00e9".len(),
        [b'\\', ..] => r"\n".len(),
        _ => return content.chars().next().filter(|&first| first != '"').map(|first| (first, first.len_utf8())),
    };
    if content.len() < len {
        return None;
    }
    let decoded = content.get(..len).and_then(|escape| serde_json::from_str(&format!("\"{escape}\"")).ok());
    // An invalid escape, such as `\d`, keeps its backslash.
    Some(decoded.map_or(('\\', 1), |character| (character, len)))
}

/// Finds the input in arguments that do not begin with it, since a model may put it second or give it another name.
/// Failing that, the tool gets all that the model wrote.
fn from_other_arguments(arguments: &str) -> String {
    let parsed: Value = arguments.parse().unwrap_or_default();
    let only = parsed.as_object().filter(|fields| fields.len() == 1).and_then(|fields| fields.values().next());
    parsed.get(INPUT).or(only).and_then(Value::as_str).unwrap_or(arguments).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pieces_of_an_input_add_up_to_the_whole() {
        for (arguments, input) in [
            (r#"{"input": "a\n\"é\u00e9\ud83d\ude00\\", "more": "b"}"#, "a\n\"éé😀\\"),
            (r#" { "input":"\d\é\ud83d is alone"}"#, r"\d\é\ud83d is alone"),
            (r#"{"input": "cut\u00"#, "cut"),
            (r#"{"more": 1, "input": "a"}"#, "a"),
            (r#"{"patch": "a"}"#, "a"),
            (r#"{"input": 1}"#, r#"{"input": 1}"#),
        ] {
            let mut reader = InputReader::default();
            let pieces =
                String::from_iter(arguments.char_indices().map(|(end, _)| reader.read(&arguments[..end], false)));
            assert_eq!([pieces + &reader.read(arguments, true), InputReader::whole(arguments)], [input; 2]);
        }
    }
}
