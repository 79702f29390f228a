//! The first byte picks the format, the second the size of the pieces, and the rest is a model's reply.

#![no_main]

use std::sync::Arc;

use flowrig_text::{Part, Parts, ReasoningFormat, ReplyParser, Syntax, Thought, Tool, ToolFormat};

fn parse(syntax: &Arc<Syntax>, text: &[char], piece: usize) -> Parts {
    let mut parser = ReplyParser::new(Arc::clone(syntax));
    let mut parts = Parts::default();
    text.chunks(piece).for_each(|piece| parser.push(&String::from_iter(piece), &mut parts));
    parser.finish(false, &mut parts);
    parts
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let &[variant, piece, ref text @ ..] = input else { return };
    let variant = usize::from(variant);
    let text = Vec::from_iter(String::from_utf8_lossy(text).chars());
    let format = ToolFormat::ALL[variant % ToolFormat::ALL.len()];
    let variant = variant / ToolFormat::ALL.len();
    let think = ReasoningFormat::THINK;
    let thought = [Thought::None, Thought::Open(think), Thought::Possible(think), Thought::Answering][variant % 4];
    let parameters = serde_json::json!({"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}});
    let tools = vec![Tool { name: "f".into(), parameters, is_strict: false }];
    let syntax = Arc::new(Syntax { thought, format, tools, max_calls: 1 + variant / 4 });

    let whole = parse(&syntax, &text, usize::MAX);
    assert_eq!(parse(&syntax, &text, 1 + usize::from(piece % 8)), whole);
    let is_call = |part: &Part| matches!(part, Part::Call(_));
    for (index, part) in whole.0.iter().enumerate() {
        assert!(!matches!(part, Part::Arguments(_)) || is_call(&whole.0[index - 1]));
    }
    // The headers of messages are never text.
    if format.own_reasoning().is_none() && thought == Thought::None && !whole.0.iter().any(is_call) {
        assert_eq!(whole.text(), String::from_iter(text));
    }
});
