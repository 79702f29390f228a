//! Against float32 Transformers.

use flowrig_quant::{CacheFormat, FloatFormat, WeightFormat};
use flowrig_scheduler::Request;
use serde_json::from_value;

use super::run::{ALONE, Arithmetic, Hardware, MODELS, Run, families, folder, gguf_files, quantized_checkpoints};

const FLOAT32: Option<WeightFormat> = Some(WeightFormat::Float(FloatFormat::F32));

fn all_families() -> Vec<String> {
    [families(4), families(5)].concat()
}

/// The mean difference from the log-probabilities in `expected.json`, or beside a GGUF file.
fn difference(arithmetic: Arithmetic) -> f32 {
    let name = match arithmetic.model.strip_suffix(".gguf") {
        Some(stem) => format!("{}.json", stem.split("-0000").next().unwrap()),
        None => format!("{}/expected.json", arithmetic.model),
    };
    let mut file: serde_json::Value = std::fs::read_to_string(crate::support::fixture(&name)).unwrap().parse().unwrap();
    let expected: Vec<f32> = from_value(file["logprobs"].take()).unwrap();
    let prompt = from_value(file["tokens"].take()).unwrap();
    let scored =
        Run::new(arithmetic, ALONE).complete(Request { prompt, prompt_logprobs: Some(0), ..Request::default() });
    assert_eq!(scored.len(), expected.len());
    let differences =
        scored.into_iter().zip(&expected).map(|(token, expected)| (token.logprobs.unwrap().own - expected).abs());
    differences.sum::<f32>() / expected.len() as f32
}

fn check(
    all: &[Hardware],
    models: &[impl AsRef<str>],
    weights: Option<WeightFormat>,
    cache: Option<CacheFormat>,
    tolerance: impl Fn(&str) -> f32,
) {
    for (model, hardware) in models.iter().flat_map(|model| all.iter().map(move |hardware| (model.as_ref(), hardware)))
    {
        let mean = difference(Arithmetic { model, hardware, weights, cache });
        assert!(mean < tolerance(model), "{model} on {hardware:?} differs by {mean}");
    }
}

#[test]
fn float32_agrees_to_rounding() {
    check(&Hardware::cpus(), &MODELS, FLOAT32, Some(FloatFormat::F32.into()), |_| 1e-5);
}

#[test]
fn every_family_agrees_to_rounding() {
    check(&Hardware::cpus(), &all_families(), FLOAT32, Some(FloatFormat::F32.into()), |_| 1e-5);
}

#[test]
fn every_family_has_a_checkpoint_from_both_versions_of_transformers() {
    let refusal =
        flowrig_spec::ModelSpec::from_config(&serde_json::json!({"model_type": "?"})).unwrap_err().to_string();
    for model_type in refusal.split_once("one of the types ").unwrap().1.split(", ") {
        let is_of_type = |model: &String| folder(model).json("config.json").unwrap()["model_type"] == model_type;
        assert!(families(4).iter().any(is_of_type) && families(5).iter().any(is_of_type), "{model_type}");
    }
}

#[test]
fn the_checkpoints_precision_stays_close() {
    check(&Hardware::cpus(), &MODELS, None, None, |model| if model.ends_with("bf16") { 0.03 } else { 0.002 });
    check(&Hardware::cpus(), &families(4), None, None, |_| 0.04);
}

#[test]
fn int8_stays_close() {
    check(&Hardware::cpus(), &MODELS, Some(WeightFormat::Int8), Some(FloatFormat::Bf16.into()), |_| 0.12);
    check(&Hardware::cpus(), &families(4), Some(WeightFormat::Int8), Some(FloatFormat::Bf16.into()), |_| 0.12);
}

#[test]
fn a_gguf_file_agrees_with_the_checkpoint_that_it_was_converted_from() {
    let tolerance = |model: &str| if model.contains("mxfp4") { 0.03 } else { 1e-5 };
    check(&Hardware::cpus()[..1], &gguf_files(), FLOAT32, Some(FloatFormat::F32.into()), tolerance);
}

/// What remains is the rounding of activations, and of FP8 weights, to int8.
#[test]
fn a_quantized_checkpoint_agrees_with_its_own_weights_in_floats() {
    let tolerance = |model: &str| if model.ends_with("fp8") { 0.12 } else { 0.06 };
    check(&Hardware::cpus(), &quantized_checkpoints(), FLOAT32, Some(FloatFormat::F32.into()), tolerance);
}

#[test]
fn an_integer_cache_stays_close() {
    for (cache, tolerance) in [(CacheFormat::Int8, 0.04), (CacheFormat::Int4, 0.6)] {
        check(&Hardware::cpus(), &MODELS, FLOAT32, Some(cache), |_| tolerance);
        check(&Hardware::cpus(), &families(4), FLOAT32, Some(cache), |_| tolerance);
    }
}

#[test]
fn a_gpu_stays_close() {
    check(&Hardware::gpus(), &MODELS, None, None, |_| 0.005);
    check(&Hardware::gpus(), &MODELS, Some(WeightFormat::Int8), None, |_| 0.09);
}

/// The models take the sets of features in turn, since the kernels' own tests cover each on all.
fn check_on_gpus(models: &[String], weights: Option<WeightFormat>, tolerance: impl Fn(&str) -> f32) {
    for (model, hardware) in models.iter().zip(Hardware::gpus().into_iter().cycle()) {
        check(&[hardware], &[model], weights, None, &tolerance);
    }
}

/// An f16 cache sends one token of gpt-oss to another expert, on a CPU too, so that has the bound of 16 bits there.
#[test]
fn every_family_agrees_on_a_gpu() {
    check_on_gpus(&all_families(), None, |model| if model.ends_with("gpt_oss") { 0.04 } else { 0.005 });
}

#[test]
fn every_family_stays_close_on_a_gpu_in_int8() {
    check_on_gpus(&families(4), Some(WeightFormat::Int8), |_| 0.12);
}

/// FP8 is rounded to int8, and so is the tensor that the GGUF file has in floats.
#[test]
fn a_quantized_checkpoint_agrees_on_a_gpu() {
    let is_rounded = |model: &str| model.ends_with("fp8") || model.ends_with("gguf");
    check_on_gpus(&quantized_checkpoints(), None, |model| if is_rounded(model) { 0.12 } else { 0.06 });
}
