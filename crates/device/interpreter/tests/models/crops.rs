//! Prompts with pictures, from their crops on: through the scheduler, the tower and the language model.

use flowrig_cuda::{Gpu, NanoBatches};
use flowrig_interpreter::agreement::{Bound, Distance};
use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_scheduler::Request;
use flowrig_spec::{Body, ModelSpec};
use flowrig_step::Sampling;
use rand::prelude::*;
use serde_json::from_value;

use crate::fixtures::{Model, folder, with_pictures};
use crate::hardware::Hardware;
use crate::pictures::Fixture;
use crate::run::{ALONE, Arithmetic, Run, Schedule};
use crate::same_bits::{check_running_ahead, check_schedules, check_transfer};

const DEEPSTACK: &str = "pictures/qwen3_vl";
const BIDIRECTIONAL: &str = "pictures/gemma3";

fn in_float32<'a>(model: &'a Model, hardware: &'a Hardware) -> Arithmetic<'a> {
    let weights = Some(WeightFormat::Float(FloatFormat::F32));
    Arithmetic { model, hardware, weights, cache: Some(FloatFormat::F32.into()) }
}

/// Returns the logprobs of the fixture's prompt and of its greedy reply, and those that Transformers gives. If the two
/// reply differently, the lists end there.
fn logprobs(arithmetic: Arithmetic, schedule: Schedule) -> [Vec<f32>; 2] {
    let model = arithmetic.model;
    let (prompt, mut expected) = model.expected();
    let file = folder(&model.name).json("expected.json").unwrap();
    let reply: Vec<u32> = from_value(file["reply"].clone()).unwrap();
    expected.extend(from_value::<Vec<f32>>(file["reply_logprobs"].clone()).unwrap());
    let ids = [&prompt[1..], &reply].concat();
    let request = Request {
        prompt,
        crops: Fixture::of(model).unwrap().crops,
        max_tokens: reply.len(),
        sampling: Sampling { temperature: 0.0, ..Sampling::default() }.into(),
        logprobs: Some(0),
        prompt_logprobs: Some(0),
        ..Request::default()
    };
    let tokens = Run::new(arithmetic, schedule).complete(request);
    assert_eq!(tokens.len(), ids.len());
    let alike = tokens.into_iter().zip(ids).take_while(|(token, id)| token.id == *id);
    let own = Vec::from_iter(alike.map(|(token, _)| token.logprobs.unwrap().own));
    expected.truncate(own.len());
    [own, expected]
}

#[test]
fn two_pictures_and_the_reply_agree_with_transformers_to_rounding() {
    let hardware = &Hardware::fastest_cpu();
    let failures = Vec::from_iter(with_pictures().iter().map(Model::open).filter_map(|model| {
        // Steps end within crops wherever they may.
        let [own, expected] = logprobs(in_float32(&model, hardware), Schedule { step_tokens: 71, ..ALONE });
        let reply = folder(&model.name).json("expected.json").unwrap()["reply"].as_array().unwrap().len();
        let is_whole = own.len() + 1 == model.expected().0.len() + reply;
        let failure = Bound::F32.judge(&own, &expected).err().map(|failure| failure.to_string());
        Some(format!("{}: {}", model.name, failure.or((!is_whole).then(|| "another reply".into()))?))
    }));
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn the_bound_catches_each_misreading_of_how_crops_enter() {
    fn in_attention(spec: &mut ModelSpec, change: fn(&mut flowrig_spec::AttentionSpec)) {
        for sublayer in &mut spec.sublayers {
            if let Body::Attention(attention) = &mut sublayer.body {
                change(attention);
            }
        }
    }
    type Misreading = fn(&mut ModelSpec);
    let faults: [(&str, Misreading); 6] = [
        ("qwen3_vl", |spec| spec.crops.deepstack_layers = 1),
        ("qwen3_5", |spec| in_attention(spec, |own| own.rope.sections.as_mut().unwrap().lens[2] += 1)),
        ("qwen2_5_vl", |spec| in_attention(spec, |own| own.rope.sections.as_mut().unwrap().lens.swap(1, 2))),
        ("gemma3", |spec| in_attention(spec, |own| own.sees_whole_crops = own.window.is_some())),
        ("gemma4_unified", |spec| in_attention(spec, |own| own.sees_whole_crops = true)),
        ("gemma4-clipped", |spec| spec.crops.layer_input_token += 1),
    ];
    for (name, fault) in faults {
        let mut model = Model::open(format!("pictures/{name}"));
        fault(&mut model.spec);
        let [own, expected] = logprobs(in_float32(&model, &Hardware::fastest_cpu()), ALONE);
        let Distance { mean, worst } = Distance::between(&own, &expected);
        assert!(mean > Bound::F32.mean && worst > Bound::F32.worst, "{name} gets away with its fault");
    }
}

#[test]
fn pictures_keep_their_bits_under_random_schedules_and_in_a_transfer() {
    let hardware = &Hardware::fastest_cpu();
    // Qwen4 has states and a RoPE that lags. Where a crop's tokens see each other, a step has to hold a whole crop.
    for (name, rounds) in
        [(DEEPSTACK, 1..4), ("pictures/qwen4_moe", 0..4), (BIDIRECTIONAL, 2..5), ("pictures/gemma4-clipped", 2..4)]
    {
        let arithmetic = Arithmetic { model: &Model::open(name), hardware, weights: None, cache: None };
        check_schedules(arithmetic, rounds, &mut StdRng::seed_from_u64(7));
        check_transfer(arithmetic);
    }
}

/// Checks against Transformers, and returns the logprobs.
fn check_on_gpu(name: &str, hardware: &Hardware, bound: Bound) -> Vec<f32> {
    let arithmetic = Arithmetic { model: &Model::open(name), hardware, weights: None, cache: None };
    let [own, expected] = logprobs(arithmetic, Schedule { step_tokens: 100, ..ALONE });
    bound.judge(&own, &expected).unwrap_or_else(|failure| panic!("{arithmetic}: {failure}"));
    own
}

#[test]
fn on_a_gpu() {
    let Some(hardware) = &Hardware::gpus().pop() else { return };
    for name in [DEEPSTACK, BIDIRECTIONAL] {
        check_on_gpu(name, hardware, Bound::F16);
    }
}

#[test]
#[ignore = "takes minutes on a software GPU"]
fn every_fixture_on_gpus() {
    for (name, hardware) in with_pictures().iter().zip(Hardware::gpus().iter().cycle()) {
        check_on_gpu(name, hardware, Bound::F16);
    }
}

#[test]
fn on_cuda_in_nano_batches_and_running_ahead() {
    let Some(gpu) = flowrig_emulation::gpus().into_iter().next() else { return };
    let ways = [NanoBatches::Never, NanoBatches::Always];
    let [whole, split] = ways.map(|nano_batches| Hardware::Cuda(Gpu { nano_batches, ..gpu.clone() }));
    for name in [DEEPSTACK, BIDIRECTIONAL] {
        assert!(check_on_gpu(name, &whole, Bound::BF16) == check_on_gpu(name, &split, Bound::BF16), "{name}");
    }
    check_running_ahead(&Model::open(DEEPSTACK), &split);
}
