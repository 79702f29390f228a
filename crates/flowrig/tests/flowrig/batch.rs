//! Checks `flowrig run-batch`: its outputs, its errors, and how it resumes an interrupted batch.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

struct Job {
    folder: TempDir,
}

fn line(index: usize, body: Value) -> String {
    let url = if body["messages"].is_null() { COMPLETIONS } else { CHAT };
    format!("{}\n", json!({"custom_id": format!("r{index}"), "method": "POST", "url": url, "body": body}))
}

/// Returns request lines whose replies have different lengths, so that they end out of order.
fn lines(count: usize) -> String {
    let body = |index: usize| json!({"prompt": format!("é {index}"), "max_tokens": 1 + index * 7 % 12, "seed": index});
    (0..count).map(|index| line(index, body(index))).collect()
}

fn texts(results: &[Value]) -> Vec<(&Value, &Value)> {
    results.iter().map(|result| (&result["custom_id"], &result["response"]["body"]["choices"][0]["text"])).collect()
}

impl Job {
    fn new(input: impl AsRef<[u8]>) -> Self {
        let job = Self { folder: tempfile::tempdir().unwrap() };
        fs::write(job.path("in"), input).unwrap();
        job
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn command(&self, flags: &[&str]) -> Command {
        let mut command = flowrig("run-batch", fixture("chat-bf16"));
        command.current_dir(&self.folder).args(["-i", "in", "-o", "out"]).args(flags);
        command
    }

    fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("out")).unwrap_or_default()).into_owned()
    }

    #[track_caller]
    fn run(&self, flags: &[&str]) -> Vec<Value> {
        let ended = self.command(flags).output().unwrap();
        assert!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr));
        assert_eq!(self.folder.path().read_dir().unwrap().count(), 2, "only the input and the output are left");
        self.output().lines().map(|line| line.parse().unwrap()).collect()
    }

    #[track_caller]
    fn assert_refused(&self, flags: &[&str], words: &str) {
        let (before, ended) = (self.output(), self.command(flags).output().unwrap());
        let log = String::from_utf8_lossy(&ended.stderr);
        assert!(!ended.status.success() && log.contains(words) && self.output() == before, "{log}");
    }
}

