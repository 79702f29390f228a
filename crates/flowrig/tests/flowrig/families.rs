//! What users see of windows, LongRoPE and quantized experts. `decoder` checks each family's arithmetic.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// A checkpoint with a tokenizer, and what Transformers computes from it.
pub fn family(name: &str) -> (TempDir, Value) {
    let model = copy_of(&format!("families/transformers-5/{name}"));
    fs::copy(fixture("chat-bf16/tokenizer.json"), model.path().join("tokenizer.json")).unwrap();
    let expected = fs::read_to_string(model.path().join("expected.json")).unwrap().parse().unwrap();
    (model, expected)
}

/// From the `expected` log-probabilities of the first `tokens`.
pub fn differences(server: &Server, tokens: &Value, expected: &Value) -> Vec<f64> {
    let prompt = &items(tokens)[..=items(expected).len()];
    let choice = server.complete(&json!({"prompt": prompt, "echo": true, "max_tokens": 0, "logprobs": 0}));
    let scored = &items(&choice["logprobs"]["token_logprobs"])[1..];
    assert_eq!(scored.len(), items(expected).len());
    scored.iter().zip(items(expected)).map(|(a, b)| (a.as_f64().unwrap() - b.as_f64().unwrap()).abs()).collect()
}

fn difference(server: &Server, tokens: &Value, expected: &Value) -> f64 {
    differences(server, tokens, expected).into_iter().fold(0.0, f64::max)
}

#[test]
fn long_rope_takes_one_set_of_factors_from_the_context() {
    let (model, expected) = family("phi3-longrope");
    let short = Server::of(&model, &["--dtype", "float32", "--max-model-len", "64"]);
    assert!(difference(&short, &expected["tokens"], &expected["short_logprobs"]) < 1e-4);

    let long = Server::of(&model, &["--dtype", "float32", "--max-model-len", "200"]);
    assert!(long.log.contains("--max-model-len 64") && !short.log.contains("LongRoPE"), "{}", long.log);
    for len in [20, 149] {
        assert!(difference(&long, &expected["tokens"], &items(&expected["logprobs"])[..len].into()) < 1e-4);
    }
}

#[test]
fn a_batch_job_does_not_go_on_with_other_factors() {
    let (model, _) = family("phi3-longrope");
    let line =
        json!({"custom_id": "a", "method": "POST", "url": COMPLETIONS, "body": {"prompt": [5], "max_tokens": 2}});
    fs::write(model.path().join("in"), line.to_string()).unwrap();
    let runs = |context| {
        let mut command = flowrig("run-batch", &model);
        command.current_dir(&model).args(["-i", "in", "-o", "out", "--max-model-len", context]);
        command.output().unwrap().status.success()
    };
    assert_eq!(["64", "32", "65"].map(runs), [true, true, false]);
}

#[test]
fn a_window_frees_old_blocks_and_keeps_the_prefix_cache() {
    let (model, expected) = family("mistral");
    let body = json!({"prompt": expected["tokens"], "max_tokens": 40, "ignore_eos": true, "seed": 1, "logprobs": 0});
    let roomy = Server::of(&model, &[]);
    let (first, again) = (roomy.post(COMPLETIONS, &body), roomy.post(COMPLETIONS, &body));
    assert_eq!(again["usage"]["prompt_tokens_details"]["cached_tokens"], 144);
    assert_eq!(again["choices"], first["choices"]);

    let tight = Server::of(&model, &["--kv-cache-memory-bytes", "20K", "--max-num-batched-tokens", "16"]);
    assert!(tight.log.contains("KV cache: 80 tokens"), "{}", tight.log);
    assert_eq!(tight.post(COMPLETIONS, &body)["choices"], first["choices"]);
}

#[test]
fn mxfp4_experts_stay_so_beside_int8() {
    let log = &Server::of(&family("gpt_oss-mxfp4").0, &["-q", "int8"]).log;
    assert!(log.contains("int8 and mxfp4 weights"), "{log}");
}
