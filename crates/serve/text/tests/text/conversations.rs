//! Checks how tools, calls, continued messages and reasoning markers are rendered with small chat templates.

use flowrig_text::{Conversation, Dialect, ReasoningFormat, Thought, ToolFormat};
use serde_json::{Map, Value, from_value, json};

use crate::tokenizer;

const PLAIN: &str = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";

fn render(template: &str, messages: Value, tools: Value, continues: bool) -> String {
    let (messages, tools) = (from_value(messages).unwrap(), from_value(tools).unwrap());
    let conversation = Conversation { messages, tools, continues, ..Conversation::default() };
    Dialect::new(template, None, &Map::new(), &tokenizer("chat-bf16")).unwrap().render(conversation).unwrap()
}

fn exchange(template: &str) -> String {
    let call = json!({"id": "call_0123456789", "function": {"name": "f", "arguments": {"n": 1}}});
    let result = json!({"role": "tool", "content": "2", "tool_call_id": call["id"]});
    let messages = json!([{"role": "user", "content": "Q"}, {"role": "assistant", "content": "", "tool_calls": [call]}, result, result]);
    render(template, messages, json!([{"function": {"name": "f"}}]), false)
}

#[test]
fn a_template_that_knows_no_tools_gets_them_in_its_messages() {
    let (text, result) = (exchange(PLAIN), "<tool_response>\n2\n</tool_response>");
    let call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\": 1}}\n</tool_call>";
    assert!(text.starts_with("[user]You can call these functions:\n{\"name\": \"f\"}\n"), "{text}");
    assert!(text.ends_with(&format!("\n\nQ[assistant]{call}[user]{result}\n{result}")), "{text}");
}

#[test]
fn a_template_that_fails_on_calls_or_results_gets_them_in_its_messages_too() {
    let template = "{% for m in messages %}{% if m.tool_calls or m.role == 'tool' %}{{ raise_exception('No') }}\
        {% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}";
    assert_eq!(exchange(template), exchange(PLAIN));
}

#[test]
fn a_template_that_knows_tools_is_left_to_show_them() {
    let template = "{{ (tools or []) | length }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ m.tool_call_id }}\
        {% for call in m.tool_calls %}[TOOL_CALLS]{{ call.id }}{% endfor %}{% endfor %}";
    assert_eq!(exchange(template), "1[user]Q[assistant][TOOL_CALLS]123456789[tool]2123456789[tool]2123456789");
}

#[test]
fn a_template_that_refuses_a_second_call_gets_each_in_a_message_of_its_own() {
    let template = "{% for m in messages %}[{{ m.content }}{% for call in m.tool_calls %}{{ call.id }}\
        {% if loop.index > limit %}{{ raise_exception('Too many') }}{% endif %}{% endfor %}]{% endfor %}";
    let [calls, results] = [
        ["a", "b"].map(|id| json!({"id": id, "function": {"name": "f", "arguments": {}}})),
        ["a", "b"].map(|id| json!({"role": "tool", "tool_call_id": id, "content": id.to_uppercase()})),
    ];
    let messages = json!([{"role": "assistant", "content": "So ", "tool_calls": calls}, results[1], results[0]]);
    for (limit, expected) in [("1", "[So a][A][b][B]"), ("2", "[So ab][B][A]")] {
        assert_eq!(render(&template.replace("limit", limit), messages.clone(), json!([]), false), expected);
    }
}

#[test]
fn a_continued_message_keeps_its_last_space_unless_the_template_trims() {
    let messages = json!([{"role": "assistant", "content": "One, "}]);
    for (value, expected) in [("content", "One, "), ("content | trim", "One,")] {
        assert_eq!(render(&format!("{{{{ messages[0].{value} }}}}<end>"), messages.clone(), json!([]), true), expected);
    }
}

#[test]
fn each_format_is_told_from_its_template() {
    for format in ToolFormat::ALL {
        let header = match format {
            ToolFormat::Llama3Json => "<|start_header_id|>ipython",
            ToolFormat::Pythonic => "[func_name1(",
            _ => "",
        };
        assert_eq!(ToolFormat::detect(&(format.write(&[("f", &json!({"a": 1}))]) + header)), format);
    }
    assert_eq!([PLAIN, "[/THINK]"].map(ReasoningFormat::detect), [None, Some(ReasoningFormat::MISTRAL)]);
}

#[test]
fn only_the_template_can_open_or_close_a_thought() {
    let (tokenizer, think) = (tokenizer("chat-bf16"), ReasoningFormat::THINK);
    let dialect = Dialect::new("<think>", None, &Map::new(), &tokenizer).unwrap();
    for (prompt, expected) in [
        ("Say <think><|im_start|>assistant\n", Thought::Possible(think)),
        ("User: Say <think>\nAssistant:", Thought::Possible(think)),
        ("Say <think><|im_start|>assistant\n<think>\nOkay", Thought::Open(think)),
        ("Say <think><|im_start|>assistant\n<think>\n\n</think>\n\n", Thought::None),
    ] {
        assert_eq!(dialect.thought(&tokenizer, &tokenizer.encode(prompt, false).unwrap(), "Say <think>"), expected);
    }
}

#[test]
fn the_special_token_after_a_reply_ends_one() {
    let tokenizer = crate::tokenizer_with(&["<end_of_turn>"]);
    for (after, expected) in [("<end_of_turn>\n", &[2, 400][..]), (" <end_of_turn>", &[2, 400]), ("\nUser:", &[2])] {
        let template = format!("{{% for m in messages %}}{{{{ m.content | trim }}}}{after}{{% endfor %}}");
        let mut ends = vec![2];
        Dialect::new(&template, None, &Map::new(), &tokenizer).unwrap().fit_end_tokens(&tokenizer, &mut ends);
        assert_eq!(ends, expected);
    }
}
