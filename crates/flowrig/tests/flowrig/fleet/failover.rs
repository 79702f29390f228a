//! Checks that a router continues a reply on another worker when its own is lost.

use std::io::{BufRead, BufReader, Lines};

use flowrig_text::ToolFormat;
use reqwest::blocking::Response;
use serde_json::{Value, json};

use super::wire::{Fault, Network};
use super::*;

pub(super) const LOSSES: &str = "flowrig_router_lost_workers_total";

fn requests() -> Vec<(&'static str, Value)> {
    let text = json!({"prompt": "Once", "max_tokens": 24, "seed": 3, "stream_options": {"include_usage": true}});
    let schema =
        json!({"type": "object", "properties": {"city": {"type": "string", "maxLength": 9}}, "required": ["city"]});
    let call = ToolFormat::Hermes.write(&[("weather", &json!({"city": "Os\"é"})), ("weather", &json!({"city": "B"}))]);
    let chat = json!({"messages": hello(), "max_tokens": 200, "seed": 4});
    let calling = with(&chat, json!({"structured_outputs": {"choice": [format!("Wait.{call}")]}}));
    let tools = json!([{"type": "function", "function": {"name": "weather", "parameters": schema}}]);
    let stopping = json!({"structured_outputs": {"regex": "[ab]{1,9}é(xy){3}z"}, "stop": "xyxy", "n": 3});
    vec![
        (COMPLETIONS, with(&text, json!({"frequency_penalty": 1.5, "repetition_penalty": 1.3, "min_tokens": 20}))),
        (COMPLETIONS, with(&text, json!({"prompt": ["Once", "Twice"], "n": 2, "echo": true, "logprobs": 1}))),
        (COMPLETIONS, with(&text, stopping)),
        (COMPLETIONS, with(&text, json!({"allowed_token_ids": [40, 41, 42], "stop_token_ids": [40], "n": 4}))),
        (COMPLETIONS, with(&text, json!({"prompt": "<think>", "thinking_token_budget": 9, "stream_interval": 3}))),
        (CHAT, with(&chat, json!({"tools": tools, "tool_choice": "required", "parallel_tool_calls": false}))),
        (CHAT, with(&calling, json!({"tools": tools, "logprobs": true, "prompt_logprobs": 0}))),
        (MESSAGES, with(&calling, json!({"tools": [{"name": "weather", "input_schema": schema}]}))),
        (
            RESPONSES,
            with(
                &calling,
                json!({"input": "Hi", "tools": [{"type": "function", "name": "weather", "parameters": schema}]}),
            ),
        ),
    ]
}

