//! Checks `flowrig simulate` and `flowrig plan`, and the calibration that `flowrig bench` gives them.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// Returns a folder with the config of Llama 3 8B and a trace.
fn folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8,
        "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128_256, "max_position_embeddings": 8192,
    });
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let rows = (0..200).map(|row| format!("{},{},{}\n", f64::from(row) / 20.0, 100 + row * 37 % 3000, 5 + row % 40));
    std::fs::write(
        folder.path().join("trace.csv"),
        format!("time_s,prompt_tokens,output_tokens\n{}3,9000,1", String::from_iter(rows)),
    )
    .unwrap();
    folder
}

/// Runs a command in `folder`, and returns its output or its error.
fn run(folder: &Path, words: &str) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_flowrig"));
    let output =
        command.env_clear().env("HF_HUB_OFFLINE", "1").current_dir(folder).args(words.split(' ')).output().unwrap();
    let [out, error] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    if output.status.success() { Ok(out) } else { Err(error) }
}

fn figures(folder: &Path, words: &str) -> Value {
    run(folder, &format!("{words} --json")).unwrap().parse().unwrap()
}

#[test]
fn a_simulation_has_the_keys_of_vllm_and_states_its_error() {
    let (folder, words) =
        (folder(), "simulate config.json --gpu h100 --engine sglang -tp 2 -q fp8 --input-len 500 --output-len 50");
    let closed = figures(folder.path(), &format!("{words} --concurrency 4"));
    assert!(closed["completed"] == 40 && closed["total_output_tokens"] == 2000, "{closed:#}");
    for key in ["mean_tpot_ms", "p99_ttft_ms", "median_itl_ms", "std_e2el_ms", "output_throughput", "usd_per_hour"] {
        assert!(closed[key].as_f64().unwrap() > 0.0, "{key}");
    }
    assert_eq!(closed, figures(folder.path(), &format!("{words} --concurrency 4")));
    let open = figures(folder.path(), &format!("{words} --rate 10 --num-prompts 300"));
    assert!((open["request_throughput"].as_f64().unwrap() - 10.0).abs() < 2.0, "{open:#}");
    let text = run(folder.path(), "simulate . --gpu L4 --trace trace.csv --replicas 3").unwrap();
    for words in ["200 requests", "1 refused", "Expected error", "vllm has not been measured on L4"] {
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn a_plan_is_what_its_own_flags_simulate() {
    let (folder, both) = (folder(), ". --trace trace.csv --gpu L40S --max-model-len 10000");
    let plan = figures(folder.path(), &format!("plan {both} --ttft-ms 900 --tpot-ms 50 --no-split --report plan.html"));
    assert!(
        plan["p99_ttft_ms"].as_f64().unwrap() <= 900.0 && plan["p99_tpot_ms"].as_f64().unwrap() <= 50.0,
        "{plan:#}"
    );
    let names =
        ["replicas", "tensor_parallel_size", "pipeline_parallel_size", "max_num_seqs", "max_num_batched_tokens"];
    let flags = String::from_iter(names.map(|name| format!(" --{name} {}", plan["groups"][0][name])));
    let simulated = figures(folder.path(), &format!("simulate {both} --target-ttft-ms 900{flags}"));
    for key in ["p99_ttft_ms", "p99_tpot_ms", "usd_per_hour"] {
        assert!(
            (simulated[key].as_f64().unwrap() / plan[key].as_f64().unwrap() - 1.0).abs() < 0.01,
            "{simulated:#} {plan:#}"
        );
    }
    let page = std::fs::read_to_string(folder.path().join("plan.html")).unwrap();
    assert!(page.contains("<svg") && page.contains("vllm serve") && !page.contains("src="), "{page}");
    assert!(page.contains("--max-model-len 10000"), "{page}");
}

#[test]
fn every_form_of_a_report_counts_the_requests_that_were_too_long() {
    let (folder, sentence) = (folder(), "Left out as too long: 1 of 201 requests");
    let plan = "plan . --trace trace.csv --gpu L40S --no-split --ttft-ms 900 --report plan.html --tpot-ms";
    // No deployment meets the second target.
    for tpot in [50, 1] {
        let output = |flags: &str| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_flowrig"));
            command.env_clear().current_dir(&folder).args(format!("{plan} {tpot} {flags}").split_whitespace());
            String::from_utf8(command.output().unwrap().stdout).unwrap()
        };
        assert!(output("").contains(sentence));
        assert_eq!(output("--json").parse::<Value>().unwrap()["left_out_as_too_long"], 1);
        assert!(std::fs::read_to_string(folder.path().join("plan.html")).unwrap().contains(sentence));
    }
    assert_eq!(figures(folder.path(), "simulate . --gpu L40S --trace trace.csv")["left_out_as_too_long"], 1);
}

#[test]
fn the_quantization_of_modelopt_is_read_from_beside_the_config() {
    let folder = folder();
    let quantization = json!({"quantization": {"quant_algo": "FP8", "exclude_modules": ["*self_attn*"]}});
    std::fs::write(folder.path().join("hf_quant_config.json"), quantization.to_string()).unwrap();
    let (attention, feed_forward, tables) = (32 * 4096 * 10_240, 32 * 4096 * 3 * 14_336, 2 * 4096 * 128_256_u64);
    for model in [".", "config.json"] {
        let words = format!("simulate {model} --gpu H100 --input-len 9 --output-len 9 --concurrency 1");
        let group = figures(folder.path(), &words)["groups"][0].take();
        assert_eq!(group["quantization"], "fp8");
        assert_eq!(group["weight_bytes_per_device"], 2 * (attention + tables) + feed_forward);
    }
}

#[test]
fn a_problem_of_melange_is_answered_in_its_format() {
    let folder = folder();
    let problem = json!({
        "gpu_info": {"small": {"cost": 1.0, "tputs": [[4.0], [0.1]]}, "large": {"cost": 3.5, "tputs": [[8.0], [2.0]]}},
        "workload_distribution": [[0.8], [0.2]], "total_request_rate": 10,
    });
    std::fs::write(folder.path().join("problem.json"), format!("\u{feff}{problem}")).unwrap();
    assert_eq!(figures(folder.path(), "plan --melange problem.json"), json!({"small": 2, "large": 1, "cost": 5.5}));
}

#[test]
fn what_cannot_be_answered_is_refused_with_the_reason() {
    let folder = folder();
    std::fs::write(folder.path().join("bad.csv"), "time,input_tokens,output_tokens\n1,2,3\n2,many,3").unwrap();
    std::fs::write(folder.path().join("bad.toml"), "[devices.H100]\nprice = 2").unwrap();
    let (lengths, target) = ("--input-len 100 --output-len 10", "--trace trace.csv --ttft-ms 900 --tpot-ms");
    for (words, reason) in [
        (format!("simulate . --gpu H1000 {lengths} --rate 1"), "it has A100-40GB"),
        (format!("simulate . --gpu H100 --engine flowrig {lengths} --rate 1"), "calibrate it"),
        (format!("simulate . --gpu T4 {lengths} --rate 1"), "does not fit into the memory"),
        (format!("simulate . --gpu H100 -tp 3 {lengths} --rate 1"), "32 attention heads"),
        (format!("simulate . --gpu H100 -ep {lengths} --rate 1"), "needs a model with an expert"),
        (format!("simulate . --gpu H100 {lengths}"), "needs --rate"),
        (format!("simulate . --gpu H100 {lengths} --rate nan"), "expected a number from"),
        (format!("simulate . --gpu H100 {lengths} --rate 1 --max-model-len 64"), "context is 64"),
        (format!("simulate . --gpu H100 {lengths} --rate 1 --catalog bad.toml"), "line 2"),
        (format!("simulate absent.json --gpu H100 {lengths} --rate 1"), "no such file"),
        ("simulate . --gpu H100 --trace bad.csv".into(), "line 3"),
        (format!("plan . {target} 0.5"), "even for a lone request"),
        (format!("plan . {target} 50 --report absent/plan.html"), "--report"),
        ("plan --melange config.json".into(), "`total_request_rate` is missing"),
    ] {
        let error = run(folder.path(), &words).unwrap_err();
        assert!(error.contains(reason), "{words}: {error}");
    }
}

#[test]
fn a_released_catalog_gives_a_prediction() {
    let folder = folder();
    std::fs::copy(fixture("stored/catalog-1.toml"), folder.path().join("old.toml")).unwrap();
    let words = "simulate . -q int8 --catalog old.toml --gpu this-machine --workload single";
    let figures = figures(folder.path(), words);
    // A decode step reads eight billion bytes at 77% of 26.69 GB/s.
    assert!((360.0..400.0).contains(&figures["mean_tpot_ms"].as_f64().unwrap()), "{figures:#}");
}

#[test]
fn bench_puts_this_machine_and_other_servers_into_the_catalog() {
    let (folder, model) = (folder(), fixture("chat-bf16"));
    let (path, model) = (folder.path(), model.to_str().unwrap());
    std::fs::write(path.join("own.toml"), "# Ours\nusd_per_kwh = 0.3\n").unwrap();
    let runs = "--workload single --requests 1 --catalog own.toml";
    let measured =
        figures(path, &format!("bench {model} --threads 1 {runs} --usd-per-hour 0.01"))["workloads"][0].take();
    let simulated = figures(path, &format!("simulate {model} --gpu this-machine {runs}"));
    let ratio = simulated["duration"].as_f64().unwrap() / measured["duration"].as_f64().unwrap();
    assert!((ratio - 1.0).abs() < 0.05, "it is fitted to this very run: {simulated:#} {measured:#}");

    let traffic = "--input-len 20 --output-len 5 --rate 0.01 --num-prompts 20 --catalog own.toml";
    let plan = figures(path, &format!("plan {model} {traffic} --ttft-ms 60000 --tpot-ms 10000"));
    assert_eq!(plan["deployment"], "1 x this-machine bf16");
    assert!(
        plan["commands"][1].as_str().unwrap().starts_with("flowrig serve") && plan["helm_values"].is_string(),
        "{plan:#}"
    );

    let server = Server::of(model, &[]);
    let remote = format!("bench --url {} {runs} -q int8", server.url);
    assert!(run(path, &format!("{remote} --engine flowrig")).unwrap_err().contains("--gpu must name"));
    run(path, &format!("{remote} --engine flowrig --gpu L4")).unwrap();
    assert_eq!(figures(path, &format!("simulate {model} --gpu L4 --engine flowrig {traffic}"))["completed"], 20);
    let catalog = std::fs::read_to_string(path.join("own.toml")).unwrap();
    assert!(catalog.contains("# Ours") && catalog.contains("this-machine"), "{catalog}");
}
