//! Checks what users see of CUDA, on its emulation. The tests of `flowrig-interpreter` check the arithmetic.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use flowrig_interpreter::agreement::Bound;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::families::{assert_agrees, family};
use crate::ranks::{launch, mpiexec};
use crate::support::*;

/// Returns the variables that give a process these emulated GPUs, of which 0 is a Hopper and 1 an Ada.
pub fn emulation(gpus: &str, cache: &TempDir) -> Option<Vec<(&'static str, OsString)>> {
    Some(vec![
        ("LD_LIBRARY_PATH", flowrig_emulation::directory()?.into()),
        ("CUDA_VISIBLE_DEVICES", gpus.into()),
        ("XDG_CACHE_HOME", cache.path().into()),
        ("FLOWRIG_SKIP_TUNING", "1".into()),
        // Compiling a kernel takes longer than this, and must not count as a hang.
        ("FLOWRIG_CUDA_TIMEOUT", "0.05".into()),
        ("VK_DRIVER_FILES", "/none.json".into()),
        // The emulation compiles its kernels with g++.
        ("PATH", std::env::var_os("PATH")?),
    ])
}

/// Returns a command without `--threads`, which would keep `--device auto` on the CPU.
fn command(variables: &[(&str, OsString)], subcommand: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_flowrig"));
    command.env_clear().envs(variables.iter().cloned()).arg(subcommand);
    command
}

fn serve(variables: &[(&str, OsString)], model: &Path, flags: &str) -> Result<Server, String> {
    Server::start(command(variables, "serve").arg(model).args(flags.split_whitespace()))
}

#[test]
fn the_automatic_choice_serves_through_cuda_and_keeps_its_kernels() {
    let cache = tempfile::tempdir().unwrap();
    let Some(variables) = emulation("0", &cache) else { return };
    let (model, expected) = family("qwen2");
    let server = serve(&variables, model.path(), "--max-num-batched-tokens 128 --kv-cache-memory-bytes 4M").unwrap();
    for words in ["--device auto takes Emulated Hopper", "sm_90a, NVRTC"] {
        assert!(server.log.contains(words) && !server.log.contains("fails its check"), "{}", server.log);
    }
    assert_agrees(&server, &expected["tokens"], &expected["logprobs"], Bound::BF16);
    // The later steps of a reply replay a graph, and take their tokens from the GPU.
    let body = json!({"prompt": [5, 6, 7], "max_tokens": 8, "ignore_eos": true, "seed": 1, "logprobs": 1});
    let together = server.post(COMPLETIONS, &with(&body, json!({"prompt": [[5, 6, 7], [9]]})));
    assert_eq!(server.complete(&body)["logprobs"], together["choices"][0]["logprobs"]);
    assert!(std::fs::read_dir(cache.path().join("flowrig/cuda")).unwrap().count() > 3);
}

#[test]
fn two_ranks_share_a_gpu_if_their_caches_have_a_size() {
    let cache = tempfile::tempdir().unwrap();
    let Some((mpiexec, variables)) = mpiexec().zip(emulation("0", &cache)) else { return };
    let (model, expected) = family("qwen2");
    let flags = "-pp 2 --device cuda --max-num-batched-tokens 128 --kv-cache-memory-bytes 4M";
    let mut command = launch(&mpiexec, "-n 2", "serve .", &model, flags);
    let mut server = Server::start(command.envs(variables).env("FLOWRIG_SKIP_GPU_CHECK", "1")).unwrap();
    assert!(server.log.contains("rank 0: GPU: cuda:0"), "{}", server.log);
    assert!(server.log.contains("ranks 0 and 1 share a GPU, which NCCL does not allow"), "{}", server.log);
    assert_agrees(&server, &expected["tokens"], &expected["logprobs"], Bound::BF16);
    server.terminate();
    server.join();
}

#[test]
fn the_ranks_of_a_stage_must_agree_on_fp8() {
    let (model, _) = family("qwen2");
    let Some((mpiexec, variables)) = mpiexec().zip(emulation("1,1", &model)) else { return };
    let script = "FLOWRIG_CUDA_PORTABLE=$PMI_RANK exec \"$0\" serve . -tp 2 --device cuda --port 0";
    let mut command = Command::new(mpiexec);
    command.env_clear().envs(variables).current_dir(&model);
    let result = command.args(["-n", "2", "/bin/sh", "-c", script, env!("CARGO_BIN_EXE_flowrig")]).output().unwrap();
    let log = String::from_utf8_lossy(&result.stderr);
    assert!(!result.status.success() && log.contains("without FP8"), "{log}");
}

