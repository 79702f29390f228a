//! Checks what an operator relies on: API keys, limits, metrics, logs and shutdown.

use std::io::{Read, Write};

use serde_json::{Value, json};

use crate::support::*;

fn short() -> Value {
    json!({"prompt": "Hi", "messages": hello(), "max_tokens": 3, "ignore_eos": true})
}

/// Returns a request that does not end within a test.
fn endless() -> Value {
    with(&short(), json!({"max_tokens": 99_000}))
}

#[test]
fn a_key_is_needed_everywhere_but_for_health_and_metrics() {
    let server = Server::of(fixture("chat-bf16"), &["--api-key", "first", "second"]);
    for route in ["/health", "/ping", "/metrics"] {
        assert_eq!(server.get(route).status(), 200);
    }
    for route in ["/", "/version", "/v1/models", "/tokenizer_info", "/health/../version", "/absent"] {
        assert_eq!(server.get(route).status(), 401);
    }
    for route in [COMPLETIONS, CHAT, RESPONSES, MESSAGES, "/tokenize", "/detokenize"] {
        assert_refused(server.send(route, short().to_string()), 401, "API key");
    }
    let status =
        |header, value| server.request("POST", MESSAGES).header(header, value).json(&short()).send().unwrap().status();
    for (header, value, expected) in [
        ("authorization", "Bearer first", 200),
        ("authorization", "bearer second", 200),
        ("x-api-key", "second", 200),
        ("authorization", "Bearer firs", 401),
        ("authorization", "Bearer ", 401),
        ("authorization", "first", 401),
    ] {
        assert_eq!(status(header, value), expected, "{value}");
    }
    let from_environment = Server::start(flowrig("serve", fixture("chat-bf16")).env("VLLM_API_KEY", "k")).unwrap();
    let status = |key| from_environment.request("GET", "/version").bearer_auth(key).send().unwrap().status().as_u16();
    assert_eq!(["k", "other"].map(status), [200, 401]);
}

#[test]
fn a_key_that_fills_the_queue_does_not_lock_out_or_hold_up_another() {
    let model = long_model();
    let server = Server::of(&model, &["--api-key", "a", "b", "--max-num-seqs", "1", "--max-num-queued-reqs", "50"]);
    let send = |key, body: Value| server.request("POST", COMPLETIONS).bearer_auth(key).json(&body).send().unwrap();
    let _flood = send("a", with(&short(), json!({"n": 1000, "max_tokens": 400, "stream": true, "priority": -5})));
    assert_refused(send("a", short()), 503, "queue is full");
    assert_eq!(send("b", short()).status(), 200);
    assert!(server.metric("num_requests_waiting") > 900.0);
}

#[test]
fn a_background_request_gives_way_unless_the_policy_is_first_come() {
    let model = long_model();
    for (policy, waiting_output) in [("priority", 1.0), ("fcfs", 0.0)] {
        let server = Server::of(&model, &["--max-num-seqs", "1", "--scheduling-policy", policy]);
        let mut background = server.open(COMPLETIONS, &with(&endless(), json!({"priority": 1})));
        background.read_exact(&mut [0; 10]).unwrap();
        let _urgent = server.open(COMPLETIONS, &endless());
        wait_until(|| server.metric("num_requests_waiting") == 1.0);
        background.read_exact(&mut vec![0; if policy == "fcfs" { 20_000 } else { 0 }]).unwrap();
        wait_until(|| server.metric("num_preemptions_total") == waiting_output);
    }
}

