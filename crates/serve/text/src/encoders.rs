//! Corrects the `tokenizer.json` of BERT's and XLM-RoBERTa's classes. Transformers takes little more than the
//! vocabulary from that file, and builds the other stages from the class and from `tokenizer_config.json`.

use std::collections::BTreeMap;

use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

/// Returns the tokenizer as Transformers builds it. One of another class, or one that cannot be read, stays as it is.
pub fn as_configured(tokenizer: String, config: &Value) -> String {
    let (name, stage) = match config["tokenizer_class"].as_str().unwrap_or_default().trim_end_matches("Fast") {
        "BertTokenizer" | "MPNetTokenizer" => ("normalizer", bert_normalizer(config)),
        "XLMRobertaTokenizer" => ("pre_tokenizer", words_with_marks(config)),
        _ => return tokenizer,
    };
    let stage = to_raw_value(&stage).expect("all keys are strings");
    // The vocabulary is most of the file, and stays text.
    let Ok(mut parts) = serde_json::from_str::<BTreeMap<&str, &RawValue>>(&tokenizer) else { return tokenizer };
    parts.insert(name, &stage);
    serde_json::to_string(&parts).expect("all keys are strings")
}

fn bert_normalizer(config: &Value) -> Value {
    json!({
        "type": "BertNormalizer",
        "clean_text": true,
        "handle_chinese_chars": config["tokenize_chinese_chars"] != false,
        "strip_accents": config["strip_accents"].as_bool(),
        "lowercase": config["do_lower_case"] != false,
    })
}

/// Many files lack the first stage, and so give a token for white space at the end of a text.
fn words_with_marks(config: &Value) -> Value {
    let scheme = if config["add_prefix_space"] == false { "never" } else { "always" };
    let marks = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme});
    json!({"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, marks]})
}
