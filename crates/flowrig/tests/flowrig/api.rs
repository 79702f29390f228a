//! Checks the OpenAI-compatible routes over HTTP: whole and streamed replies, stop strings and cancellation.

use std::io::Read;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::*;

fn seeded() -> Value {
    json!({"prompt": "You may copy", "seed": 5, "max_tokens": 60, "ignore_eos": true, "return_token_ids": true})
}

#[test]
fn it_says_what_it_serves_and_listens_on_loopback() {
    let mut command = flowrig("serve", fixture("chat-bf16"));
    command
        .args(["--max_model_len=100", "--kv-cache-memory-bytes", "60K", "-q", "int8"])
        .env("FLOWRIG_ISA", "portable");
    let server = Server::start(&mut command).unwrap();
    assert!(server.url.starts_with("http://127.0.0.1:"));
    for words in ["int8", "kernels: portable, threads: 1", "KV cache: 160 tokens"] {
        assert!(server.log.contains(words), "{}", server.log);
    }
    assert_eq!(server.get("/health").status(), 200);
    let model = &server.get("/v1/models").json::<Value>().unwrap()["data"][0];
    assert_eq!(model["max_model_len"], 100);
    let reply = server.post(
        CHAT,
        &json!({"model": model["id"], "messages": [{"role": "user", "content": "Hi"}], "ignore_eos": true}),
    );
    assert_eq!(reply["usage"]["total_tokens"], 100, "without max_tokens, a chat fills the context");
}

/// A model with random weights often splits a UTF-8 character between tokens, so this tests that too.
#[test]
fn a_stream_adds_up_to_the_whole_reply() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    let settings =
        json!({"n": 3, "seed": 1, "max_tokens": 40, "stop": ["th", "e "], "stream_options": {"include_usage": true}});
    let chat = json!({"messages": [{"role": "user", "content": "Hi"}], "logprobs": true, "top_logprobs": 2});
    let completion = json!({"prompt": ["a", "b é"], "logprobs": 2, "echo": true});
    for (route, body, whole_text, streamed_text, logprobs) in [
        (CHAT, chat, "/message/content", "/delta/content", &["content"][..]),
        (COMPLETIONS, completion, "/text", "/text", &["tokens", "token_logprobs", "top_logprobs", "text_offset"]),
    ] {
        let body = with(&settings, body);
        let (whole, mut events) = (server.post(route, &body), server.stream(route, &body));
        let last = events.pop().unwrap();
        assert_eq!((&last["choices"], &last["usage"]["total_tokens"]), (&json!([]), &whole["usage"]["total_tokens"]));
        assert_eq!(whole["usage"]["completion_tokens"], events.len());
        assert_ne!(whole["choices"][0].pointer(whole_text), whole["choices"][1].pointer(whole_text));
        for (index, choice) in items(&whole["choices"]).iter().enumerate() {
            let parts: Vec<_> =
                events.iter().map(|event| &event["choices"][0]).filter(|part| part["index"] == index).collect();
            let text: String =
                parts.iter().map(|part| part.pointer(streamed_text).unwrap().as_str().unwrap()).collect();
            assert_eq!(choice.pointer(whole_text).unwrap(), &text);
            for name in logprobs {
                let joined: Value = parts.iter().flat_map(|part| items(&part["logprobs"][name])).cloned().collect();
                assert_eq!(choice["logprobs"][name], joined);
            }
            let (last, rest) = parts.split_last().unwrap();
            assert!(choice["finish_reason"].is_string() && last["finish_reason"] == choice["finish_reason"]);
            assert!(rest.iter().all(|part| part["finish_reason"].is_null()));
        }
    }
}

#[test]
fn a_stop_string_that_spans_tokens_ends_the_text_before_it() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    let free = server.complete(&with(&seeded(), json!({"logprobs": 0})));
    let (text, tokens) = (free["text"].as_str().unwrap(), items(&free["logprobs"]["tokens"]));
    let pairs = tokens.windows(2).map(|pair| pair.iter().map(|token| token.as_str().unwrap()).collect::<String>());
    let (index, stop) = pairs.enumerate().skip(3).find(|(_, pair)| pair.is_ascii() && pair.len() > 3).unwrap();
    let before = &text[..text.find(&stop).unwrap()];

    let reply = server.post(COMPLETIONS, &with(&seeded(), json!({"stop": stop})));
    let choice = &reply["choices"][0];
    assert_eq!([&choice["text"], &choice["finish_reason"], &choice["stop_reason"]], [before, "stop", &stop]);
    assert_eq!(reply["usage"]["completion_tokens"], index + 2);
    // The engine runs ahead of the search for stop strings, and what it sampled after the stop must not show.
    let scored = server.complete(&with(&seeded(), json!({"stop": stop, "logprobs": 0})));
    assert_eq!(items(&scored["token_ids"]), &items(&free["token_ids"])[..index + 2]);
    assert_eq!(items(&scored["logprobs"]["tokens"]), &tokens[..index + 2]);
    let kept = server.complete(&with(&seeded(), json!({"stop": [stop], "include_stop_str_in_output": true})));
    assert_eq!(kept["text"], format!("{before}{stop}"));
}