#[test]
fn a_reader_that_stalls_has_its_work_paused_while_others_go_on() {
    let server = Server::of(fixture("chat-bf16"), &["--max-num-seqs", "64"]);
    let body = json!({"messages": hello(), "n": 400, "max_tokens": 400, "ignore_eos": true, "stream": true, "logprobs": true, "top_logprobs": 20});
    let (body, mut stalled) = (body.to_string(), std::net::TcpStream::connect(&server.url["http://".len()..]).unwrap());
    write!(stalled, "POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
    wait_until(|| server.metric("generation_tokens_total") > 0.0);
    // Behind all 400 choices in the queue, this runs only once each has given up its place.
    assert_eq!(server.complete(&with(&short(), json!({"priority": 1})))["finish_reason"], "length");
    assert!(server.metric("generation_tokens_total") < 20_000.0 && server.metric("request_success_total") == 1.0);
}

#[test]
fn other_sites_may_call_only_when_they_are_listed() {
    let allowed = |server: &Server, origin: &str| {
        let asking =
            server.request("OPTIONS", CHAT).header("origin", origin).header("access-control-request-method", "POST");
        asking.send().unwrap().headers().contains_key("access-control-allow-origin")
    };
    assert!(!allowed(&Server::of(fixture("chat-bf16"), &[]), "https://a.example"));
    let server = Server::of(fixture("chat-bf16"), &["--allowed-origins", r#"["https://a.example"]"#, "--api-key", "k"]);
    assert!(allowed(&server, "https://a.example") && !allowed(&server, "https://b.example"));
}

#[test]
fn the_metrics_add_up_to_the_replies() {
    let server =
        Server::of(fixture("chat-bf16"), &["--served-model-name", "a \"b\"", "--kv-cache-memory-bytes", "60K"]);
    let body = json!({"prompt": vec![7; 40], "max_tokens": 5, "logit_bias": {"70": 100}});
    server.complete(&body);
    server.complete(&with(&body, json!({"stop": server.post("/detokenize", &json!({"tokens": [70, 70]}))["prompt"]})));
    for (name, value) in [
        ("prompt_tokens_total", 80),
        ("flowrig_prefill_tokens_total", 48),
        ("generation_tokens_total", 7),
        ("prefix_cache_queries_total", 80),
        ("prefix_cache_hits_total", 32),
        ("time_to_first_token_seconds_count", 2),
        ("inter_token_latency_seconds_count", 5),
        ("e2e_request_latency_seconds_count", 2),
        ("request_queue_time_seconds_count", 2),
        ("request_prompt_tokens_sum", 80),
        ("request_generation_tokens_sum", 7),
    ] {
        assert_eq!(server.labelled_metric(name, r#"model_name="a \"b\"""#), f64::from(value), "{name}");
    }
    assert_eq!(
        ["stop", "length", "abort"].map(|reason| server.labelled_metric("request_success_total", reason)),
        [1.0, 1.0, 0.0]
    );
    assert_eq!(server.labelled_metric("cache_config_info", r#"block_size="16",num_gpu_blocks="10""#), 1.0);
}

#[test]
fn health_fails_while_a_step_takes_too_long() {
    let model = long_model();
    let server = Server::of(&model, &["--step-timeout", "0.01", "--max-num-batched-tokens", "8192"]);
    assert_eq!(server.get("/health").status(), 200);
    let slow = server.open(COMPLETIONS, &json!({"prompt": vec![7; 8192]}));
    wait_until(|| server.get("/health").text().unwrap().contains("seems to hang"));
    drop(slow);
    wait_until(|| server.get("/health").status() == 200);
}

#[test]
fn sigterm_lets_requests_finish_and_the_log_has_no_prompts() {
    let model = long_model();
    let mut server = Server::start(flowrig("serve", &model).env("FLOWRIG_LOG_FORMAT", "json")).unwrap();
    assert_eq!(server.send(CHAT, json!({"messages": "secret"}).to_string()).status(), 400);
    let (holder, stream) = (
        server.open(COMPLETIONS, &endless()),
        server.open(COMPLETIONS, &with(&short(), json!({"prompt": "secret", "max_tokens": 500}))),
    );
    let mut half_a_head = std::net::TcpStream::connect(&server.url["http://".len()..]).unwrap();
    half_a_head.write_all(b"GET /hea").unwrap();
    assert_eq!(server.get("/health").status(), 200);
    server.terminate();
    wait_until(|| server.request("GET", "/health").send().is_ok_and(|response| response.status() == 503));
    assert_refused(server.send(COMPLETIONS, short().to_string()), 503, "shutting down");
    assert_eq!(events(stream).len(), 500);
    drop(holder);

    let log = server.join();
    let lines: Vec<Value> = log.lines().map(|line| line.parse().unwrap()).collect();
    assert!(
        lines.iter().any(|line| line["output_tokens"] == 500) && lines.iter().any(|line| line["field"] == "messages")
    );
    assert!(!log.contains("secret") && !log.contains("still in progress"), "{log}");
}

#[test]
fn what_outlasts_the_drain_ends_with_an_error_in_its_own_format() {
    let model = long_model();
    let mut server = Server::of(&model, &["--shutdown-timeout", "0.2"]);
    let body = with(&endless(), json!({"prompt": null, "input": "Hi"}));
    let streams = [CHAT, MESSAGES, RESPONSES].map(|route| server.open(route, &body));
    server.terminate();
    for (stream, message) in streams.into_iter().zip(["/error/message", "/error/message", "/response/error/message"]) {
        assert!(joined(events(stream).last(), message).contains("stopped"));
    }
    server.join();
}
