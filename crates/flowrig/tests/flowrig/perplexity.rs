//! Checks `flowrig perplexity`: the scores that it prints, and the inputs that it refuses.

use std::path::Path;

use serde_json::{Value, from_value, json};

use crate::support::*;

const TEXT: &str = include_str!("../../../../LICENSE");

/// Runs the command, and returns what it prints, or on failure the last line of its log.
fn run(model: &Path, text: &[u8], flags: &[&str]) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let output = flowrig("perplexity", model).arg("--text").arg(file.path()).args(flags).output().unwrap();
    let [printed, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(log.contains("chunk 1 of"), output.status.success(), "{log}");
    if output.status.success() { Ok(printed) } else { Err(log.lines().last().unwrap().into()) }
}

fn figures(model: &Path, flags: &[&str]) -> Value {
    let flags = [&["--json", "--chunks", "3", "--chunk-tokens", "151"], flags].concat();
    run(model, TEXT.as_bytes(), &flags).unwrap().parse().unwrap()
}

#[test]
fn it_agrees_with_the_servers_logprobs_for_the_second_half_of_each_chunk() {
    // The last model has layers with and without a sliding window, and so two block tables.
    let windowed = copy_of("base-f32");
    let changes = json!({
        "model_type": "ministral",
        "architectures": ["MinistralForCausalLM"],
        "sliding_window": 20,
        "layer_types": ["sliding_attention", "full_attention"],
    });
    edit_json(&windowed.path().join("config.json"), changes);
    for (model, start) in
        [(fixture("base-f32"), Some(1)), (fixture("chat-bf16"), None), (windowed.path().into(), Some(1))]
    {
        let server = Server::of(&model, &[]);
        let text: Vec<u32> = from_value(server.tokenize(&TEXT[..2000])).unwrap();
        let mut logprobs = Vec::new();
        for chunk in Vec::from_iter(start.into_iter().chain(text)).chunks_exact_mut(151).take(3) {
            chunk[0] = start.unwrap_or(chunk[0]);
            let reply = server.complete(&json!({"prompt": chunk, "echo": true, "logprobs": 0, "max_tokens": 0}));
            logprobs.extend(items(&reply["logprobs"]["token_logprobs"])[76..].iter().map(|own| own.as_f64().unwrap()));
        }
        let expected = (-logprobs.iter().sum::<f64>() / logprobs.len() as f64).exp();
        for step in ["512", "7"] {
            let figures = figures(&model, &["--max-num-batched-tokens", step]);
            assert_eq!(figures["scored_tokens"], logprobs.len());
            assert!((figures["perplexity"].as_f64().unwrap() / expected - 1.0).abs() < 1e-5, "{figures}, {expected}");
        }
    }
}

#[test]
fn the_flags_change_the_model_but_not_its_reference() {
    let model = fixture("base-f32");
    let compare = |flags: &[&str]| figures(&model, &[&["--reference", model.to_str().unwrap()], flags].concat());
    let same = compare(&[]);
    assert!(same["kl_divergence"] == 0.0 && same["top_token_agreement"] == 1.0, "{same}");
    let mut last = 0.0;
    for flags in [["--kv-cache-dtype", "float16"], ["--dtype", "bfloat16"], ["-q", "int4"]] {
        let figures = compare(&flags);
        assert_eq!(figures["reference_perplexity"], same["perplexity"]);
        assert!(figures["kl_divergence"].as_f64().unwrap() > last, "{flags:?}: {figures}");
        last = figures["kl_divergence"].as_f64().unwrap();
    }
}

#[test]
fn a_gpu_is_close_to_its_reference_on_the_cpu() {
    if let Some(variables) = gpu_variables() {
        let (model, text) = (fixture("base-f16"), fixture("../LICENSE"));
        let mut command = flowrig("perplexity", &model);
        command.envs(variables).args(["--device", "gpu", "--json", "--chunks", "2", "--text"]).arg(text);
        let output = command.arg("--reference").arg(model).output().unwrap();
        let figures: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        assert!((1e-12..1e-3).contains(&figures["kl_divergence"].as_f64().unwrap()), "{figures}");
    }
}

#[test]
fn a_text_saved_on_windows_scores_the_same() {
    let print = |text: &[u8]| run(&fixture("base-f32"), text, &["--chunk-tokens", "20"]).unwrap();
    let windows = format!("\u{feff}{}", TEXT[..500].replace('\n', "\r\n"));
    let wide = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    assert!(print(&wide).contains("perplexity: "));
    assert_eq!(print(&wide), print(&TEXT.as_bytes()[..500]));
}

#[test]
fn what_cannot_be_scored_is_refused_with_the_reason() {
    let (other, text) = (fixture("chat-bf16"), TEXT.as_bytes());
    for (text, flags, words) in [
        (&text[..100], &[][..], "a chunk has 512; give a longer text"),
        (b"", &[], "it has 1 tokens"),
        (b"caf\xe9", &[], "not valid UTF-8"),
        (text, &["--text", "absent.txt"], "absent.txt: not found; give --text"),
        (text, &["--reference", other.to_str().unwrap()], "gives other ids"),
        (text, &["--chunk-tokens", "513"], "a context of 512"),
        (text, &["--kv-cache-memory-bytes", "100k"], "but 512 are needed"),
    ] {
        let error = run(&fixture("base-f32"), text, flags).unwrap_err();
        assert!(error.contains(words), "{error}");
    }
}
