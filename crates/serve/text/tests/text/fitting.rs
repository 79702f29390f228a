//! Checks how conversations are fitted to strict chat templates, which would refuse them or show them only in part.

use flowrig_text::{ContentFormat, Conversation, Dialect};
use rand::prelude::*;
use serde_json::{Map, Value, json};

use crate::tokenizer;

pub const LENIENT: &str = "{% for m in messages %}[{{ m.role }}]{{ m.content }}\
    {% for c in m.tool_calls %}({{ c.function.name }}{{ c.function.arguments | tojson }}){% endfor %}{% endfor %}";

/// Like Gemma 3's, this knows no tools, puts the system message into the first turn, and insists on alternation.
pub const ALTERNATING: &str = "{% set rest = messages[1:] if messages[0].role == 'system' else messages %}\
    {% for m in rest %}{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Alternate') }}{% endif %}\
    [{{ m.role }}]{{ messages[0].content ~ '|' if loop.first and messages[0].role == 'system' }}{{ m.content }}\
    {% endfor %}";

/// Like Mistral Nemo's, this shows the system message only in a last user turn, and does not count calls as turns.
pub const SYSTEM_LAST: &str = "{% set rest = messages[1:] if messages[0].role == 'system' else messages %}\
    {% set seen = namespace(turns=0) %}{% for m in rest %}\
    {% if m.tool_calls %}{% for c in m.tool_calls %}{{ raise_exception('Bad id') if c.id | length != 9 }}\
    ({{ c.function.name }}{{ c.function.arguments | tojson }}){% endfor %}\
    {% elif m.role == 'tool' %}[tool]{{ m.content }}\
    {% elif m.role == 'system' or (m.role == 'user') != (seen.turns is even) %}{{ raise_exception('Alternate') }}\
    {% else %}{% set seen.turns = seen.turns + 1 %}[{{ m.role }}]\
    {{ messages[0].content ~ '\n\n' if loop.last and m.role == 'user' and messages[0].role == 'system' }}{{ m.content }}\
    {% endif %}{% endfor %}";

/// Like Qwen3.5's, this needs a user, takes one system message, loops over arguments, and drops earlier thoughts.
pub const THINKING: &str = "{% set last = namespace(user=none) %}\
    {% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}{% endfor %}\
    {{ raise_exception('No user') if last.user is none }}{% for m in messages %}\
    {{ raise_exception('Bad role') if m.role not in ['user', 'assistant', 'tool'] and (m.role != 'system' or not loop.first) }}\
    [{{ m.role }}]{{ '<think></think>' if m.role == 'assistant' and loop.index > last.user }}{{ m.content }}\
    {% for c in m.tool_calls %}({{ c.function.name }}{% for key, value in c.function.arguments | items %} \
    {{ key }}={{ value }}{% endfor %}){% endfor %}{% endfor %}";

/// This refuses nothing, but leaves out every system message.
pub const DROPPING: &str =
    "{% for m in messages if m.role in ['user', 'assistant'] %}[{{ m.role }}]{{ m.content }}{% endfor %}";

fn dialect(template: &str) -> Dialect {
    Dialect::new(template, None, &Map::new(), &tokenizer("chat-bf16")).unwrap()
}

/// Each letter is a message whose text is that letter and its index. `c` is a call, and `x` one with cut arguments.
pub fn conversation(shape: &str) -> Conversation {
    let message = |(index, letter): (usize, char)| {
        let text = format!("{letter}{index}");
        let roles = [('s', "system"), ('d', "developer"), ('u', "user"), ('a', "assistant"), ('t', "tool")];
        if let Some((_, role)) = roles.iter().find(|(known, _)| *known == letter) {
            return json!({"role": role, "content": text});
        }
        let arguments = if letter == 'x' { json!(format!("{{{text}")) } else { json!({"key": text}) };
        let call = json!({"id": "call_1", "function": {"name": "f", "arguments": arguments}});
        json!({"role": "assistant", "content": "", "tool_calls": [call]})
    };
    Conversation { messages: shape.char_indices().map(message).collect(), ..Conversation::default() }
}

#[test]
fn each_shape_is_changed_only_as_far_as_its_template_needs() {
    for (template, shape, expected) in [
        (LENIENT, "ssuuaas", "[system]s0[system]s1[user]u2[user]u3[assistant]a4[assistant]a5[system]s6"),
        (LENIENT, "uxtu", "[user]u0[assistant](f\"{x1\")[tool]t2[user]u3"),
        (ALTERNATING, "sduus", "[user]s0\n\nd1|u2\n\nu3\n\ns4"),
        (ALTERNATING, "uaasu", "[user]u0[assistant]a1\n\na2[user]s3\n\nu4"),
        (ALTERNATING, "sau", "[user]s0|[assistant]a1[user]u2"),
        (SYSTEM_LAST, "suct", "[user]s0\n\nu1(f{\"key\": \"c2\"})[tool]t3"),
        (SYSTEM_LAST, "ucu", "[user]u0(f{\"key\": \"c1\"})[assistant][user]u2"),
        (THINKING, "uxts", "[user]u0[assistant]<think></think>(f arguments={x1)[tool]t2\n\ns3"),
        (THINKING, "s", "[system]s0[user]"),
        (DROPPING, "suas", "[user]s0\n\nu1[assistant]a2[user]s3"),
    ] {
        assert_eq!(dialect(template).render(conversation(shape)).unwrap(), expected, "{shape}");
    }
}

