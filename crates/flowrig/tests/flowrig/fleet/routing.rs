//! Checks the router as a server: how it relays requests, and which worker it picks.

use serde_json::json;

use super::*;

#[test]
fn it_answers_as_a_server_does() {
    let worker = worker(fixture("chat-bf16"), &[]);
    let router = router(&[&format!("{}/v1/", worker.url)], &[]);
    let chat = json!({"messages": hello(), "max_tokens": 5, "seed": 1}).to_string();
    let requests = [
        ("GET", "/v1/models", ""),
        ("GET", "/v1/models/tiny", ""),
        ("GET", "/v1/models/other", ""),
        ("GET", "/version", ""),
        ("GET", "/tokenizer_info", ""),
        ("GET", "/nowhere", ""),
        ("GET", CHAT, ""),
        ("POST", "/tokenize", &chat),
        ("POST", "/detokenize", r#"{"tokens": [40]}"#),
        ("POST", "/v1/messages/count_tokens", &chat),
        ("POST", "/v1/embeddings", "{}"),
        ("POST", CHAT, &format!("\u{feff}{chat}")),
        ("POST", MESSAGES, &chat),
        ("POST", MESSAGES, "{}"),
        ("POST", MESSAGES, "{"),
        ("POST", COMPLETIONS, r#"{"prompt": "a", "model": "other"}"#),
        ("POST", COMPLETIONS, r#"{"prompt": "a", "model": 5}"#),
        ("POST", COMPLETIONS, r#"{"prompt": "a", "stream": "yes"}"#),
        ("POST", COMPLETIONS, r#"{"prompt": "a", "top_p": 3, "stream": true}"#),
        ("POST", COMPLETIONS, r#"{"prompt": "a b", "echo": true, "max_tokens": 0, "logprobs": 1}"#),
        ("POST", COMPLETIONS, &format!(r#"{{"prompt": {}{}}}"#, "[".repeat(5000), "]".repeat(5000))),
        ("POST", COMPLETIONS, &" ".repeat(17 << 20)),
    ];
    for (method, route, body) in requests {
        let [direct, routed] = [&worker, &router].map(|server| {
            let response = server.request(method, route).body(body.to_owned()).send().unwrap();
            (response.status(), response.headers()["content-type"].clone(), comparable(response.json().unwrap()))
        });
        assert_eq!(routed, direct, "{method} {route} {body:.80}");
    }
    assert!(router.get("/").text().unwrap().contains("<html"));
    let relayed = router.request("POST", CHAT).header("flowrig-relay", "3").body(chat).send().unwrap();
    assert_eq!(relayed.status(), 200, "a client's headers do not reach a worker");
    assert_refused(router.send("/cluster/prefill", ""), 404, "no route");
}

#[test]
fn each_model_goes_to_its_own_workers() {
    let workers = [("chat-bf16", "chat"), ("base-f32", "base")]
        .map(|(model, name)| Server::of(fixture(model), &["--served-model-name", name]));
    let router = router(&[&workers[0].url, &workers[1].url], &["--worker-timeout", "5"]);
    let body = |name| json!({"model": name, "prompt": [40, 41], "seed": 1});
    for (worker, name) in workers.iter().zip(["chat", "base"]) {
        assert_eq!(reply(&router, COMPLETIONS, &body(name), false), reply(worker, COMPLETIONS, &body(name), false));
    }
    assert_eq!(items(&router.get("/v1/models").json::<Value>().unwrap()["data"]).len(), 2);
    assert_refused(router.send(COMPLETIONS, body("").to_string()), 400, "`base`, `chat`");
    workers[1].signal("KILL");
    assert_refused(router.send(COMPLETIONS, body("base").to_string()), 503, "No worker");
    router.post(COMPLETIONS, &body("chat"));
}

#[test]
fn conversations_find_their_cache_and_spread_over_the_workers() {
    let cached_share = |policy| {
        let workers = [(); 2].map(|()| worker(fixture("chat-bf16"), &[]));
        let router = router(&[&workers[0].url, &workers[1].url], &["--policy", policy]);
        for (turn, conversation) in (1..=2).flat_map(|turn| (0..25).map(move |conversation| (turn, conversation))) {
            let prompt = [tokens(999, 32), tokens(conversation, 48 * turn)].concat();
            router.post(COMPLETIONS, &json!({"prompt": prompt, "max_tokens": 1}));
        }
        assert!(workers.iter().all(|worker| worker.metric("request_success_total") < 1.3 * 25.0));
        workers.iter().map(|worker| worker.metric("prefix_cache_hits_total")).sum::<f64>() / 25.0
    };
    assert!(cached_share("dualmap") > 32.0 + 80.0 - 4.0);
    assert!(cached_share("round-robin") <= 32.0 + 32.0);
}

#[test]
fn it_has_keys_and_a_queue_limit() {
    let (model, body) = (long_model(), json!({"prompt": "a", "max_tokens": 1}).to_string());
    let worker = worker(&model, &["--api-key", "one", "two"]);
    for flags in [&["--api-key", "one", "two"][..], &["--api-key", "outer", "two", "--worker-api-key", "one"]] {
        let router = router(&[&worker.url], &[flags, &["--max-num-queued-reqs", "1"]].concat());
        let send = |body: &str| {
            router.request("POST", COMPLETIONS).header("x-api-key", "two").body(body.to_owned()).send().unwrap()
        };
        assert_refused(router.send(COMPLETIONS, body.clone()), 401, "API key");
        assert_eq!([router.get("/health").status(), send(&body).status()], [200, 200]);
        let stream = send(&with(&endless(), json!({"stream": true})).to_string());
        assert_refused(send(&body), 503, "queue is full");
        drop(stream);
        wait_until(|| send(&body).status() == 200 && worker.metric("num_requests_running") == 0.0);
    }
    let mut keyless = Server::start(&mut router_command(&["--worker", &worker.url])).unwrap();
    assert_refused(keyless.get("/health"), 503, "No worker");
    keyless.terminate();
    let log = keyless.join() + &keyless.log;
    assert!(log.contains("--worker-api-key"), "{log}");
}

#[test]
fn a_full_worker_is_passed_over_and_a_stopped_router_ends_its_streams() {
    let model = long_model();
    let workers = [(); 2].map(|()| worker(&model, &["--max-num-queued-reqs", "1"]));
    let mut router =
        router(&[&workers[0].url, &workers[1].url], &["--policy", "round-robin", "--shutdown-timeout", "0.2"]);
    let _direct = workers[0].open(COMPLETIONS, &endless());
    (0..3).for_each(|_| {
        router.post(COMPLETIONS, &json!({"prompt": "a", "max_tokens": 1}));
    });
    let stream = router.open(COMPLETIONS, &endless());
    assert_refused(router.send(COMPLETIONS, endless().to_string()), 503, "queue is full");
    router.terminate();
    assert!(joined(events(stream).last(), "/error/message").contains("router has stopped"));
    router.join();
}

#[test]
fn a_request_finds_the_worker_with_the_longer_context_or_its_key() {
    let short = worker(fixture("chat-bf16"), &["--max-model-len", "64", "--api-key", "one", "two"]);
    let long = worker(fixture("chat-bf16"), &["--api-key", "one"]);
    let router = router(&[&short.url, &long.url], &["--api-key", "one", "two", "--policy", "round-robin"]);
    let send = |key, len| {
        router.request("POST", COMPLETIONS).bearer_auth(key).json(&json!({"prompt": tokens(1, len)})).send().unwrap()
    };
    for _ in 0..3 {
        assert_eq!([send("one", 100).status(), send("two", 10).status()], [200; 2]);
        assert_refused(send("one", 600), 400, "is 512 tokens");
    }
}

#[test]
fn bad_flags_are_named() {
    for (flags, words) in [
        (&[][..], "--worker <[POOL=]URL>"),
        (&["--worker", "localhost:8001"], "expected a URL"),
        (&["--worker", "http://user:key@localhost"], "--worker-api-key"),
        (&["--service", "A/b"], "expected [NAMESPACE/]NAME"),
        (&["--worker", "http://localhost", "--size-route", "small"], "expected TOKENS:POOL"),
        (&["--service", "workers"], "KUBECONFIG"),
        (&["--worker", "http://localhost", "--cluster-secret", "short"], "at least 16 characters"),
    ] {
        let output = router_command(flags).args(["--port", "0"]).env("KUBECONFIG", "/nonexistent").output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && log.contains(words), "{log}");
    }
}

#[test]
fn prompts_go_to_the_pools_for_their_size_while_those_are_up() {
    let [small, large] = [(); 2].map(|()| worker(fixture("chat-bf16"), &[]));
    let urls = [format!("small={}", small.url), format!("large={}", large.url)];
    let router = router(&[&urls[0], &urls[1]], &["--size-route", "100:small=1,large=3", "--size-route", "0:small"]);
    let send = |len| {
        (0..8).for_each(|seed| drop(router.post(COMPLETIONS, &json!({"prompt": tokens(seed, len), "max_tokens": 1}))))
    };
    let served = |worker: &Server| worker.metric("request_success_total");
    send(99);
    assert_eq!([served(&small), served(&large)], [8.0, 0.0]);
    send(100);
    assert_eq!([served(&small), served(&large)], [10.0, 6.0]);
    small.signal("KILL");
    send(99);
    assert_eq!(served(&large), 14.0);

    for (route, words) in [("0:other", "--worker other=URL"), ("5:small", "start at 5")] {
        let flags = ["--worker", &urls[0], "--size-route", "5:small", "--size-route", route];
        let log = Server::start(&mut router_command(&flags)).err().unwrap();
        assert!(log.contains(words), "{log}");
    }
}
