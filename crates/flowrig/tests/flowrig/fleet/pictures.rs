//! Checks routing, failover and split serving for requests with pictures.

use super::wire::{Fault, Network};
use super::*;
use crate::pictures::{ALLOW_HOST, Host, data_urls, file_of, model, question};

#[test]
fn a_reply_goes_on_only_with_the_pictures_that_it_began_with() {
    let (network, host, [url, other]) = (Network::default(), Host::start(), data_urls());
    let workers = [(); 2].map(|()| worker(model(), &ALLOW_HOST));
    let router = router(&[&network.wire(&workers[0]), &network.wire(&workers[1])], &["--failover-timeout", "1"]);
    let long = |url| with(&question(url), json!({"max_tokens": 100}));
    let body = long(&host.url);
    // This many bytes of either kind of reply have some of its tokens, and not all.
    let cut = || network.log().faults = [Fault::Cut(900)].into();
    for is_streamed in [false, true] {
        host.files().next = vec![file_of(&url)];
        cut();
        assert_eq!(reply(&router, CHAT, &body, is_streamed), reply(&workers[0], CHAT, &long(&url), is_streamed));
    }
    host.files().next = vec![file_of(&url), file_of(&other)];
    cut();
    assert_eq!(reply(&router, CHAT, &body, false), reply(&workers[0], CHAT, &long(&other), false));
    host.files().next = vec![file_of(&url), file_of(&other)];
    cut();
    let events = router.stream(CHAT, &body);
    assert!(events.last().unwrap()["error"]["message"].as_str().unwrap().contains("other pictures"), "{events:?}");
    assert_eq!(router.metric(failover::LOSSES), 4.0);
}

#[test]
fn later_turns_find_their_picture_and_a_decode_worker_computes_it_itself() {
    let secret = ["--cluster-secret", "sixteen letters!"];
    let workers = ["prefill", "decode", "decode"]
        .map(|role| worker(model(), &[&secret[..], &["--role", role, "--split-min-tokens", "1"]].concat()));
    let router = router(&workers.each_ref().map(|worker| worker.url.as_str()), &secret);
    assert_eq!(router.get("/v1/models").json::<Value>().unwrap()["data"][0]["input_modalities"][1], "image");
    for (salt, url) in data_urls().iter().cycle().take(6).enumerate() {
        let mut body = with(&question(url), json!({"cache_salt": salt.to_string()}));
        let first = router.post(CHAT, &body);
        let turns = [first["choices"][0]["message"].clone(), json!({"role": "user", "content": "Why?"})];
        body["messages"].as_array_mut().unwrap().extend(turns);
        assert!(router.post(CHAT, &body)["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64() >= Some(32));
    }
    assert_eq!(workers[0].metric("prompt_tokens_total"), 0.0);
}

#[test]
fn pictures_pass_over_a_worker_that_serves_only_text() {
    let workers = [worker(model(), &["--language-model-only"]), worker(model(), &[])];
    let router = router(&[&workers[0].url, &workers[1].url], &["--policy", "round-robin"]);
    for url in data_urls() {
        assert_eq!(router.send(CHAT, question(&url).to_string()).status(), 200);
    }
}