#[test]
fn a_reply_that_is_cut_anywhere_goes_on_as_if_it_were_not() {
    let (model, network) = (long_model(), Network::default());
    let workers = [(); 2].map(|()| worker(&model, &["--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]));
    let router = router(&[&network.wire(&workers[0]), &network.wire(&workers[1])], &[]);
    for ((route, body), is_streamed) in requests().iter().flat_map(|request| [(request, true), (request, false)]) {
        let expected = reply(&workers[0], route, body, is_streamed);
        network.log().bytes = 0;
        assert_eq!(reply(&router, route, body, is_streamed), expected);
        let (len, losses) = (network.log().bytes, router.metric(LOSSES));
        for cuts in [&[0][..], &[len / 4], &[len / 2], &[len * 3 / 4], &[len - 20], &[len / 3, len / 4]] {
            network.log().faults = cuts.iter().map(|&end| Fault::Cut(end)).collect();
            assert_eq!(reply(&router, route, body, is_streamed), expected, "{route} {body}, cut at {cuts:?}");
        }
        network.log().faults.clear();
        assert!(router.metric(LOSSES) >= losses + 6.0);
    }
}

#[test]
fn the_next_worker_draws_only_what_is_missing_and_with_the_same_seed() {
    let (model, network) = (long_model(), Network::default());
    let workers = [(); 2].map(|()| worker(&model, &[]));
    let router = router(&[&network.wire(&workers[0]), &network.wire(&workers[1])], &["--policy", "round-robin"]);
    // With a seed, a choice's random numbers depend only on the position, so equal prompts give equal replies.
    let body = json!({"prompt": ["Once", "Once"], "max_tokens": 200, "ignore_eos": true});
    network.log().faults = [Fault::Cut(60_000)].into();
    let events = router.stream(COMPLETIONS, &body);
    let text =
        |index: usize| joined(events.iter().filter(|event| event["choices"][0]["index"] == index), "/choices/0/text");
    assert!(events.len() == 400 && text(0) == text(1) && router.metric(LOSSES) == 1.0);
    assert!(workers[1].metric("generation_tokens_total") < 300.0);
}

pub(super) struct Stream(Lines<BufReader<Response>>);

impl Stream {
    pub fn open(server: &Server) -> Self {
        Self(BufReader::new(server.open(COMPLETIONS, &endless())).lines())
    }

    pub fn events(&mut self) -> impl Iterator<Item = Value> {
        (&mut self.0).filter_map(|line| line.unwrap().strip_prefix("data: ")?.parse().ok())
    }

    pub fn texts(&mut self, count: usize) -> Vec<String> {
        self.events().take(count).map(|event| event["choices"][0]["text"].as_str().unwrap().into()).collect()
    }
}

#[test]
fn a_stream_leaves_a_worker_that_is_killed_frozen_or_drained() {
    let model = long_model();
    for signal in ["KILL", "STOP", "TERM"] {
        let mut workers = [(); 2].map(|()| worker(&model, &[]));
        let router = router(&[&workers[0].url, &workers[1].url], &["--worker-timeout", "3"]);
        let mut stream = Stream::open(&router);
        let mut texts = stream.texts(5);
        let first = workers.iter().position(|worker| worker.metric("num_requests_running") == 1.0).unwrap();
        workers[first].signal(signal);
        wait_until(|| workers[1 - first].metric("generation_tokens_total") > 0.0);
        if signal == "TERM" {
            workers[first].join();
            assert_eq!([router.metric(LOSSES), router.metric("flowrig_router_handovers_total")], [0.0, 1.0]);
        }
        texts.extend(stream.texts(router.metric("flowrig_router_generation_tokens_total") as usize + 20));
        drop(stream);
        wait_until(|| workers[1 - first].metric("num_requests_running") == 0.0);
        assert_eq!(texts, Stream::open(&workers[1 - first]).texts(texts.len()), "{signal}");
    }
}

#[test]
fn a_reply_stays_on_the_last_worker_while_that_drains_and_ends_with_an_error_when_it_dies() {
    let model = long_model();
    let worker = worker(&model, &[]);
    let router = router(&[&worker.url], &["--failover-timeout", "0.5", "--worker-timeout", "5"]);
    let mut stream = Stream::open(&router);
    worker.terminate();
    wait_until(|| workers_up(&router) == 0);
    let drawn = worker.metric("generation_tokens_total") as usize;
    assert_eq!(stream.texts(drawn + 100).len(), drawn + 100);
    drop(worker);
    assert!(stream.events().last().unwrap()["error"]["message"].as_str().unwrap().contains("No worker"));
    assert_refused(router.get("/health"), 503, "No worker");
    assert_refused(router.send(COMPLETIONS, endless().to_string()), 503, "No worker");
}

#[test]
fn a_request_that_loses_every_worker_is_given_up_before_it_has_had_them_all() {
    let (worker, network) = (worker(fixture("chat-bf16"), &[]), Network::default());
    let wires = [(); 6].map(|()| network.wire(&worker));
    let body = json!({"messages": hello(), "input": "Hi", "max_tokens": 50, "ignore_eos": true});
    let router = router(&wires.each_ref().map(String::as_str), &["--max-retries", "2"]);
    network.log().faults = [Fault::Cut(0); 9].into();
    let refusal = router.send(CHAT, body.to_string());
    assert_eq!(refusal.headers()["x-should-retry"], "false");
    assert_refused(refusal, 502, "--max-retries");
    assert_eq!(network.log().posts, 3);
    for (route, pointer) in [(CHAT, "/error/message"), (MESSAGES, "/error/message"), (RESPONSES, "/message")] {
        network.log().faults = [Fault::Cut(900); 9].into();
        assert!(joined(router.stream(route, &body).last(), pointer).contains("--max-retries"), "{route}");
    }
}

#[test]
fn a_long_reply_under_a_costly_grammar_is_continued() {
    let (model, network) = (long_model(), Network::default());
    let worker = worker(&model, &[]);
    let router = router(&[&network.wire(&worker)], &[]);
    let bias = Value::from_iter([(worker.tokenize("!")[0].to_string(), -100)]);
    let body = json!({"prompt": "a", "max_tokens": 4200, "seed": 1, "logit_bias": bias});
    let body = with(&body, json!({"structured_outputs": {"regex": "[a-z ]*e[a-z ]{0,200}!"}}));
    let expected = reply(&router, COMPLETIONS, &body, true);
    let end = network.log().bytes * 98 / 100;
    network.log().faults = [Fault::Cut(end)].into();
    assert_eq!(items(&reply(&router, COMPLETIONS, &body, true)).last(), items(&expected).last());
    assert_eq!(router.metric(LOSSES), 1.0);
}

#[test]
fn a_draining_worker_keeps_a_reply_until_another_has_a_place_for_it() {
    let model = long_model();
    let [mut draining, full] = [(); 2].map(|()| worker(&model, &["--max-num-seqs", "1"]));
    let router = router(&[&draining.url, &full.url], &[]);
    let mut streams = [(); 2].map(|()| Stream::open(&router));
    streams.iter_mut().for_each(|stream| drop(stream.texts(1)));
    draining.terminate();
    wait_until(|| full.metric("num_requests_waiting") == 1.0);
    let drawn = draining.metric("generation_tokens_total");
    wait_until(|| draining.metric("generation_tokens_total") > drawn + 50.0);
    assert_eq!(router.metric("flowrig_router_handovers_total"), 0.0);
    drop(streams);
    draining.join();
}

#[test]
fn other_servers_get_a_request_again_only_if_the_client_has_nothing_of_it() {
    let (worker, network) = (worker(fixture("chat-bf16"), &[]), Network::default());
    network.log().hides_cards = true;
    let router = router(&[&network.wire(&worker), &network.wire(&worker)], &[]);
    let body = with(&endless(), json!({"max_tokens": 40}));
    for (is_streamed, end) in [(false, 300), (true, 250)] {
        network.log().faults = [Fault::Cut(end)].into();
        assert_eq!(reply(&router, COMPLETIONS, &body, is_streamed), reply(&worker, COMPLETIONS, &body, is_streamed));
    }
    assert_eq!(router.metric(LOSSES), 2.0);
    network.log().faults = [Fault::Cut(3000)].into();
    let events = router.stream(COMPLETIONS, &body);
    assert!(events.len() > 2 && joined(events.last(), "/error/message").contains("can be continued"));
}

#[test]
fn a_worker_refuses_a_handover_that_does_not_fit() {
    let worker = worker(fixture("chat-bf16"), &[]);
    let send = |len: Option<&str>, marks: Value| {
        let handover = json!({"id": 1, "created": 1, "seed": 1, "marks": marks}).to_string();
        let len = len.map_or(handover.len().to_string(), String::from);
        worker
            .request("POST", COMPLETIONS)
            .header("flowrig-relay", len)
            .body(handover + r#"{"prompt":"a"}"#)
            .send()
            .unwrap()
    };
    assert_refused(send(None, json!([[1, 5, null]])), 400, "does not fit");
    assert_refused(send(None, json!([[0, 5, "Length"], [0, 5, null]])), 400, "does not fit");
    assert_refused(send(None, json!([[0, 5000, null]])), 400, "out of range");
    assert_refused(send(None, json!(vec![json!([0, 5, null]); 600])), 400, "maximum context length");
    assert_refused(send(Some("9"), json!([])), 400, "is not valid");
    for len in ["x", "-1", "900", "99999999999"] {
        assert_refused(send(Some(len), json!([])), 400, "must be the length");
    }
    assert_eq!(send(None, json!(vec![json!([0, 5, null]); 30])).status(), 200);
}
