//! Tests tokenizers, templates, grammars and reply parsers, on the vocabularies of the tiny models in `fixtures/`.

mod control_tokens;
mod conversations;
mod converted;
mod families;
mod fitting;
mod gguf;
mod grammars;
mod harmony;
mod long_texts;
mod pictures;
mod replies;
mod schemas;
mod transformers;
mod vocabularies;

use std::sync::Arc;

use flowrig_text::{Parts, ReplyParser, Syntax, Tokenizer, Tool};
use serde_json::{Value, json};

fn fixture(name: &str) -> String {
    std::fs::read_to_string(format!("{}/../../../fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn tokenizer(model: &str) -> Tokenizer {
    Tokenizer::from_json(&fixture(&format!("{model}/tokenizer.json"))).unwrap()
}

/// Returns the chat fixture's tokenizer, with `markers` added as special tokens from id 400 on.
fn tokenizer_with(markers: &[&str]) -> Tokenizer {
    let mut file: Value = fixture("chat-bf16/tokenizer.json").parse().unwrap();
    for (id, marker) in (400..).zip(markers) {
        let mut token = file["added_tokens"][0].clone();
        (token["id"], token["content"]) = (id.into(), json!(marker));
        file["added_tokens"].as_array_mut().unwrap().push(token);
    }
    Tokenizer::from_json(&file.to_string()).unwrap()
}

fn tool(name: &str, parameters: Value) -> Tool {
    Tool { name: name.into(), parameters, is_strict: false }
}

/// Streams `pieces` through a reply parser, and returns the parts of the whole reply.
fn parse<'a>(syntax: &Arc<Syntax>, pieces: impl IntoIterator<Item = &'a str>) -> Parts {
    let (mut parser, mut whole) = (ReplyParser::new(Arc::clone(syntax)), Parts::default());
    for piece in pieces {
        let mut parts = Parts::default();
        parser.push(piece, &mut parts);
        whole.append(parts);
    }
    parser.finish(false, &mut whole);
    whole
}
