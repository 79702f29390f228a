//! Pins what routers and workers of version 2 send. If one of these tests has to change, so has `RELAY_VERSION`.

use flowrig_protocol::cluster::{Card, Frame, Halt, Handover, Mark, RELAY_VERSION, Role};
use serde_json::{Value, json};

#[test]
fn a_card_keeps_its_fields() {
    let card =
        Card { version: RELAY_VERSION, instance: 1, model_digest: 3, role: Some(Role::Decode), kv_digest: Some(4) };
    assert_eq!(json!(card), json!({"version": 2, "instance": 1, "model_digest": 3, "role": "decode", "kv": 4}));
}

#[test]
fn a_handover_keeps_its_fields() {
    let sent = json!({
        "id": 1,
        "created": 2,
        "seed": 3,
        "tenant": vec![4; 32],
        "lineage": {"previous_response_id": "resp_5", "store": true},
        "marks": [[0, 6, null], [0, 7, "StopToken"], [1, null, "Length"], [2, 8, "Text"]],
        "model_digest": 9,
        "prefill": {"url": "http://127.0.0.1:8001", "proof": vec![10; 32]},
    });
    let mut with_pictures = sent.clone();
    with_pictures["pictures_digest"] = 11.into();
    for sent in [sent, with_pictures] {
        let handover = Handover::parse(sent.to_string().as_bytes()).unwrap();
        assert_eq!(serde_json::to_string(&handover).unwrap().parse::<Value>().unwrap(), sent);
    }
}

#[test]
fn frames_keep_their_bytes() {
    let delta = Frame::Delta(Mark(1, Some(300), Some(Halt::Length)), "a".into());
    assert_eq!(delta.to_bytes()[..], [9, 0, 0, 0, 0, 1, 1, 0xac, 2, 1, 1, 1, b'a']);
    assert_eq!(Frame::End { status: 200, text: "b".into() }.to_bytes()[..], [5, 0, 0, 0, 1, 0xc8, 1, 1, b'b']);
}
