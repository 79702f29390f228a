//! `--load-format dummy` runs a model from its config alone.

use std::path::Path;

use flowrig_checkpoint::Folder;
use flowrig_weights::dummy::use_dummy_weights;
use flowrig_weights::{Weights, read_spec};
use serde_json::{Value, json};

use crate::ranks;
use crate::support::*;

const DUMMY: [&str; 2] = ["--load-format", "dummy"];

fn complete(server: &Server) -> Value {
    let body = json!({"prompt": [20, 21, 22], "max_tokens": 12, "temperature": 0, "ignore_eos": true, "logprobs": 0});
    let response = server.send(COMPLETIONS, body.to_string());
    assert!(response.status().is_success(), "{:?}", response.text());
    response.json().unwrap()
}

/// Returns a folder that has only a fixture's config, with some changes, in `shape.json`.
fn config_of(name: &str, changes: Value) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(fixture(name).join("config.json"), folder.path().join("shape.json")).unwrap();
    edit_json(&folder.path().join("shape.json"), changes);
    folder
}

#[test]
fn a_server_warns_has_another_fingerprint_and_repeats_itself() {
    let flags = [DUMMY, DUMMY, ["--load-format", "safetensors"]];
    let servers = flags.map(|flags| Server::of(fixture("chat-bf16"), &flags));
    assert!(servers[0].log.contains("WEIGHTS ARE RANDOM") && !servers[2].log.contains("RANDOM"));
    let [first, second, real] = servers.each_ref().map(complete);
    for field in ["choices", "system_fingerprint"] {
        assert!(first[field] == second[field] && first[field] != real[field], "{first} {real}");
    }
}

#[test]
fn a_config_file_is_enough_for_each_layout_and_encoding() {
    for (name, format) in [
        ("families/transformers-5/gemma3", "bf16"),
        ("families/transformers-5/gemma4", "bf16"),
        ("families/transformers-5/granitemoe", "bf16"),
        ("families/transformers-5/gpt_oss", "bf16"),
        ("families/transformers-5/gpt_oss-mxfp4", "mxfp4"),
        ("families/transformers-5/lfm2-biased", "bf16"),
        ("families/transformers-5/qwen3_next", "bf16"),
        ("families/transformers-5/nemotron_h", "bf16"),
        ("families/transformers-5/qwen4_moe", "bf16"),
        ("quantized/qwen3_moe-awq", "awq"),
        ("quantized/llama-gptq4-reordered", "gptq"),
        ("quantized/phi3-gptq2", "gptq"),
        ("quantized/qwen3-nvfp4", "nvfp4"),
        ("quantized/deepseek_v3-fp8", "fp8"),
        ("quantized/kimi_k25-packed4", "compressed-tensors"),
    ] {
        let folder = config_of(name, json!({"dtype": "bfloat16"}));
        let server = Server::of(folder.path().join("shape.json"), &DUMMY);
        assert!(server.log.contains(format) && !server.log.contains("no use for"), "{name}: {}", server.log);
        let reply = complete(&server);
        let logprobs = items(&reply["choices"][0]["logprobs"]["token_logprobs"]);
        assert!(logprobs.iter().all(|own| own.as_f64().is_some_and(|own| own < -0.1)), "{name}: {reply}");
    }
}

#[test]
fn each_module_has_the_format_that_modelopts_file_gives_it() {
    let mut folder = Folder::local(fixture("quantized/qwen3_5_moe-nvfp4-fp8"));
    let spec = read_spec(&folder).unwrap();
    let layers = |folder: &Folder| {
        let tensors = folder.tensors().unwrap();
        let weights = Weights::find(&spec, &tensors).unwrap();
        Vec::from_iter(weights.linears().map(|linear| (linear.format(None), linear.bytes(None))))
    };
    let real = layers(&folder);
    use_dummy_weights(&mut folder, &spec).unwrap();
    assert_eq!(layers(&folder), real);
}

#[test]
fn what_cannot_be_made_up_is_refused_by_name() {
    let refusal = |model: &Path| Server::start(flowrig("serve", model).args(DUMMY)).err().unwrap();
    let huge = json!({"hidden_size": 1 << 24, "intermediate_size": 1 << 24});
    for (name, changes, words) in [
        ("quantized/mistral-int8", json!({}), "`quantization_config.quant_method` is \"compressed-tensors\""),
        ("chat-bf16", json!({"dtype": "int8"}), "`dtype` is \"int8\""),
        ("chat-bf16", huge, "beyond those of any model"),
    ] {
        let error = refusal(&config_of(name, changes).path().join("shape.json"));
        assert!(error.contains(words), "{error}");
    }
    assert!(refusal(&fixture("gguf/mixtral-quantized-00001-of-00002.gguf")).contains("has no config"));
}

#[test]
fn ranks_make_up_the_same_weights() {
    let Some(mpiexec) = ranks::mpiexec() else { return };
    let model = copy_of("families/transformers-5/qwen3_moe");
    let whole = Server::of(&model, &[DUMMY, ["--dtype", "float32"]].concat());
    let split = ranks::serve(&mpiexec, "-n 2", &model, "-tp 2 --load-format dummy --dtype float32");
    let [whole, split] = [whole, split].map(|server| complete(&server)["choices"][0]["text"].take());
    assert_eq!(whole, split);
}

#[test]
fn bench_needs_only_a_config_and_gives_the_share_of_nanoflows_bound() {
    let folder = config_of("chat-bf16", json!({"max_position_embeddings": 600, "num_hidden_layers": 1}));
    let mut command = flowrig("bench", folder.path().join("shape.json"));
    let output = command.args(DUMMY).args(["-q", "int4", "--json", "--workload", "saturate:1"]).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let figures = &report["workloads"][0];
    assert!(figures["name"] == "saturate:1" && figures["completed"] == 4, "{figures}");
    let [share, bound, total] = ["share_of_nanoflow_bound", "nanoflow_bound", "total_token_throughput"]
        .map(|key| figures[key].as_f64().unwrap());
    assert!(share > 0.0 && (share * bound / total - 1.0).abs() < 1e-9, "{figures}");
}
