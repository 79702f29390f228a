//! Checks decoding for each style of vocabulary (SentencePiece, Metaspace, byte-level) against the library's decoder.

use std::sync::Arc;

use flowrig_text::*;
use rand::prelude::*;
use serde_json::{Map, Value, json};

use crate::{fixture, tokenizer_with};

/// Returns a fixture's `tokenizer.json` with some `parts` replaced, and with `added` tokens, each a text and its flags.
pub fn file(model: &str, parts: Value, added: &[(&str, &str)]) -> String {
    let mut file: Value = fixture(&format!("{model}/tokenizer.json")).parse().unwrap();
    parts.as_object().unwrap().iter().for_each(|(name, part)| file[name] = part.clone());
    for (id, (content, flags)) in (400..).zip(added) {
        let mut token = json!({"id": id, "content": content});
        for flag in ["single_word", "lstrip", "rstrip", "normalized", "special"] {
            token[flag] = flags.contains(flag).into();
        }
        file["added_tokens"].as_array_mut().unwrap().push(token);
    }
    file.to_string()
}

fn gemma() -> String {
    let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let decoders = json!([replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]);
    let parts = json!({"normalizer": replace(" ", "▁"), "decoder": {"type": "Sequence", "decoders": decoders}});
    file("base-f16", parts, &["▁▁", "▁▁▁", "\n", "\n\n", "<start_of_turn>"].map(|token| (token, "")))
}

pub fn shapes() -> [(&'static str, String); 6] {
    let metaspace = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false});
    let mistral = json!({"normalizer": null, "pre_tokenizer": metaspace});
    let only_metaspace = json!({"normalizer": null, "pre_tokenizer": metaspace, "decoder": metaspace});
    [
        ("Llama 2", file("base-f16", json!({}), &[("<pad>", "normalized")])),
        ("Mistral", file("base-f16", mistral, &[("[INST]", "special")])),
        ("Metaspace", file("base-f16", only_metaspace, &[])),
        ("Phi-3", file("base-f16", json!({}), &[("<|end|>", "special rstrip"), ("<|user|>", "rstrip")])),
        ("Gemma", gemma()),
        ("byte-level", file("chat-bf16", json!({}), &[("<think>", ""), ("  ", ""), ("ĠĠx", ""), ("<｜a▁b｜>", "")])),
    ]
}

#[test]
fn a_stream_adds_to_its_prompt_what_the_library_decodes() {
    let words =
        ["the", " Work", " ", "  ", "\n", "\n\n", "é", "😀", "語", "<s>", "<pad>", "[INST]", "<|end|>", "<|user|>"];
    let mut random = StdRng::seed_from_u64(0);
    for (name, file) in shapes() {
        let (ours, library) = (Tokenizer::from_json(&file).unwrap(), file.parse::<tokenizers::Tokenizer>().unwrap());
        let prompt = ours.encode("Say", false).unwrap();
        for _ in 0..100 {
            let text: String = (0..8).map(|_| *words.choose(&mut random).unwrap()).collect();
            let mut reply = ours.encode(&text, false).unwrap();
            // Text never becomes some of the added tokens, but a model may write any.
            reply.extend(400..ours.id_count() as u32);
            let mut output = OutputText::new(Arc::default(), 0);
            let streamed: String = reply.iter().map(|&id| output.push(ours.bytes(id), false).0).collect();
            let ids = [&prompt[..], &reply].concat();
            let whole = library.decode(&ids, false).unwrap();
            assert_eq!(format!("Say{streamed}"), whole, "{name}");
            assert_eq!(ours.decode(&ids), whole, "{name}");
        }
    }
}

#[test]
fn an_added_word_is_not_taken_for_the_bytes_that_its_letters_stand_for() {
    assert_eq!(Tokenizer::from_json(&file("chat-bf16", json!({}), &[("café", "")])).unwrap().decode(&[400]), "café");
}

#[test]
fn added_white_space_and_markers_do_not_hide_an_open_thought() {
    for file in [gemma(), file("base-f16", json!({}), &[("<think>", "normalized")])] {
        let tokenizer = Tokenizer::from_json(&file).unwrap();
        let prompt = tokenizer.encode("<s>model <think>\n", false).unwrap();
        let dialect = Dialect::new("<think>", None, &Map::new(), &tokenizer).unwrap();
        assert_eq!(dialect.thought(&tokenizer, &prompt, ""), Thought::Open(ReasoningFormat::THINK));
    }
}

#[test]
fn a_grammar_knows_only_the_tokens_that_the_model_has() {
    let tokenizer = tokenizer_with(&["<image>"]);
    let answer = Constraint::Grammar("start: <[400]>".into());
    let shape = Shape { thought: Thought::None, format: ToolFormat::Hermes, answer: Some(&answer), calls: None };
    for (vocab_size, is_possible) in [(400, false), (401, true), (448, true)] {
        let grammars = Grammars::new(&tokenizer, vocab_size, &[2]).unwrap();
        assert_eq!(grammars.compile(&tokenizer, shape, &false.into()).is_ok(), is_possible);
    }
}
