//! Checks what users see of windows, LongRoPE and quantized experts. The tests of `flowrig-interpreter` check each
//! family's arithmetic.

use std::fs;

use flowrig_checkpoint::Folder;
use flowrig_interpreter::agreement::{Bound, Distance, Reference};
use flowrig_weights::{Weights, read_spec};
use serde_json::{Value, from_value, json};
use tempfile::TempDir;

use crate::support::*;

/// Returns a copy of a family's checkpoint with a tokenizer, and what Transformers computes from it.
pub fn family(name: &str) -> (TempDir, Value) {
    let model = copy_of(&format!("families/transformers-5/{name}"));
    fs::copy(fixture("chat-bf16/tokenizer.json"), model.path().join("tokenizer.json")).unwrap();
    let expected = fs::read_to_string(model.path().join("expected.json")).unwrap().parse().unwrap();
    (model, expected)
}

/// Returns the server's logprobs for as many of `tokens` as there are `expected` ones, and those expected ones.
fn scored(server: &Server, tokens: &Value, expected: &Value) -> [Vec<f32>; 2] {
    let prompt = &items(tokens)[..=items(expected).len()];
    let choice = server.complete(&json!({"prompt": prompt, "echo": true, "max_tokens": 0, "logprobs": 0}));
    [&items(&choice["logprobs"]["token_logprobs"])[1..], items(expected)].map(|list| from_value(list.into()).unwrap())
}

#[track_caller]
pub fn assert_agrees(server: &Server, tokens: &Value, expected: &Value, bound: Bound) {
    let [actual, expected] = scored(server, tokens, expected);
    if let Err(failure) = bound.judge(&actual, &expected) {
        panic!("{failure}, from the server with this log:\n{}", server.log);
    }
}

pub fn with_weights<T>(folder: &TempDir, use_them: impl FnOnce(&Weights) -> T) -> T {
    let folder = Folder::local(folder.path().into());
    let spec = read_spec(&folder).unwrap();
    use_them(&Weights::find(&spec, &folder.tensors().unwrap()).unwrap())
}

/// Does as [`assert_agrees`] for a server that rounds, and that may therefore break a near tie of experts the other
/// way.
pub fn assert_agrees_but_for_ties(server: &Server, model: &TempDir, expected: &Value, bound: Bound) {
    let [actual, logprobs] = scored(server, &expected["tokens"], &expected["logprobs"]);
    with_weights(model, |weights| {
        let reference = Reference::new(weights, from_value(expected["tokens"].clone()).unwrap(), logprobs).unwrap();
        reference.judge_served(weights, &actual, bound).unwrap_or_else(|failure| panic!("{failure}:\n{}", server.log));
        // Two slightly wrong tokens hardly move the mean, so the bound on the worst token has to catch them.
        let mut faulty = actual.clone();
        faulty[70..72].iter_mut().for_each(|logprob| *logprob -= 2.0 * bound.worst);
        assert!(reference.judge_served(weights, &faulty, bound).is_err());
    });
}

/// The tests of `flowrig-interpreter` plant slighter faults for each bound. This shows that they bite through HTTP too.
#[test]
fn a_window_that_is_off_by_one_fails_every_bound_that_servers_are_held_to() {
    let (model, expected) = family("mistral");
    edit_json(&model.path().join("config.json"), json!({"sliding_window": 21}));
    let server = Server::of(&model, &["--dtype", "float32"]);
    let [actual, expected] = scored(&server, &expected["tokens"], &expected["logprobs"]);
    let distance = Distance::between(&actual, &expected);
    for bound in [Bound::F32, Bound::F16, Bound::INT8_ACTIVATIONS] {
        assert!(distance.mean > bound.mean && distance.worst > bound.worst, "{distance:?} is within {bound:?}");
    }
}

#[test]
fn long_rope_takes_one_set_of_factors_from_the_context() {
    let (model, expected) = family("phi3-longrope");
    let short = Server::of(&model, &["--dtype", "float32", "--max-model-len", "64"]);
    assert_agrees(&short, &expected["tokens"], &expected["short_logprobs"], Bound::F32);

    let long = Server::of(&model, &["--dtype", "float32", "--max-model-len", "200"]);
    assert!(long.log.contains("--max-model-len 64") && !short.log.contains("LongRoPE"), "{}", long.log);
    for len in [20, 149] {
        assert_agrees(&long, &expected["tokens"], &items(&expected["logprobs"])[..len].into(), Bound::F32);
    }
}

#[test]
fn overrides_turn_on_yarn_within_a_text_config() {
    let (model, expected) = family("qwen3_5");
    let path = model.path().join("config.json");
    let mut config: Value = fs::read_to_string(&path).unwrap().parse().unwrap();
    let rope = config["text_config"]["rope_parameters"].as_object_mut().unwrap();
    let yarn = Value::from_iter(["rope_type", "factor"].map(|name| rope.remove_entry(name).unwrap()));
    fs::write(&path, config.to_string()).unwrap();
    let fingerprint = |overrides: &Value| {
        let mut folder = Folder::local(model.path().into());
        folder.override_config(overrides.as_object().unwrap()).and_then(|()| folder.fingerprint())
    };

    let misplaced = json!({"rope_parameters": yarn});
    assert!(fingerprint(&misplaced).unwrap_err().to_string().contains("`text_config`"));
    let overrides = json!({"text_config": misplaced});
    assert_ne!(fingerprint(&overrides).unwrap(), fingerprint(&json!({})).unwrap());
    let flags = ["--dtype", "float32", "--language-model-only", "--hf-overrides", &overrides.to_string()];
    assert_agrees(&Server::of(&model, &flags), &expected["tokens"], &expected["logprobs"], Bound::F32);
}

#[test]
fn overrides_of_rope_keep_its_theta_or_are_refused() {
    let overridden = |overrides: Value| {
        let mut folder = Folder::local(fixture("chat-bf16"));
        folder.override_config(overrides.as_object().unwrap()).and_then(|()| folder.json("config.json"))
    };
    let theta = |config: Value| config["rope_parameters"]["rope_theta"].as_f64().unwrap();
    let yarn = json!({"rope_parameters": {"rope_type": "yarn", "factor": 4}});
    assert_eq!(theta(overridden(yarn).unwrap()), theta(overridden(json!({})).unwrap()));
    assert!(overridden(json!({"rope_theta": 500})).unwrap_err().to_string().contains("`rope_parameters`"));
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
    let first = roomy.post(COMPLETIONS, &body);
    let again = roomy.post(COMPLETIONS, &body);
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

#[test]
fn a_config_that_would_hash_ngrams_otherwise_than_its_checkpoint_is_refused() {
    let (model, _) = family("qwen4_moe");
    let mut folder = Folder::local(model.path().into());
    folder.override_config(json!({"text_config": {"seed": 78}}).as_object().unwrap()).unwrap();
    let spec = read_spec(&folder).unwrap();
    let error = Weights::find(&spec, &folder.tensors().unwrap()).map(drop).unwrap_err().to_string();
    assert!(error.contains("layer_multipliers") && error.contains("`seed`"), "{error}");
}
