//! Against float32 Transformers.

use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_scheduler::Request;
use serde_json::from_value;

use super::run::{ALONE, Arithmetic, Hardware, MODELS, Run, folder};

fn check(all: &[Hardware], weights: Option<WeightFormat>, cache: Option<FloatFormat>, tolerance: impl Fn(&str) -> f32) {
    for (model, hardware) in MODELS.into_iter().flat_map(|model| all.iter().map(move |hardware| (model, hardware))) {
        let mut file = folder(model).json("expected.json").unwrap();
        let expected: Vec<f32> = from_value(file["logprobs"].take()).unwrap();
        let request = Request {
            prompt: from_value(file["tokens"].take()).unwrap(),
            prompt_logprobs: Some(0),
            ..Request::default()
        };
        let scored = Run::new(Arithmetic { model, hardware, weights, cache }, ALONE).complete(request);
        assert_eq!(scored.len(), expected.len());
        let differences =
            scored.into_iter().zip(&expected).map(|(token, expected)| (token.logprobs.unwrap().own - expected).abs());
        let mean = differences.sum::<f32>() / expected.len() as f32;
        assert!(mean < tolerance(model), "{model} on {hardware:?} differs by {mean}");
    }
}

#[test]
fn float32_agrees_to_rounding() {
    check(&Hardware::cpus(), Some(WeightFormat::Float(FloatFormat::F32)), Some(FloatFormat::F32), |_| 1e-5);
}

#[test]
fn the_checkpoints_precision_stays_close() {
    check(&Hardware::cpus(), None, None, |model| if model.ends_with("bf16") { 0.03 } else { 0.002 });
}

#[test]
fn int8_stays_close() {
    check(&Hardware::cpus(), Some(WeightFormat::Int8), Some(FloatFormat::Bf16), |_| 0.12);
}

#[test]
fn a_gpu_stays_close() {
    check(&Hardware::gpus(), None, None, |_| 0.005);
    check(&Hardware::gpus(), Some(WeightFormat::Int8), None, |_| 0.09);
}
