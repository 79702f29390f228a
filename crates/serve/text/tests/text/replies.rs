//! Checks that replies are split into reasoning, text and tool calls in every format, however they are streamed.

use std::sync::Arc;

use flowrig_text::Part::{Arguments, Call, Reasoning, Text};
use flowrig_text::{Part, Parts, ReasoningFormat, ReplyParser, Syntax, Thought, ToolFormat};
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use crate::{parse, tool};

const THINK: ReasoningFormat = ReasoningFormat::THINK;

fn syntax(format: ToolFormat, thought: Thought) -> Syntax {
    let properties = json!({"s": {"type": "string"}, "n": {"type": "integer"}, "o": {"type": ["string", "null"]}});
    Syntax { thought, format, tools: vec![tool("f", json!({"properties": properties}))], ..Syntax::default() }
}

fn call(arguments: &str) -> [Part; 2] {
    [Call("f".into()), Arguments(arguments.into())]
}

#[track_caller]
fn check(format: ToolFormat, text: &str, expected: &[Part]) {
    assert_eq!(parse(&Arc::new(syntax(format, Thought::None)), [text]).0, expected, "{text}");
}

#[test]
fn calls_are_read_as_models_really_write_them() {
    use ToolFormat::*;
    for (format, text) in [
        (Hermes, r#"<tool_call>{"arguments":{"n": 1},"name":"f"}"#),
        (Hermes, r#"<tool_call>{"name": "f", "arguments": "{\"n\": 1}"}</tool_call> "#),
        (Llama3Json, r#"<|python_tag|>{"type": "function", "name": "f", "parameters": {"n": 1}}"#),
        (Llama3Json, r#" {"name": "f", "arguments": {"n": 1}}"#),
        (MistralList, r#"[TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}, "id": "abcdefghi"}]"#),
        (MistralList, r#"[TOOL_CALLS]f{"n": 1}"#),
        (MistralWithId, r#"[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{"n": 1}"#),
        (MistralWithId, r#"[TOOL_CALLS]f[ARGS]{"n": 1}"#),
        (MistralNamed, r#"[TOOL_CALLS]f[CALL_ID]call_1[ARGS]{"n": 1}"#),
        (Granite, r#"[{"name": "f", "arguments": {"n": 1}}]"#),
        (Granite, r#"<tool_call>[{"arguments": {"n": 1}, "name": "f"}]"#),
        (Qwen3Coder, "<function=f><parameter=n>1</parameter></function>"),
        (Qwen3Coder, "<tool_call>\n<function=f>\n<parameter=n>\n1\n</function>\n</tool_call>"),
    ] {
        check(format, text, &call(r#"{"n": 1}"#));
    }
    check(Hermes, "<tool_call>{\"name\": \"f\"}</tool_call>", &call("{}"));
    check(Hermes, "<tool_call>{\"name\": \"f\", \"arguments\": {\"n\": 1</tool_call>", &call("{\"n\": 1"));
    let typed = "<function=f><parameter=s>\n007\n</parameter><parameter=o>12</parameter><parameter=b>True</parameter>";
    check(Qwen3Coder, typed, &call(r#"{"s": "007", "o": "12", "b": true}"#));
    let inner = "<function=f><parameter=s>a</parameter>b</parameter>\n<parameter=n>1E999</parameter></function>";
    check(Qwen3Coder, inner, &call(r#"{"s": "a</parameter>b", "n": 1E999}"#));
    check(Hermes, "<tool_call>{\"name\": \"f\", \"arguments\": {\"s\": \"a\nb\"}}", &call(r#"{"s": "a\nb"}"#));
    let stray =
        "<tool_call>{\"name\": \"f\", \"arguments\": {\"s\": \"5\" a\"}}\n</tool_call><tool_call>{\"name\": \"f\"}";
    check(Hermes, stray, &[call(r#"{"s": "5" a"}}"#), call("{}")].concat());
    let between = "Wait.\n<tool_call>{\"name\": \"f\"}</tool_call>\nDone.";
    check(Hermes, between, &[&[Text("Wait.".into())][..], &call("{}"), &[Text("Done.".into())]].concat());
}

#[test]
fn what_only_looks_like_a_call_stays_text() {
    use ToolFormat::*;
    for (format, text) in [
        (Hermes, "Write <tool_call> to call, as in a < b. <tool_"),
        (Hermes, r#"<tool_call>{"name": "f", "n": 1}</tool_call>"#),
        (Hermes, r#"<tool_call>{'name': 'f'}</tool_call>"#),
        (Llama3Json, r#"{"name": "Ada", "parameters": {}}"#),
        (Llama3Json, r#"{"name": "f", "age": 36}"#),
        (Llama3Json, r#"Send {"name": "f", "parameters": {}}"#),
        (Granite, " [1, 2]"),
        (Harmony, " "),
        (MistralNamed, "[TOOL_CALLS]is a marker"),
        (MistralWithId, "[TOOL_CALLS]f[CALL_ID]is a marker"),
        (Qwen3Coder, "<function=\nf>"),
        (Qwen3Coder, "Use <function=other> to call."),
    ] {
        check(format, text, &[Text(text.into())]);
    }
}

#[test]
fn a_thought_is_read_from_where_the_prompt_has_left_it() {
    let both = vec![Reasoning("Hm, <tool_call>".into()), Text("Yes".into())];
    for (thought, text, expected) in [
        (Thought::Possible(THINK), "\n<think>\nHm, <tool_call>\n</think>\n\nYes", both.clone()),
        (Thought::Open(THINK), "Hm, <tool_call></think>Yes", both),
        (Thought::Open(THINK), "Cut </thi", vec![Reasoning("Cut </thi".into())]),
        (Thought::Possible(THINK), " <this> <think>", vec![Text(" <this> <think>".into())]),
        (Thought::None, "<think>a</think>", vec![Text("<think>a</think>".into())]),
    ] {
        assert_eq!(parse(&Arc::new(syntax(ToolFormat::Hermes, thought)), [text]).0, expected);
    }
}

#[test]
fn calls_in_a_thought_count_only_if_the_reply_ends_with_them() {
    let format = ToolFormat::Qwen3Coder;
    let syntax = Arc::new(syntax(format, Thought::Open(THINK)));
    let [first, second] = [1, 2].map(|n| format.write(&[("f", &json!({"n": n}))]));
    let [one, two] = [r#"{"n": 1}"#, r#"{"n": 2}"#].map(call);
    let thought = |text: &str| vec![Reasoning(text.into())];
    for (text, expected) in [
        (format!("Hm\n\n{first}\n{second}\n"), [thought("Hm"), one.into(), two.to_vec()].concat()),
        (format!("As {first} does:\n{second}"), [thought(&format!("As {first} does:")), two.to_vec()].concat()),
        (format!("{first}\n</think>\n\n{second}"), [thought(&first), two.into()].concat()),
        (first[..40].into(), thought(&first[..40])),
    ] {
        assert_eq!(parse(&syntax, [text.as_str()]).0, expected, "{text}");
    }
    // A stop string here must cut the reply short, so that the quoted call is not made.
    let mut parser = ReplyParser::new(syntax);
    parser.push(&format!("As {first}"), &mut Parts::default());
    assert!(parser.is_inside_call());
}

#[test]
fn a_strict_tool_is_not_called_without_the_marker_that_its_grammar_waits_for() {
    for (format, text) in
        [(ToolFormat::Qwen3Coder, "<function=f>"), (ToolFormat::Granite, r#"[{"name":"f","arguments":{}}]"#)]
    {
        let mut syntax = syntax(format, Thought::None);
        syntax.tools[0].is_strict = true;
        assert_eq!(parse(&Arc::new(syntax), [text]).0, [Text(text.into())]);
    }
}

#[test]
fn calls_beyond_the_limit_are_dropped() {
    for format in ToolFormat::ALL {
        let syntax = Arc::new(Syntax { max_calls: 1, ..syntax(format, Thought::None) });
        assert_eq!(parse(&syntax, [format.write(&[("f", &json!({})); 3]).as_str()]).0, call("{}"));
    }
}

fn arguments() -> impl Strategy<Value = Value> {
    let text = "([ a-c\"\\\\{}\\[\\]<>,\n\té😀]|</tool_call>|\\[ARGS\\]){0,12}";
    (text, text, any::<i64>()).prop_map(|(s, other, n)| json!({"s": s, "n": n, "list": [{"key": other}, null]}))
}

/// Generates texts from the pieces of every format, in any order.
fn soup() -> impl Strategy<Value = String> {
    let pieces = "<tool_call> </tool_call> <|tool_call|> <|python_tag|> [TOOL_CALLS] [ARGS] <function= </function> \
        <parameter= </parameter> <think> </think> {\"name\": \"arguments\": \"f\" f> s> n> { } [ ] , ; \" \\ < é 1 f \
        <|tool_call> call:f{ <|\"|> <tool_call|> s: f( s= ' ) <arg_key> </arg_key><arg_value> </arg_value> \
        <invoke name=\"f\">";
    let pieces: Vec<&str> = pieces.split(' ').chain([" ", "\n", "{\"name\": \"f\", \"arguments\": {"]).collect();
    prop::collection::vec(select(pieces), 0..30).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn written_calls_come_back(format in select(&ToolFormat::ALL[..]), all in prop::collection::vec(arguments(), 1..4)) {
        let calls: Vec<_> = all.iter().map(|arguments| ("f", arguments)).collect();
        let thought = match format {
            ToolFormat::Harmony => "<|channel|>analysis<|message|>Hm<|end|>",
            ToolFormat::Atem => " to=self<|message|>Hm<|eom|><|start|>assistant",
            _ => "<think>Hm</think>",
        };
        let text = format!("{thought}\n{}", format.write(&calls));
        let parts = parse(&Arc::new(syntax(format, Thought::Possible(THINK))), [text.as_str()]).0;
        prop_assert_eq!(parts.len(), 1 + 2 * all.len());
        for (pair, arguments) in parts[1..].chunks(2).zip(&all) {
            let [Call(name), Arguments(json)] = pair else { panic!("{parts:?}") };
            prop_assert_eq!((name.as_str(), &json.parse::<Value>().unwrap()), ("f", arguments));
        }
    }

    #[test]
    fn any_text_reads_the_same_wherever_it_is_cut_and_none_is_lost_without_a_call(
        format in select(&ToolFormat::ALL[..]),
        thought in select(&[Thought::None, Thought::Open(THINK), Thought::Possible(THINK)][..]),
        text in soup(),
    ) {
        let syntax = Arc::new(syntax(format, thought));
        let whole = parse(&syntax, [text.as_str()]);
        for (cut, _) in text.char_indices() {
            prop_assert_eq!(&parse(&syntax, [&text[..cut], &text[cut..]]), &whole);
        }
        for (index, _) in whole.0.iter().enumerate().filter(|(_, part)| matches!(part, Arguments(_))) {
            prop_assert!(index > 0 && matches!(whole.0[index - 1], Call(_)));
        }
        if thought == Thought::None && !whole.0.iter().any(|part| matches!(part, Call(_))) {
            prop_assert_eq!(whole.text(), text);
        }
    }
}

/// A special token that is no marker is skipped, which would glue the id to the name.
#[test]
fn mistrals_call_id_reaches_the_parser_as_a_special_token() {
    for format in ToolFormat::ALL.into_iter().filter(|format| format.is_mistral()) {
        assert!(syntax(format, Thought::None).is_marker(b"[CALL_ID]"));
    }
}
