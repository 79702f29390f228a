//! Checks the request fields that steer sampling, or report on it.

use serde_json::{Value, json};

use crate::support::*;

fn ids(server: &Server, changes: Value) -> Vec<u64> {
    let body = json!({"prompt": "You may", "max_tokens": 6, "temperature": 0, "return_token_ids": true});
    items(&server.complete(&with(&body, changes))["token_ids"]).iter().map(|id| id.as_u64().unwrap()).collect()
}

#[test]
fn biases_allowed_ids_and_bad_words_decide_the_tokens() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    let first = ids(&server, json!({}))[0];
    assert_eq!(ids(&server, json!({"logit_bias": {"70": 100}})), [70; 6]);
    assert_ne!(ids(&server, json!({"logit_bias": {first.to_string(): -100}}))[0], first);
    let allowed = ids(&server, json!({"allowed_token_ids": [70, 71], "temperature": 100, "max_tokens": 60, "seed": 1}));
    assert!(allowed.contains(&70) && allowed.contains(&71) && allowed.iter().all(|id| [70, 71].contains(id)));
    let [q, z] = ["q", "z"].map(|letter| server.tokenize(letter)[0].to_string());
    let biased = json!({"prompt": "a", "max_tokens": 6, "logit_bias": {q: 100, z: 50}, "bad_words": ["qqq"]});
    assert_eq!(server.complete(&biased)["text"], "qqzqqz");
}

#[test]
fn either_end_token_and_any_stop_wait_for_the_minimum() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    for end in [0, 2] {
        let eager = json!({"logit_bias": {end.to_string(): 100, "70": 50}});
        assert_eq!(ids(&server, eager.clone()), [end]);
        assert_eq!(ids(&server, with(&eager, json!({"min_tokens": 2}))), [70, 70, end]);
        assert_eq!(ids(&server, with(&eager, json!({"ignore_eos": true}))), [end; 6]);
    }
    let letter = server.post("/detokenize", &json!({"tokens": [70]}))["prompt"].take();
    assert_eq!(ids(&server, json!({"logit_bias": {"70": 100}, "stop": letter, "min_tokens": 3})).len(), 4);
}

#[test]
fn rows_beyond_the_tokenizer_are_never_drawn_and_have_no_text() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    assert!(ids(&server, json!({"logit_bias": {"440": 100}})).iter().all(|&id| id < 400));
    let scored = server.complete(&json!({"prompt": [5, 440], "echo": true, "max_tokens": 0, "logprobs": 0}));
    assert!(scored["logprobs"]["tokens"][1] == "" && scored["logprobs"]["token_logprobs"][1].is_f64());
}

#[test]
fn logprobs_ignore_masks_and_biases_and_agree_with_the_prompts() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    let forced =
        json!({"prompt": [5, 6], "max_tokens": 1, "logprobs": 0, "allowed_token_ids": [70], "logit_bias": {"70": 9}});
    let scored = server.complete(&json!({"prompt": [5, 6, 70], "max_tokens": 1, "prompt_logprobs": 2}));
    let [first, _, last] = items(&scored["prompt_logprobs"]) else { panic!("{scored}") };
    assert!(first.is_null() && last["70"]["logprob"] == server.complete(&forced)["logprobs"]["token_logprobs"][0]);
    let ranks = Vec::from_iter(last.as_object().unwrap().values().map(|entry| entry["rank"].as_u64().unwrap()));
    assert!(ranks[0] > 2 && ranks[1..] == [1, 2], "{last}");
}

#[test]
fn a_prompt_is_cut_only_on_request_and_keeps_its_end() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    let kept = |prompt: Value, count: i64| {
        let body =
            json!({"prompt": prompt, "truncate_prompt_tokens": count, "max_tokens": 12, "return_token_ids": true});
        server.complete(&body)["prompt_token_ids"].take()
    };
    assert_eq!(kept(json!([5, 6, 7]), 2), json!([6, 7]));
    assert_eq!(items(&kept(json!(vec![5; 900]), -1)).len(), 500);
    let end = server.tokenize(" the end");
    assert_eq!(kept(json!("word ".repeat(200_000) + "and the end"), items(&end).len() as i64), end);
}

#[test]
fn two_requests_that_cannot_both_fit_take_few_preemptions_and_give_the_same_tokens() {
    let server = Server::of(fixture("chat-bf16"), &["--kv-cache-memory-bytes", "60K"]);
    let body = json!({"prompt": [[5, 6], [7, 8]], "max_tokens": 150, "ignore_eos": true, "seed": 1});
    let together = server.post(COMPLETIONS, &body);
    assert_eq!(server.metric("num_preemptions_total"), 1.0);
    for (prompt, choice) in items(&body["prompt"]).iter().zip(items(&together["choices"])) {
        assert_eq!(server.complete(&with(&body, json!({"prompt": prompt})))["text"], choice["text"]);
    }
}
