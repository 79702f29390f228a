//! Checks that the flags of `flowrig serve` take effect, and that bad ones are refused.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

fn text(server: &Server, changes: Value) -> Value {
    server.complete(&with(&json!({"prompt": "You may", "ignore_eos": true}), changes))["text"].take()
}

#[test]
fn a_command_line_written_for_vllm_starts_and_names_what_has_no_effect() {
    let line = "--trust-remote-code --enforce-eager --no-enable-chunked-prefill --async-scheduling -O3 -tp 1 -pp=1 \
        --attention-backend FLASH_ATTN --moe-backend triton --tokenizer-mode auto --disable-log-requests \
        --reasoning-parser-plugin a.py --reasoning-parser nano_v3 --tool-parser-plugin b.py \
        --gpu_memory_utilization 0.9 --served-model-name first org/second --dtype half --kv-cache-dtype float32 \
        --max-model-len -1 --block-size 32 --no-enable-prefix-caching --revision main --enable-expert-parallel --speculative-config {}";
    let mut command = flowrig("serve", fixture("chat-bf16"));
    let server = Server::start(command.args(line.split(' ')).env("VLLM_CPU_KVCACHE_SPACE", "0.001")).unwrap();
    for words in
        ["--enforce-eager has no effect", "--optimization-level has", "of f16 weights", "1376 tokens in 1.0 MiB of f32"]
    {
        assert!(server.log.contains(words), "{}", server.log);
    }
    assert_eq!(server.get("/v1/models/org/second").json::<Value>().unwrap()["id"], "org/second");
    for _ in 0..2 {
        let reply = server.post(COMPLETIONS, &json!({"model": "org/second", "prompt": vec![7; 99]}));
        assert!(reply["model"] == "first" && reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0);
    }
}

#[test]
fn an_integer_cache_holds_more_tokens_and_has_vllms_names_too() {
    let eight_bits = "7280 tokens in 1023.8 KiB of int8";
    let names = ["int8", "fp8", "fp8_e4m3", "fp8_e5m2"].map(|name| (name, eight_bits));
    for (name, words) in names.into_iter().chain([("int4", "13104 tokens in 1023.8 KiB of int4")]) {
        let server = Server::of(fixture("base-f16"), &["--kv-cache-dtype", name, "--kv-cache-memory-bytes", "1M"]);
        assert!(server.log.contains(words), "{}", server.log);
        assert_eq!(server.log.contains("selects the eight-bit cache"), name.starts_with("fp8"));
        assert!(text(&server, json!({})).is_string());
    }
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    for (flags, words) in [
        (&["--device", "gpu", "--kv-cache-dtype", "int4"][..], "a GPU has no int4 KV cache"),
        (&["--device", "gpu", "--kv-cache-dtype", "fp8"], "a GPU has no int8 KV cache"),
        (&["--pooler-config", r#"{"dimensions": 8}"#], "add --runner pooling"),
        (&["-tp", "2"], "--tensor-parallel-size"),
        (&["--chat-template", "absent.jinja"], "absent.jinja"),
        (&["--chat-template", "{% if %}"], "--chat-template"),
        (&["--override-generation-config", r#"{"top_p": 2}"#], "--override-generation-config: `top_p`"),
        (&["--allowed-origins", "*", "--allow-credentials"], "--allow-credentials"),
    ] {
        let error = Server::start(flowrig("serve", fixture("chat-bf16")).args(flags)).err().unwrap();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn sampling_defaults_come_from_where_the_flags_say() {
    let (plain, model) = (Server::of(fixture("chat-bf16"), &[]), copy_of("chat-bf16"));
    edit_json(&model.path().join("generation_config.json"), json!({"top_k": 1}));
    let (free, greedy) = (text(&plain, json!({"seed": 1})), text(&plain, json!({"temperature": 0})));
    let seeded = |model: &std::path::Path, flags: &[&str]| text(&Server::of(model, flags), json!({"seed": 1}));
    assert_eq!(seeded(model.path(), &["--generation-config", "vllm"]), free);
    assert_eq!(seeded(model.path(), &["--override-generation-config", r#"{"top_k": 0}"#]), free);
    assert_eq!(seeded(&fixture("chat-bf16"), &["--generation-config", model.path().to_str().unwrap()]), greedy);
}

#[test]
fn a_servers_seed_repeats_its_run_but_not_its_replies() {
    let run = || {
        let server = Server::of(fixture("chat-bf16"), &["--seed", "4"]);
        [text(&server, json!({})), text(&server, json!({}))]
    };
    let first = run();
    assert!(first == run() && first[0] != first[1]);
}

#[test]
fn a_request_overrides_the_default_template_variables() {
    let flags = ["--chat-template", "{{ a }}{{ b }}", "--default-chat-template-kwargs", r#"{"a": 1, "b": 2}"#];
    let server = Server::of(fixture("chat-bf16"), &flags);
    let body = json!({"messages": hello(), "chat_template_kwargs": {"b": 3}});
    assert_eq!(server.post("/tokenize", &body)["tokens"], server.tokenize("13"));
}

#[cfg(target_os = "linux")]
#[test]
fn the_thread_count_follows_the_cpus_that_the_process_may_use() {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let allowed = status.split_once("Cpus_allowed_list:").unwrap().1.trim_start();
    let mut command = Command::new("taskset");
    command.args(["-c", allowed.split(['-', ',', '\n']).next().unwrap(), env!("CARGO_BIN_EXE_flowrig"), "serve"]);
    assert!(Server::start(command.arg(fixture("chat-bf16"))).unwrap().log.contains("threads: 1\n"));
}

#[test]
fn each_shell_gets_completions_with_the_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let script = Command::new(env!("CARGO_BIN_EXE_flowrig")).args(["completions", shell]).output().unwrap().stdout;
        assert!(String::from_utf8(script).unwrap().contains("retry-failed"));
    }
}
