//! Checks rolling updates, during which different models have one served name.

use super::failover::{LOSSES, Stream};
use super::wire::{Fault, Network};
use super::*;

fn model_digest(worker: &Server) -> u64 {
    let card: Value = worker.get("/health").headers()["flowrig-worker"].to_str().unwrap().parse().unwrap();
    card["model_digest"].as_u64().unwrap()
}

fn fingerprint(worker: &Server) -> Value {
    worker.post(RESPONSES, &json!({"input": "Hi", "max_output_tokens": 1}))["system_fingerprint"].take()
}

#[test]
fn a_stream_moves_to_a_copy_but_to_no_other_weights_or_formats() {
    let (base, copy, tuned) = (fixture("chat-bf16"), copy_of("chat-bf16"), fine_tuned(copy_of("chat-bf16")));
    let (first, network) = (worker(&base, &[]), Network::default());
    let wire = network.wire(&first);
    for (second, takes_over) in [
        (worker(&copy, &["--dtype", "bfloat16", "--max-model-len", "300", "--block-size", "32"]), true),
        (worker(&tuned, &[]), false),
        (worker(&base, &["-q", "int8"]), false),
        (worker(&base, &["--kv-cache-dtype", "int8"]), false),
    ] {
        assert_eq!(fingerprint(&second) == fingerprint(&first), takes_over);
        let router = router(&[&wire, &second.url], &["--policy", "round-robin"]);
        network.log().faults = [Fault::Cut(3000)].into();
        for _ in 0..2 {
            assert_eq!(router.stream(COMPLETIONS, &with(&endless(), json!({"max_tokens": 40}))).len(), 40);
        }
        assert_eq!(router.metric(LOSSES), 1.0);
        assert_eq!((second.metric("generation_tokens_total") - 1.0) % 40.0 > 0.0, takes_over, "{}", second.log);
    }
}

#[test]
fn a_stream_stays_on_the_old_model_while_that_drains_and_ends_with_an_error_when_it_dies() {
    let (base, tuned) = (long_model(), fine_tuned(long_model()));
    let workers = [worker(&base, &[]), worker(&tuned, &[])];
    let router = router(&[&workers[0].url, &workers[1].url], &["--failover-timeout", "0.5"]);
    let mut stream = Stream::open(&router);
    stream.texts(5);
    let old = workers.iter().position(|worker| worker.metric("num_requests_running") == 1.0).unwrap();
    workers[old].terminate();
    wait_until(|| workers_up(&router) == 1);
    let drawn = workers[old].metric("generation_tokens_total") as usize;
    assert_eq!(stream.texts(drawn + 100).len(), drawn + 100);
    workers[old].signal("KILL");
    assert!(joined(&stream.events().last(), "/error/message").contains("same weights"));
    assert_eq!(workers[1 - old].metric("prompt_tokens_total"), 0.0);
}

#[test]
fn a_reply_that_is_not_streamed_starts_again_on_the_new_model() {
    let (old, network) = (worker(fixture("chat-bf16"), &[]), Network::default());
    let new = worker(fixture("base-f32"), &[]);
    let router = router(&[&network.wire(&old), &new.url], &["--policy", "round-robin", "--max-retries", "1"]);
    let body = json!({"prompt": [40, 41], "max_tokens": 60, "ignore_eos": true, "temperature": 0});
    let [old_text, new_text] = [&old, &new].map(|worker| worker.complete(&body)["text"].take());
    network.log().faults = [Fault::Cut(400)].into();
    let texts = [(); 2].map(|()| router.complete(&body)["text"].take());
    assert!(texts.iter().all(|text| [&old_text, &new_text].contains(&text)), "{texts:?}");
    assert!(old_text != new_text && router.metric(LOSSES) == 1.0);
}

/// A router learns only with its next probe that another model has started at a worker's address.
#[test]
fn a_worker_itself_refuses_the_tokens_of_another_model() {
    let worker = worker(fixture("chat-bf16"), &[]);
    let send = |digest: u64| {
        let handover = json!({"id": 1, "created": 1, "seed": 1, "marks": [[0, 5, null]], "model_digest": digest});
        let handover = handover.to_string();
        let request = worker.request("POST", COMPLETIONS).header("flowrig-relay", handover.len());
        request.body(handover + r#"{"prompt":"a"}"#).send().unwrap()
    };
    assert_eq!(send(model_digest(&worker)).status(), 200);
    assert_refused(send(model_digest(&worker) ^ 1), 503, "other weights");
}

#[test]
fn a_reply_moves_only_between_workers_that_make_the_same_prompt_and_reply_of_a_request() {
    let digest = |flags: &[&str]| model_digest(&worker(fixture("chat-bf16"), flags));
    let plain = digest(&[]);
    assert_eq!(digest(&["--max-logprobs", "5", "--chat-template-content-format", "auto"]), plain);
    for flags in [
        &["--allow-control-tokens"][..],
        &["--chat-template", "{{ messages[0].content }}"],
        &["--chat-template-content-format", "openai"],
        &["--default-chat-template-kwargs", r#"{"enable_thinking": false}"#],
        &["--tool-call-parser", "granite"],
        &["--reasoning-parser", "seed_oss"],
        &["--override-generation-config", r#"{"temperature": 0.123}"#],
        &["--return-tokens-as-token-ids"],
    ] {
        assert_ne!(digest(flags), plain, "{flags:?}");
    }
}
