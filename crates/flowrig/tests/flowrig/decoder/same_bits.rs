//! A request's tokens and logprobs do not depend on anything else that the engine does.

use std::ops::Range;
use std::sync::Arc;

use flowrig_quant::{CacheFormat, FloatFormat, WeightFormat};
use flowrig_scheduler::{Claim, Request, Sampling, Token};
use rand::prelude::*;

use super::run::{
    ALONE, Arithmetic, Hardware, MODELS, Run, Schedule, TOKENIZER_LEN, families, quantized_checkpoints, spec,
};

const MAX_LEN: usize = 220;

/// Prompts that share prefixes of every length, with every kind of sampling.
fn requests(random: &mut StdRng, model: &str) -> Vec<Request> {
    let ids = TOKENIZER_LEN.min(spec(model).vocab_size) as u32;
    let shared: Vec<u32> = (0..140).map(|_| random.random_range(0..ids)).collect();
    let request = |index: u32| {
        let mut prompt = shared[..random.random_range(0..=shared.len())].to_vec();
        prompt.extend((0..random.random_range(1..12)).map(|_| random.random_range(0..ids)));
        let sampling = match index % 4 {
            0 => Sampling { temperature: 0.0, ..Sampling::default() },
            1 => Sampling { temperature: 1.5, ..Sampling::default() },
            2 => Sampling { top_k: 30, top_p: 0.9, min_p: 0.01, ..Sampling::default() },
            _ => Sampling {
                repetition_penalty: 1.3,
                presence_penalty: 0.5,
                frequency_penalty: 0.4,
                ..Sampling::default()
            },
        };
        Request {
            max_tokens: random.random_range(20..=MAX_LEN - prompt.len()),
            prompt,
            sampling: Arc::new(Sampling { seed: random.random(), ..sampling }),
            logprobs: (index != 1).then_some(2),
            prompt_logprobs: index.is_multiple_of(5).then_some(1),
            ..Request::default()
        }
    };
    (0..8).map(request).collect()
}

/// `Debug` prints each float exactly, and tells zero from minus zero.
fn bits(tokens: &[Token]) -> String {
    format!("{tokens:?}")
}

fn check(
    all: &[Hardware],
    rounds: Range<usize>,
    weights: Option<WeightFormat>,
    cache: Option<CacheFormat>,
    models: &[impl AsRef<str>],
) {
    let mut random = StdRng::seed_from_u64(7);
    // Each model and each instruction set at least once. The kernels' own tests cover all shapes on all of them.
    for (model, hardware) in
        models.iter().map(AsRef::as_ref).cycle().zip(all.iter().cycle()).take(models.len().max(all.len()))
    {
        let (arithmetic, requests) = (Arithmetic { model, hardware, weights, cache }, requests(&mut random, model));
        let mut lonely = Run::new(arithmetic, ALONE);
        let unshared =
            |(index, request): (usize, &Request)| Request { cache_salt: index.to_string(), ..request.clone() };
        let alone: Vec<_> = requests.iter().enumerate().map(|request| lonely.complete(unshared(request))).collect();
        assert!(alone.iter().flatten().all(|token| (token.id as usize) < TOKENIZER_LEN));

        let (mut preemptions, mut cached_tokens, mut accepted) = (0, 0, 0);
        for round in rounds.clone() {
            let schedule = Schedule {
                threads: 1 + round % 3,
                step_tokens: [1, 7, 16, 33, 100, 512][round],
                block_size: *[16, 32, 48].choose(&mut random).unwrap(),
                tight_for: (round % 2 == 1).then_some(MAX_LEN),
                max_running: random.random_range(4..=8),
            };
            // Each request runs twice, so that some find their whole prompt in the cache.
            let mut order: Vec<_> = (0..2 * requests.len()).map(|index| index % requests.len()).collect();
            order.shuffle(&mut random);
            let mut run = Run::new(arithmetic, schedule);
            for &index in &order {
                // Where every layer has a window, few requests outgrow the cache, but an urgent one displaces others.
                let claim = Claim { priority: random.random_range(0..3), ..Claim::default() };
                run.add(Request { claim, ..requests[index].clone() });
                (0..random.random_range(0..4)).for_each(|_| _ = run.step());
            }
            let mut guess = |request: usize, given: usize| {
                let truth = alone[order[request]][given..].iter().take(random.random_range(0..6));
                truth.map(|token| token.id ^ u32::from(random.random_bool(0.2))).collect()
            };
            while run.step_with(&mut guess) {}
            accepted += run.scheduler.load().guesses.accepted;
            for (tokens, &index) in run.tokens.iter().zip(&order) {
                assert!(
                    bits(tokens) == bits(&alone[index]),
                    "request {index} differs with {arithmetic:?}, {schedule:?}"
                );
            }
            preemptions += run.scheduler.load().preemptions;
            cached_tokens += run.cached_tokens;
        }
        assert!(preemptions > 0 && cached_tokens > 0 && accepted > 0, "the schedules must exercise each in {model}");
    }
}