#[test]
fn the_generation_config_gives_end_tokens_and_defaults() {
    let greedy = Server::of(fixture("chat-bf16"), &[]).complete(&with(&seeded(), json!({"temperature": 0})));
    let ids = items(&greedy["token_ids"]);
    let second = ids.iter().position(|id| *id != ids[0]).unwrap();
    let model = copy_of("chat-bf16");
    edit_json(&model.path().join("generation_config.json"), json!({"eos_token_id": [447, ids[second]], "top_k": 1}));
    let server = Server::of(&model, &[]);

    assert_eq!(server.complete(&seeded()), greedy);
    assert_ne!(server.complete(&with(&seeded(), json!({"top_k": -1}))), greedy);
    let ended = server.complete(&with(&seeded(), json!({"ignore_eos": false})));
    assert_eq!((items(&ended["token_ids"]), &ended["finish_reason"]), (&ids[..=second], &json!("stop")));
    let stopped = server.complete(&with(&seeded(), json!({"stop_token_ids": [ids[0]]})));
    assert_eq!([&stopped["text"], &stopped["stop_reason"]], [&json!(""), &ids[0]]);

    // A multimodal checkpoint may name its end token only in the config of its text part.
    std::fs::remove_file(model.path().join("generation_config.json")).unwrap();
    let config = json!({"eos_token_id": null, "text_config": {"eos_token_id": ids[second]}});
    edit_json(&model.path().join("config.json"), config);
    let ended = Server::of(&model, &[]).complete(&with(&seeded(), json!({"ignore_eos": false, "temperature": 0})));
    assert_eq!(items(&ended["token_ids"]), &ids[..=second]);
}

#[test]
fn a_suppressed_token_is_never_sampled_whatever_the_defaults_are() {
    let model = copy_of("chat-bf16");
    edit_json(&model.path().join("generation_config.json"), json!({"suppress_tokens": [300, 1_000_000]}));
    let server = Server::of(&model, &["--generation-config", "vllm"]);
    let choice = server.complete(&with(&seeded(), json!({"temperature": 0, "logit_bias": {"300": 100, "301": 50}})));
    assert!(items(&choice["token_ids"]).iter().all(|id| id == 301), "{choice}");
}

#[test]
fn echo_scores_a_prompt_as_transformers_does_even_when_it_is_cached() {
    let server = Server::of(fixture("base-f32"), &[]);
    let expected: Value = std::fs::read_to_string(fixture("base-f32/expected.json")).unwrap().parse().unwrap();
    for max_tokens in [0, 1, 0] {
        let choice = server
            .complete(&json!({"prompt": [expected["tokens"]], "echo": true, "logprobs": 1, "max_tokens": max_tokens}));
        let logprobs = items(&choice["logprobs"]["token_logprobs"]);
        assert_eq!(logprobs.len(), items(&expected["tokens"]).len() + max_tokens);
        assert!(logprobs[0].is_null() && choice["logprobs"]["top_logprobs"][0].is_null());
        for (ours, theirs) in logprobs[1..].iter().zip(items(&expected["logprobs"])) {
            assert!((ours.as_f64().unwrap() - theirs.as_f64().unwrap()).abs() < 1e-4);
        }
    }
}

#[test]
fn a_prefix_is_shared_only_under_the_same_salt() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    let cached = |salt: &str| {
        let reply = server.post(COMPLETIONS, &json!({"prompt": vec![7; 40], "cache_salt": salt}));
        reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
    };
    assert_eq!(["a", "a", "b"].map(cached), [0, 32, 0]);
}

