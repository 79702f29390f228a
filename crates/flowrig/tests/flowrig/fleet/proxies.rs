//! Checks what a deployment behind a proxy needs of servers and routers: request ids and `--root-path`.

use serde_json::{Value, json};

use super::*;

const ID: &str = "x-request-id";

#[test]
fn a_requests_id_comes_back_and_is_in_the_logs_of_router_and_worker() {
    let model = long_model();
    let mut command = worker_command(&model, &["--enable-request-id-headers"]);
    let mut worker = Server::start(command.env("FLOWRIG_LOG_FORMAT", "json")).unwrap();
    let mut router = router(&[&worker.url], &[]);
    let ask = |server: &Server, id: &str, changes: Value| {
        let body = with(&json!({"prompt": "Hi", "max_tokens": 2}), changes);
        let response = server.request("POST", COMPLETIONS).header(ID, id).json(&body).send().unwrap();
        let id = response.headers()[ID].to_str().unwrap().to_owned();
        response.bytes().unwrap();
        id
    };
    assert_eq!(ask(&router, "whole", json!({})), "whole");
    assert_eq!(ask(&router, "stream", json!({"stream": true})), "stream");
    assert_eq!(ask(&router, "refused", json!({"top_p": 7})), "refused");
    let made = ["", "a b=\"c\"", &"x".repeat(129)].map(|id| ask(&router, id, json!({})));
    assert!(made.iter().all(|id| id.len() == 32) && made[0] != made[1], "{made:?}");
    assert_eq!(worker.get("/absent").headers()[ID].len(), 32);
    let endless = json!({"prompt": "Hi", "max_tokens": 90_000, "ignore_eos": true, "stream": true});
    drop(router.request("POST", COMPLETIONS).header(ID, "left").json(&endless).send().unwrap());

    router.terminate();
    let router_log = router.join();
    worker.terminate();
    let worker_log = worker.join();
    let lines: Vec<Value> = worker_log.lines().map(|line| line.parse().unwrap()).collect();
    for id in ["whole", "stream", "refused", "left", &made[0], &made[1], &made[2]] {
        assert!(router_log.contains(&format!("{{request_id={id}}}")), "{id} is not in {router_log}");
        assert!(lines.iter().any(|line| line["span"]["request_id"] == id), "{id} is not in {worker_log}");
    }
}

#[test]
fn routes_answer_with_the_root_path_and_without_it_behind_the_same_key() {
    let flags = ["--root-path", "/team/llm/", "--api-key", "k"];
    let worker = worker(fixture("chat-bf16"), &flags);
    let router = router(&[&worker.url], &flags);
    for server in [&worker, &router] {
        let status = |path| server.request("GET", path).bearer_auth("k").send().unwrap().status().as_u16();
        assert_eq!(["/team/llm/v1/models?a=b", "/v1/models", "/team/llmv1/models"].map(status), [200, 200, 404]);
        assert_eq!(server.get("/team/llm/v1/models").status(), 401);
        assert_eq!(server.get("/team/llm/health").status(), 200);
        let request = server.request("POST", "/team/llm/v1/completions").bearer_auth("k");
        assert_eq!(request.json(&json!({"prompt": "Hi", "max_tokens": 1})).send().unwrap().status(), 200);
        let page = server.get("/team/llm");
        assert_eq!(page.url().path(), "/team/llm/");
        assert!(page.text().unwrap().starts_with("<!doctype html>"));
    }
    let refusal = router_command(&["--worker", &worker.url, "--root-path", "llm"]).output().unwrap();
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("a path such as /llm"));
}
