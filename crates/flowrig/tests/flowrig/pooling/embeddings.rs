//! Checks `/v1/embeddings` and Cohere's `/v2/embed`.

use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;

#[test]
fn texts_get_their_prompts_and_the_vectors_of_sentence_transformers() {
    // The first lowers its texts and leaves the prompt out of its mean, and the second has a default prompt.
    for name in ["bert", "mpnet", "qwen3-embed"] {
        let server = serve(model(name), &[]);
        for case in expected(name) {
            let reply = server.post(EMBEDDINGS, &json!({"input": case["input"], "prompt_name": case["prompt_name"]}));
            assert_close(&floats(&reply["data"][0]["embedding"]), &floats(&case["result"]));
            assert_eq!(reply["usage"]["prompt_tokens"], items(&case["tokens"]).len());
            if case["first"] == 0 {
                assert_close(&embed(&server, json!({"input": case["tokens"]})), &floats(&case["result"]));
            }
        }
        let query = embed(&server, json!({"input": "a", "prompt_name": "query"}));
        assert_eq!(embed(&server, json!({"input": [{"text": "a"}], "task": "retrieval.query"})), query);
        let reply = server.post("/v2/embed", &json!({"texts": ["a"], "input_type": "search_query"}));
        assert_eq!(floats(&reply["embeddings"]["float"][0]), query);
    }
}

#[test]
fn a_vector_has_the_same_bits_in_any_batch_and_encoding() {
    let server = serve(model("modernbert"), &[]);
    // These are enough tokens for several groups and steps.
    let texts = Vec::from_iter((0..150).map(|index| format!("{index} {}", "ab ".repeat(index % 50))));
    let reply = server.post(EMBEDDINGS, &json!({"input": texts, "encoding_format": "base64"}));
    let tokens: usize = texts.iter().map(|text| text.len() + 2).sum();
    assert_eq!(reply["usage"]["total_tokens"], tokens);
    assert_eq!(server.metric("prompt_tokens_total"), tokens as f64);
    assert_eq!(server.labelled_metric("request_success_total", "stop"), 150.0);
    let decoded = |text: &Value| BASE64_STANDARD.decode(text.as_str().unwrap()).unwrap();
    for index in [0, 77, 149] {
        let alone = embed(&server, json!({"input": texts[index]}));
        assert_eq!(reply["data"][index]["index"], index);
        let bytes = Vec::from_iter(alone.iter().flat_map(|value| value.to_le_bytes()));
        assert_eq!(decoded(&reply["data"][index]["embedding"]), bytes);
    }

    let whole = embed(&server, json!({"input": "a"}));
    let narrow = json!({"input": "a", "encoding_format": "base64", "embed_dtype": "bfloat16", "endianness": "big"});
    let bytes = decoded(&server.post(EMBEDDINGS, &narrow)["data"][0]["embedding"]);
    let widened = Vec::from_iter(bytes.chunks(2).map(|pair| f32::from_be_bytes([pair[0], pair[1], 0, 0])));
    assert!(widened.len() == 32 && widened.iter().zip(&whole).all(|(one, other)| (one / other - 1.0).abs() < 0.004));

    let length = whole[..8].iter().map(|value| value * value).sum::<f32>().sqrt();
    let cut = Vec::from_iter(whole[..8].iter().map(|value| value / length));
    assert_close(&embed(&server, json!({"input": "a", "dimensions": 8})), &cut);
    let body = json!({"texts": ["a"], "output_dimension": 8, "embedding_types": ["ubinary", "binary", "float"]});
    let reply = server.post("/v2/embed", &body);
    let signs: i32 = (0..8).filter(|&index| cut[index] >= 0.0).map(|index| 128 >> index).sum();
    assert_close(&floats(&reply["embeddings"]["float"][0]), &cut);
    assert_eq!(reply["embeddings"]["ubinary"], json!([[signs]]));
    assert_eq!(reply["embeddings"]["binary"], json!([[signs - 128]]));
    refuses(&server, EMBEDDINGS, json!({"input": "a", "dimensions": 9}), "[8, 16]");
}

