//! Checks one model that is split over real MPI ranks.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use flowrig_interpreter::agreement::Bound;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::families::{assert_agrees, assert_agrees_but_for_ties, family};
use crate::support::*;

pub fn mpiexec() -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).map(|folder| folder.join("mpiexec")).find(|program| program.exists());
    if found.is_none() {
        assert!(std::env::var_os("CI").is_none(), "there is no mpiexec on the path");
        // This does not use `eprintln`, whose output the test harness hides.
        std::io::Write::write_all(&mut std::io::stderr(), b"skipped: no mpiexec; `pip install mpich` has one\n")
            .unwrap();
    }
    found
}

/// Runs in the model's folder, where each rank leaves its process id. A shell expands `$PMI_RANK` in `flags`.
pub fn launch(mpiexec: &Path, launcher_flags: &str, subcommand: &str, model: &TempDir, flags: &str) -> Command {
    let script = format!("echo $$ > rank$PMI_RANK; exec \"$0\" {subcommand} {flags} \"$@\"");
    let mut command = Command::new(mpiexec);
    command.env_clear().env("HF_HUB_OFFLINE", "1").current_dir(model).args(launcher_flags.split(' '));
    command.args(["/bin/sh", "-c", &script, env!("CARGO_BIN_EXE_flowrig")]);
    command
}

pub fn serve(mpiexec: &Path, launcher_flags: &str, model: &TempDir, flags: &str) -> Server {
    Server::start(&mut launch(mpiexec, launcher_flags, "serve .", model, flags)).unwrap()
}

pub fn signal(model: &TempDir, rank: usize, name: &str) {
    let kill = format!("kill -{name} $(cat rank{rank})");
    assert!(Command::new("sh").current_dir(model).args(["-c", &kill]).status().unwrap().success());
}

/// Sends each prompt alone and then all at once, in steps that are long enough to be cut in halves, and compares.
fn assert_same_bits(server: &Server, tokens: &[Value]) {
    let prompts = Vec::from_iter([140, 1, 75, 130, 18].map(|len| &tokens[len % 7..][..len]));
    let body = json!({"max_tokens": 6, "ignore_eos": true, "seed": 3, "logprobs": 2, "top_p": 0.9});
    let together = server.post(COMPLETIONS, &with(&body, json!({"prompt": prompts, "cache_salt": "together"})));
    for (prompt, choice) in prompts.iter().zip(items(&together["choices"])) {
        assert_eq!(server.complete(&with(&body, json!({"prompt": prompt})))["logprobs"], choice["logprobs"]);
    }
}

fn assert_named_logprob_is_that_of_the_whole_list(server: &Server) {
    let body = json!({"prompt": [9], "max_tokens": 1, "logprobs": 0, "return_tokens_as_token_ids": true});
    let first = |changes| server.complete(&with(&body, changes))["logprobs"]["top_logprobs"][0]["token_id:5"].as_f64();
    assert_eq!(first(json!({"logprob_token_ids": [5]})).unwrap(), first(json!({"logprobs": -1})).unwrap());
}

