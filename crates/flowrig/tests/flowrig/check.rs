//! Checks `flowrig devices --check`. The interpreter's own tests plant faults for it to find.

use std::process::{Command, Output};

use serde_json::Value;

use crate::support::*;

fn check(flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_flowrig"));
    command.env_clear().args(["devices", "--check", "--json"]).args(flags.split(' '));
    command
}

fn cases(output: &Output) -> Vec<Value> {
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    items(&report["cases"]).into()
}

#[test]
fn the_cpu_passes_the_small_cases_and_a_given_model() {
    let output =
        check("--device cpu --case odd,caps,conv,sinks-mxfp4,experts-s,mixed,calibrated,encoder").output().unwrap();
    assert!(output.status.success() && cases(&output).len() == 11, "{output:?}");

    let output = check("--device cpu -q int4 --kv-cache-dtype int8").arg(fixture("chat-bf16")).output().unwrap();
    assert!(output.status.success() && cases(&output)[0]["formats"] == "int4 weights, int8 cache", "{output:?}");

    let output = check("--device cpu --case none").output().unwrap();
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("one of large-bf16, "));
}

#[test]
fn a_gpu_is_checked_in_each_configuration_and_each_failure_is_reported() {
    let Some(variables) = gpu_variables() else { return };
    // That GPU has no such cache, so each case fails before it compiles a kernel.
    let mut command = check("--device gpu --kv-cache-dtype int4");
    let output = command.envs(variables).args(["chat-bf16", "base-f16"].map(fixture)).output().unwrap();
    let cases = cases(&output);
    assert!(cases.iter().all(|case| case["failures"][0].as_str().unwrap().contains("no int4 KV cache")));
    assert!(cases.len() >= 4 && output.status.code() == Some(1), "{output:?}");
}
