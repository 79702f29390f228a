//! Checks what users see of GPUs, such as their listing and their errors. The tests of
//! `flowrig-interpreter` check the arithmetic.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

/// Makes the Vulkan loader, if there is one, find nothing.
const NO_DRIVER: (&str, &str) = ("VK_DRIVER_FILES", "/none.json");

fn devices() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_flowrig"));
    command.arg("devices");
    command
}

fn output(command: &mut Command) -> String {
    let result = command.output().unwrap();
    assert!(result.status.success(), "{}", String::from_utf8_lossy(&result.stderr));
    String::from_utf8(result.stdout).unwrap()
}

#[test]
#[cfg(target_os = "linux")]
fn without_a_driver_the_cpu_serves_and_a_gpu_is_refused() {
    let mut serve = Command::new(env!("CARGO_BIN_EXE_flowrig"));
    serve.env_clear().envs([NO_DRIVER]).arg("serve").arg(fixture("chat-bf16"));
    assert!(Server::start(&mut serve).unwrap().log.contains("--device auto takes the CPU"));
    let error =
        Server::start(flowrig("serve", "no/download").envs([NO_DRIVER]).args(["--device", "gpu"])).err().unwrap();
    assert!(error.contains("install its driver"), "{error}");
    let listed = output(devices().envs([NO_DRIVER]));
    assert!(listed.starts_with("cpu ") && listed.contains("no GPU was found"), "{listed}");
}

#[test]
fn devices_lists_what_the_flag_can_name() {
    let Some(variables) = gpu_variables() else { return };
    let listed: Value = output(devices().arg("--json").env("FLOWRIG_GPU_FEATURES", "none")).parse().unwrap();
    let gpus = items(&listed["gpus"]);
    assert!(gpus[0]["features"] == json!([]) && output(&mut devices()).contains(gpus[0]["name"].as_str().unwrap()));
    let refusal = |device: &str, features: &str| {
        let mut command = flowrig("serve", fixture("chat-bf16"));
        Server::start(command.envs(variables.clone()).env("FLOWRIG_GPU_FEATURES", features).args(["--device", device]))
            .err()
            .unwrap()
    };
    assert!(refusal(&format!("gpu:{}", gpus.len()), "").contains("`flowrig devices` lists"));
    assert!(refusal("gpu:0", "f16,warp").contains("\"warp\"; use none, or"));
}

#[test]
fn grammars_guesses_and_the_prefix_cache_change_no_bit() {
    let Some(variables) = gpu_variables() else { return };
    let serve = |flags: &[&str]| {
        let mut command = flowrig("serve", fixture("chat-bf16"));
        Server::start(
            command.envs(variables.clone()).args(["--device", "gpu", "--kv-cache-memory-bytes", "8M"]).args(flags),
        )
        .unwrap()
    };
    let free =
        json!({"prompt": "a b ".repeat(20), "n": 2, "seed": 1, "logprobs": 1, "max_tokens": 30, "ignore_eos": true});
    let guided = with(&free, json!({"structured_outputs": {"regex": "( a b){9}[0-9]+"}, "ignore_eos": false}));
    let plain = serve(&[]);
    let alone = [&free, &guided].map(|body| plain.post(COMPLETIONS, body));
    assert!(alone[1]["choices"][0]["text"].as_str().unwrap().starts_with(&" a b".repeat(9)));
    assert!(alone[1]["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64() >= Some(16));

    let draft = json!({"model": fixture("chat-bf16"), "num_speculative_tokens": 3}).to_string();
    for server in [plain, serve(&["-sc", r#"{"method": "ngram"}"#]), serve(&["-sc", &draft])] {
        std::thread::scope(|scope| {
            for (body, alone) in [&free, &guided].into_iter().zip(&alone) {
                let (request, choices) =
                    (server.request("POST", COMPLETIONS).body(body.to_string()), &alone["choices"]);
                scope.spawn(move || assert_eq!(request.send().unwrap().json::<Value>().unwrap()["choices"], *choices));
            }
        });
    }
}

#[test]
fn bench_gives_the_limits_and_each_kernels_share() {
    let Some(variables) = gpu_variables() else { return };
    let (model, flags) =
        (long_model(), "--device gpu --workload single --requests 1 --kv-cache-memory-bytes 8M --json");
    let report: Value = output(flowrig("bench", &model).envs(variables).args(flags.split(' '))).parse().unwrap();
    let workload = &report["workloads"][0];
    assert!(
        report["machine"]["read_gb_s"].as_f64() > Some(0.0) && workload["share_of_limit"].as_f64() > Some(0.0),
        "{report}"
    );
    let kernel = |name: &str| items(&workload["kernels"]).iter().find(|kernel| kernel["name"] == name).unwrap();
    assert_eq!(kernel("draw")["calls"], workload["total_output_tokens"]);
    assert!(kernel("attention fold")["share_of_limit"].as_f64() > Some(0.0), "{report}");
}

#[test]
fn small_pictures_are_served_if_the_largest_crop_does_not_fit() {
    let Some(variables) = gpu_variables() else { return };
    let mut command = flowrig("serve", fixture("pictures/qwen3_vl"));
    command.envs(variables).env("FLOWRIG_GPU_FEATURES", "none");
    command.args(["--device", "gpu", "--kv-cache-memory-bytes", "8M"]);
    command.args(["--hf-overrides", r#"{"text_config": {"max_position_embeddings": 20000}}"#]);
    // Such a crop has 80,000 patches, and a launch has at most 65,535 rows.
    let server = Server::start(command.args(["--mm-processor-kwargs", r#"{"max_pixels": 320000}"#])).unwrap();
    assert!(server.log.contains("this GPU takes crops of only"), "{}", server.log);
    let [url, _] = crate::pictures::data_urls();
    assert_eq!(items(&server.post(CHAT, &crate::pictures::question(&url))["choices"]).len(), 1);
}
