//! Checks how a model's tower is loaded, and what becomes of a model whose tower cannot be.

use std::fs;
use std::path::Path;

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::quantize::quantized;
use crate::support::*;

const MODEL: &str = "pictures/gemma3";

fn question() -> Value {
    let expected: Value = fs::read_to_string(fixture(MODEL).join("expected.json")).unwrap().parse().unwrap();
    json!({"messages": expected["messages"], "max_tokens": 1, "temperature": 0, "logprobs": true})
}

fn logprob(server: &Server) -> f64 {
    server.post(CHAT, &question())["choices"][0]["logprobs"]["content"][0]["logprob"].as_f64().unwrap()
}

fn remove_tensor(file: &Path, name: &str) {
    let bytes = fs::read(file).unwrap();
    let others = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().filter(|(own, _)| own != name);
    fs::write(file, safetensors::serialize(others, None).unwrap()).unwrap();
}

#[test]
fn a_model_whose_tower_cannot_be_used_serves_the_same_text() {
    let text = json!({"prompt": "Hello", "max_tokens": 4, "temperature": 0, "logprobs": 0});
    let sound = Server::of(fixture(MODEL), &[]).post(COMPLETIONS, &text);
    let [incomplete, unsupported, unfit] = [(); 3].map(|()| copy_of(MODEL));
    remove_tensor(&incomplete.path().join("model.safetensors"), "vision_tower.post_layernorm.bias");
    edit_json(&unsupported.path().join("config.json"), json!({"vision_config": {"num_channels": 1}}));
    edit_json(&unfit.path().join("config.json"), json!({"mm_tokens_per_image": 4}));
    for (server, logged, reason) in [
        (Server::of(&incomplete, &[]), "post_layernorm.bias", "could not be loaded"),
        (Server::of(&unsupported, &[]), "num_channels", "`vision_config.num_channels` is 1"),
        (Server::of(&unfit, &[]), "do not fit", "do not fit its image encoder"),
        (Server::of(fixture(MODEL), &["--language-model-only"]), "", "--language-model-only"),
    ] {
        assert!(server.log.contains(logged) && !server.log.contains("image encoder:"), "{}", server.log);
        assert_refused(server.send(CHAT, question().to_string()), 400, reason);
        let reply = server.post(COMPLETIONS, &text);
        assert_eq!(reply["choices"], sound["choices"]);
        assert_ne!(reply["system_fingerprint"], sound["system_fingerprint"]);
    }
}

#[test]
fn a_quantized_folder_keeps_its_tower() {
    let folder = quantized(&fixture(MODEL), &["-q", "int8"]);
    let [stored, made] = [folder.path(), &fixture(MODEL)].map(|model| logprob(&Server::of(model, &["-q", "int8"])));
    assert!((stored - made).abs() < 1e-3, "{stored} against {made}");
}

#[test]
fn a_tower_can_be_dummy_and_has_eight_bits_beside_four() {
    let model = copy_of(MODEL);
    fs::remove_file(model.path().join("model.safetensors")).unwrap();
    let server = Server::of(&model, &["--load-format", "dummy", "-q", "int4"]);
    let line = server.log.lines().find(|line| line.contains("image encoder:")).unwrap();
    assert!(line.contains("int8 and bf16 weights"), "{line}");
    assert!(logprob(&server) < 0.0);
}
