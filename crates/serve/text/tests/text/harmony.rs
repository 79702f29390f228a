//! Checks gpt-oss's harmony format: the parser of its replies, their grammar, and the conversations that lead to them.

use std::sync::Arc;

use flowrig_text::Constraint::{Choice, Json};
use flowrig_text::Part::{Arguments, Call, Reasoning, Text};
use flowrig_text::*;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Map, Value, from_value, json};

use crate::grammars::{Model, tools};
use crate::{parse, tokenizer, tokenizer_with};

const MARKERS: [&str; 7] =
    ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"];
const HARMONY: ReasoningFormat = ReasoningFormat::HARMONY;
const POSSIBLE: Thought = Thought::Possible(HARMONY);
const NEXT: &str = "<|end|><|start|>assistant";
const THOUGHT: &str = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant";
const PREAMBLE: &str = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant";
const FINAL: &str = "<|channel|>final<|message|>";
const CALL_HEADERS: [&str; 4] = [
    " to=functions.get<|channel|>commentary json<|message|>",
    "<|channel|>commentary to=functions.get <|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.get<|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.get<|message|>",
];

/// This template is as strict as gpt-oss's: it fails on what that refuses, and drops what that drops.
const TEMPLATE: &str = "{{ reasoning_effort }}\
    {% if messages[0].role in ['system', 'developer'] %}[{{ messages[0].content }}]{% endif %}\
    {% for t in tools or [] %}[{{ t.function.name + ':' + t.function.description }}\
    {% for p in (t.function.parameters or {}).get('properties', {}).values() if p.enum %}\
    {{ '=' + p.default }}{% endfor %}]\
    {% endfor %}{% set last = namespace() %}{% for m in messages %}\
    {% if m.tool_calls %}{% if m.content and m.thinking %}{{ raise_exception('Not both') }}{% endif %}\
    {% set last.name = m.tool_calls[0].function.name %}({{ m.thinking or m.content }}|{{ last.name }})\
    {% elif m.role == 'tool' %}({{ last.name or raise_exception('No call') }}={{ m.content }})\
    {% elif m.role == 'user' %}({{ m.content }})\
    {% elif m.role == 'assistant' %}{% set last.name = none %}\
    <|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}\
    {% endfor %}";

fn syntax(thought: Thought) -> Syntax {
    Syntax { thought, format: ToolFormat::Harmony, tools: tools(), ..Syntax::default() }
}

#[track_caller]
fn check(syntax: Syntax, text: &str, expected: &[Part]) {
    assert_eq!(parse(&Arc::new(syntax), [text]).0, expected, "{text}");
}

fn call(arguments: &str) -> [Part; 2] {
    [Call("get".into()), Arguments(arguments.into())]
}

#[test]
fn each_channel_goes_to_its_part() {
    let [hm, yes] = [Reasoning("Hm".into()), Text("Yes".into())];
    check(syntax(POSSIBLE), &format!("{THOUGHT}{FINAL}Yes<|return|>"), &[hm.clone(), yes.clone()]);
    check(syntax(Thought::Open(HARMONY)), &format!("Hm{NEXT}{FINAL}Yes"), &[hm.clone(), yes.clone()]);
    check(syntax(Thought::Answering), "to=Yes", &[Text("to=Yes".into())]);
    check(syntax(Thought::None), &format!("{THOUGHT}{FINAL}Yes"), &[Text("Hm\nYes".into())]);
    let twice = format!("{THOUGHT}{THOUGHT}{PREAMBLE}<|channel|>final <|constrain|>json<|message|> a < b");
    check(syntax(POSSIBLE), &twice, &[Reasoning("Hm\nHm".into()), Text("Wait.\n a < b".into())]);

    let others = ["<|channel|>analysis to=functions.get code<|message|>", "<|channel|>commentary to=get<|message|>\n"];
    for header in CALL_HEADERS.iter().chain(&others) {
        let arguments = r#"{"a": "<|end|>"}"#;
        let expected = [[hm.clone(), Text("Wait.".into())], call(arguments)].concat();
        check(syntax(POSSIBLE), &format!("{THOUGHT}{PREAMBLE}{header}{arguments}<|call|>"), &expected);
        check(syntax(POSSIBLE), header, &call("{}"));
        check(syntax(POSSIBLE), &format!("{header}<|call|>"), &call("{}"));
    }
}