#[test]
fn results_keep_the_order_equal_the_servers_and_name_bad_lines() {
    let (server, chat) =
        (Server::of(fixture("chat-bf16"), &[]), json!({"messages": hello(), "seed": 1, "max_tokens": 5}));
    let bad = [r#"{"custom_id": 7, "url": "/v1/audio/speech", "body": {}}"#, "{", r#"{"url": "/v1/completions"}"#]
        .join("\n\n");
    let input =
        [lines(20), line(20, with(&chat, json!({"stream": true}))), line(21, json!({"prompt": "a", "top_p": 3})), bad];
    let results = Job::new(input.concat()).run(&[]);
    for (request, result) in input[0].lines().map(|line| line.parse::<Value>().unwrap()).zip(&results) {
        assert_eq!((&result["custom_id"], &result["error"]), (&request["custom_id"], &Value::Null));
        assert_eq!(result["response"]["body"]["choices"][0], server.complete(&request["body"]));
    }
    assert_eq!(results[20]["response"]["body"]["choices"], server.post(CHAT, &chat)["choices"]);
    let expected = [
        (json!("r21"), "22 failed: `top_p`"),
        (json!(7), "23 failed: `url`"),
        (json!(null), "25 failed: It is not"),
        (json!(null), "27 failed: `custom_id`"),
    ];
    assert_eq!(results.len(), 25);
    for (result, (custom_id, words)) in results[21..].iter().zip(expected) {
        assert!(result["custom_id"] == custom_id && result["response"]["status_code"] == 400, "{result}");
        assert!(joined([result], "/error/message").contains(&format!("line {words}")), "{result}");
    }
}

#[test]
fn a_file_saved_on_windows_is_the_same_job() {
    let job = Job::new(lines(3));
    let (clean, windows) = (job.run(&[]), format!("\u{feff}\r\n{}", lines(3).replace('\n', "\r\n \r\n")));
    for bytes in [windows.clone().into_bytes(), windows.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        assert_eq!(texts(&Job::new(&bytes).run(&[])), texts(&clean));
        fs::write(job.path("in"), bytes).unwrap();
        assert_eq!(job.run(&[]), clean);
    }
}

#[test]
fn a_job_that_is_killed_again_and_again_loses_and_doubles_nothing() {
    let (job, flags) = (Job::new(lines(1500)), ["--max-num-seqs", "8"]);
    for _ in 0..3 {
        let (before, mut process) = (job.output(), job.command(&flags).stderr(Stdio::null()).spawn().unwrap());
        wait_until(|| job.output().len() > before.len() + 9000);
        process.kill().unwrap();
        process.wait().unwrap();
        assert!(
            job.output().starts_with(&before[..before.rfind('\n').unwrap_or(0)]) && job.output().lines().count() < 1500
        );
    }
    assert_eq!(texts(&job.run(&flags)), texts(&Job::new(lines(1500)).run(&[])));
}

#[test]
fn an_output_cut_at_any_point_or_ending_in_zeros_resumes() {
    let job = Job::new(lines(3));
    let (results, whole) = (job.run(&[]), fs::read(job.path("out")).unwrap());
    let second = whole.iter().position(|&byte| byte == b'\n').unwrap() + 1;
    for (cut, zeros) in
        [(0, 0), (4, 0), (second - 1, 0), (second, 0), (second + 30, 0), (second, 99), (second + 80, 99)]
    {
        fs::write(job.path("out"), [&whole[..cut], &vec![0; zeros]].concat()).unwrap();
        assert_eq!(texts(&job.run(&[])), texts(&results));
    }
}

#[cfg(unix)]
#[test]
fn a_write_that_fails_says_so_and_the_job_resumes() {
    let job = Job::new(lines(200));
    let (command, mut limited) = (job.command(&[]), Command::new("sh"));
    limited
        .args(["-c", "trap '' XFSZ; ulimit -f 40; exec \"$@\"", "sh"])
        .arg(command.get_program())
        .args(command.get_args());
    let ended = limited.current_dir(&job.folder).output().unwrap();
    assert!(ended.status.code() == Some(1) && String::from_utf8_lossy(&ended.stderr).contains("same command again"));
    assert_eq!(texts(&job.run(&[])), texts(&Job::new(lines(200)).run(&[])));
}

#[test]
fn results_that_wait_for_an_earlier_line_survive_a_kill_and_a_second_process_is_refused() {
    let model = long_model();
    let slow = line(9, json!({"prompt": "a", "max_tokens": 3000, "ignore_eos": true}));
    let job = Job::new(slow + &lines(5));
    let command = || {
        let mut command = flowrig("run-batch", &model);
        command.current_dir(&job.folder).args(["-i", "in", "-o", "out"]);
        command
    };
    let mut process = command().stderr(Stdio::null()).spawn().unwrap();
    let pending = || fs::read_to_string(job.path("out.flowrig-pending")).unwrap_or_default();
    wait_until(|| pending().matches('\n').count() == 5);
    assert!(Command::new("sh").args(["-c", &format!("kill -STOP {}", process.id())]).status().unwrap().success());
    assert!(String::from_utf8_lossy(&command().output().unwrap().stderr).contains("another job is writing"));
    process.kill().unwrap();
    process.wait().unwrap();
    let saved = pending();
    assert!(!command().args(["--seed", "1"]).output().unwrap().status.success(), "another job took the output");
    assert!(command().output().unwrap().status.success());
    // A reply's own id is random, so a line that was computed again would differ.
    assert!(saved.lines().all(|line| job.output().contains(line)));
}

#[test]
fn what_is_not_this_jobs_output_is_left_alone() {
    let job = Job::new(lines(3));
    job.run(&[]);
    job.assert_refused(&["-q", "int8"], "other settings: --quantization was not given;");
    job.assert_refused(&["--seed", "1"], "other settings: --seed was not given;");
    job.assert_refused(&["--shard", "2/2"], "another job");
    job.assert_refused(&["-o", "in"], "another job");
    for input in [lines(2), lines(3).replace("é 1", "é 9")] {
        fs::write(job.path("in"), input).unwrap();
        job.assert_refused(&["--retry-failed"], "another job");
    }
    for other in ["notes", "\0\0", "{\"id\":\"batch_req_abc\"}\n"] {
        fs::write(job.path("out"), other).unwrap();
        job.assert_refused(&[], "another job");
    }
}

#[test]
fn a_refusal_names_each_setting_that_changed() {
    let job = Job::new(lines(2));
    job.run(&["--seed", "1", "-q", "int8"]);
    job.assert_refused(&["--seed", "2"], ": --quantization was given, and --seed had another value;");
}

#[test]
fn retrying_is_advised_only_where_it_works() {
    let bad = line(9, json!({"prompt": "a", "top_p": 3}));
    let job = Job::new(bad.clone() + &lines(2));
    job.run(&[]);
    job.assert_refused(&["--seed", "1"], "--seed was not given");
    let corrected = bad.replace('3', "1");
    for edited in [lines(2), corrected.clone() + &lines(2).replace("é 1", "é 9")] {
        fs::write(job.path("in"), edited).unwrap();
        job.assert_refused(&[], "undo any other edit");
    }
    fs::write(job.path("in"), corrected + &lines(2)).unwrap();
    job.assert_refused(&[], "pass --retry-failed");
    assert!(job.run(&["--retry-failed"]).iter().all(|result| result["error"].is_null()));
}

#[test]
fn a_resumed_job_counts_its_earlier_errors() {
    let job = Job::new("{\n");
    job.run(&[]);
    fs::write(job.path("in"), "{\n".to_owned() + &lines(2)).unwrap();
    let log = String::from_utf8(job.command(&[]).output().unwrap().stderr).unwrap();
    assert!(log.contains("2 of 3 requests are left, and 1 have failed") && log.contains("1 are errors"), "{log}");
}

#[test]
fn a_dry_run_lists_repeated_ids_however_they_are_escaped() {
    let job = Job::new(lines(3) + &lines(2).replace("r1", r"\u00721"));
    let ended = job.command(&["--dry-run"]).output().unwrap();
    let report = String::from_utf8(ended.stdout).unwrap();
    let expected = "line 4: Its `custom_id` is that of line 1.\nline 5: Its `custom_id` is that of line 2.\n5 requests";
    assert!(ended.status.success() && report.starts_with(expected), "{report}");
}

#[test]
fn a_model_is_known_by_its_files_and_not_by_its_path() {
    let (job, model) = (Job::new(lines(2)), copy_of("chat-bf16"));
    job.run(&[]);
    let resumes = || {
        flowrig("run-batch", &model)
            .current_dir(&job.folder)
            .args(["-i", "in", "-o", "out"])
            .output()
            .unwrap()
            .status
            .success()
    };
    assert!(resumes());
    let mut weights = fs::read(model.path().join("model.safetensors")).unwrap();
    weights[300_000] ^= 1;
    fs::write(model.path().join("model.safetensors"), weights).unwrap();
    assert!(!resumes());
}

/// Outputs that users have kept must resume in every later version, so these ids must never change. The second
/// depends on the fixture's files.
#[test]
fn an_output_of_the_first_format_resumes() {
    let server = Server::of(fixture("chat-bf16"), &["--served-model-name", "tiny"]);
    let job = Job::new(lines(2));
    let id = "batch_req_147d8d7fb1b0d4fb29c45ab971e946da";
    let kept = json!({"id": id, "custom_id": "r0", "response": {"status_code": 200}, "error": null}).to_string();
    fs::write(job.path("out"), format!("{kept}\n")).unwrap();
    let mut command = flowrig("run-batch", "tiny");
    assert!(
        command
            .current_dir(&job.folder)
            .args(["-i", "in", "-o", "out", "--url", &server.url])
            .status()
            .unwrap()
            .success()
    );
    assert!(job.output().lines().count() == 2 && job.output().starts_with(&kept));

    let kept = kept.replace(id, "batch_req_1ea776e1fbdad4fb29c45ab971e946da");
    fs::write(job.path("out"), format!("{kept}\n")).unwrap();
    assert!(job.run(&["--seed", "1", "-q", "int8"]).len() == 2 && job.output().starts_with(&kept));
    job.assert_refused(&[], "another model or other settings");
}

#[test]
fn corrected_lines_are_redone_and_the_rest_is_kept() {
    let input = |top_p: f64| {
        [lines(2), line(2, json!({"prompt": "a", "top_p": top_p})), "{\n".into(), line(4, json!({"prompt": "b"}))]
            .concat()
    };
    let job = Job::new(input(3.0));
    let before = job.run(&[]);
    fs::write(job.path("in"), input(0.5) + &line(5, json!({"prompt": "c"}))).unwrap();
    job.assert_refused(&[], "--retry-failed");
    let after = job.run(&["--retry-failed"]);
    assert_eq!(
        Vec::from_iter(after.iter().map(|result| result["error"].is_null())),
        [true, true, true, false, true, true]
    );
    assert!([0, 1, 4].iter().all(|&index| after[index] == before[index]));
    assert_eq!(job.run(&[]), after);
}

#[test]
fn shards_cover_the_file_once_with_the_same_tokens_counted_from_zero_or_one() {
    let input: String = (0..7).map(|index| line(index, json!({"prompt": "a"}))).collect();
    let whole = Job::new(&input).run(&["--seed", "1"]);
    assert_ne!(texts(&whole)[0].1, texts(&whole)[1].1);
    for (shard, first) in [("1/3", 0), ("2/3", 1), ("3/3", 2), ("0/3", 2)] {
        let part = Job::new(&input).run(&["--seed", "1", "--shard", shard]);
        assert_eq!(texts(&part), Vec::from_iter(texts(&whole).into_iter().skip(first).step_by(3)));
    }
}

#[test]
fn interleaved_prefixes_are_computed_once_by_a_cache_that_holds_only_one() {
    let body = |index: usize| json!({"prompt": ([vec![10 + index % 4; 96], vec![index]].concat()), "max_tokens": 1});
    let results = Job::new(String::from_iter((0..40).map(|index| line(index, body(index)))));
    let results = results.run(&["--kv-cache-memory-bytes", "60K", "--max-concurrency", "1"]);
    let cached = |result: &&Value| result["response"]["body"]["usage"]["prompt_tokens_details"]["cached_tokens"] == 96;
    assert_eq!(results.iter().filter(cached).count(), 36);
}

#[test]
fn a_dry_run_counts_tokens_and_lists_bad_lines_without_weights_or_output() {
    let model = copy_of("chat-bf16");
    fs::remove_file(model.path().join("model.safetensors")).unwrap();
    let job =
        Job::new(line(0, json!({"prompt": [1, 2, 3], "n": 2})) + "\n" + &line(1, json!({"prompt": vec![1; 600]})));
    let ended = flowrig("run-batch", &model)
        .current_dir(&job.folder)
        .args(["-i", "in", "-o", "out", "--dry-run"])
        .output()
        .unwrap();
    let report = String::from_utf8(ended.stdout).unwrap();
    assert!(report.starts_with("line 3: This model's maximum context length"), "{report}");
    assert!(report.ends_with("2 requests, 1 bad, 3 prompt tokens, at most 32 output tokens\n"), "{report}");
    assert!(!ended.status.success() && !job.path("out").exists());
}

#[test]
fn a_busy_server_gets_the_lines_again_until_all_are_done() {
    let server = Server::of(fixture("chat-bf16"), &["--api-key", "k", "--max-num-queued-reqs", "8"]);
    let (job, url) = (Job::new(lines(30) + &line(30, json!({"top_p": 3}))), format!("{}/v1", server.url));
    job.assert_refused(&["--url", &url], "--api-key");
    job.assert_refused(&["--url", &url, "--api-key", "k", "-q", "int8"], "--quantization has no effect");
    let overriding = ["--url", &url, "--api-key", "k", "--hf-overrides", r#"{"a": 1}"#];
    job.assert_refused(&overriding, "--hf-overrides has no effect");
    assert!(!job.path("out").exists());
    let results = job.run(&["--url", &url, "--api-key", "k"]);
    assert_eq!(texts(&results[..30]), texts(&Job::new(lines(30)).run(&[])));
    assert!(joined([&results[30]], "/error/message").contains("line 31 failed: `prompt`"));
}

#[test]
fn a_line_that_a_server_never_answers_becomes_an_error_and_every_line_gives_way_to_other_requests() {
    let model = long_model();
    let server = Server::of(&model, &["--served-model-name", "tiny", "--max-num-seqs", "1"]);
    let interactive =
        server.open(COMPLETIONS, &json!({"prompt": "a", "max_tokens": 99_000, "ignore_eos": true, "priority": 99}));
    let job = Job::new(lines(1));
    let run = |flags: &[&str]| {
        let mut command = flowrig("run-batch", "tiny");
        command.current_dir(&job.folder).args(["-i", "in", "-o", "out", "--url", &server.url]).args(flags);
        assert!(command.output().unwrap().status.success());
        job.output().parse::<Value>().unwrap()["error"].take()
    };
    assert!(joined([&run(&["--request-timeout", "0.05"])], "/message").contains("--request-timeout"));
    drop(interactive);
    assert_eq!(run(&["--retry-failed"]), Value::Null);
}

#[test]
fn only_a_server_has_stored_responses_and_a_batch_does_not_fill_its_store() {
    let server = Server::of(fixture("chat-bf16"), &[]);
    let short = json!({"input": "Hi", "max_output_tokens": 1});
    let chained = with(&short, json!({"previous_response_id": server.post(RESPONSES, &short)["id"]}));
    let input = [&short, &chained].map(|body| format!("{}\n", json!({"custom_id": 1, "url": RESPONSES, "body": body})));
    let (local, remote) = (Job::new(input.concat()).run(&[]), Job::new(input.concat()).run(&["--url", &server.url]));
    assert!(joined([&local[1]], "/error/message").contains("only a server or router stores"));
    assert_eq!(remote[1]["response"]["body"]["previous_response_id"], chained["previous_response_id"]);
    assert_eq!([&local[0], &remote[0]].map(|result| &result["response"]["body"]["store"]), [false; 2]);
}
