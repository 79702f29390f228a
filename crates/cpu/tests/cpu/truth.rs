//! Against float32 Transformers.

use flowrig_cpu::Isa;
use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_scheduler::Request;
use serde_json::from_value;

use crate::run::{ALONE, Arithmetic, MODELS, Run, folder};

fn check(weights: Option<WeightFormat>, cache: Option<FloatFormat>, tolerance: impl Fn(&str) -> f32) {
    for (model, isa) in MODELS.into_iter().flat_map(|model| Isa::available().into_iter().map(move |isa| (model, isa))) {
        let mut file = folder(model).json("expected.json").unwrap();
        let expected: Vec<f32> = from_value(file["logprobs"].take()).unwrap();
        let request = Request {
            prompt: from_value(file["tokens"].take()).unwrap(),
            prompt_logprobs: Some(0),
            ..Request::default()
        };
        let scored = Run::new(Arithmetic { model, isa, weights, cache }, ALONE).complete(request);
        assert_eq!(scored.len(), expected.len());
        let differences =
            scored.into_iter().zip(&expected).map(|(token, expected)| (token.logprobs.unwrap().own - expected).abs());
        let mean = differences.sum::<f32>() / expected.len() as f32;
        println!("{model} on {}: {mean}", isa.name());
        assert!(mean < tolerance(model), "{model} on {} differs by {mean}", isa.name());
    }
}

#[test]
fn float32_agrees_to_rounding() {
    check(Some(WeightFormat::Float(FloatFormat::F32)), Some(FloatFormat::F32), |_| 1e-5);
}

#[test]
fn the_checkpoints_precision_stays_close() {
    check(None, None, |model| if model.ends_with("bf16") { 0.03 } else { 0.002 });
}

#[test]
fn int8_stays_close() {
    check(Some(WeightFormat::Int8), Some(FloatFormat::Bf16), |_| 0.12);
}
