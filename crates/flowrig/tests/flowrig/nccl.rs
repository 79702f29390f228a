//! Checks ranks that exchange their rows through NCCL, on the emulation of it and of CUDA.

use std::collections::HashSet;
use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::cuda::emulation;
use crate::families::family;
use crate::ranks::{launch, mpiexec, signal};
use crate::support::*;

pub const THROUGH_NCCL: &str = "rows go from GPU to GPU through NCCL 2.27.5";
const STAGED: &str = "rows go between GPUs through the hosts' memory";

/// Gives each rank a Hopper. The stand-in notes its sends in the model's folder.
pub fn serve(model: &TempDir, launcher_flags: &str, flags: &str, variables: &[(&str, &str)]) -> Option<Server> {
    let (mpiexec, emulation) = mpiexec().zip(emulation("0,0,0,0", model))?;
    let flags = format!("{flags} --device cuda --max-num-batched-tokens 64 --kv-cache-memory-bytes 4M");
    let mut command = launch(&mpiexec, launcher_flags, "serve .", model, &flags);
    command.envs(emulation).env("FLOWRIG_SKIP_GPU_CHECK", "1").env("FLOWRIG_EMULATION_NCCL_LOG", "sends");
    Some(Server::start(command.envs(variables.to_vec())).unwrap())
}

/// Returns the replies to one prompt and then to several, and the log. A step of 24 rows is large for the emulated GPU.
fn replies(mut server: Server, tokens: &[Value]) -> (Vec<Value>, String) {
    let body = json!({"max_tokens": 5, "ignore_eos": true, "seed": 3, "logprobs": 3, "prompt_logprobs": 1});
    let prompts = [vec![&tokens[..29]], vec![&tokens[1..3], &tokens[2..43], &tokens[3..8], &tokens[4..34]]];
    let reply = |prompt| server.post(COMPLETIONS, &with(&body, json!({"prompt": prompt})))["choices"].take();
    let replies = prompts.map(reply).to_vec();
    let start = server.log.clone();
    server.terminate();
    (replies, start + &server.join())
}

/// Returns the log of the run through NCCL, and its sends.
fn assert_has_the_staged_bits(
    name: &str,
    ranks: &str,
    flags: &str,
    staging: (&str, &str),
    why: &str,
) -> Option<[String; 2]> {
    let (model, expected) = family(name);
    let tokens = items(&expected["tokens"]);
    let (direct, log) = replies(serve(&model, ranks, flags, &[("FLOWRIG_LOG", "debug")])?, tokens);
    assert!(log.contains(THROUGH_NCCL), "{log}");
    let sends = fs::read_to_string(model.path().join("sends")).unwrap();
    let (staged, staged_log) = replies(serve(&model, ranks, flags, &[staging])?, tokens);
    assert!(staged_log.contains(STAGED) && staged_log.contains(why), "{staged_log}");
    assert_eq!(direct, staged);
    Some([log, sends])
}

#[test]
fn sums_are_in_graphs_or_beside_the_other_microbatch() {
    let fault = ("FLOWRIG_EMULATION_NCCL", "wrong");
    let Some([_, sends]) = assert_has_the_staged_bits("qwen2", "-n 2", "-tp 2", fault, "wrong bytes") else { return };
    assert!(sends.contains("graph"), "{sends}");
    // The check at the start has a stream of its own.
    let streams =
        HashSet::<_>::from_iter(sends.lines().filter_map(|line| line.strip_prefix("rank 0 ")?.split(' ').nth(1)));
    assert_eq!(streams.len(), 3, "{streams:?}");
}

#[test]
fn stages_pass_rows_around_their_ring() {
    let fault = ("FLOWRIG_EMULATION_NCCL", "old");
    assert_has_the_staged_bits("qwen2", "-n 4", "-tp 2 -pp 2", fault, "pip install -U nvidia-nccl-cu13");
}

#[test]
fn large_steps_send_rows_only_to_the_ranks_of_their_experts() {
    let (flags, skip) = ("--enable-expert-parallel", ("FLOWRIG_SKIP_NCCL", "1"));
    let Some([log, _]) = assert_has_the_staged_bits("granitemoe", "-n 3", flags, skip, "NCCL is set") else { return };
    let counts = log.lines().filter_map(|line| line.split_once("a shuffle sends ")?.1.split_once(" rows in place of "));
    let counts =
        Vec::from_iter(counts.map(|(sent, all)| [sent, all].map(|count| count.trim().parse::<u32>().unwrap())));
    assert!(counts.iter().any(|[sent, all]| (1..*all).contains(sent)), "{counts:?}");
}

#[test]
fn a_rank_that_waits_for_a_lost_one_ends_its_requests_and_then_the_group() {
    let two_hosts = "-disable-auto-cleanup -launcher fork -hosts localhost,127.0.0.1 -n 2";
    for (launcher_flags, flags, name) in [("-n 2", "-tp 2", "STOP"), (two_hosts, "-pp 2", "KILL")] {
        let model = long_model();
        let flags = format!("{flags} --distributed-timeout-seconds 3 --max-model-len 4096");
        let Some(mut server) = serve(&model, launcher_flags, &flags, &[]) else { return };
        assert!(server.log.contains(THROUGH_NCCL), "{}", server.log);
        let body = json!({"prompt": "Hi", "max_tokens": 4000, "ignore_eos": true});
        server.complete(&with(&body, json!({"max_tokens": 3})));
        let stream = server.open(COMPLETIONS, &body);
        signal(&model, 1, name);
        let text = stream.text().unwrap();
        assert!(text.contains("The engine has stopped"), "{text}");
        let (is_success, log) = server.wait();
        assert!(!is_success && log.contains("has died"), "{log}");
    }
}