#[test]
fn each_layout_agrees_with_transformers_and_keeps_its_bits() {
    let Some(mpiexec) = mpiexec() else { return };
    for (name, ranks, flags) in [
        ("gemma2", "-n 2", "-tp 2"),
        ("gpt_oss", "-n 3", "-tp 3"),
        ("gemma3_text", "-n 2", "-pp 2"),
        ("qwen2", "-n 4", "-tp 2 -pp 2"),
        // The first stage has only convolutions, and so no blocks.
        ("lfm2", "-n 4", "-tp 2 -pp 2"),
        ("lfm2-biased", "-n 3", "-tp 3"),
        ("qwen3_moe-partly-dense", "-n 2", "--enable-expert-parallel"),
        // Two ranks hold the same key head of a Gated DeltaNet.
        ("qwen3_next", "-n 3", "-tp 3"),
        ("qwen3_5_moe", "-n 4", "-tp 2 -pp 2 --enable-expert-parallel"),
        // A Mamba layer's norm spans all three ranks.
        ("granitemoehybrid", "-n 3", "-tp 3"),
        ("nemotron_h", "-n 4", "-tp 2 -pp 2 --enable-expert-parallel"),
        // The second layer attends to what the first has chosen, so the stages part after it.
        ("glm_moe_dsa", "-n 4", "-tp 2 -pp 2 --enable-expert-parallel"),
        ("kimi_k25", "-n 3", "-tp 3"),
        // The second stage reads its own columns of the table on disk, and has the layers that share their caches.
        ("gemma4", "-n 4", "-tp 2 -pp 2"),
        // The ranks' shares of the heads change by layer, but not among layers that share a cache.
        ("gemma4", "-n 3", "-tp 3"),
        ("gemma4_text", "-n 2", "--enable-expert-parallel"),
        ("muse_glimmer", "-n 2", "-tp 2"),
        // All the streams cross the stages, and the second hashes the tokens.
        ("qwen4_moe", "-n 4", "-tp 2 -pp 2 --enable-expert-parallel"),
        ("gpt_oss", "-n 4", "-tp 4 --enable-expert-parallel"),
        // Two of the ranks hold the same KV head, whose squares must count once in the norm over all heads.
        ("minimax_m2", "-n 3", "-tp 3 --enable-expert-parallel"),
        ("glm4_moe", "-n 2", "--enable-expert-parallel"),
    ] {
        let (model, expected) = family(name);
        let mut server = serve(&mpiexec, ranks, &model, &format!("{flags} --dtype float32 --max-logprobs -1"));
        assert_agrees(&server, &expected["tokens"], &expected["logprobs"], Bound::F32);
        assert_same_bits(&server, items(&expected["tokens"]));
        assert_named_logprob_is_that_of_the_whole_list(&server);
        server.terminate();
        server.join();
    }
}

#[test]
fn ranks_on_gpus_do_so_too() {
    let Some((mpiexec, variables)) = mpiexec().zip(gpu_variables()) else { return };
    for (name, ranks, flags) in
        [("gemma2", "-n 4", "-tp 2 -pp 2"), ("qwen3_moe-partly-dense", "-n 2", "--enable-expert-parallel")]
    {
        let (model, expected) = family(name);
        let mut command =
            launch(&mpiexec, ranks, "serve .", &model, &format!("{flags} --device gpu --kv-cache-memory-bytes 4M"));
        let mut server = Server::start(command.envs(variables.clone())).unwrap();
        assert!(server.log.contains("rank 0: GPU"), "{}", server.log);
        assert_agrees_but_for_ties(&server, &model, &expected, Bound::F16);
        assert_same_bits(&server, items(&expected["tokens"]));
        server.terminate();
        server.join();
    }
}

