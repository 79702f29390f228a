//! Compares token ids and rendered templates with what Transformers wrote into the fixtures.

use flowrig_text::{ChatTemplate, Tokenizer, special_tokens, template_in_config};
use rand::prelude::*;
use serde_json::{Map, Value, from_value, json};

use crate::{fixture, tokenizer};

#[test]
fn texts_become_the_same_tokens_and_come_back() {
    for model in ["chat-bf16", "base-f16"] {
        let (tokenizer, expected) =
            (tokenizer(model), fixture(&format!("{model}/expected.json")).parse::<Value>().unwrap());
        for case in expected["texts"].as_array().unwrap() {
            let text = case["text"].as_str().unwrap();
            assert_eq!(json!(tokenizer.encode(text, true).unwrap()), case["tokens"]);
            assert_eq!(tokenizer.decode(&tokenizer.encode(text, false).unwrap()), text);
        }
    }
}

#[test]
fn byte_level_tokens_decode_as_in_the_library() {
    let (ours, library) =
        (tokenizer("chat-bf16"), fixture("chat-bf16/tokenizer.json").parse::<tokenizers::Tokenizer>().unwrap());
    let mut random = StdRng::seed_from_u64(0);
    let ids: Vec<u32> = (0..20_000).map(|_| random.random_range(0..ours.id_count() as u32)).collect();
    assert_eq!(ours.decode(&ids), library.decode(&ids, false).unwrap());
    assert!(ours.bytes(ours.id_count() as u32).is_empty());
}

#[test]
fn a_text_has_one_start_token_whether_or_not_it_writes_it() {
    let tokenizer = tokenizer("base-f16");
    let start = tokenizer.id("<s>").unwrap();
    for (text, add) in [("Work", true), ("<s>Work", true), ("<s>Work", false)] {
        let tokens = tokenizer.encode(text, add).unwrap();
        assert!(tokens[0] == start && !tokens[1..].contains(&start), "{text} gives {tokens:?}");
    }
}

#[test]
fn a_saved_truncation_does_not_cut_prompts() {
    let mut file: Value = fixture("chat-bf16/tokenizer.json").parse().unwrap();
    file["truncation"] = json!({"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"});
    assert!(Tokenizer::from_json(&file.to_string()).unwrap().encode("one two three", false).unwrap().len() > 2);
}

#[test]
fn templates_give_the_same_bytes() {
    let file: Value = fixture("templates.json").parse().unwrap();
    for case in file["cases"].as_array().unwrap() {
        let template =
            ChatTemplate::new(case["template"].as_str().unwrap(), &special_tokens(&file["special_tokens"])).unwrap();
        let text = template
            .render(from_value(file["messages"].clone()).unwrap(), from_value(file["variables"].clone()).unwrap());
        assert_eq!(text.unwrap(), case["text"].as_str().unwrap());
    }
}

#[test]
fn a_template_that_refuses_or_never_ends_is_an_error() {
    let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    for (source, words) in
        [("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"), (endless, "too large")]
    {
        let error = ChatTemplate::new(source, &Map::new()).unwrap().render(Vec::new(), Map::new()).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn older_tokenizer_configs_are_read() {
    let named = json!([{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]);
    let config =
        json!({"chat_template": named, "bos_token": {"content": "<s>"}, "add_bos_token": true, "pad_token": null});
    assert_eq!(template_in_config(&config, "default"), Some("b"));
    assert_eq!(Value::from(special_tokens(&config)), json!({"bos_token": "<s>"}));
}
