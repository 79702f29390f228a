//! Checks that batch files, the router and the library give a server's results.

use flowrig::{ErrorKind, Model, Request, Texts};

use super::*;
use crate::fleet::router;

#[test]
fn a_batch_gives_the_servers_results_and_resumes_only_with_its_settings() {
    let server = serve(model("bert"), &[]);
    let mut requests = Vec::from_iter((0..40).map(|index| (EMBEDDINGS, json!({"input": "ab".repeat(1 + index)}))));
    requests.push(("/v1/score", json!({"text_1": "a", "text_2": ["b", "c"]})));
    requests.push(("/rerank", json!({"query": "a", "documents": ["b", "c"]})));
    requests.push((EMBEDDINGS, json!({"input": "x".repeat(200)})));
    let line = |(url, body): &(&str, Value)| format!("{}\n", json!({"custom_id": "a", "url": url, "body": body}));
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("in"), String::from_iter(requests.iter().map(line))).unwrap();
    let run = |name: &Path, flags: &[&str]| {
        let ended = flowrig("run-batch", name).current_dir(&folder).args(["-i", "in"]).args(flags).output().unwrap();
        String::from_utf8([ended.stdout, ended.stderr].concat()).unwrap()
    };
    let check = |output: &str| {
        let text = std::fs::read_to_string(folder.path().join(output)).unwrap();
        let results = Vec::from_iter(text.lines().map(|line| line.parse::<Value>().unwrap()));
        for ((url, body), result) in requests[..42].iter().zip(&results) {
            let (direct, batched) = (server.post(url, body), &result["response"]["body"]);
            assert!(["data", "results", "usage"].iter().all(|name| batched[name] == direct[name]), "{result}");
        }
        assert!(results.len() == 43 && results[42]["error"]["param"] == "input", "{}", results[42]);
        text
    };
    let bert = &model("bert");
    assert!(run(bert, &["--dry-run"]).contains("43 requests, 1 bad, 1757 prompt tokens"));
    run(Path::new("tiny"), &["-o", "remote", "--url", &server.url]);
    check("remote");
    run(bert, &["-o", "out"]);
    let text = check("out");
    std::fs::write(folder.path().join("out"), &text[..text.len() / 2]).unwrap();
    assert!(run(bert, &["-o", "out", "--pooler-config", r#"{"use_activation": false}"#]).contains("other settings"));
    assert!(run(bert, &["-o", "out"]).contains("resuming"));
    check("out");
}

#[test]
fn the_texts_of_a_batch_line_count_against_the_concurrency() {
    // This queue would refuse a second line.
    let server = serve(model("bert"), &["--max-num-queued-reqs", "64"]);
    let line = json!({"custom_id": "a", "url": EMBEDDINGS, "body": {"input": vec!["river"; 64]}});
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("in"), format!("{line}\n").repeat(4)).unwrap();
    let flags = ["-i", "in", "-o", "out", "--max-concurrency", "4", "--url", &server.url];
    let ended = flowrig("run-batch", Path::new("tiny")).current_dir(&folder).args(flags).output().unwrap();
    assert!(ended.status.success() && !String::from_utf8_lossy(&ended.stderr).contains("503"), "{ended:?}");
    assert_eq!(server.labelled_metric("request_success_total", "stop"), 256.0);
}

#[test]
fn the_router_sends_a_request_to_a_worker_of_its_model_and_to_another_if_that_dies() {
    let [first, second] = [(); 2].map(|()| serve(model("bert"), &[]));
    let reranker = Server::of(model("bert-cross"), &["--served-model-name", "cross"]);
    let router = router(&[&first.url, &second.url, &reranker.url], &[]);
    for route in ["/rerank", "/v1/rerank", "/v2/rerank"] {
        let body = json!({"model": "cross", "query": "a", "documents": ["b", "c"]});
        assert_eq!(router.post(route, &body)["results"], reranker.post(route, &body)["results"]);
    }
    let body = json!({"model": "tiny", "input": ["a", "b"]});
    let wanted = second.post(EMBEDDINGS, &body)["data"].take();
    // A frozen worker holds the requests that it is sent, until it is killed.
    first.signal("STOP");
    let answered = || second.labelled_metric("request_success_total", "stop");
    let before = answered();
    std::thread::scope(|scope| {
        let clients = [(); 8].map(|()| scope.spawn(|| router.post(EMBEDDINGS, &body)["data"].take()));
        wait_until(|| answered() >= before + 8.0);
        first.signal("KILL");
        clients.into_iter().for_each(|client| assert_eq!(client.join().unwrap(), wanted));
    });
    assert_eq!(answered(), before + 16.0);
}

#[test]
fn keys_and_salts_keep_the_prefix_caches_of_a_decoder_apart_behind_a_router() {
    let worker = serve(model("qwen3-embed"), &["--api-key", "inner"]);
    let router = router(&[&worker.url], &["--api-key", "one", "two", "--worker-api-key", "inner"]);
    let hits = |key: &str, salt: Option<&str>| {
        let before = worker.metric("prefix_cache_hits_total");
        let body = json!({"input": "x".repeat(40), "cache_salt": salt});
        assert_eq!(router.request("POST", EMBEDDINGS).bearer_auth(key).json(&body).send().unwrap().status(), 200);
        worker.metric("prefix_cache_hits_total") - before
    };
    assert_eq!(
        [hits("one", None), hits("one", None), hits("two", None), hits("one", Some("a"))],
        [0.0, 32.0, 0.0, 0.0]
    );
    assert_eq!(router.send(EMBEDDINGS, "{}").status(), 401);
}

#[test]
fn the_library_embeds_scores_and_classifies() {
    let load = |name| Model::loader(model(name)).flag("threads", 1).flag("device", "cpu").load().unwrap();
    let embedder = load("bert");
    let case = &expected("bert")[1];
    let texts = Texts::new([case["input"].as_str().unwrap()]);
    assert_close(&embedder.embed(&texts.clone().prompt_name("query")).unwrap()[0], &floats(&case["result"]));
    let long = Texts::new(["x".repeat(200)]);
    assert_eq!(embedder.embed(&long).unwrap_err().kind(), ErrorKind::Request);
    assert_eq!(embedder.embed(&long.truncate()).unwrap(), embedder.embed(&Texts::new(["x".repeat(174)])).unwrap());
    assert!(embedder.generate(&Request::completion("a")).unwrap_err().to_string().contains("It embeds texts"));

    let scores = load("bert-cross").score("Which river?", &texts).unwrap();
    assert_close(&scores, &floats(&expected("bert-cross")[1]["result"]));
    let classes = load("modernbert-labels").classify(&texts).unwrap();
    assert_close(&classes[0].probabilities, &floats(&expected("modernbert-labels")[1]["result"]));
    assert!(["calm", "breeze", "gale"].contains(&classes[0].label.as_str()));
}
