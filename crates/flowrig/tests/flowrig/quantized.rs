//! Checks what users see of GPTQ, AWQ, FP8, compressed-tensors and ModelOpt checkpoints. The tests of
//! `flowrig-interpreter` check their arithmetic.

use std::fs;

use flowrig_checkpoint::Folder;
use flowrig_weights::{Weights, read_spec};
use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

/// Returns a copy of a quantized checkpoint with a tokenizer.
fn checkpoint(name: &str) -> TempDir {
    let model = copy_of(&format!("quantized/{name}"));
    fs::copy(fixture("chat-bf16/tokenizer.json"), model.path().join("tokenizer.json")).unwrap();
    model
}

#[test]
fn codes_are_kept_where_a_layout_holds_them() {
    for (name, expected) in [
        ("llama-gptq4-reordered", "gptq"),
        ("qwen3_moe-awq", "awq"),
        ("llama-packed4", "compressed-tensors"),
        ("mixtral-gptq4-reordered", "gptq, gptq as int8"),
        ("qwen3-fp8", "fp8 as int8"),
        ("qwen3-nvfp4", "nvfp4"),
        ("qwen3_5_moe-nvfp4-fp8", "fp8 as int8, nvfp4"),
    ] {
        let folder = Folder::local(fixture(&format!("quantized/{name}")));
        let spec = read_spec(&folder).unwrap();
        let tensors = folder.tensors().unwrap();
        let formats =
            Vec::from_iter(Weights::find(&spec, &tensors).unwrap().formats(None).iter().map(ToString::to_string));
        assert_eq!(formats.join(", "), format!("{expected}, bf16"));
    }
}

#[test]
fn vllms_names_for_such_files_are_accepted_only_with_them() {
    let server = Server::of(checkpoint("qwen3_moe-awq"), &["--quantization", "awq_marlin"]);
    server.complete(&json!({"prompt": [5, 6], "max_tokens": 2}));
    let error = Server::start(flowrig("serve", fixture("chat-bf16")).args(["-q", "gptq"])).err().unwrap();
    assert!(error.contains("is in floats"), "{error}");
    assert!(Server::of(fixture("chat-bf16"), &["-q", "fp8"]).log.contains("fp8 selects eight bits"));
}

#[test]
fn a_scale_that_changes_a_modules_inputs_is_refused() {
    let model = checkpoint("qwen3_5_moe-nvfp4-fp8");
    let path = model.path().join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    // The names are equally long, so the header stays valid.
    let [old, new] = [b"down_proj.input_scale", b"other.pre_quant_scale"];
    let start = bytes.windows(old.len()).position(|name| name == old).unwrap();
    bytes[start..][..new.len()].copy_from_slice(new);
    fs::write(path, bytes).unwrap();
    let error = Server::start(&mut flowrig("serve", &model)).err().unwrap();
    assert!(error.contains("pre_quant_scale\", which is not supported"), "{error}");
}

#[test]
fn kimis_layers_are_found_under_the_name_that_transformers_saves_them_with() {
    let model = checkpoint("kimi_k25-packed4");
    let request = json!({"prompt": [5, 6], "max_tokens": 4, "temperature": 0, "logprobs": 0});
    let published = Server::of(&model, &[]).complete(&request);
    let path = model.path().join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let [old, new] = [b".model.layers.", b".model.blocks."];
    let starts = Vec::from_iter((0..bytes.len()).filter(|&start| bytes[start..].starts_with(old)));
    assert!(!starts.is_empty());
    starts.into_iter().for_each(|start| bytes[start..][..new.len()].copy_from_slice(new));
    fs::write(path, bytes).unwrap();
    assert_eq!(Server::of(&model, &[]).complete(&request), published);
}

#[test]
fn a_config_that_does_not_fit_the_tensors_is_refused() {
    for (quantization, words) in [
        (json!({"quant_method": "gptq", "group_size": 16}), "fits no group size"),
        (json!({"quant_method": "awq", "group_size": 32}), "q_proj.qweight"),
        (json!(null), "no `quantization_config`"),
    ] {
        let model = checkpoint("llama-gptq4-reordered");
        edit_json(&model.path().join("config.json"), json!({"quantization_config": quantization}));
        let error = Server::start(&mut flowrig("serve", &model)).err().unwrap();
        assert!(error.contains(words), "{error}");
    }
}