#[test]
fn every_message_of_any_conversation_is_shown() {
    let mut random = StdRng::seed_from_u64(0);
    for template in [LENIENT, ALTERNATING, SYSTEM_LAST, THINKING, DROPPING] {
        let dialect = dialect(template);
        for _ in 0..500 {
            let turns = ["s", "d", "u", "u", "a", "ct", "xt", "cctt", "cst", "t"];
            let shape = String::from_iter((0..random.random_range(1..6)).map(|_| *turns.choose(&mut random).unwrap()));
            let text = dialect.render(conversation(&shape)).unwrap_or_else(|error| panic!("{shape}: {error}"));
            for (index, letter) in shape.char_indices() {
                assert!(text.contains(&format!("{letter}{index}")), "{shape} gives {text}");
            }
        }
    }
}

#[test]
fn a_message_that_has_to_be_moved_leaves_the_earlier_turns_as_they_were() {
    for template in [ALTERNATING, SYSTEM_LAST, THINKING, DROPPING] {
        let dialect = dialect(template);
        let render = |shape: &str| dialect.render(conversation(shape)).unwrap();
        for (earlier, later) in
            [("sdu", "s"), ("uau", "d"), ("suct", "s"), ("uuau", "us"), ("suxts", "ct"), ("su", "ct")]
        {
            let (before, after) = (render(earlier), render(&format!("{earlier}{later}")));
            assert!(after.starts_with(&before), "{before}\nbecame\n{after}");
        }
    }
    let render = |shape| dialect(SYSTEM_LAST).render(conversation(shape)).unwrap();
    assert!(render("suctu").starts_with(&render("suct")));
}

#[test]
fn a_template_gets_the_form_of_content_that_it_reads() {
    let messages = vec![
        json!({"role": "user", "content": [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}]}),
        json!({"role": "assistant", "content": "C"}),
    ];
    let parts = "{% for p in m.content if p.type == 'text' %}({{ p.text }}){% endfor %}";
    let either = format!("{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{parts}{{% endif %}}");
    let by_role = format!("{{% if m.role == 'user' %}}{parts}{{% else %}}{{{{ m.content }}}}{{% endif %}}");
    for (content, format, expected) in [
        ("{{ m.content }}", None, "A\nBC"),
        (parts, None, "(A)(B)(C)"),
        ("({{ m.content[0].text }})", None, "(A\nB)(C)"),
        (&by_role, None, "(A)(B)C"),
        (&either, None, "(A)(B)C"),
        (&either, Some(ContentFormat::String), "A\nBC"),
        (&either, Some(ContentFormat::Parts), "(A)(B)(C)"),
    ] {
        let mut dialect = dialect(&format!("{{% for m in messages %}}{content}{{% endfor %}}"));
        dialect.content_format = format;
        let conversation = Conversation { messages: messages.clone(), ..Conversation::default() };
        assert_eq!(dialect.render(conversation).unwrap(), expected, "{content}");
    }
}

#[test]
fn a_template_cannot_make_a_prompt_much_larger_than_a_request() {
    let deep = (0..100).fold(json!(vec![0; 60_000]), |inner, _| json!([inner]));
    let wide = Value::from("a".repeat(1 << 20));
    for (template, value) in [
        ("{{ value | tojson(indent=4) }}", deep),
        ("{% for _ in range(20) %}{{ value }}{% endfor %}", wide.clone()),
        ("{% set all %}{% for _ in range(100) %}{{ value }}{% endfor %}{% endset %}", wide),
    ] {
        let conversation = Conversation { variables: Map::from_iter([("value".into(), value)]), ..conversation("u") };
        let error = dialect(template).render(conversation).err().unwrap_or_default();
        assert!(error.contains("too large"), "{template}");
    }
}

#[test]
fn a_conversation_that_is_too_large_is_refused_before_it_is_rendered() {
    let dialect = dialect("{{ messages | length }}");
    let brackets = vec![json!({"role": "user", "content": "<".repeat(6 << 20)})];
    for (messages, words) in [(conversation(&"u".repeat(10_001)).messages, "10000 messages"), (brackets, "too large")] {
        let error = dialect.prompt(Conversation { messages, ..Conversation::default() }, &Map::new()).unwrap_err();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes() {
    let template = "{{ raise_exception('Bad effort') if reasoning_effort | default('low') not in ['low', 'high'] }}\
        {{ reasoning_effort }}{% for m in messages %}{{ m.content }}{% endfor %}";
    let dialect = Dialect::new(template, None, &Map::new(), &tokenizer("chat-bf16")).unwrap();
    let render = |effort: &str| {
        dialect.render(Conversation {
            messages: vec![json!({"role": "user", "content": "!"})],
            variables: Map::from_iter([("reasoning_effort".into(), effort.into())]),
            ..Conversation::default()
        })
    };
    let fitted = ["minimal", "low", "medium", "high", "max"].map(|effort| render(effort).unwrap());
    assert_eq!(fitted, ["low!", "low!", "high!", "high!", "high!"]);
    assert!(render("utmost").unwrap_err().contains("Bad effort"));
}
