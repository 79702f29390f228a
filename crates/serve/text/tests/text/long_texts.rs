//! Checks that long texts, which are tokenized in chunks or only in part, get the right tokens at a bounded cost.

use flowrig_text::{EncodeError, PromptText, Tokenizer, TokenizerBudget};
use rand::prelude::*;
use serde_json::json;

use crate::tokenizer;
use crate::vocabularies::{file, shapes};

fn budget() -> TokenizerBudget {
    TokenizerBudget::for_context(512)
}

fn text(text: &str) -> PromptText {
    text.to_owned().into()
}

#[test]
fn a_long_text_gets_the_tokens_that_the_library_gives_it_at_once() {
    let words = ["the", " Work", "'s", " ", "   ", "\n", "!", "e\u{301}", "語", "2024", "<s>", "<|im_end|>", "<|end|>"];
    let mut random = StdRng::seed_from_u64(0);
    for (name, file) in shapes() {
        let (ours, library) = (Tokenizer::from_json(&file).unwrap(), file.parse::<tokenizers::Tokenizer>().unwrap());
        let long: String = (0..30_000).map(|_| *words.choose(&mut random).unwrap()).collect();
        let expected = library.encode_fast(long.as_str(), false).unwrap();
        let (long, expected) = (text(&long), expected.get_ids());
        assert!(ours.encode_start(&long, usize::MAX, &mut budget()).unwrap() == expected, "{name}");

        let start = ours.encode_start(&long, 10, &mut budget()).unwrap();
        assert!((11..expected.len() / 2).contains(&start.len()) && expected.starts_with(&start), "{name}");
        let end = ours.encode_end(&long, expected.len() / 2, &mut budget()).unwrap();
        assert!(end.len() > expected.len() / 2 && expected.ends_with(&end), "{name}");
    }
}

#[test]
fn a_run_without_a_word_break_is_tokenized_only_at_its_ends() {
    let (tokenizer, spaces) = (tokenizer("chat-bf16"), text(&" ".repeat(8 << 20)));
    let whole = tokenizer.encode_start(&spaces, usize::MAX, &mut budget());
    assert!(matches!(whole, Err(EncodeError::LongRun)), "{:?}", whole.map(|tokens| tokens.len()));
    assert!(tokenizer.encode_start(&spaces, 500, &mut budget()).unwrap().len() > 500);
    assert!(tokenizer.encode_end(&spaces, 500, &mut budget()).unwrap().len() > 500);
}

#[test]
fn the_texts_of_a_request_share_one_budget() {
    let (tokenizer, dense) = (tokenizer("chat-bf16"), text(&"\u{1}".repeat(1 << 16)));
    let mut budget = budget();
    let results = Vec::from_iter((0..9).map(|_| tokenizer.encode_start(&dense, usize::MAX, &mut budget)));
    assert!(results[..8].iter().all(|tokens| tokens.as_ref().is_ok_and(|tokens| tokens.len() == 1 << 16)));
    assert!(matches!(results[8], Err(EncodeError::OverBudget { tokens: 524_288, .. })));
}

#[test]
fn a_script_with_long_tokens_can_fill_a_long_context_and_padding_cannot() {
    const CONTEXT: usize = 1 << 18;
    let (word, padding) = (" कमल", format!("{}a", " ".repeat(99)));
    let tokenizer = Tokenizer::from_json(&file("chat-bf16", json!({}), &[(word, ""), (&padding, "")])).unwrap();
    let encode = |piece: &str, count: usize| {
        tokenizer.encode_start(&text(&piece.repeat(count)), CONTEXT, &mut TokenizerBudget::for_context(CONTEXT))
    };
    assert_eq!(encode(word, CONTEXT).unwrap().len(), CONTEXT);
    assert!(matches!(encode(&padding, CONTEXT / 10), Err(EncodeError::OverBudget { .. })));
}
