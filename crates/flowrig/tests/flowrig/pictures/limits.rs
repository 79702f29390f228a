//! Checks what is refused, how a prompt with pictures is truncated, and that fetching holds nobody up.

use std::net::TcpStream;

use super::*;

#[test]
fn refusals_name_their_cause_and_quote_no_picture() {
    let [url, _] = data_urls();
    let mut server = Server::of(model(), &["--max-model-len", "100"]);
    // The header is whole, so only decoding can find the damage.
    let damaged = format!("data:image/png;base64,{}", &base64_of(&url)[..200]);
    for (parts, words) in [
        (json!([{"type": "video_url", "video_url": {"url": url}}]), "`video_url`"),
        (json!([{"audio_url": url}]), "`audio_url`"),
        (json!([{"type": "input_audio", "input_audio": {}}]), "`input_audio`"),
        (json!([{"type": "file", "file": {"file_data": url}}]), "`file`"),
        (json!([{"type": "input_image", "file_id": "a"}]), "`file_id`"),
        (json!([picture(&format!("{url}!"))]), "not valid base64"),
        (json!([picture(&Host::start().url)]), "--allowed-media-domains"),
        (json!([picture(&damaged)]), "picture that cannot be used"),
        (json!([picture(&damaged), picture(&damaged), picture(&damaged)]), "maximum context length is 100"),
    ] {
        let response = server.send(CHAT, json!({"messages": [user(parts)]}).to_string());
        assert_eq!(response.status(), 400, "{words}");
        let message = response.text().unwrap();
        assert!(message.contains(words) && !message.contains(&damaged[100..]), "{words} is not in {message}");
    }
    let typed = server.complete(&json!({"prompt": "<image>", "max_tokens": 1, "return_token_ids": true}));
    assert!(items(&typed["prompt_token_ids"]).len() < 3);
    server.terminate();
    assert!(!server.join().contains("base64"));
    assert_refused(
        Server::of(fixture("chat-bf16"), &[]).send(CHAT, question(&url).to_string()),
        400,
        "takes no images",
    );
}

#[test]
fn truncation_keeps_or_drops_a_picture_as_a_whole() {
    let (server, [url, other]) = (Server::of(model(), &[]), data_urls());
    let body = json!({"messages": [user(json!(["a", picture(&url), "b", picture(&other), "c"]))]});
    let whole = server.post("/tokenize", &body)["tokens"].take();
    let whole = items(&whole);
    let [a, b, c] = ["a", "b", "c"].map(|letter| server.tokenize(letter)[0].take());
    let [a, b, c] = [a, b, c].map(|letter| whole.iter().position(|id| *id == letter).unwrap());
    let is_between_pictures = |cut: &usize| *cut <= a + 1 || [b, b + 1].contains(cut) || *cut >= c;
    for count in 1..whole.len() {
        let settings = |side| with(&body, json!({"truncate_prompt_tokens": count, "truncation_side": side}));
        let end = (0..=count).rfind(is_between_pictures).unwrap();
        assert_eq!(items(&server.post("/tokenize", &settings("right"))["tokens"]), &whole[..end]);
        let start = (whole.len() - count..).find(is_between_pictures).unwrap();
        assert_eq!(items(&server.post("/tokenize", &settings("left"))["tokens"]), &whole[start..]);
    }
    // The picture that stays is the second, whichever the first was.
    let reply = |first: &str, second: &str| {
        let messages = json!([user(json!([picture(first), "b", picture(second), "c"]))]);
        let settings = json!({"messages": messages, "truncate_prompt_tokens": whole.len() - b + 3, "logprobs": true});
        server.post(CHAT, &with(&question(&url), settings))["choices"].take()
    };
    assert_eq!(reply(&url, &other), reply(&other, &other));
    assert_ne!(reply(&url, &other), reply(&url, &url));
}

#[test]
fn a_slow_host_holds_up_nobody_and_is_left_when_the_client_leaves() {
    let (server, host, [url, _]) = (Server::of(model(), &ALLOW_HOST), Host::start(), data_urls());
    let body = question(&host.url).to_string();
    let address = server.url.trim_start_matches("http://");
    let send = |_| {
        let mut client = TcpStream::connect(address).unwrap();
        write!(client, "POST {CHAT} HTTP/1.1\r\nhost: {address}\r\ncontent-length: {}\r\n\r\n{body}", body.len())
            .unwrap();
        client
    };
    let clients = Vec::from_iter((0..20).map(send));
    wait_until(|| host.files().begun == clients.len());
    server.post(CHAT, &question(&url));
    drop(clients);
    wait_until(|| host.files().abandoned == 20);
}

#[test]
fn a_crop_that_fits_no_step_is_refused_before_it_is_decoded() {
    let server = Server::of(fixture("pictures/gemma3"), &["--max-num-batched-tokens", "4", "--max-num-seqs", "4"]);
    let damaged = format!("data:image/png;base64,{}", &base64_of(&data_urls()[0])[..200]);
    assert_refused(server.send(CHAT, question(&damaged).to_string()), 400, "--max-num-batched-tokens");
}
