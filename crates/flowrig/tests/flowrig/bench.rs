//! Checks what `flowrig bench` reports. Nothing here depends on how fast the machine is.

use std::process::Command;

use serde_json::Value;

use crate::support::*;

fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn number(object: &Value, key: &str) -> f64 {
    object[key].as_f64().unwrap_or_else(|| panic!("{key} is not in {object}"))
}

#[test]
fn a_local_run_accounts_for_all_its_time_and_writes_a_timeline() {
    let (model, folder) = (long_model(), tempfile::tempdir().unwrap());
    let (mut command, trace) = (flowrig("bench", model.path()), folder.path().join("trace.json"));
    command.args(["-q", "int8", "--workload", "prefix", "--requests", "3", "--json", "--trace-out"]).arg(&trace);
    let report: Value = stdout(&mut command).parse().unwrap();
    let figures = &report["workloads"][0];
    assert!(figures["completed"] == 3 && figures["total_output_tokens"] == 3 * 64, "{report}");
    assert!(number(&report["machine"], "f32_gops") > 0.0 && number(figures, "p99_itl_ms") > 0.0);
    let sum = |key| items(&figures["operations"]).iter().map(|operation| number(operation, key)).sum::<f64>();
    assert!((sum("seconds") / number(figures, "duration") - 1.0).abs() < 0.05, "{report}");
    assert!((sum("limit_seconds") / number(figures, "duration") - number(figures, "share_of_limit")).abs() < 1e-9);

    let trace: Value = std::fs::read_to_string(trace).unwrap().parse().unwrap();
    let count = |name: &str| items(&trace["traceEvents"]).iter().filter(|event| event["name"] == name).count();
    assert!(count("step") >= 64 && count("attention") > 0 && count("output") == 3);
}

#[test]
fn a_replay_accounts_for_its_whole_predicted_time() {
    let model = long_model();
    let mut command = Command::new(env!("CARGO_BIN_EXE_flowrig"));
    command.env_clear().arg("bench").arg(model.path()).args(["--device", "cpu", "--replay-threads", "16", "--json"]);
    command.args(["--workload", "single", "--requests", "1", "--input-len", "400", "--output-len", "20"]);
    let report: Value = stdout(&mut command).parse().unwrap();
    let [prompt, decode] = items(&report["workloads"][0]["replay"]["steps"]) else { panic!("{report}") };
    // The reply may arrive before the engine has ended its last step.
    assert!(prompt["count"] == 1 && (18.0..=19.0).contains(&number(decode, "count")), "{report}");
    for steps in [prompt, decode] {
        let sum = |key| items(&steps["phases"]).iter().map(|phase| number(phase, key)).sum::<f64>();
        let losses = ["serial_ms", "imbalance_ms", "job_costs_ms"].map(sum);
        let lost = losses.iter().sum::<f64>() / number(steps, "predicted_ms");
        assert!(losses.iter().all(|&loss| loss > 0.0) && (lost + number(steps, "efficiency") - 1.0).abs() < 1e-9);
    }
}

#[test]
fn a_server_is_driven_by_its_url_as_far_as_its_context_allows() {
    let server = Server::of(fixture("chat-bf16"), &["--api-key", "secret"]);
    let bench = |flags: &[&str]| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_flowrig"));
        command.env_clear().args(["bench", "--url", &server.url]).args(flags);
        command
    };
    let text = stdout(&mut bench(&["--api-key", "secret", "--workload", "single,single:2,long"]));
    for words in [
        "single: 2 requests, 1 at a time",
        "single:2: 4 requests, 2 at a time",
        "between tokens",
        "long: skipped, since it needs a context of 4128",
    ] {
        assert!(text.contains(words), "{text}");
    }
    assert!(!text.contains("of the limit"), "{text}");
    for (flags, words) in [
        (&[][..], "pass its key with --api-key"),
        (&["--api-key", "secret", "--workload", "long"], "no workload fits"),
        (&["--workload", "batch:0"], "invalid value 'batch:0'"),
        (&["-q", "int8"], "cannot be used with '--quantization"),
        (&["--api-key", "secret", "--trace-out", "/absent/trace.json"], "--trace-out \"/absent/trace.json\""),
    ] {
        let output = bench(flags).output().unwrap();
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(words), "{output:?}");
    }
}