#[test]
fn grammars_and_guesses_work_in_a_pipeline() {
    let Some(mpiexec) = mpiexec() else { return };
    let model = copy_of("chat-bf16");
    let body = json!({"prompt": "a b a b a b", "n": 5, "seed": 1, "logprobs": 1, "structured_outputs": {"regex": "( a b){9}[0-9]+"}});
    let alone = Server::of(&model, &["-q", "int8"]).post(COMPLETIONS, &body);
    let group = serve(&mpiexec, "-n 3", &model, r#"-pp 3 -q int8 -sc '{"method": "ngram"}'"#);
    assert_eq!(group.post(COMPLETIONS, &body)["choices"], alone["choices"]);
}

#[test]
fn a_batch_job_records_the_counts_that_the_next_places_experts_by() {
    let Some(mpiexec) = mpiexec() else { return };
    let (model, _) = family("granitemoe");
    let body = json!({"prompt": Vec::from_iter(5..45), "max_tokens": 4, "temperature": 0, "ignore_eos": true});
    let line = json!({"custom_id": "a", "method": "POST", "url": COMPLETIONS, "body": body});
    fs::write(model.path().join("in"), line.to_string()).unwrap();
    let read = |name: &str| fs::read_to_string(model.path().join(name)).unwrap().parse::<Value>().unwrap();
    let run = |ranks: &str, output: &str, flags: &str| {
        let flags = format!("-i in -o {output} --dtype float32 --record-expert-counts counts {flags}");
        let result = launch(&mpiexec, ranks, "run-batch .", &model, &flags).output().unwrap();
        assert!(result.status.success(), "{}", String::from_utf8_lossy(&result.stderr));
        let first_layer = serde_json::from_value::<Vec<u64>>(read("counts")["counts"][0].take()).unwrap();
        (read(output)["response"]["body"]["choices"].take(), first_layer)
    };
    let (alone, once) = run("-n 1", "alone", "");
    assert_eq!(once.iter().sum::<u64>(), 2 * 43);
    let (spread, twice) = run("-n 3", "spread", "--enable-expert-parallel --expert-counts counts");
    assert_eq!((spread, twice), (alone, once.iter().map(|count| 2 * count).collect()));
}

#[test]
fn a_file_of_counts_for_another_model_is_refused_and_kept() {
    let (model, _) = family("granitemoe");
    let path = model.path().join("counts");
    for (text, words) in [
        (r#"{"counts": [[1, 2, 3, 4, 5], [1]]}"#, "layer 1 has 1 experts"),
        (r#"{"counts": [[-1]]}"#, "whole numbers"),
        (r#"{"version": 2}"#, "a later flowrig"),
        ("notes", "not JSON"),
    ] {
        fs::write(&path, text).unwrap();
        let error = Server::start(flowrig("serve", &model).arg("--record-expert-counts").arg(&path)).err().unwrap();
        assert!(error.contains(words) && fs::read_to_string(&path).unwrap() == text, "{error}");
    }
}

#[test]
fn ranks_that_do_not_fit_together_say_why_and_exit() {
    let Some(mpiexec) = mpiexec() else { return };
    let (model, other) = (copy_of("chat-bf16"), long_model());
    std::os::unix::fs::symlink(".", model.path().join("model0")).unwrap();
    std::os::unix::fs::symlink(&other, model.path().join("model1")).unwrap();
    for (flags, words) in [
        (". -tp 3", "asks for 3 ranks, but MPI has 2"),
        (". -tp 2 --block-size 1$PMI_RANK", "--block-size is 11 on rank 1"),
        ("model$PMI_RANK -pp 2", "rank 1: the files of \"model1\" are not those of rank 0"),
    ] {
        let result = launch(&mpiexec, "-n 2", "serve --port 0", &model, flags).output().unwrap();
        let log = String::from_utf8_lossy(&result.stderr);
        assert!(!result.status.success() && log.contains(words), "{log}");
    }
}

#[test]
fn without_mpi_the_error_says_how_to_get_it() {
    let error = |variables: &[(&str, &str)]| {
        Server::start(flowrig("serve", fixture("chat-bf16")).args(["-tp", "2"]).envs(variables.to_vec())).err().unwrap()
    };
    assert!(error(&[]).contains("ask for 2 ranks, but there is no mpiexec"));
    assert!(error(&[("PMI_SIZE", "2"), ("FLOWRIG_MPI_LIBRARY", "/none.so")]).contains("pip install mpich"));
}

#[test]
fn a_dead_or_frozen_rank_ends_the_requests_with_an_error_and_then_the_group() {
    let Some(mpiexec) = mpiexec() else { return };
    // On one host, MPICH kills rank 0 along with the dead one.
    let two_hosts = "-disable-auto-cleanup -launcher fork -hosts localhost,127.0.0.1 -n 2";
    for (launcher_flags, flags, name) in [("-n 2", "-tp 2", "STOP"), (two_hosts, "-pp 2", "KILL")] {
        let model = long_model();
        let mut server = serve(&mpiexec, launcher_flags, &model, &format!("{flags} --distributed-timeout-seconds 3"));
        let stream = server.open(COMPLETIONS, &json!({"prompt": "Hi", "max_tokens": 90_000, "ignore_eos": true}));
        signal(&model, 1, name);
        let text = stream.text().unwrap();
        assert!(text.contains("The engine has stopped"), "{text}");
        let (is_success, log) = server.wait();
        assert!(!is_success && log.contains("has died"), "{log}");
    }
}

#[test]
fn a_stop_signal_to_any_rank_lets_the_requests_finish() {
    let Some(mpiexec) = mpiexec() else { return };
    let model = long_model();
    let mut server = serve(&mpiexec, "-n 2", &model, "-pp 2");
    let body = json!({"prompt": "Hi", "max_tokens": 300, "ignore_eos": true});
    server.complete(&with(&body, json!({"max_tokens": 1})));
    let stream = server.open(COMPLETIONS, &body);
    signal(&model, 1, "TERM");
    assert_eq!(events(stream).last().unwrap()["choices"][0]["finish_reason"], "length");
    assert!(server.join().contains("draining"));
}
