//! Checks the public Rust library, `flowrig::Model`.

use flowrig::{ErrorKind, Finish, Generation, Model, Request};
use serde_json::json;

use crate::support::*;

fn load() -> Model {
    Model::loader(fixture("chat-bf16")).flag("threads", 1).switch("no-enable-prefix-caching").load().unwrap()
}

fn text(generation: Generation) -> String {
    generation.map(|chunk| chunk.unwrap().text).collect()
}

#[test]
fn generations_run_together_outlive_their_model_and_equal_the_servers() {
    let (model, server) = (load(), Server::of(fixture("chat-bf16"), &[]));
    let history = vec![("user".to_owned(), "Hi".to_owned())];
    let request = |seed| Request::chat(&history).seed(seed).temperature(0.7).top_p(0.9).max_tokens(20).stop(["e"]);
    let generations = [1, 2].map(|seed| (seed, model.generate(&request(seed)).unwrap()));
    drop(model);
    for (seed, generation) in generations {
        let body =
            json!({"messages": hello(), "seed": seed, "temperature": 0.7, "top_p": 0.9, "max_tokens": 20, "stop": "e"});
        assert_eq!(server.post(CHAT, &body)["choices"][0]["message"]["content"], text(generation));
    }
}

#[tokio::test]
async fn it_works_inside_a_runtime_with_or_without_blocking() {
    let model = load();
    let mut generation = model.generate(&Request::completion("a").json_schema(r#"{"const": 1}"#)).unwrap();
    assert_eq!(generation.next_chunk().await.unwrap().unwrap().text, "1");
    assert_eq!(generation.next_chunk().await.unwrap().unwrap().finish, Some(Finish::Stop));
    assert!(generation.next_chunk().await.is_none() && generation.next().is_none());
    let long = Request::completion("a").json_schema(r#"{"type": "string", "minLength": 9999}"#).max_tokens(300);
    assert_eq!(model.generate(&long).unwrap().count(), 300);
}

#[test]
fn errors_name_their_cause() {
    let error = Model::loader(fixture("chat-bf16")).flag("quantization", "int3").load().err().unwrap();
    assert!(error.kind() == ErrorKind::Load && error.to_string().contains("int3"), "{error}");
    for (temperature, words) in [(-1.0, "`temperature`"), (f64::NAN, "NaN")] {
        let error = load().generate(&Request::completion("a").temperature(temperature)).err().unwrap();
        assert!(error.kind() == ErrorKind::Request && error.to_string().contains(words), "{error}");
    }
}