#[test]
fn a_chat_is_the_completion_of_its_template() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    let parts = json!([{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]);
    let messages = json!([{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]);
    let chat = server.post(CHAT, &with(&seeded(), json!({"messages": messages, "max_completion_tokens": 9})));
    let prompt =
        "<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\nOne\nTwo<|im_end|>\n<|im_start|>assistant\n";
    let completion = server.complete(&with(&seeded(), json!({"prompt": prompt, "max_tokens": 9})));
    assert_eq!(chat["choices"][0]["message"], json!({"role": "assistant", "content": completion["text"]}));
    assert_eq!(chat["choices"][0]["prompt_token_ids"], completion["prompt_token_ids"]);
}

#[test]
fn a_model_without_a_template_serves_completions() {
    let server = Server::of(fixture("base-f16"), &[]);
    assert_eq!(items(&server.complete(&seeded())["token_ids"]).len(), 60);
    let response = server.send(CHAT, json!({"messages": [{"role": "user", "content": "Hi"}]}).to_string());
    assert_eq!(response.status(), 400);
    assert!(response.text().unwrap().contains("no chat template"));
}

#[test]
fn concurrent_clients_get_the_same_bits_from_a_small_cache_as_alone() {
    let body = |seed: usize| {
        with(&seeded(), json!({"prompt": "You may copy. ".repeat(seed + 1), "seed": seed, "logprobs": 3}))
    };
    let alone = Server::of(fixture("chat-bf16"), &[]);
    let flags = ["--threads", "3", "--max-num-batched-tokens", "13", "--kv-cache-memory-bytes", "100K"];
    let crowded = &Server::of(fixture("chat-bf16"), &flags);
    std::thread::scope(|scope| {
        let clients: Vec<_> = (0..12).map(|seed| scope.spawn(move || crowded.complete(&body(seed)))).collect();
        for (seed, client) in clients.into_iter().enumerate() {
            assert_eq!(client.join().unwrap(), alone.complete(&body(seed)));
        }
    });
}

/// The abandoned work would take days, so the blocks come back only if it was cancelled.
#[test]
fn a_client_that_leaves_gives_up_its_place_whether_queued_in_prefill_or_in_decode() {
    let model = long_model();
    let server = Server::of(&model, &["--max-num-seqs", "2", "--max-num-batched-tokens", "4"]);
    let endless = with(&seeded(), json!({"max_tokens": 99_000, "n": 1000}));

    let mut decoding = server.open(COMPLETIONS, &with(&endless, json!({"n": 1})));
    decoding.read_exact(&mut [0; 100]).unwrap();
    let in_prefill = server.open(COMPLETIONS, &json!({"prompt": vec![7; 90_000]}));
    let queued = server.open(COMPLETIONS, &endless);
    wait_until(|| server.metric("num_requests_waiting") == 1000.0 && server.metric("num_requests_running") == 2.0);
    let unstreamed = server.request("POST", COMPLETIONS).timeout(Duration::from_millis(500)).json(&endless).send();
    assert!(unstreamed.unwrap_err().is_timeout());
    drop((queued, in_prefill, decoding));
    wait_until(|| server.metric("kv_cache_usage_perc") + server.metric("num_requests_waiting") == 0.0);
    wait_until(|| server.labelled_metric("request_success_total", "abort") == 2002.0);
}

#[test]
fn every_route_has_exactly_one_start_token() {
    let server = Server::of(fixture("base-f16"), &["--chat-template", "{{ bos_token }}{{ messages[0].content }}"]);
    let tokens = server.post("/tokenize", &json!({"prompt": "Hi"}))["tokens"].take();
    assert_eq!(items(&tokens).iter().filter(|&id| id == 1).count(), 1);
    let written = server.tokenize("<s>Hi");
    let body = json!({"messages": hello(), "input": "Hi", "max_tokens": 1, "max_output_tokens": 1});
    for adds in [false, true] {
        let body = with(&body, json!({"add_special_tokens": adds, "return_token_ids": true}));
        assert_eq!(server.post("/tokenize", &body)["tokens"], written);
        assert_eq!(server.post(CHAT, &body)["prompt_token_ids"], written);
        assert_eq!(server.complete(&with(&body, json!({"prompt": "<s>Hi"})))["prompt_token_ids"], written);
        for (route, count) in [
            (MESSAGES, "/usage/input_tokens"),
            (RESPONSES, "/usage/input_tokens"),
            ("/v1/messages/count_tokens", "/input_tokens"),
        ] {
            assert_eq!(server.post(route, &body).pointer(count).unwrap(), items(&written).len());
        }
    }
}

#[test]
fn the_tokenizer_routes_go_both_ways_and_beyond_the_context() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    let text = "naïve <|im_end|> 😀 ".repeat(100);
    let counted = server.post("/tokenize", &json!({"prompt": text, "return_token_strs": true}));
    assert!(counted["count"] == items(&counted["token_strs"]).len() && counted["count"].as_u64() > Some(512));
    assert_eq!(server.post("/detokenize", &json!({"tokens": counted["tokens"]}))["prompt"], text);
    assert_refused(server.send("/detokenize", r#"{"tokens": [448]}"#), 400, "`tokens`");
    let info: Value = server.get("/tokenizer_info").json().unwrap();
    assert!(info["eos_token"] == "<|im_end|>" && info["chat_template"].as_str().unwrap().contains("im_start"));
    assert_eq!(server.get("/version").json::<Value>().unwrap()["version"], env!("CARGO_PKG_VERSION"));
}

#[test]
fn tools_reach_the_template_as_in_transformers() {
    let file: Value = std::fs::read_to_string(fixture("templates.json")).unwrap().parse().unwrap();
    let case = items(&file["cases"]).last().unwrap();
    let server = Server::of(fixture("chat-bf16"), &["--chat-template", case["template"].as_str().unwrap()]);
    let body = json!({"messages": hello(), "chat_template_kwargs": file["variables"]});
    assert_eq!(server.post("/tokenize", &body)["tokens"], server.tokenize(case["text"].as_str().unwrap()));

    let tools = json!([{"type": "function", "function": {"name": "f", "description": "<é>"}}]);
    let prompt = server.post("/detokenize", &server.post("/tokenize", &json!({"messages": hello(), "tools": tools})));
    let expected = r#"[{"type": "function", "function": {"name": "f", "description": "<é>"}}]|"#;
    assert!(prompt["prompt"].as_str().unwrap().starts_with(expected), "{prompt}");
}

#[test]
fn the_chat_apis_give_the_same_text_whole_and_streamed() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    let common = json!({"seed": 3, "max_tokens": 30, "max_output_tokens": 30, "ignore_eos": true});
    let (system, start) =
        (json!({"role": "system", "content": "Be brief"}), json!({"role": "assistant", "content": "So"}));
    let chat = |changes| server.post(CHAT, &with(&common, changes))["choices"][0]["message"]["content"].take();
    let text = chat(json!({"messages": [system, hello()[0]]}));

    let body = with(&common, json!({"system": "Be brief", "messages": hello()}));
    let (whole, events) = (server.post(MESSAGES, &body), server.stream(MESSAGES, &body));
    assert_eq!(
        (&whole["content"], &whole["stop_reason"]),
        (&json!([{"type": "text", "text": text}]), &json!("max_tokens"))
    );
    assert_eq!(
        (joined(&events, "/delta/text"), &events[events.len() - 2]["usage"]),
        (joined([&text], ""), &whole["usage"])
    );
    let continued = server.post(MESSAGES, &with(&common, json!({"messages": [hello()[0], start]})));
    assert_eq!(
        continued["content"][0]["text"],
        chat(json!({"messages": [hello()[0], start], "continue_final_message": true}))
    );

    let body = with(&common, json!({"instructions": "Be brief", "input": "Hi"}));
    let (whole, events) = (server.post(RESPONSES, &body), server.stream(RESPONSES, &body));
    assert_eq!((&whole["output"][0]["content"][0]["text"], &whole["status"]), (&text, &json!("incomplete")));
    assert_eq!(
        (json!(joined(&events, "/delta")), &events.last().unwrap()["type"]),
        (text, &json!("response.incomplete"))
    );
    assert!(events.iter().enumerate().all(|(index, event)| event["sequence_number"] == index));
}

#[test]
fn offsets_point_into_an_echo_that_lacks_the_start_token() {
    let body = json!({"prompt": "the work is", "echo": true, "logprobs": 0, "max_tokens": 0});
    let choice = Server::of(fixture("base-f16"), &[]).complete(&body);
    let (tokens, offsets) = (items(&choice["logprobs"]["tokens"]), items(&choice["logprobs"]["text_offset"]));
    assert!(tokens[0] == "<s>" && tokens.len() > 3);
    for (token, offset) in tokens.iter().zip(offsets).skip(2) {
        assert!("the work is"[offset.as_u64().unwrap() as usize..].starts_with(token.as_str().unwrap()), "{choice}");
    }
}
