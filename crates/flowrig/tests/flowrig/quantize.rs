//! Checks `flowrig quantize`, and the folders that it writes.

use std::fs;
use std::path::Path;

use flowrig_cpu::{Cpu, Isa};
use flowrig_interpreter::Formats;
use flowrig_interpreter::agreement::{Bound, Fault, Reference};
use flowrig_quant::{FloatFormat, WeightFormat};
use serde_json::{Value, from_value, json};
use tempfile::TempDir;

use crate::families::with_weights;
use crate::support::*;

const TEXT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../LICENSE");
const LAYER_FILE: &str = "model-00001-of-00004.safetensors";

/// Runs the command. On failure it returns the last line of the log.
fn quantize(model: &Path, output: &Path, flags: &[&str]) -> Result<(), String> {
    let mut command = flowrig("quantize", model);
    let run = command.arg("-o").arg(output).args(["--calibration-tokens", "1024"]).args(flags).output().unwrap();
    let log = String::from_utf8(run.stderr).unwrap();
    assert!(matches!(run.status.code(), Some(0 | 1)), "{log}");
    if run.status.success() { Ok(()) } else { Err(log.lines().last().unwrap().into()) }
}

pub fn quantized(model: &Path, flags: &[&str]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    quantize(model, folder.path(), flags).unwrap();
    folder
}

fn divergence(model: &Path, reference: &Path, flags: &[&str]) -> f64 {
    let mut command = flowrig("perplexity", model);
    command.args(["--text", TEXT, "--json", "--chunks", "4", "--chunk-tokens", "128", "--reference"]).arg(reference);
    let figures: Value = serde_json::from_slice(&command.args(flags).output().unwrap().stdout).unwrap();
    figures["kl_divergence"].as_f64().unwrap()
}

fn names_in(folder: &Path) -> Vec<String> {
    folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn calibration_beats_plain_rounding_which_says_so() {
    let model = fixture("chat-bf16");
    let plain = divergence(&model, &model, &["-q", "int4"]);
    assert!(Server::of(&model, &["-q", "int4"]).log.contains("flowrig quantize"));
    for flags in [&["-q", "int4"][..], &["-q", "int4", "--calibration", TEXT]] {
        let folder = quantized(&model, flags);
        let calibrated = divergence(folder.path(), &model, &[]);
        assert!(calibrated < 0.8 * plain, "{calibrated} against {plain} with {flags:?}");
        let server = Server::of(&folder, &[]);
        assert!(!server.log.contains("flowrig quantize"), "{}", server.log);
        server.post(CHAT, &json!({"messages": hello(), "max_tokens": 3}));
    }
}

#[test]
fn the_same_model_gives_the_same_files() {
    let [first, second] = [0, 1].map(|_| quantized(&fixture("chat-bf16"), &["-q", "int4"]));
    for name in names_in(first.path()) {
        assert!(fs::read(first.path().join(&name)).unwrap() == fs::read(second.path().join(&name)).unwrap(), "{name}");
    }
}

#[test]
fn stored_int8_is_what_serve_makes() {
    let (model, body) = (fixture("base-f16"), json!({"prompt": "Hi", "temperature": 0, "logprobs": 0}));
    let servers = [Server::of(quantized(&model, &["-q", "int8"]), &[]), Server::of(&model, &["-q", "int8"])];
    let [stored, made] = servers.map(|server| server.complete(&body));
    assert_eq!(stored["text"], made["text"]);
    let logprobs =
        |choice: &Value| Vec::from_iter(items(&choice["logprobs"]["token_logprobs"]).iter().map(Value::as_f64));
    assert!(logprobs(&stored).iter().zip(logprobs(&made)).all(|(a, b)| (a.unwrap() - b.unwrap()).abs() < 0.05));
}

#[test]
fn every_family_can_be_quantized() {
    let mut failures = Vec::new();
    for entry in fixture("families/transformers-5").read_dir().unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        let (model, expected) = crate::families::family(&name);
        if name.contains("mxfp4") {
            let error = quantize(model.path(), &model.path().join("out"), &["-q", "int4"]).unwrap_err();
            assert!(error.contains("quantized already"), "{error}");
            continue;
        }
        let [int8, int4] = ["int8", "int4"].map(|format| quantized(model.path(), &["-q", format]));
        Server::of(&int4, &[]).complete(&json!({"prompt": [5, 6], "max_tokens": 2}));
        let tokens: Vec<u32> = from_value(expected["tokens"].clone()).unwrap();
        let logprobs = from_value(expected["logprobs"].clone()).unwrap();
        let transformers = with_weights(&model, |weights| Reference::new(weights, tokens.clone(), logprobs).unwrap());
        let cpu = Cpu::new(Isa::available()[0], 1).unwrap();
        let formats = Formats { weights: None, cache: FloatFormat::Bf16.into() };
        let result = with_weights(&int8, |weights| transformers.check(&cpu, weights, formats, Bound::INT8));
        result.unwrap_or_else(|failure| panic!("{name} in int8: {failure}"));

        // No one bound suits four bits in all models, so each has to beat what plain rounding does to it.
        let plain_int4 = Formats { weights: Some(WeightFormat::Int4), ..formats };
        let [plain] =
            with_weights(&model, |weights| transformers.distances(&cpu, weights, plain_int4, [None]).unwrap());
        let faults = [None, Some(Fault::InputOrder), Some(transformers.skipped_row())];
        let [clean, misordered, skipped] =
            with_weights(&int4, |weights| transformers.distances(&cpu, weights, formats, faults).unwrap());
        println!("{name} in int4: {clean:?}, plain {plain:?}, misordered {misordered:?}, skipped {skipped:?}");
        let mean_separates = (clean.mean..misordered.mean).contains(&plain.mean);
        // The worst of 150 errors with such a mean is usually three to five times that mean.
        let worst_separates = (clean.worst..skipped.worst).contains(&(7.0 * plain.mean));
        failures.extend((!mean_separates || !worst_separates).then_some(name));
    }
    assert!(failures.is_empty(), "in int4, a bound fails or misses its fault for {failures:?}");
}

