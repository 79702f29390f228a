//! Tokenizers, templates, grammars and reply parsers, on the fixtures' vocabularies.

mod conversations;
mod grammars;
mod replies;
mod transformers;

use std::sync::Arc;

use flowrig_text::{Parts, ReplyParser, Syntax, Tokenizer, Tool};
use serde_json::Value;

fn fixture(name: &str) -> String {
    std::fs::read_to_string(format!("{}/../../fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn tokenizer(model: &str) -> Tokenizer {
    Tokenizer::from_json(&fixture(&format!("{model}/tokenizer.json"))).unwrap()
}

fn tool(name: &str, parameters: Value) -> Tool {
    Tool { name: name.into(), parameters, is_strict: false }
}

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