#[test]
fn a_message_that_no_tool_can_take_is_read_by_its_channel() {
    check(syntax(POSSIBLE), "<|channel|>analysis to=python code<|message|>1+1", &[Reasoning("1+1".into())]);
    check(Syntax { tools: Vec::new(), ..syntax(POSSIBLE) }, &format!("{}{{}}", CALL_HEADERS[0]), &[Text("{}".into())]);
}

#[test]
fn a_model_that_breaks_the_format_loses_no_text() {
    let long = "word ".repeat(200);
    for (text, expected) in [
        (" today".into(), " today"),
        ("to".into(), "to"),
        ("<|channel|>final Yes".into(), "Yes"),
        (format!("<|channel|>final {long}"), &long),
        (format!("{FINAL}a<|message|>b<|end|>c{FINAL}d<|start|>assistant"), "ab\nc\nd"),
    ] {
        check(syntax(POSSIBLE), &text, &[Text(expected.into())]);
    }
}

#[test]
fn a_header_that_is_cut_gives_nothing() {
    for header in CALL_HEADERS {
        for cut in 0..header.len() {
            let (mut parser, mut parts) = (ReplyParser::new(Arc::new(syntax(POSSIBLE))), Parts::default());
            parser.push(&format!("{THOUGHT}{}", &header[..cut]), &mut parts);
            parser.finish(true, &mut parts);
            assert_eq!(parts.0, [Reasoning("Hm".into())]);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_reply_reads_the_same_wherever_it_is_cut_and_shows_no_marker(
        thought in select(&[Thought::None, POSSIBLE, Thought::Open(HARMONY), Thought::Answering][..]),
        pieces in prop::collection::vec(
            select([&MARKERS[..], &CALL_HEADERS, &["analysis", " to=", "{", "}", "\"", "<", " ", "é"]].concat()),
            0..20,
        ),
    ) {
        let (syntax, text) = (Arc::new(syntax(thought)), pieces.concat());
        let whole = parse(&syntax, [text.as_str()]);
        prop_assert_eq!(&parse(&syntax, text.split_inclusive(|_| true)), &whole);
        prop_assert!(!(whole.text() + &whole.reasoning()).contains('|'), "{whole:?}");
        for (index, _) in whole.0.iter().enumerate().filter(|(_, part)| matches!(part, Arguments(_))) {
            prop_assert!(index > 0 && matches!(whole.0[index - 1], Call(_)));
        }
    }
}

fn shape<'a>(thought: Thought, answer: Option<&'a Constraint>, calls: Option<Calls<'a>>) -> Shape<'a> {
    Shape { thought, format: ToolFormat::Harmony, answer, calls }
}

#[test]
fn a_constraint_holds_for_the_final_message() {
    let (schema, whole) = (Json(json!({"type": "integer"})), Choice(vec!["<|message|>a".into()]));
    for model in [Model::new(&[]), Model::new(&MARKERS)] {
        for (thought, good, bad) in [
            (POSSIBLE, format!("{THOUGHT}{FINAL}12"), format!("{THOUGHT}{FINAL}a")),
            (POSSIBLE, format!("{FINAL}12"), format!("{PREAMBLE}{FINAL}12")),
            (Thought::Open(HARMONY), format!("a{NEXT}{FINAL}12"), "12".into()),
            (Thought::None, format!("{FINAL}12"), format!("{THOUGHT}{FINAL}12")),
            (Thought::Answering, "12".into(), format!("{FINAL}12")),
        ] {
            let shape = shape(thought, Some(&schema), None);
            assert!(model.accepts(shape, &good) && !model.accepts(shape, &bad), "{good}");
        }
        assert_eq!(model.generate(shape(POSSIBLE, Some(&whole), None), 0, |_| false), "<|message|>a");
    }
}

#[test]
fn calls_are_forced_allowed_or_forbidden_after_a_thought() {
    let tools: Vec<_> = tools().into_iter().map(|tool| Tool { is_strict: true, ..tool }).collect();
    let calls = |are_required| Some(Calls { tools: &tools, max_calls: 9, are_required });
    let schema = Json(json!({"type": "integer"}));
    for model in [Model::new(&[]), Model::new(&MARKERS)] {
        for header in CALL_HEADERS {
            let endings = [
                format!("{header}{{}}"),
                format!("{header}{{\"a\":1}}"),
                format!("{PREAMBLE}{header}{{}}"),
                format!("{FINAL}12"),
                format!("{FINAL}No"),
            ];
            for (answer, calls, expected) in [
                (None, calls(true), [true, false, false, false, false]),
                (None, calls(false), [true, false, true, true, true]),
                (Some(&schema), calls(false), [true, false, false, true, false]),
                (None, None, [false, false, false, true, true]),
            ] {
                let accepts = |ending| model.accepts(shape(POSSIBLE, answer, calls), &format!("{THOUGHT}{ending}"));
                assert_eq!(endings.each_ref().map(accepts), expected, "{header}");
            }
            assert!(model.accepts(shape(Thought::Answering, None, calls(true)), &format!("{NEXT}{header}{{}}")));
        }
    }
}

#[test]
fn the_format_needs_both_its_template_and_its_tokens() {
    let (with, without) = (tokenizer_with(&MARKERS), tokenizer("chat-bf16"));
    let id = |marker| with.id(marker).unwrap();
    for (template, tokenizer, is_harmony) in [(TEMPLATE, &with, true), (TEMPLATE, &without, false), ("", &with, false)]
    {
        let dialect = Dialect::new(template, None, &Map::new(), tokenizer).unwrap();
        assert_eq!(dialect.tool_format == ToolFormat::Harmony, is_harmony);
        assert_eq!(dialect.reasoning_format, is_harmony.then_some(HARMONY));
        let mut ends = vec![2, id("<|end|>")];
        dialect.fit_end_tokens(tokenizer, &mut ends);
        assert_eq!(ends[1..], if is_harmony { vec![id("<|return|>"), id("<|call|>")] } else { vec![id("<|end|>")] });
    }
}

#[test]
fn a_reply_starts_in_the_message_that_the_prompt_has_left_open() {
    let tokenizer = tokenizer_with(&MARKERS);
    let dialect = Dialect::new(TEMPLATE, None, &Map::new(), &tokenizer).unwrap();
    for (ending, expected) in [
        ("", POSSIBLE),
        (THOUGHT, POSSIBLE),
        ("<|channel|>analysis<|message|>Hm<|end|>", POSSIBLE),
        ("<|channel|>analysis<|message|>Hm", Thought::Open(HARMONY)),
        ("<|channel|>final<|message|>analysis", Thought::Answering),
    ] {
        let prompt = tokenizer.encode(&format!("<|start|>user<|message|>Hi{NEXT}{ending}"), false).unwrap();
        assert_eq!(dialect.thought(&tokenizer, &prompt, "Hi"), expected);
    }
}

fn render(messages: Value, tools: Value, variables: Value) -> String {
    let (messages, tools) = (from_value(messages).unwrap(), from_value(tools).unwrap());
    let conversation = Conversation { messages, tools, variables: from_value(variables).unwrap(), continues: false };
    Dialect::new(TEMPLATE, None, &Map::new(), &tokenizer_with(&MARKERS)).unwrap().render(conversation).unwrap()
}

#[test]
fn the_template_is_given_all_of_a_conversation_in_the_form_that_it_takes() {
    let calls = ["f", "g"].map(|name| json!({"id": name, "function": {"name": name, "arguments": {}}}));
    let messages = json!([
        {"role": "system", "content": "A"},
        {"role": "developer", "content": "B"},
        {"role": "user", "content": "Q"},
        {"role": "developer", "content": "C"},
        {"role": "assistant", "reasoning": "Hm", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "g", "content": "2"},
        {"role": "tool", "tool_call_id": "f", "content": "1"},
        {"role": "assistant", "reasoning": "So", "content": "", "tool_calls": calls},
        {"role": "assistant", "content": "Now."},
        {"role": "tool", "content": "3"},
        {"role": "tool", "content": "4"},
    ]);
    let tools = json!([{"function": {"name": "f", "parameters": {"properties": {"n": {"enum": [1], "default": 1}}}}}]);
    assert_eq!(
        render(messages, tools, json!({})),
        "[A\n\nB][f:=1](Q\n\nC)(Hm\nWait.|f)(f=1)(|g)(g=2)(So\nNow.|f)(f=3)(|g)(g=4)"
    );
}

#[test]
fn an_effort_becomes_the_nearest_that_the_model_knows() {
    for (variables, expected) in [
        (json!({"reasoning_effort": "minimal"}), "low()"),
        (json!({"reasoning_effort": "xhigh"}), "high()"),
        (json!({"reasoning_effort": "medium", "enable_thinking": false}), "medium()"),
        (json!({"enable_thinking": false}), "low()"),
        (json!({"enable_thinking": true}), "()"),
    ] {
        assert_eq!(render(json!([{"role": "user", "content": ""}]), json!([]), variables), expected);
    }
}
