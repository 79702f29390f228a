//! Checks the ranks and the workers that a command starts by itself. They all hold its log open, so a test that reads
//! the log to its end also shows that none is left.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::families::family;
use crate::ranks::mpiexec;
use crate::support::*;

/// Returns a command that can find `mpiexec` only through its virtual environment.
fn with_mpi(subcommand: &str, model: impl AsRef<Path>, flags: &str) -> Option<Command> {
    let mut command = flowrig(subcommand, model);
    command.env("VIRTUAL_ENV", mpiexec()?.parent()?.parent()?).args(flags.split(' '));
    Some(command)
}

/// Returns what follows `words` in their line of the log.
fn after<'a>(log: &'a str, words: &str) -> &'a str {
    log.split_once(words).unwrap_or_else(|| panic!("{words} is not in {log}")).1.lines().next().unwrap()
}

fn long_reply() -> Value {
    json!({"prompt": "Hi", "max_tokens": 300, "ignore_eos": true, "seed": 1})
}

#[test]
fn own_ranks_and_workers_drain_at_a_signal() {
    let model = long_model();
    for (flags, signal, last_rank) in [("-tp 2", "INT", "rank 1: kernels"), ("-dp 2 -pp 2", "TERM", "rank 3: kernels")]
    {
        let Some(mut command) = with_mpi("serve", &model, flags) else { return };
        let mut server = Server::start(command.args(["--served-model-name", ":", ""])).unwrap();
        server.complete(&with(&long_reply(), json!({"model": ":", "max_tokens": 1})));
        let stream = server.open(COMPLETIONS, &long_reply());
        server.signal(signal);
        assert_eq!(events(stream).last().unwrap()["choices"][0]["finish_reason"], "length");
        let log = server.join() + &server.log;
        assert!(log.contains("draining") && log.contains(last_rank) && !log.contains("ERROR"), "{log}");
    }
}

#[test]
fn a_signal_while_the_ranks_start_is_not_lost() {
    let Some(mut command) = with_mpi("serve", fixture("chat-bf16"), "-tp 2 --port 0") else { return };
    let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(process.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(log.any(|line| line.contains("starting 2 ranks")));
    assert!(Command::new("sh").args(["-c", &format!("kill -TERM {}", process.id())]).status().unwrap().success());
    wait_until(|| process.try_wait().unwrap().is_some());
    process.wait().unwrap();
    assert!(log.any(|line| line.contains("draining") || line.contains("before they were ready")));
}

#[test]
fn experts_are_spread_over_the_data_parallel_ranks_which_end_with_their_parent() {
    let (model, _) = family("granitemoe");
    let Some(mut command) = with_mpi("serve", &model, "-dp 2 --enable-expert-parallel") else { return };
    let mut server = Server::start(&mut command).unwrap();
    assert!(server.log.contains("runs as --tensor-parallel-size 2") && !server.log.contains("worker 0"));
    assert!(server.complete(&json!({"prompt": [5, 6], "max_tokens": 2}))["text"].is_string());
    server.signal("KILL");
    assert!(!server.wait().0);
}

#[test]
fn a_chat_on_own_ranks_reads_its_input_and_a_batch_job_returns_its_failure() {
    let model = copy_of("chat-bf16");
    let input = model.path().join("in");
    fs::write(&input, "Hi\n").unwrap();
    let chat = |flags| {
        let mut command = with_mpi("chat", &model, flags)?;
        command.args(["--seed", "1", "--max-model-len", "64"]).stdin(fs::File::open(&input).unwrap());
        let output = command.output().unwrap();
        assert!(output.status.success() && output.stdout.len() > 2, "{output:?}");
        Some(output.stdout)
    };
    assert_eq!(chat("-pp 2"), chat("-pp 1"));
    let Some(mut command) = with_mpi("run-batch", &model, "-tp 2 -i absent -o out") else { return };
    let output = command.current_dir(&model).output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && log.matches("error: ").count() == 1 && log.contains("absent"), "{log}");
}

#[test]
fn a_mistake_is_one_error_before_any_process_starts() {
    for (subcommand, flags, words) in [
        ("serve", "--port 0 -tp 64", "--tensor-parallel-size"),
        ("serve", "--port 0 -dp 2 --max-model-len 9999999", "--max-model-len"),
        ("serve", "--port 0 -dp 2 --role decode --cluster-secret 0123456789abcdef", "--role does not work"),
        ("serve", "--port 0 -dp 2 --device cuda:0", "names one GPU for 2"),
        ("chat", "-dp 2", "--data-parallel-size is only for"),
    ] {
        let Some(mut command) = with_mpi(subcommand, fixture("chat-bf16"), flags) else { return };
        let log = String::from_utf8(command.output().unwrap().stderr).unwrap();
        assert!(log.starts_with("error: ") && log.lines().count() == 1 && log.contains(words), "{log}");
    }
}

#[test]
fn workers_need_the_keys_and_a_dead_one_starts_again() {
    let model = long_model();
    let mut server = Server::of(&model, &["-dp", "2", "--api-key", "secret-key"]);
    let ask = |url: &str, key: &str| {
        let client = reqwest::blocking::Client::builder().no_proxy().build().unwrap();
        let body = with(&long_reply(), json!({"max_tokens": 2}));
        let sent = client.post(format!("{url}{COMPLETIONS}")).bearer_auth(key).json(&body).send();
        sent.ok().map(|response| response.status().as_u16())
    };
    let worker = format!("http://{}", after(&server.log, "worker 1 listens on "));
    assert_eq!([ask(&worker, "wrong"), ask(&server.url, "wrong")], [Some(401); 2]);
    let process = after(&server.log, "worker 1 is process ");
    #[cfg(target_os = "linux")]
    assert!(!fs::read_to_string(format!("/proc/{process}/cmdline")).unwrap().contains("secret-key"));
    assert!(Command::new("sh").args(["-c", &format!("kill -KILL {process}")]).status().unwrap().success());
    assert_eq!(ask(&server.url, "secret-key"), Some(200));
    wait_until(|| ask(&worker, "secret-key") == Some(200));
    server.signal("KILL");
    assert!(server.wait().1.contains("worker 1 has ended"));
}

#[test]
fn the_automatic_choice_gives_each_worker_a_gpu() {
    let (model, _) = family("qwen2");
    let Some(variables) = crate::cuda::emulation("0,0", &model) else { return };
    let mut command = Command::new(env!("CARGO_BIN_EXE_flowrig"));
    command.env_clear().envs(variables).env("FLOWRIG_SKIP_GPU_CHECK", "1").current_dir(&model);
    command.args("serve . -dp 2 --max-num-batched-tokens 16 --kv-cache-memory-bytes 4M".split(' '));
    let mut server = Server::start(&mut command).unwrap();
    server.terminate();
    let log = server.join() + &server.log;
    assert!(log.contains("rank 0: GPU: cuda:0") && log.contains("rank 1: GPU: cuda:1"), "{log}");
}
