//! Checks how `--speculative-config` finds MTP and EAGLE-3 heads, and that it names whatever keeps one from running.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::families::family;
use crate::ranks::{mpiexec, serve};
use crate::support::*;

const FLAG: &str = "--speculative-config";
const HAS_HEAD: &str = "speculation: up to";

fn reply(server: &Server) -> [Value; 2] {
    let body =
        json!({"prompt": Vec::from_iter(10..50), "max_tokens": 30, "ignore_eos": true, "seed": 1, "logprobs": 1});
    let mut reply = server.post(COMPLETIONS, &body);
    [reply["choices"].take(), reply["system_fingerprint"].take()]
}

fn assert_same_reply(model: &Path, common: &[&str], of_head: &[&str]) {
    let server = Server::of(model, &[common, of_head].concat());
    assert!(server.log.contains(HAS_HEAD) && !server.log.contains("draft model"), "{}", server.log);
    assert_eq!(reply(&server), reply(&Server::of(model, common)), "{of_head:?}");
}

#[test]
fn an_mtp_head_is_found_in_the_served_checkpoint_in_another_or_among_dummy_weights() {
    let (model, _) = family("glm_moe_dsa");
    let (folder, head) = (model.path(), fixture("drafters/mtp-glm_moe_dsa"));
    assert_same_reply(folder, &["-q", "int8"], &[FLAG, &json!({"method": "deepseek_mtp", "model": head}).to_string()]);

    fs::rename(folder.join("model.safetensors"), folder.join("layers.safetensors")).unwrap();
    fs::copy(head.join("model.safetensors"), folder.join("mtp.safetensors")).unwrap();
    let index = json!({"weight_map": {"a": "layers.safetensors", "b": "mtp.safetensors"}});
    fs::write(folder.join("model.safetensors.index.json"), index.to_string()).unwrap();
    edit_json(&folder.join("config.json"), json!({"num_nextn_predict_layers": 1}));
    let dotted = ["--speculative-config.method", "mtp", "--speculative_config.num_speculative_tokens=2"];
    assert_same_reply(folder, &[], &dotted);
    assert_same_reply(folder, &["--load-format", "dummy"], &dotted);
}

#[test]
fn an_eagle3_head_is_known_by_its_config_alone() {
    let head = copy_of("drafters/eagle3-specforge");
    assert_same_reply(&fixture("chat-bf16"), &[], &[FLAG, &json!({"model": head.path()}).to_string()]);
}

#[test]
fn ranks_share_a_head() {
    let Some(mpiexec) = mpiexec() else { return };
    for (name, method, head, layout) in
        [("gpt_oss", "eagle3", "eagle3-speculators", "-tp 2"), ("qwen3_5_moe", "mtp", "mtp-qwen3_5_moe", "-tp 2 -ep")]
    {
        let (model, _) = family(name);
        let plain = format!("--threads 1 {layout}");
        let expected = reply(&serve(&mpiexec, "-n 2", &model, &plain));
        let config = json!({"method": method, "model": fixture("drafters").join(head)});
        let server = serve(&mpiexec, "-n 2", &model, &format!("{plain} {FLAG} '{config}'"));
        wait_until(|| {
            assert_eq!(reply(&server), expected, "{name}");
            server.metric("spec_decode_num_draft_tokens_total") > 0.0
        });
    }
}

#[test]
fn a_head_that_cannot_run_is_named_with_the_cause() {
    let (qwen, _) = family("qwen3_5");
    let chat = fixture("chat-bf16");
    let mtp = json!({"method": "mtp"});
    let eagle3 = |model: &Path| json!({"method": "eagle3", "model": model});
    let without_norms = copy_of("drafters/eagle3-specforge");
    edit_json(&without_norms.path().join("config.json"), json!({"fc_norm": false}));
    let stored = tempfile::tempdir().unwrap();
    let stored = stored.path().join("int8");
    let quantized = flowrig("quantize", qwen.path()).args(["-q", "int8", "-o"]).arg(&stored).output().unwrap();
    assert!(quantized.status.success(), "{quantized:?}");
    for (model, config, words) in [
        (&*chat, mtp.clone(), "`model_type` is \"llama\", which is not supported; use a model with an MTP head"),
        (
            &fixture("gguf/mixtral-quantized-00001-of-00002.gguf"),
            mtp.clone(),
            "GGUF file; name the checkpoint that it was made from",
        ),
        (&stored, mtp.clone(), "`flowrig quantize` has no head; name the checkpoint that it was made from"),
    ] {
        let server = Server::of(model, &[FLAG, &config.to_string()]);
        assert!(server.log.contains(words) && !server.log.contains(HAS_HEAD), "{words} is not in {}", server.log);
    }
    for (model, config, words) in [
        (qwen.path(), mtp, "it has no MTP head, whose tensors would include `mtp.fc.weight`"),
        (&chat, eagle3(&fixture("drafters/eagle3-shared")), "the served model's vocabulary size, 448"),
        (&chat, eagle3(without_norms.path()), "no use for the tensor \"fc_norm.0.weight\""),
    ] {
        let error = Server::start(flowrig("serve", model).args([FLAG, &config.to_string()])).err().expect("it fails");
        assert!(error.contains(words), "{words} is not in {error}");
    }
}
