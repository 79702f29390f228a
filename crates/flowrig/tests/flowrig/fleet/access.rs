//! Checks that a server and a router keep foreign web pages out, and keep the data of different API keys apart.

use super::failover::LOSSES;
use super::wire::{Fault, Network};
use super::*;

const KEYS: [&str; 3] = ["--api-key", "a", "b"];
const SHARE: &str = "--share-prefix-cache";

fn post_with(server: &Server, headers: &[(&str, &str)]) -> reqwest::blocking::Response {
    let request = server.request("POST", COMPLETIONS).bearer_auth("a").body(r#"{"prompt": "a", "max_tokens": 1}"#);
    headers.iter().fold(request, |request, &(name, value)| request.header(name, value)).send().unwrap()
}

/// Starts a worker with these flags, and a router with the same flags in front of `backend`.
fn both(backend: &Server, flags: &[&str]) -> [Server; 2] {
    [worker(fixture("chat-bf16"), flags), router(&[&backend.url], flags)]
}

#[test]
fn a_foreign_origin_or_host_is_refused_with_the_flag_that_allows_it() {
    let backend = worker(fixture("chat-bf16"), &[]);
    for server in both(&backend, &[]) {
        let longer = format!("{}.example.com", server.url);
        for origin in ["https://example.com", "null", "", "http://127.0.0.1:1", &longer] {
            assert_refused(post_with(&server, &[("origin", origin)]), 403, "--allowed-origins");
        }
        let rebound = [("origin", "http://example.com"), ("host", "example.com"), ("sec-fetch-site", "same-origin")];
        assert_refused(post_with(&server, &rebound), 403, "--allowed-hosts");
        for host in ["localhost.example.com", "127.0.0.1.example.com:80", "notlocalhost", "a@localhost", "192.0.2.1"] {
            assert_refused(post_with(&server, &[("host", host)]), 403, "--allowed-hosts");
        }
        let status = |route| server.request("GET", route).header("host", "example.com").send().unwrap().status();
        assert_eq!(["/", "/metrics", "/v1/models", "/health"].map(status), [403, 403, 403, 200]);

        for headers in [
            &[("origin", server.url.as_str())][..],
            &[("origin", "http://localhost:9"), ("host", "LocalHost:9")],
            &[("origin", "https://llm.example.com"), ("sec-fetch-site", "same-origin")],
            &[("host", "[::1]:8000")],
            &[("host", "0.0.0.0:8000")],
        ] {
            assert_eq!(post_with(&server, headers).status(), 200, "{headers:?}");
        }
    }
    for server in both(&backend, &["--allowed-origins", "https://a.example/", "--allowed-hosts", "B.example:443"]) {
        assert_eq!(post_with(&server, &[("origin", "https://a.example")]).status(), 200);
        assert_eq!(post_with(&server, &[("origin", "https://b.example"), ("host", "b.example")]).status(), 200);
        assert_eq!(post_with(&server, &[("origin", "https://b.example")]).status(), 403);
        assert_eq!(post_with(&server, &[("host", "a.example")]).status(), 403);
    }
    let keyed = worker(fixture("chat-bf16"), &KEYS);
    assert_eq!(post_with(&keyed, &[("host", "example.com")]).status(), 200);
    assert_refused(post_with(&keyed, &[("origin", "https://example.com")]), 403, "--allowed-origins");
}

#[test]
fn an_empty_key_stops_the_start() {
    let commands = || [worker_command(fixture("chat-bf16"), &[]), router_command(&["--worker", "http://127.0.0.1:1"])];
    for mut command in commands() {
        assert!(Server::start(command.env("VLLM_API_KEY", "")).err().unwrap().contains("VLLM_API_KEY is empty"));
    }
    for mut command in commands() {
        assert!(Server::start(command.args(["--api-key", "a", ""])).err().unwrap().contains("--api-key is empty"));
    }
}

/// Sends one prompt with the keys a, b and a, and returns whether b hit the prefix that a had cached.
fn is_shared(server: &Server) -> bool {
    let [first, other, again] = ["a", "b", "a"].map(|key| cached_tokens(server, key, json!({})));
    assert_eq!([first, again], [0, 96]);
    other > 0
}

#[test]
fn keys_share_a_cache_only_if_the_operator_says_so() {
    let model = fixture("chat-bf16");
    let sharing = [&KEYS[..], &[SHARE]].concat();
    assert!(!is_shared(&worker(&model, &KEYS)) && is_shared(&worker(&model, &sharing)));
    let one_key = [&KEYS[..], &["--worker-api-key", "w"]].concat();
    for (worker_flags, router_flags, expected) in [
        (&KEYS[..], &KEYS[..], false),
        (&[], &KEYS, false),
        (&["--api-key", "w"], &one_key, false),
        (&[], &sharing, true),
        (&sharing, &sharing, true),
    ] {
        let worker = worker(&model, worker_flags);
        assert_eq!(is_shared(&router(&[&worker.url], router_flags)), expected, "{worker_flags:?} {router_flags:?}");
    }
    let (other_server, network) = (worker(&model, &[]), Network::default());
    network.log().hides_cards = true;
    assert!(!is_shared(&router(&[&network.wire(&other_server)], &KEYS)));
}

#[test]
fn a_reply_that_has_moved_is_cached_for_its_own_key_alone() {
    let (worker, network) = (worker(fixture("chat-bf16"), &[]), Network::default());
    let router = router(&[&network.wire(&worker)], &KEYS);
    network.log().faults = [Fault::Cut(300)].into();
    cached_tokens(&router, "a", json!({"max_tokens": 50, "ignore_eos": true}));
    assert_eq!(router.metric(LOSSES), 1.0);
    assert_eq!([&router, &worker].map(|server| cached_tokens(server, "b", json!({}))), [0, 0]);
}

#[test]
fn a_client_that_poses_as_a_router_reaches_no_other_keys_cache() {
    let worker = worker(fixture("chat-bf16"), &KEYS);
    let hash = blake3::hash(b"a");
    let tenant = blake3::derive_key("flowrig tenant", hash.as_bytes());
    let hits_after = |key, cache: [u8; 32]| {
        let handover = json!({"id": 1, "created": 1, "seed": 1, "marks": [], "tenant": cache}).to_string();
        let request = worker.request("POST", COMPLETIONS).bearer_auth(key).header("flowrig-relay", handover.len());
        let body = json!({"prompt": tokens(1, 100), "max_tokens": 1}).to_string();
        request.body(handover + &body).send().unwrap().error_for_status().unwrap().bytes().unwrap();
        worker.metric("prefix_cache_hits_total")
    };
    cached_tokens(&worker, "a", json!({}));
    assert_eq!([hits_after("b", tenant), hits_after("b", [0; 32])], [0.0, 0.0]);
    assert_eq!(cached_tokens(&worker, "b", json!({"cache_salt": blake3::keyed_hash(&tenant, b"").to_string()})), 0);
    assert_eq!(hits_after("a", tenant), 96.0, "the claim is the one that a router would make for this key");
}

#[test]
fn each_keys_conversations_find_their_own_worker() {
    let workers = [(); 2].map(|()| worker(fixture("chat-bf16"), &[]));
    let router = router(&[&workers[0].url, &workers[1].url], &KEYS);
    for expected in [0, 96] {
        for (seed, key) in (0..6).flat_map(|seed| [(seed, "a"), (seed, "b")]) {
            assert_eq!(cached_tokens(&router, key, json!({"prompt": tokens(seed, 100)})), expected);
        }
    }
}
