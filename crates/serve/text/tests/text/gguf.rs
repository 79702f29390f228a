//! Compares tokenizers that are rebuilt from a GGUF file's keys with those that the keys came from.

use std::collections::HashSet;

use flowrig_text::Tokenizer;
use flowrig_text::gguf::TextFiles;
use serde_json::{Value, json};

use crate::{fixture, tokenizer};

/// Returns a fixture's keys as llama.cpp's converter writes them: a token's score falls with its first merge's rank.
fn sentencepiece_keys() -> Value {
    let file: Value = fixture("base-f16/tokenizer.json").parse().unwrap();
    let mut entries = Vec::from_iter(file["model"]["vocab"].as_object().unwrap());
    entries.sort_by_key(|(_, id)| id.as_u64());
    let tokens = Vec::from_iter(entries.into_iter().map(|(token, _)| token.as_str()));
    let join = |pair: &Value| [0, 1].map(|side| pair[side].as_str().unwrap()).concat();
    let merged = Vec::from_iter(file["model"]["merges"].as_array().unwrap().iter().map(join));
    let score = |token: &&str| merged.iter().position(|own| own == token).map_or(-1e9, |rank| -(rank as f64));
    let role = |token: &&str| match *token {
        "<unk>" => 2,
        "<s>" | "</s>" => 3,
        token if token.starts_with("<0x") => 6,
        _ => 1,
    };
    json!({
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": Vec::from_iter(tokens.iter().map(score)),
        "tokenizer.ggml.token_type": Vec::from_iter(tokens.iter().map(role)),
        "tokenizer.ggml.bos_token_id": tokens.iter().position(|&token| token == "<s>"),
    })
}

#[test]
fn sentencepiece_scores_give_the_ids_that_merges_do() {
    let files = TextFiles::new(sentencepiece_keys().as_object().unwrap()).unwrap();
    let (rebuilt, original) = (Tokenizer::from_json(&files.tokenizer).unwrap(), tokenizer("base-f16"));
    for text in [include_str!("../../../../../LICENSE"), "  é 😀語\n\nthe</s> Work", ""] {
        let ids = original.encode(text, true).unwrap();
        assert_eq!(rebuilt.encode(text, true).unwrap(), ids);
        assert_eq!(rebuilt.decode(&ids), original.decode(&ids));
    }
}

/// The converter writes the key for a `tokenizer.json` in which a `Metaspace` pre-tokenizer adds the space.
#[test]
fn a_prepend_scheme_gives_the_ids_of_the_tokenizer_that_it_came_from() {
    const TEXTS: [&str; 5] = ["the Work", " the  Work ", "<s>the</s> Work</s>of", "\nthe", ""];
    let ids = |tokenizer: &Tokenizer| TEXTS.map(|text| tokenizer.encode(text, true).unwrap());
    let rebuilt = |scheme: &str, adds_space: bool| {
        let mut keys = sentencepiece_keys();
        keys["tokenizer.ggml.metaspace.prepend_scheme"] = scheme.into();
        keys["tokenizer.ggml.add_space_prefix"] = adds_space.into();
        Tokenizer::from_json(&TextFiles::new(keys.as_object().unwrap()).unwrap().tokenizer).unwrap()
    };
    let mut distinct = HashSet::from([ids(&tokenizer("base-f16"))]);
    for scheme in ["first", "always", "never"] {
        let mut file: Value = fixture("base-f16/tokenizer.json").parse().unwrap();
        file["normalizer"] = Value::Null;
        file["pre_tokenizer"] =
            json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
        let (original, own) = (Tokenizer::from_json(&file.to_string()).unwrap(), rebuilt(scheme, true));
        assert_eq!(ids(&own), ids(&original), "{scheme}");
        assert_eq!(own.decode(&own.encode(TEXTS[0], false).unwrap()), TEXTS[0]);
        assert!(distinct.insert(ids(&own)), "the texts do not tell {scheme} from the others");
    }
    assert_eq!(ids(&rebuilt("first", false)), ids(&rebuilt("never", true)));
}

#[test]
fn granite_leaves_the_last_of_several_spaces_to_a_number() {
    for (architecture, ids) in [("llama", &[2, 1][..]), ("granitemoe", &[0, 0, 1])] {
        let keys = json!({
            "general.architecture": architecture,
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "refact",
            "tokenizer.ggml.tokens": ["Ġ", "1", "ĠĠ"],
            "tokenizer.ggml.token_type": [1, 1, 1],
            "tokenizer.ggml.merges": ["Ġ Ġ"],
        });
        let files = TextFiles::new(keys.as_object().unwrap()).unwrap();
        assert_eq!(Tokenizer::from_json(&files.tokenizer).unwrap().encode("  1", false).unwrap(), ids);
    }
}

