//! Checks stored responses (the Responses API) behind a router, which keeps them itself.

use super::failover::LOSSES;
use super::wire::{Fault, Network};
use super::*;
use crate::responses::{check_keys_apart, check_stored_conversation};

#[test]
fn a_conversation_goes_on_at_any_worker_and_for_its_own_key_alone() {
    let workers = [(); 2].map(|()| worker(fixture("chat-bf16"), &[]));
    let urls = [workers[0].url.as_str(), &workers[1].url];
    check_stored_conversation(&router(&urls, &["--policy", "round-robin"]));
    check_keys_apart(&router(&urls, &["--api-key", "a", "b"]));
}

#[test]
fn a_response_is_stored_whole_after_a_failover_and_from_a_worker_of_another_make() {
    let worker = worker(fixture("chat-bf16"), &["--response-store-bytes", "0"]);
    for is_foreign in [false, true] {
        let network = Network::default();
        network.log().hides_cards = is_foreign;
        let router = router(&[&network.wire(&worker)], &[]);
        network.log().faults.extend((!is_foreign).then_some(Fault::Cut(4000)));
        let body = json!({"input": "Hi", "max_output_tokens": 40, "ignore_eos": true});
        let response = router.stream(RESPONSES, &body).pop().unwrap()["response"].take();
        assert_eq!(router.metric(LOSSES) == 0.0, is_foreign);
        assert_eq!(
            router.get(&format!("{RESPONSES}/{}", joined([&response], "/id"))).json::<Value>().unwrap(),
            response
        );
        let chained = router.post(RESPONSES, &with(&body, json!({"previous_response_id": response["id"]})));
        let written = with(&body, json!({"input": [hello()[0], response["output"][0], hello()[0]]}));
        assert_eq!(chained["usage"]["input_tokens"], worker.post(RESPONSES, &written)["usage"]["input_tokens"]);
    }
}