#[test]
fn in_the_checkpoints_precision() {
    check(&Hardware::cpus(), 0..6, None, None, &MODELS);
}

#[test]
fn in_int8() {
    check(&Hardware::cpus(), 0..6, Some(WeightFormat::Int8), Some(FloatFormat::Bf16.into()), &MODELS[..2]);
}

#[test]
fn in_every_family() {
    check(&Hardware::cpus()[..1], 1..5, None, None, &families(4));
}

#[test]
fn in_every_family_in_int8() {
    check(&Hardware::cpus()[..1], 1..4, Some(WeightFormat::Int8), Some(FloatFormat::Bf16.into()), &families(5));
}

#[test]
fn in_int4() {
    check(&Hardware::cpus(), 2..6, Some(WeightFormat::Int4), None, &MODELS[..1]);
    check(&Hardware::cpus()[..1], 2..6, None, None, &["stored/int4-v1"]);
}

#[test]
fn in_other_peoples_formats() {
    check(&Hardware::cpus()[..1], 1..4, None, None, &quantized_checkpoints());
}

#[test]
fn with_an_integer_cache() {
    for cache in [CacheFormat::Int8, CacheFormat::Int4] {
        check(&Hardware::cpus(), 0..4, None, Some(cache), &MODELS[2..]);
    }
}

#[test]
fn in_every_family_with_an_integer_cache() {
    check(&Hardware::cpus()[..1], 1..4, None, Some(CacheFormat::Int4), &families(5));
}

/// Fewer rounds, since a software adapter is slow.
#[test]
fn on_a_gpu() {
    let mut gpus = Hardware::gpus();
    gpus.dedup_by_key(|gpu| has_matrices(gpu));
    check(&gpus, 3..5, None, None, &MODELS[1..2]);
}

fn has_matrices(gpu: &Hardware) -> bool {
    matches!(gpu, Hardware::Gpu(adapter) if adapter.features.cooperative.is_some())
}

/// A window, sinks and experts, with the products that stream.
#[test]
fn on_a_gpu_without_matrices() {
    let mut gpus = Hardware::gpus();
    gpus.retain(|gpu| !has_matrices(gpu));
    check(&gpus[..gpus.len().min(1)], 3..4, Some(WeightFormat::Int4), None, &["families/transformers-5/gpt_oss"]);
}

#[test]
fn on_a_gpu_that_runs_ahead() {
    let Some(hardware) = &Hardware::gpus().into_iter().next() else { return };
    let arithmetic = Arithmetic { model: MODELS[1], hardware, weights: None, cache: None };
    // Some end at a stop token, when their next row is already under way.
    let mut requests = requests(&mut StdRng::seed_from_u64(9), MODELS[1]);
    requests.retain(|request| !request.sampling.has_penalties());
    requests.iter_mut().step_by(2).for_each(|request| request.stop_tokens = (0..20).collect());
    let (mut lonely, mut run) = (
        Run::new(arithmetic, ALONE),
        Run::new(arithmetic, Schedule { step_tokens: 33, tight_for: Some(MAX_LEN), max_running: 4, ..ALONE }),
    );
    requests.iter().for_each(|request| run.add(request.clone()));
    assert!(run.run_ahead(|_| ()) > 50 && run.scheduler.load().preemptions > 0);
    for (request, tokens) in requests.into_iter().zip(&run.tokens) {
        assert!(bits(tokens) == bits(&lonely.complete(request)));
    }
}

#[test]
fn a_request_resumed_from_its_tokens_goes_on_the_same() {
    let arithmetic = Arithmetic { model: MODELS[0], hardware: &Hardware::cpus()[0], weights: None, cache: None };
    for request in requests(&mut StdRng::seed_from_u64(8), MODELS[0]) {
        let request = Request { prompt_logprobs: None, ..request };
        let whole = Run::new(arithmetic, ALONE).complete(request.clone());
        let generated = whole[..10].iter().map(|token| token.id).collect();
        assert_eq!(bits(&Run::new(arithmetic, ALONE).complete(Request { generated, ..request })), bits(&whole[10..]));
    }
}