#[test]
fn what_cuda_cannot_do_is_refused_or_left_to_the_next_device() {
    let cache = tempfile::tempdir().unwrap();
    let Some((both, none)) = emulation("0,1", &cache).zip(emulation("", &cache)) else { return };
    let listed: Value =
        serde_json::from_slice(&command(&both, "devices").arg("--json").output().unwrap().stdout).unwrap();
    assert_eq!(Vec::from_iter(items(&listed["cuda"]).iter().map(|gpu| &gpu["architecture"])), ["sm_90a", "sm_89"]);

    let model = fixture("chat-bf16");
    for (variables, flags, words) in [
        (&both, "--device cuda:2", "there is no cuda:2"),
        (&both, "--device cuda --dtype float32", "has no --dtype float32"),
        (&both, "--device cuda --gpu-memory-utilization 2", "from 0.01 to 1"),
        (&none, "--device cuda:0", "sees no GPU"),
        (&none, "--device cuda", "CUDA_VISIBLE_DEVICES. As for --device gpu, no GPU was found"),
    ] {
        let error = serve(variables, &model, flags).err().unwrap();
        assert!(error.contains(words), "{flags}: {error}");
    }
    for (flags, words) in [
        ("--kv-cache-dtype float32", "would not honour --kv-cache-dtype float32"),
        ("--gpu-memory-utilization 0.01", "leaves out Emulated Ada through CUDA"),
    ] {
        let log = &serve(&both, &model, flags).unwrap().log;
        assert!(log.contains(words) && log.contains("takes the CPU"), "{flags}: {log}");
    }
}

/// Before there was a CUDA device, `cuda` was a name of wgpu.
#[test]
fn without_cuda_its_name_takes_any_gpu() {
    let Some(variables) = gpu_variables().filter(|_| flowrig_emulation::is_emulated()) else { return };
    let mut command = flowrig("serve", fixture("chat-bf16"));
    command.envs(variables).args(["--device", "cuda", "--kv-cache-memory-bytes", "8M"]);
    let log = &Server::start(&mut command).unwrap().log;
    assert!(log.contains("this runs as --device gpu") && log.contains("through Vulkan"), "{log}");
}

/// A CPU that left its inputs unrounded would be too far from the GPU in most rows of the first model.
#[test]
fn the_check_of_fp8_has_a_cpu_that_rounds_alike() {
    for name in ["mistral3-fp8", "minimax_m2-fp8"] {
        let model = copy_of(&format!("quantized/{name}"));
        std::fs::copy(fixture("chat-bf16/tokenizer.json"), model.path().join("tokenizer.json")).unwrap();
        let Some(variables) = emulation("0", &model) else { return };
        let flags = "--device cuda --max-num-batched-tokens 128 --kv-cache-memory-bytes 4M";
        let log = &serve(&variables, model.path(), flags).unwrap().log;
        assert!(log.contains("sm_90a, NVRTC") && log.contains("fp8") && !log.contains("fails its check"), "{log}");
    }
}

#[test]
fn a_failed_check_is_an_error() {
    let cache = tempfile::tempdir().unwrap();
    let Some(variables) = emulation("0", &cache) else { return };
    // The last weight of the file becomes NaN, and then no logit can be close to the CPU's.
    let (model, _) = family("qwen2");
    let path = model.path().join("model.safetensors");
    let mut bytes = std::fs::read(&path).unwrap();
    bytes.iter_mut().rev().take(4).for_each(|byte| *byte = 0xFF);
    std::fs::write(&path, bytes).unwrap();
    let error = serve(&variables, model.path(), "--device cuda").err().unwrap();
    assert!(error.contains("as sm_90 fails its check: its logits differ"), "{error}");
}

/// The emulation ends the process if the host makes a call that would wait for the kernel that hangs.
#[test]
fn a_kernel_that_hangs_or_faults_leaves_the_model_to_the_next_device() {
    let cache = tempfile::tempdir().unwrap();
    let (model, expected) = family("qwen2");
    let planted = |variable| Some([emulation("0,1", &cache)?, vec![(variable, "3".into())]].concat());
    let Some((hang, fault)) = planted("FLOWRIG_EMULATION_HANG").zip(planted("FLOWRIG_EMULATION_FAULT")) else { return };
    for (variables, cause) in [(&hang, "a kernel has not ended within 50ms"), (&fault, "a kernel has faulted")] {
        let mut server = serve(variables, model.path(), "").unwrap();
        for words in ["as sm_90a fails its check", cause, "Emulated Ada", "takes the CPU"] {
            assert!(server.log.contains(words), "{}", server.log);
        }
        assert_agrees(&server, &expected["tokens"], &expected["logprobs"], Bound::BF16);
        server.terminate();
        server.join();
        let error = serve(variables, model.path(), "--device cuda").err().unwrap();
        assert!(error.contains(cause) && error.contains("use another --device"), "{error}");
    }
}

#[test]
fn the_automatic_choice_checks_a_model_without_logits() {
    let cache = tempfile::tempdir().unwrap();
    let Some(variables) = emulation("0", &cache) else { return };
    let server = serve(&variables, &fixture("pooling/bert"), "--max-num-batched-tokens 176").unwrap();
    assert!(server.log.contains("--device auto takes Emulated Hopper"), "{}", server.log);
    crate::pooling_models::assert_agrees(&server, "bert", 0.01);
}
