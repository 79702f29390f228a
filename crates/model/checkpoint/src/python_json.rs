//! Reads JSON as Python writes it, with `Infinity`, `-Infinity` and `NaN` among its numbers.

use serde_json::Value;

const WORDS: [&str; 3] = ["Infinity", "-Infinity", "NaN"];

/// Each of those words becomes an object such as `{"__float__": "Infinity"}`, which is how Transformers 5 saves it.
pub(crate) fn parse(text: &str) -> serde_json::Result<Value> {
    serde_json::from_str(text).or_else(|_| serde_json::from_str(&with_floats_as_objects(text)))
}

fn with_floats_as_objects(text: &str) -> String {
    let mut result = String::with_capacity(text.len());
    let mut copied = 0;
    let mut is_in_string = false;
    let mut is_escaped = false;
    for (at, byte) in text.bytes().enumerate() {
        if is_in_string {
            is_in_string = is_escaped || byte != b'"';
            is_escaped = !is_escaped && byte == b'\\';
        } else if byte == b'"' {
            is_in_string = true;
        } else if at >= copied
            && let Some(word) = WORDS.iter().find(|word| text.as_bytes()[at..].starts_with(word.as_bytes()))
        {
            result += &format!(r#"{}{{"__float__": "{word}"}}"#, &text[copied..at]);
            copied = at + word.len();
        }
    }
    result + &text[copied..]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn only_words_outside_strings_become_floats() {
        let parsed = super::parse(r#"{"é \" NaN \\": [-Infinity, "Infinity"]}"#).unwrap();
        assert_eq!(parsed, json!({"é \" NaN \\": [{"__float__": "-Infinity"}, "Infinity"]}));
        assert!(super::parse("[Infinite]").is_err());
    }
}
