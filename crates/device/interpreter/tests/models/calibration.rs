//! The calibration pass takes its own way through a model, one sublayer at a time, and must compute what serving does.

use std::collections::BTreeSet;

use flowrig_interpreter::agreement::Distance;
use flowrig_program::Piece;
use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_quantizer::{CalibrationPass, Routed};
use flowrig_scheduler::Request;
use flowrig_spec::{Role, Routing};
use flowrig_weights::{LinearWeights, Rows, Weights};

use crate::fixtures::{Model, families};
use crate::hardware::Hardware;
use crate::run::{ALONE, Arithmetic, Run};

fn linear<'a>(weights: &'a Weights, layer: Option<usize>, role: Role) -> &'a LinearWeights<'a> {
    let name = flowrig_program::Name::new(layer, role);
    weights.linear(weights.program.linears.iter().position(|linear| linear.name == name).unwrap())
}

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

/// What the pass has shown of one sublayer with experts.
struct Mixture {
    layer: usize,
    routing: Routing,
    /// Each token's input to the router.
    inputs: Vec<Vec<f32>>,
    /// Each expert's tokens, with their weights.
    routed: Vec<Routed>,
}

/// Runs the pass as the quantizer does. Returns what each mixture routed, and each token's input to the output layer.
fn calibrate(weights: &Weights, texts: Vec<Vec<u32>>) -> (Vec<Mixture>, Vec<Vec<f32>>) {
    let cpu = Hardware::fastest_cpu().open(1);
    let mut pass = CalibrationPass::new(cpu.as_ref(), weights, texts).unwrap();
    let mut mixtures = Vec::new();
    for (index, sublayer) in weights.spec.sublayers.iter().enumerate() {
        let (piece, taps) = weights.piece(Piece::Sublayer(index));
        let is_router = |&id: &usize| piece.program.linears[id].name.role == Role::Router;
        let router_tap = taps.inputs.iter().position(|tap| tap.readers.iter().any(is_router));
        let mut inputs = Vec::new();
        let visit =
            pass.visit(index, |tap, row| inputs.extend((Some(tap) == router_tap).then(|| row.to_vec()))).unwrap();
        for (expert, tokens) in visit.routed.iter().enumerate() {
            pass.expert(index, expert, tokens, |_, _| {}).unwrap();
        }
        if let Some(mixture) = piece.program.mixtures.last() {
            let routed = visit.routed.clone();
            mixtures.push(Mixture { layer: sublayer.layer, routing: mixture.routing, inputs, routed });
        }
        pass.leave(visit);
    }
    let mut outputs = Vec::new();
    pass.finish(|row| outputs.push(row.to_vec())).unwrap();
    (mixtures, outputs)
}

/// A checkpoint in MXFP4 cannot be quantized again.
fn calibrated_families() -> impl Iterator<Item = Model> {
    families(5).into_iter().filter(|name| !name.ends_with("mxfp4")).map(Model::open)
}

/// What remains is the rounding of the output layer to int8, which only serving does.
#[test]
fn every_family_ends_with_the_logprobs_that_it_is_served_with() {
    let hardware = &Hardware::fastest_cpu();
    for model in calibrated_families() {
        let weights = model.weights();
        let (tokens, _) = model.expected();
        // The text before the scored one must leave nothing behind in the caches.
        let earlier = tokens[100..].to_vec();
        let (_, outputs) = calibrate(&weights, vec![earlier.clone(), tokens.clone()]);
        let calibrated = |(output, &next): (&Vec<f32>, &u32)| {
            let capped = |logit: f32| model.spec.logit_cap.map_or(logit, |cap| cap * (logit / cap).tanh());
            let logits = project(linear(&weights, None, Role::Output), output).into_iter().map(capped);
            log_softmax(&Vec::from_iter(logits))[next as usize]
        };
        let calibrated = Vec::from_iter(outputs[earlier.len()..].iter().zip(&tokens[1..]).map(calibrated));

        let cache = Some(FloatFormat::Bf16.into());
        let arithmetic = Arithmetic { model: &model, hardware, weights: Some(WeightFormat::Int8), cache };
        let request = Request { prompt: tokens.clone(), prompt_logprobs: Some(0), ..Request::default() };
        let served = Run::new(arithmetic, ALONE).complete(request);
        let served = Vec::from_iter(served.into_iter().map(|token| token.logprobs.unwrap().own));
        let distance = Distance::between(&calibrated, &served);
        assert!(distance.mean < 0.025 && distance.worst < 0.1, "{} differs by {distance:?}", model.name);
    }
}

#[test]
fn experts_get_their_tokens_with_the_weights_that_the_config_asks_for() {
    let mut normalisations = BTreeSet::new();
    for model in calibrated_families().filter(|model| model.spec.has_experts()) {
        let weights = model.weights();
        let (tokens, _) = model.expected();
        let (mixtures, _) = calibrate(&weights, vec![tokens[..30].to_vec(), tokens[30..50].to_vec()]);
        for Mixture { layer, routing, inputs, routed } in mixtures {
            normalisations.insert(routing.normalises);
            assert_eq!(routed.iter().map(Vec::len).sum::<usize>(), inputs.len() * routing.chosen);
            // The pass takes other kinds of routing from the interpreter's definition, which Transformers confirms.
            let is_plain = routing.sigmoid.is_none() && !routing.has_expert_scales;
            for (token, input) in inputs.iter().enumerate().filter(|_| is_plain) {
                let scores = project(linear(&weights, Some(layer), Role::Router), input);
                let mut best =
                    Vec::from_iter(log_softmax(&scores[..routing.experts]).into_iter().map(f32::exp).enumerate());
                best.sort_by(|a, b| b.1.total_cmp(&a.1));
                best.truncate(routing.chosen);
                let total = if routing.normalises { best.iter().map(|pick| pick.1).sum() } else { 1.0 };
                for (expert, probability) in best {
                    let (_, weight) = routed[expert].iter().find(|route| route.0 == token).expect("it is routed there");
                    assert!((weight - probability / total).abs() < 1e-4, "{}: {weight} in layer {layer}", model.name);
                }
            }
        }
    }
    assert_eq!(normalisations.len(), 2, "the fixtures must have both kinds of routing");
}