/// These folders must never be written again. Their `expected.json` comes from a reader that follows the docs.
#[test]
fn the_first_version_of_the_format_opens() {
    for name in ["stored/int4-v1", "stored/int8-v1"] {
        let expected: Value = fs::read_to_string(fixture(name).join("expected.json")).unwrap().parse().unwrap();
        let server = Server::of(fixture(name), &[]);
        let bound = Bound { mean: 0.07, ..Bound::INT8_ACTIVATIONS };
        crate::families::assert_agrees(&server, &expected["tokens"], &expected["logprobs"], bound);
    }
}

#[test]
fn the_folder_appears_whole_or_not_at_all() {
    let (model, parent) = (copy_of("base-f32"), tempfile::tempdir().unwrap());
    let (output, weights) = (parent.path().join("out"), model.path().join("model.safetensors"));
    let mut bytes = fs::read(&weights).unwrap();
    let middle = bytes.len() * 3 / 16 * 4;
    bytes[middle..][..400].fill(0xFF);
    fs::write(weights, bytes).unwrap();
    for flags in [&["-q", "int8"][..], &["-q", "int4"], &["-q", "int4", "--calibration", TEXT]] {
        let error = quantize(model.path(), &output, flags).unwrap_err();
        assert!(error.contains("not finite") && names_in(parent.path()).is_empty(), "{error}");
    }

    let left_by_a_kill = parent.path().join("out.flowrig-partial");
    fs::create_dir(&left_by_a_kill).unwrap();
    fs::write(left_by_a_kill.join("stale"), "").unwrap();
    quantize(&fixture("base-f32"), &output, &["-q", "int8"]).unwrap();
    assert_eq!(names_in(parent.path()), ["out"]);
    assert!(!output.join("stale").exists());
    assert!(quantize(&fixture("base-f16"), &output, &["-q", "int8"]).unwrap_err().contains("exists"));
}

#[test]
fn a_damaged_or_later_folder_is_refused() {
    let refusal = |change: &dyn Fn(&Path)| {
        let folder = copy_of("stored/int4-v1");
        change(folder.path());
        Server::start(&mut flowrig("serve", &folder)).err().expect("the start fails")
    };
    let later = json!({"quantization_config": {"quant_method": "flowrig", "format_version": 2}});
    assert!(refusal(&|folder| edit_json(&folder.join("config.json"), later.clone())).contains("a later flowrig"));
    assert!(refusal(&|folder| fs::remove_file(folder.join(LAYER_FILE)).unwrap()).contains(LAYER_FILE));
    let zero_the_data = |folder: &Path| {
        let mut bytes = fs::read(folder.join(LAYER_FILE)).unwrap();
        let data = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
        bytes[data..].fill(0);
        fs::write(folder.join(LAYER_FILE), bytes).unwrap();
    };
    assert!(refusal(&zero_the_data).contains("damaged"));
}
