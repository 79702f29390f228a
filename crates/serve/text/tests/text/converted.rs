//! Checks the tokenizers that are made of files other than `tokenizer.json`.

use base64::prelude::{BASE64_STANDARD, Engine};
use flowrig_text::{Tokenizer, converted};
use serde_json::{Value, json};

use crate::{fixture, tokenizer};

/// Returns the 256 bytes and then `learned`, in Base64 and with their ranks.
fn ranks(learned: &[&str]) -> impl Iterator<Item = (String, usize)> {
    let tokens = (0..=u8::MAX).map(|byte| vec![byte]).chain(learned.iter().map(|token| token.as_bytes().to_vec()));
    tokens.map(|token| BASE64_STANDARD.encode(token)).zip(0..)
}

fn tiktoken_file(learned: &[&str]) -> String {
    ranks(learned).map(|(token, rank)| format!("{token} {rank}\n")).collect()
}

fn kimi_config() -> Value {
    let added = json!({"300": {"content": "[EOS]"}, "302": {"content": "<think>", "special": false}});
    json!({"tokenizer_class": "TikTokenTokenizer", "eos_token": "[EOS]", "added_tokens_decoder": added})
}

#[test]
fn a_tiktoken_file_merges_by_rank_within_kimis_words() {
    let file = tiktoken_file(&["bc", "ab", "abc", "xyz", "a語", "語", "aB"]);
    let tokenizer = Tokenizer::from_json(&converted::from_tiktoken(&file, &kimi_config()).unwrap()).unwrap();
    for (text, ids) in [
        ("abcd", &[258, 100][..]),
        ("xyz", &[259]),
        ("xyzx", &[120, 121, 122, 120]),
        ("a語", &[97, 261]),
        ("aB", &[97, 66]),
        ("[EOS]<|reserved_token_301|><think>", &[300, 301, 302]),
    ] {
        assert_eq!(tokenizer.encode(text, true).unwrap(), ids, "{text}");
        assert_eq!(tokenizer.decode(ids), text);
    }
    assert_eq!([300, 301, 302].map(|id| tokenizer.is_special(id)), [true, true, false]);
}

#[test]
fn a_tekken_file_puts_its_special_tokens_first_and_drops_its_spare_ranks() {
    let vocab = Vec::from_iter(ranks(&["ab", "cd"]).map(|(token, rank)| json!({"rank": rank, "token_bytes": token})));
    let config = json!({"pattern": r"\S+|\s", "default_vocab_size": 287, "default_num_special_tokens": 30});
    let mut file = json!({"config": config, "vocab": vocab});
    let ids = |file: &Value| {
        let tokenizer = Tokenizer::from_json(&converted::from_tekken(&file.to_string()).unwrap()).unwrap();
        tokenizer.encode("[INST]abcd<SPECIAL_29>", true).unwrap()
    };
    assert_eq!(ids(&file), [1, 3, 286, 129, 130, 29]);
    file["special_tokens"] = json!([{"rank": 0, "token_str": "<s>"}, {"rank": 1, "token_str": "[INST]"}]);
    assert_eq!(ids(&file), [0, 1, 286, 129, 130, 29]);
}

#[test]
fn qwen3_5_keeps_a_combining_mark_in_its_word_whatever_class_saved_its_tokenizer() {
    // The second and third tokens are the two bytes of a combining acute accent.
    let vocabulary = json!({"x": 0, "Ì": 1, "ģ": 2, "xÌ": 3});
    let config = json!({"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": {"7": {"content": "<a>"}}});
    let file = |model_type| {
        converted::from_merges(vocabulary.as_object().unwrap().clone(), "#version: 0.2\nx Ì\n", &config, model_type)
    };
    let ids = |file: &str| Tokenizer::from_json(file).unwrap().encode("x\u{301}<a>", true).unwrap();
    for (model_type, expected) in [("qwen3", &[0, 1, 2, 7][..]), ("qwen3_5_moe", &[3, 2, 7]), ("qwen4_moe", &[3, 2, 7])]
    {
        assert_eq!(ids(&file(model_type).unwrap()), expected);
        assert_eq!(ids(&converted::corrected(file("qwen2").unwrap(), model_type)), expected);
    }
    let other = Tokenizer::from_json(&converted::corrected(fixture("chat-bf16/tokenizer.json"), "qwen3_5")).unwrap();
    assert_eq!(other.encode("a  12", true).unwrap(), tokenizer("chat-bf16").encode("a  12", true).unwrap());
}

#[test]
fn a_file_that_would_give_other_ids_is_refused_with_the_cause() {
    let file = tiktoken_file(&[]);
    let with = |field: &str, value: Value| {
        let mut config = kimi_config();
        config[field] = value;
        converted::from_tiktoken(&file, &config)
    };
    let qwen = json!({"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": {}});
    let vocabulary = (0..300).map(|id| (id.to_string(), Value::from(id))).collect();
    for (result, cause) in [
        (with("tokenizer_class", json!("Other")), "`tokenizer_class`"),
        (with("added_tokens_decoder", json!(null)), "`added_tokens_decoder`"),
        (with("added_tokens_decoder", json!({"5": {"content": "<a>"}})), "of another token"),
        (with("added_tokens_decoder", json!({"600": {"content": "<a>"}})), "cut short"),
        (converted::from_merges(vocabulary, "1 0\r\n", &qwen, "qwen2"), "cut short"),
        (converted::from_tiktoken(&file[..file.find("/w==").unwrap()], &kimi_config()), "some bytes"),
        (converted::from_tiktoken("YQ== 1\n", &kimi_config()), "the rank 0"),
        (converted::from_tekken("{}"), "`config`"),
        (converted::from_merges(Default::default(), "a é", &qwen, "qwen2"), "merges.txt"),
    ] {
        assert!(result.as_ref().is_err_and(|error| error.contains(cause)), "{cause}: {:?}", result.err());
    }
}
