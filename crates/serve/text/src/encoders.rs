//! Makes the tokenizers of BERT's and XLM-RoBERTa's classes. Transformers takes little more than the vocabulary
//! from their files, and builds the other stages from the class and from `tokenizer_config.json`.

use std::collections::BTreeMap;

use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use crate::bpe::added_token;

/// Returns the tokenizer as Transformers builds it. One of another class, or one that cannot be read, stays as it is.
pub fn as_configured(tokenizer: String, config: &Value) -> String {
    let (name, stage) = match config["tokenizer_class"].as_str().unwrap_or_default().trim_end_matches("Fast") {
        "BertTokenizer" | "DistilBertTokenizer" | "MPNetTokenizer" => ("normalizer", bert_normalizer(config)),
        "XLMRobertaTokenizer" => ("pre_tokenizer", words_with_marks(config)),
        _ => return tokenizer,
    };
    let stage = to_raw_value(&stage).expect("all keys are strings");
    // The vocabulary is most of the file, and stays text.
    let Ok(mut parts) = serde_json::from_str::<BTreeMap<&str, &RawValue>>(&tokenizer) else { return tokenizer };
    parts.insert(name, &stage);
    serde_json::to_string(&parts).expect("all keys are strings")
}

/// Converts BERT's `vocab.txt`, which has one token on each line.
pub fn from_word_list(file: &str, config: &Value) -> Result<String, String> {
    let class = config["tokenizer_class"].as_str().unwrap_or("BertTokenizer").trim_end_matches("Fast");
    if !["BertTokenizer", "DistilBertTokenizer"].contains(&class) {
        return Err(format!("it is read only for BertTokenizer, and the model's `tokenizer_class` is {class}"));
    }
    let vocabulary = Map::from_iter(file.lines().enumerate().map(|(id, token)| (token.into(), id.into())));
    let named = crate::special_tokens(config);
    let special = |role: &str| {
        let usual = format!("[{}]", role.to_uppercase());
        let token = named.get(&format!("{role}_token")).and_then(Value::as_str).map_or(usual, String::from);
        let id = vocabulary.get(&token).and_then(Value::as_u64).ok_or_else(|| format!("it lacks the token {token}"))?;
        Ok::<_, String>((token, id as usize))
    };
    let all: Vec<_> = ["unk", "cls", "sep", "pad", "mask"].into_iter().map(special).collect::<Result<_, _>>()?;
    let mut added = config["added_tokens_decoder"].as_object().into_iter().flat_map(Map::values);
    if let Some(other) = added.find(|added| all.iter().all(|(token, _)| added["content"] != *token)) {
        return Err(format!("the config adds the token {}", other["content"]));
    }
    let model = json!({
        "type": "WordPiece",
        "unk_token": all[0].0,
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": vocabulary,
    });
    let tokenizer = json!({
        "added_tokens": Value::from_iter(all.iter().map(|(token, id)| added_token(*id, token, true))),
        "normalizer": bert_normalizer(config),
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": all[1], "sep": all[2]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
        "model": model,
    });
    Ok(tokenizer.to_string())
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Tokenizer;

    #[test]
    fn a_word_list_becomes_berts_tokenizer_and_the_config_decides_on_case() {
        let words = "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nmill\n##s\nMill\n.\n";
        let json = from_word_list(words, &json!({})).unwrap();
        let lowering = Tokenizer::from_json(&json).unwrap();
        assert_eq!(lowering.encode("Mílls.[MASK] x", true).unwrap(), [2, 5, 6, 8, 4, 1, 3]);
        assert_eq!(lowering.pair_layout(true).unwrap().join([&[5], &[8]]), (vec![2, 5, 3, 8, 3], Some(3)));
        let cased = as_configured(json, &json!({"tokenizer_class": "BertTokenizerFast", "do_lower_case": false}));
        assert_eq!(Tokenizer::from_json(&cased).unwrap().encode("Mills Míll", false).unwrap(), [7, 6, 1]);
        assert!(from_word_list("[UNK]", &json!({})).unwrap_err().contains("[CLS]"));
    }
}
