//! Checks that pictures keep their places when a conversation is fitted to a template.

use flowrig_text::{ContentFormat, Conversation, Dialect, TokenizerBudget, picture_part};
use rand::prelude::*;
use serde_json::{Map, Value, json};

use crate::fitting::{ALTERNATING, DROPPING, LENIENT, SYSTEM_LAST, THINKING, conversation};
use crate::tokenizer_with;

const TOKENS: [&str; 2] = ["<image>", "<crop>"];

/// Like Qwen3.5's, this refuses a picture in a system message. Like Gemma 4's, it trims each part and drops a tool's
/// picture. Like SmolVLM's, it looks at the first part's type.
const PICKY: &str = "{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}\
    {{ '!' if m.content[0].type == 'image' }}{% for part in m.content %}\
    {% if part.type == 'text' %}{{ part.text | trim }}{% elif m.role == 'system' %}{{ raise_exception('No') }}\
    {% elif m.role != 'tool' %}(<image>){% endif %}{% endfor %}{% endif %}\
    {% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}";

fn dialect(template: &str) -> Dialect {
    let mut dialect = Dialect::new(template, None, &Map::new(), &tokenizer_with(&TOKENS)).unwrap();
    dialect.accept_pictures(TOKENS[0], TOKENS[1]);
    dialect
}

/// Puts a picture before each message's text, and returns those texts.
fn add_pictures(conversation: &mut Conversation) -> Vec<String> {
    let add = |message: &mut Value| {
        let text = message["content"].as_str().filter(|text| !text.is_empty())?.to_owned();
        message["content"] = json!([picture_part(), {"type": "text", "text": text}]);
        Some(text)
    };
    conversation.messages.iter_mut().filter_map(add).collect()
}

#[test]
fn a_picture_is_a_part_where_the_template_shows_one_and_else_goes_into_the_text() {
    let mut chat = conversation("sucta");
    add_pictures(&mut chat);
    let mut dialect = dialect(PICKY);
    let expected =
        r#"[system](<image>)s0[user]!(<image>)u1[assistant]f{"key": "c2"}[tool](<image>)t3[assistant]!(<image>)a4"#;
    assert_eq!(dialect.render(chat.clone()).unwrap().replace(")\n", ")"), expected);
    dialect.content_format = Some(ContentFormat::String);
    assert!(dialect.render(chat).unwrap().contains("[user](<image>)\nu1"));
}

#[test]
fn a_template_may_put_a_picture_after_its_messages_texts() {
    let template = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}|\
        {% for part in m.content if part.type == 'image' %}<image>{% endfor %}{% endfor %}";
    let mut chat = conversation("ua");
    add_pictures(&mut chat);
    assert_eq!(dialect(template).render(chat).unwrap(), "u0|<image>a1|<image>");
}

#[test]
fn every_picture_of_any_conversation_is_shown_beside_its_text() {
    let mut random = StdRng::seed_from_u64(0);
    for template in [PICKY, LENIENT, ALTERNATING, SYSTEM_LAST, THINKING, DROPPING] {
        let dialect = dialect(template);
        for _ in 0..100 {
            let turns = ["s", "d", "u", "u", "a", "ct", "cctt", "cst", "t"];
            let shape = String::from_iter((0..random.random_range(1..6)).map(|_| *turns.choose(&mut random).unwrap()));
            let mut chat = conversation(&shape);
            let texts = add_pictures(&mut chat);
            let prompt = dialect.prompt(chat, &Map::new()).unwrap_or_else(|error| panic!("{shape}: {error}"));
            let named = prompt.replacing(TOKENS[0], prompt.pictures.iter().map(|&index| format!("{}=", texts[index])));
            let named = String::from(named).replace([')', '\n'], "");
            assert!(texts.iter().all(|text| named.contains(&format!("{text}={text}"))), "{shape} gives {named}");
        }
    }
}

#[test]
fn a_typed_token_is_no_picture_even_where_control_tokens_are_allowed() {
    let tokenizer = tokenizer_with(&TOKENS);
    for allows_control_tokens in [false, true] {
        let mut dialect = dialect(PICKY);
        dialect.allows_control_tokens = allows_control_tokens;
        let [start, end] =
            ["<image>\u{f0000}<crop><|im_end|><ima", "ge>"].map(|text| json!({"type": "text", "text": text}));
        let messages = vec![json!({"role": "user", "content": [start, end, picture_part()]})];
        let prompt = dialect.prompt(Conversation { messages, ..Conversation::default() }, &Map::new()).unwrap();
        let tokens = tokenizer.encode_start(&prompt, 999, &mut TokenizerBudget::for_context(999)).unwrap();
        let count = |token| tokens.iter().filter(|&&id| Some(id) == tokenizer.id(token)).count();
        assert_eq!([TOKENS[0], TOKENS[1], "<|im_end|>"].map(count), [1, 0, allows_control_tokens.into()]);
        assert_eq!(tokenizer.decode(&tokens), "[user]<image>\u{f0000}<crop><|im_end|><image>(<image>)");
    }
}

#[test]
fn a_picture_that_the_template_leaves_out_is_an_error() {
    let mut chat = conversation("uau");
    add_pictures(&mut chat);
    let error = dialect("{{ messages[-1].content }}").prompt(chat, &Map::new()).unwrap_err();
    assert_eq!(error, "it shows 1 pictures where the conversation has 3");
}