#[test]
fn qwen3_5_keeps_a_combining_mark_in_its_word() {
    for (style, ids) in [("qwen2", &[0, 1, 2][..]), ("qwen35", &[3, 2])] {
        // The second and third tokens are the two bytes of a combining acute accent.
        let keys = json!({
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": style,
            "tokenizer.ggml.tokens": ["x", "Ì", "ģ", "xÌ"],
            "tokenizer.ggml.token_type": [1, 1, 1, 1],
            "tokenizer.ggml.merges": ["x Ì"],
        });
        let files = TextFiles::new(keys.as_object().unwrap()).unwrap();
        assert_eq!(Tokenizer::from_json(&files.tokenizer).unwrap().encode("x\u{301}", false).unwrap(), ids);
    }
}

/// Each word is a token, and so is each pair of characters, so that a wrong cut gives other tokens.
#[test]
fn each_pre_tokenizer_cuts_a_text_into_its_words() {
    for (style, words) in [
        ("deepseek-v3", &["aB", "123", "4", ".a", "'s"][..]),
        ("glm4", &["aB", "'s", "123", "4"]),
        ("kimi-k2", &["a", "B's", "123", "4", "."]),
        ("minimax-m2", &["a", "B's", "123", "4"]),
        ("tekken-num3", &["a", "B", "'s", "1", "234"]),
    ] {
        let text = words.concat();
        let spans = (1..=text.len()).flat_map(|len| (0..=text.len() - len).map(move |start| start..start + len));
        let tokens = Vec::from_iter(spans.map(|span| &text[span]));
        let cuts = tokens.iter().flat_map(|token| (1..token.len()).map(|cut| token.split_at(cut)));
        let keys = json!({
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": style,
            "tokenizer.ggml.tokens": tokens,
            "tokenizer.ggml.token_type": vec![1; tokens.len()],
            "tokenizer.ggml.merges": Vec::from_iter(cuts.map(|(left, right)| format!("{left} {right}"))),
            "tokenizer.ggml.add_bos_token": false,
        });
        let tokenizer = Tokenizer::from_json(&TextFiles::new(keys.as_object().unwrap()).unwrap().tokenizer).unwrap();
        let ids = tokenizer.encode(&text, true).unwrap();
        assert_eq!(Vec::from_iter(ids.iter().map(|&id| tokens[id as usize])), words, "{style}");
    }
}

#[test]
fn gemma4_always_starts_with_bos_follows_its_merges_and_keeps_its_markers_special() {
    let keys = json!({
        "tokenizer.ggml.model": "gemma4",
        "tokenizer.ggml.tokens": ["<bos>", "<|\"|>", "<0x0A>", "▁", "a", "b", "▁a", "ab"],
        "tokenizer.ggml.token_type": [3, 4, 6, 1, 1, 1, 1, 1],
        "tokenizer.ggml.merges": ["a b", "▁ a"],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.add_bos_token": false,
        "tokenizer.ggml.suppress_tokens": [3],
    });
    let files = TextFiles::new(keys.as_object().unwrap()).unwrap();
    assert_eq!(files.generation_config["suppress_tokens"], json!([3]));
    let tokenizer = Tokenizer::from_json(&files.tokenizer).unwrap();
    assert_eq!(tokenizer.encode("a ab a\n<|\"|>", true).unwrap(), [0, 4, 3, 7, 6, 2, 1]);
    assert!(tokenizer.is_special(1));
}

#[test]
fn a_key_that_would_change_the_ids_is_refused_by_name() {
    for (key, value) in [
        ("model", json!("t5")),
        ("pre", json!("new")),
        ("remove_extra_whitespaces", json!(true)),
        ("metaspace.prepend_scheme", json!("last")),
        ("normalizer.lowercase", json!(true)),
    ] {
        let (mut keys, key) = (sentencepiece_keys(), format!("tokenizer.ggml.{key}"));
        keys[&key] = value;
        let error = TextFiles::new(keys.as_object().unwrap()).err().expect("it is refused").to_string();
        assert!(error.contains(&key), "{error}");
    }
}
