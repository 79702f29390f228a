//! The calibration pass takes its own way through a model, one layer at a time, and must compute what serving does.

use flowrig_cpu::{Cpu, Isa};
use flowrig_model::{LinearWeights, Rows, Walk, Weights};
use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_scheduler::Request;
use serde_json::from_value;

use super::run::{ALONE, Arithmetic, Hardware, Run, families, folder, spec};

/// Multiplies in plain floats, without any kernel.
fn project(linear: &LinearWeights, input: &[f32]) -> Vec<f32> {
    let Rows::Floats(read) = linear.rows(WeightFormat::Float(FloatFormat::F32)).unwrap() else { panic!("not floats") };
    let mut weights = vec![0.0; linear.outputs * linear.inputs];
    read(0..linear.outputs, &mut weights).unwrap();
    let bias = linear.bias().unwrap().unwrap_or_else(|| vec![0.0; linear.outputs]);
    let dot = |row: &[f32]| row.iter().zip(input).map(|(weight, value)| weight * value).sum::<f32>();
    weights.chunks(linear.inputs).zip(bias).map(|(row, bias)| dot(row) + bias).collect()
}

fn log_softmax(scores: &[f32]) -> Vec<f32> {
    let log_total = scores.iter().map(|&score| f64::from(score).exp()).sum::<f64>().ln() as f32;
    scores.iter().map(|score| score - log_total).collect()
}

/// Each token's router input, and each expert's tokens with their weights.
type Routed = (Vec<Vec<f32>>, Vec<Vec<(usize, f32)>>);

/// Runs the pass as the quantizer does. Returns what each layer routed, and each token's input to the output layer.
fn calibrate(weights: &Weights, texts: Vec<Vec<u32>>) -> (Vec<Routed>, Vec<Vec<f32>>) {
    let mut walk = Walk::new(Cpu::new(Isa::available()[0], 1).unwrap(), weights, texts).unwrap();
    let mut layers = Vec::new();
    for _ in &weights.layers {
        walk.attend(|_, _| {}).unwrap();
        let mut inputs = Vec::new();
        let routes = walk.route(|input| inputs.push(input.to_vec()));
        routes.iter().enumerate().for_each(|(expert, tokens)| walk.gate(expert, tokens, |_, _| {}).unwrap());
        walk.finish_layer();
        layers.push((inputs, routes));
    }
    let mut outputs = Vec::new();
    walk.finish(|row| outputs.push(row.to_vec())).unwrap();
    (layers, outputs)
}

fn tokens_of(model: &str) -> Vec<u32> {
    from_value(folder(model).json("expected.json").unwrap()["tokens"].take()).unwrap()
}

/// A checkpoint in MXFP4 cannot be quantized again.
fn calibrated_families() -> impl Iterator<Item = String> {
    families(5).into_iter().filter(|model| !model.ends_with("mxfp4"))
}

/// What remains is the rounding of the output layer to int8, which only the decoder does.
#[test]
fn every_family_ends_with_the_log_probabilities_of_the_decoder() {
    let hardware = &Hardware::Cpu(Isa::available()[0]);
    for model in &Vec::from_iter(calibrated_families()) {
        let (spec, tensors, tokens) = (spec(model), folder(model).tensors().unwrap(), tokens_of(model));
        let weights = Weights::find(&spec, &tensors).unwrap();
        // The text before the scored one must leave nothing behind in the KV cache.
        let earlier = tokens[100..].to_vec();
        let (_, outputs) = calibrate(&weights, vec![earlier.clone(), tokens.clone()]);

        let arithmetic =
            Arithmetic { model, hardware, weights: Some(WeightFormat::Int8), cache: Some(FloatFormat::Bf16.into()) };
        let request = Request { prompt: tokens.clone(), prompt_logprobs: Some(0), ..Request::default() };
        let served = Run::new(arithmetic, ALONE).complete(request);
        let mut total = 0.0;
        for ((output, served), &next) in outputs[earlier.len()..].iter().zip(&served).zip(&tokens[1..]) {
            let capped = |logit: f32| spec.logit_cap.map_or(logit, |cap| cap * (logit / cap).tanh());
            let logits = Vec::from_iter(project(&weights.output, output).into_iter().map(capped));
            total += (log_softmax(&logits)[next as usize] - served.logprobs.as_ref().unwrap().own).abs();
        }
        let mean = total / served.len() as f32;
        assert!(mean < 0.025, "{model} differs by {mean}");
    }
}

#[test]
fn experts_get_their_tokens_with_the_weights_that_the_config_asks_for() {
    let mut normalisations = std::collections::BTreeSet::new();
    for model in &Vec::from_iter(calibrated_families()) {
        let (spec, tensors, tokens) = (spec(model), folder(model).tensors().unwrap(), tokens_of(model));
        let weights = Weights::find(&spec, &tensors).unwrap();
        let (layers, _) = calibrate(&weights, vec![tokens[..30].to_vec(), tokens[30..50].to_vec()]);
        for (index, (inputs, routes)) in layers.into_iter().enumerate() {
            let Some(routing) = spec.layers[index].feed_forward.routing else { continue };
            normalisations.insert(routing.normalises);
            assert_eq!(routes.iter().map(Vec::len).sum::<usize>(), inputs.len() * routing.chosen);
            for (token, input) in inputs.iter().enumerate() {
                let scores = project(weights.layers[index].router.as_ref().unwrap(), input);
                let mut best = Vec::from_iter(log_softmax(&scores).into_iter().map(f32::exp).enumerate());
                best.sort_by(|a, b| b.1.total_cmp(&a.1));
                best.truncate(routing.chosen);
                let total = if routing.normalises { best.iter().map(|pick| pick.1).sum() } else { 1.0 };
                for (expert, probability) in best {
                    let (_, weight) = routes[expert].iter().find(|route| route.0 == token).expect("it is routed there");
                    assert!((weight - probability / total).abs() < 1e-4, "{model}: {weight} in layer {index}");
                }
            }
        }
    }
    assert_eq!(normalisations.len(), 2, "the fixtures must have both kinds of routing");
}