#[test]
fn a_long_text_is_refused_or_cut_as_asked_and_bad_fields_are_named() {
    let server = serve(model("bert"), &[]);
    // The limit is 176 tokens, and a token is a byte.
    let long = format!("start {} end", "x".repeat(165));
    let plain = |text: &str| embed(&server, json!({"input": text}));
    let cut = |changes: Value| embed(&server, with(&json!({"input": long}), changes));
    assert_eq!(cut(json!({"truncate_prompt_tokens": -1})), plain(&long[..174]));
    assert_eq!(cut(json!({"truncate": "START"})), plain(&long[1..]));
    assert_eq!(cut(json!({"truncate_prompt_tokens": 7})), plain("start"));
    let query = |text: &str, limit: i64| {
        cut(json!({"input": text, "prompt_name": "query", "truncate_prompt_tokens": limit, "truncation_side": "left"}))
    };
    assert_eq!(query(&long, 12), query("end", -1), "the prompt stays");
    let ids = server.post("/tokenize", &json!({"prompt": long}))["tokens"].take();
    assert_eq!(cut(json!({"input": ids, "truncate_prompt_tokens": 7})), plain("start"));
    assert_eq!(cut(json!({"input": server.tokenize("start"), "add_special_tokens": true})), plain("start"));

    for (changes, words) in [
        (json!({"input": ["a", long]}), "`input` at [1] makes a prompt of more than 176 tokens"),
        (json!({"input": [[40, 41]]}), "check_embedding_ctx_length=False"),
        (json!({"input": [0, 9999, 2]}), "9999"),
        (json!({"input": [0, 40, 2], "prompt_name": "query"}), "only to texts"),
        (json!({"input": [[]], "add_special_tokens": false}), "at [0] is empty"),
        (json!({"input": []}), "1 to 2048"),
        (json!({"input": vec!["a"; 2049]}), "1 to 2048"),
        (json!({"input": ["a", {"image": "a.png"}]}), "at [1] is not a text"),
        (json!({"input": null}), "`input` is required"),
        (json!({"input": hello()}), "no chat template"),
        (json!({"truncate_prompt_tokens": 2}), "cannot be cut"),
        (json!({"dimensions": 8}), "is_matryoshka"),
        (json!({"prompt_name": "other"}), r#"["document", "query"]"#),
        (json!({"encoding_format": "bytes"}), "`encoding_format`"),
        (json!({"padding": "max_length"}), "`padding` is not supported"),
    ] {
        refuses(&server, EMBEDDINGS, with(&json!({"input": "a"}), changes), words);
    }
    refuses(&server, "/v2/embed", json!({"texts": [long]}), "set `truncate` to END");
    refuses(&server, "/classify", json!({"input": "a"}), "It embeds texts, at /v1/embeddings");
    assert_refused(server.send(EMBEDDINGS, r#"{"input": "a", "model": "other"}"#), 404, "`other`");
}

#[test]
fn messages_and_tiktokens_ids_become_their_texts() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tiny.tiktoken");
    let line = |(rank, token): (usize, &str)| format!("{} {rank}\n", BASE64_STANDARD.encode(token));
    std::fs::write(&path, String::from_iter(["Hi", " there"].into_iter().enumerate().map(line))).unwrap();
    let template = "{{ messages[0].content }}{{ ending }}{{ '?' if add_generation_prompt }}";
    let server =
        serve(model("qwen3-embed"), &["--tiktoken-vocabulary", path.to_str().unwrap(), "--chat-template", template]);
    let wanted = embed(&server, json!({"input": "Hi there"}));
    assert_eq!(embed(&server, json!({"input": [[0, 1]]})), wanted);
    refuses(&server, EMBEDDINGS, json!({"input": [[0], [2]]}), "at [1] has the id 2");
    let options = json!({"chat_template_kwargs": {"ending": " there"}, "add_special_tokens": true});
    for input in [json!({"messages": hello()}), json!({"input": hello()}), json!({"messages": [hello(), hello()]})] {
        assert_eq!(embed(&server, with(&options, input)), wanted);
    }
}

#[test]
fn a_request_is_cancelled_when_its_client_leaves_and_fills_the_queue_until_then() {
    let server = serve(model("bert"), &["--max-num-queued-reqs", "100"]);
    let body = json!({"input": vec!["x".repeat(170); 2048]}).to_string();
    let host = server.url.trim_start_matches("http://");
    let mut client = std::net::TcpStream::connect(host).unwrap();
    write!(client, "POST {EMBEDDINGS} HTTP/1.1\r\nHost: {host}\r\nContent-Length: {}\r\n\r\n{body}", body.len())
        .unwrap();
    wait_until(|| server.metric("num_requests_waiting") > 0.0);
    assert_refused(server.send(EMBEDDINGS, r#"{"input": "a"}"#), 503, "The queue is full");
    drop(client);
    wait_until(|| server.labelled_metric("request_success_total", "abort") > 0.0);
    wait_until(|| server.send(EMBEDDINGS, r#"{"input": "a"}"#).status() == 200);
}
