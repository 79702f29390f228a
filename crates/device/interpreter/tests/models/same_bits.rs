//! A request's tokens and logprobs do not depend on anything else that the engine does.

use std::ops::Range;
use std::sync::Arc;

use flowrig_cpu::Isa;
use flowrig_quant::{CacheFormat, FloatFormat, WeightFormat};
use flowrig_scheduler::{Claim, Event, Request, Transfer};
use flowrig_step::{PlacedCrop, Sampling, Token};
use rand::prelude::*;

use crate::fixtures::{LLAMAS, Model, STORED, families, quantized_checkpoints};
use crate::generated::uneven_model;
use crate::hardware::Hardware;
use crate::pictures::Fixture;
use crate::run::{ALONE, Arithmetic, Run, Schedule, TOKENIZER_LEN};

const MAX_LEN: usize = 220;

/// Puts some of `crops` into a prompt. Prompts that share tokens often have the same ones too, but not always.
fn place_crops(random: &mut StdRng, crops: &[PlacedCrop], prompt_len: usize) -> Vec<PlacedCrop> {
    let mut placed: Vec<PlacedCrop> = Vec::new();
    while !crops.is_empty() {
        let start = placed.last().map_or(0, |last| last.positions().end) + [3, 1, 20][placed.len() % 3];
        let next = PlacedCrop { start, ..crops[usize::from(random.random_bool(0.3))].clone() };
        if next.positions().end >= prompt_len {
            break;
        }
        placed.push(next);
    }
    placed
}

/// Returns requests whose prompts share prefixes of every length, with every kind of sampling.
fn requests(random: &mut StdRng, model: &Model) -> Vec<Request> {
    let ids = TOKENIZER_LEN.min(model.spec.vocab_size) as u32;
    let shared: Vec<u32> = (0..140).map(|_| random.random_range(0..ids)).collect();
    let crops = Fixture::of(model).map_or(Vec::new(), |fixture| fixture.crops);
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
            crops: place_crops(random, &crops, prompt.len()),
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
    names: &[impl AsRef<str>],
) {
    let mut random = StdRng::seed_from_u64(7);
    // Each model and each instruction set is taken at least once. The kernels' own tests cover all shapes on all of
    // them.
    for (name, hardware) in names.iter().cycle().zip(all.iter().cycle()).take(names.len().max(all.len())) {
        check_schedules(
            Arithmetic { model: &Model::open(name), hardware, weights, cache },
            rounds.clone(),
            &mut random,
        );
    }
}

/// Runs some requests alone, and then together under one random schedule for each round.
pub fn check_schedules(arithmetic: Arithmetic, rounds: Range<usize>, random: &mut StdRng) {
    let requests = requests(random, arithmetic.model);
    let mut lonely = Run::new(arithmetic, ALONE);
    let unshared = |(index, request): (usize, &Request)| Request { cache_salt: index.to_string(), ..request.clone() };
    let alone = Vec::from_iter(requests.iter().enumerate().map(|request| lonely.complete(unshared(request))));
    assert!(alone.iter().flatten().all(|token| (token.id as usize) < TOKENIZER_LEN));

    let mut preemptions = 0;
    let mut cached_tokens = 0;
    let mut accepted_drafts = 0;
    for round in rounds {
        let schedule = Schedule {
            threads: 1 + round % 3,
            step_tokens: [1, 7, 16, 33, 100, 512][round],
            block_size: *[16, 32, 48].choose(random).unwrap(),
            tight_for: (round % 2 == 1).then_some(MAX_LEN),
            max_running: random.random_range(4..=8),
            ..ALONE
        };
        // Each request runs twice, so that some find their whole prompt in the cache.
        let mut order = Vec::from_iter((0..2 * requests.len()).map(|index| index % requests.len()));
        order.shuffle(random);
        let mut run = Run::new(arithmetic, schedule);
        for &index in &order {
            // Where every layer has a window, few requests outgrow the cache, but an urgent one displaces others.
            let claim = Claim { priority: random.random_range(0..3), ..Claim::default() };
            run.add(Request { claim, ..requests[index].clone() });
            (0..random.random_range(0..4)).for_each(|_| _ = run.step());
        }
        // The draft tokens are the true ones, except that a fifth of them are wrong.
        let mut draft = |request: usize, given: usize| {
            let truth = alone[order[request]][given..].iter().take(random.random_range(0..6));
            truth.map(|token| token.id ^ u32::from(random.random_bool(0.2))).collect()
        };
        while run.step_with(&mut draft) {}
        for (tokens, &index) in run.tokens.iter().zip(&order) {
            assert!(bits(tokens) == bits(&alone[index]), "request {index} differs with {arithmetic}, {schedule:?}");
        }
        preemptions += run.scheduler.load().preemptions;
        cached_tokens += run.cached_tokens;
        accepted_drafts += run.scheduler.load().drafts.accepted;
    }
    assert!(
        preemptions > 0 && cached_tokens > 0 && accepted_drafts > 0,
        "the schedules must exercise each in {arithmetic}"
    );
}

#[test]
fn in_the_checkpoints_precision() {
    check(&Hardware::cpus(), 0..6, None, None, &LLAMAS);
}

#[test]
fn in_int8() {
    check(&Hardware::cpus(), 0..6, Some(WeightFormat::Int8), Some(FloatFormat::Bf16.into()), &LLAMAS[..2]);
}

#[test]
fn in_every_family() {
    check(&Hardware::cpus()[..1], 1..5, None, None, &families(4));
}

#[test]
fn in_every_family_in_int8() {
    check(&Hardware::cpus()[..1], 1..4, Some(WeightFormat::Int8), Some(FloatFormat::Bf16.into()), &families(5));
}

/// A row of an expert meets AMX or VNNI, and is staged or not, depending on how many others chose that expert.
#[test]
fn in_experts_on_the_model_of_amx() {
    let Some(isa) = Isa::for_tests().into_iter().find(|isa| isa.name() == "amx-model") else {
        return eprintln!("skipped: the model of AMX needs AVX-512 with BF16");
    };
    for weights in [WeightFormat::Float(FloatFormat::Bf16), WeightFormat::Int8, WeightFormat::Int4] {
        check(&[Hardware::Cpu(isa)], 2..6, Some(weights), None, &["families/transformers-5/mixtral"]);
    }
}

#[test]
fn in_int4() {
    check(&Hardware::cpus(), 2..6, Some(WeightFormat::Int4), None, &LLAMAS[..1]);
    check(&Hardware::cpus()[..1], 2..6, None, None, &STORED[..1]);
}

#[test]
fn in_other_peoples_formats() {
    check(&Hardware::cpus()[..1], 1..4, None, None, &quantized_checkpoints());
}

#[test]
fn with_an_integer_cache() {
    for cache in [CacheFormat::Int8, CacheFormat::Int4] {
        check(&Hardware::cpus(), 0..4, None, Some(cache), &LLAMAS[2..]);
    }
}

#[test]
fn in_every_family_with_an_integer_cache() {
    check(&Hardware::cpus()[..1], 1..4, None, Some(CacheFormat::Int4), &families(5));
}

#[test]
fn with_uneven_heads() {
    let (_folder, model) = uneven_model();
    for cache in [None, Some(CacheFormat::Int4)] {
        let arithmetic = Arithmetic { model: &model, hardware: &Hardware::fastest_cpu(), weights: None, cache };
        check_schedules(arithmetic, 3..5, &mut StdRng::seed_from_u64(7));
    }
}

/// This has fewer rounds, since a software adapter is slow.
#[test]
fn on_a_gpu() {
    let mut gpus = Hardware::gpus();
    gpus.dedup_by_key(|gpu| has_matrices(gpu));
    check(&gpus, 3..5, None, None, &LLAMAS[1..2]);
}

fn has_matrices(gpu: &Hardware) -> bool {
    matches!(gpu, Hardware::Gpu(adapter) if adapter.features.cooperative.is_some())
}

/// This model has a window, sinks and experts, and without matrix units its few rows take the kernels that stream
/// weights.
#[test]
fn on_a_gpu_without_matrices() {
    let mut gpus = Hardware::gpus();
    gpus.retain(|gpu| !has_matrices(gpu));
    check(&gpus[..gpus.len().min(1)], 3..4, Some(WeightFormat::Int4), None, &["families/transformers-5/gpt_oss"]);
}

#[test]
fn on_a_gpu_that_runs_ahead() {
    let Some(hardware) = &Hardware::gpus().into_iter().next() else { return };
    check_running_ahead(&Model::open(LLAMAS[1]), hardware);
}

#[test]
fn on_a_gpu_with_states() {
    let Some(hardware) = &Hardware::gpus().pop() else { return };
    let model = &families(5).iter().map(Model::open).find(|model| model.weights().program.state_len() > 0).unwrap();
    check_running_ahead(model, hardware);
    check_transfer(Arithmetic { model, hardware, weights: None, cache: None });
}

/// Requests with penalties run ahead too, so the GPU has to count a token that the host has not seen yet.
pub fn check_running_ahead(model: &Model, hardware: &Hardware) {
    let arithmetic = Arithmetic { model, hardware, weights: None, cache: None };
    let mut requests = requests(&mut StdRng::seed_from_u64(9), model);
    // Some end at a stop token, when their next row is already under way.
    requests
        .iter_mut()
        .step_by(2)
        .for_each(|request| request.stop_tokens = (0..model.spec.vocab_size.min(TOKENIZER_LEN) as u32 / 20).collect());
    let mut run = Run::new(arithmetic, Schedule { step_tokens: 33, tight_for: Some(MAX_LEN), max_running: 4, ..ALONE });
    requests.iter().for_each(|request| _ = run.add(request.clone()));
    assert!(run.run_ahead(|_| ()) > 50 && run.scheduler.load().preemptions > 0);

    // With this bias, only the penalty for the token just sampled keeps the first from being sampled twice in a row.
    let logit_bias = [(5, 60.0)].into();
    let sampling = Sampling { temperature: 0.0, presence_penalty: 100.0, logit_bias, ..Sampling::default() };
    requests.push(Request { prompt: vec![1, 2], max_tokens: 9, sampling: Arc::new(sampling), ..Request::default() });
    run.add(requests.last().unwrap().clone());
    assert!(run.run_ahead(|_| ()) >= 7, "a request with penalties must run ahead");

    let mut lonely = Run::new(arithmetic, ALONE);
    for (request, tokens) in requests.into_iter().zip(&run.tokens) {
        assert!(bits(tokens) == bits(&lonely.complete(request)));
    }
}

/// Computes a prompt in one run, and moves its blocks and its state to another that has other settings and generates.
pub fn check_transfer(arithmetic: Arithmetic) {
    let request =
        requests(&mut StdRng::seed_from_u64(10), arithmetic.model).into_iter().max_by_key(|own| own.prompt.len());
    let request = Request { prompt_logprobs: None, logprobs: Some(1), max_tokens: 10, ..request.unwrap() };
    let mut prefill = Run::new(arithmetic, Schedule { step_tokens: 33, ..ALONE });
    let mut decode = Run::new(arithmetic, Schedule { step_tokens: 50, threads: 2, max_running: 2, ..ALONE });

    let importer = decode.add(Request { transfer: Transfer::Import { min_tokens: 1 }, ..request.clone() });
    while decode.step() {}
    decode.take_events();
    let [(_, Event::Importing { start })] = decode.transfers[..] else {
        panic!("{arithmetic}: {:?}", decode.transfers)
    };
    prefill.complete(Request {
        prompt: request.prompt.clone(),
        crops: request.crops.clone(),
        transfer: Transfer::Export { start },
        ..Request::default()
    });
    for (_, event) in prefill.transfers.drain(..) {
        let Event::Exported(bytes) = event else { panic!("{arithmetic}: {event:?}") };
        decode.scheduler.import(importer, Some(bytes));
    }
    decode.scheduler.import(importer, None);
    while decode.step() {}

    assert!(decode.computed_tokens <= ALONE.block_size + request.max_tokens, "{arithmetic} computes the prompt again");
    let unshared = Request { cache_salt: "alone".into(), ..request };
    assert!(bits(&decode.tokens[0]) == bits(&prefill.complete(unshared)), "{arithmetic}");
}

#[test]
fn every_family_goes_on_the_same_after_an_export_and_an_import() {
    let hardware = &Hardware::fastest_cpu();
    let (_folder, uneven) = uneven_model();
    for model in &Vec::from_iter(families(5).iter().map(Model::open).chain([uneven])) {
        for cache in [None, Some(CacheFormat::Int4)] {
            check_transfer(Arithmetic { model, hardware, weights: None, cache });
        }
    }
}

#[test]
fn a_gpu_goes_on_the_same_after_an_export_and_an_import() {
    let Some(hardware) = &Hardware::gpus().pop() else { return };
    for name in ["gemma3_text", "deepseek_v32"] {
        let model = &Model::open(format!("families/transformers-5/{name}"));
        check_transfer(Arithmetic { model, hardware, weights: None, cache: None });
    }
}

#[test]
fn a_request_resumed_from_its_tokens_goes_on_the_same() {
    let model = &Model::open(LLAMAS[0]);
    let arithmetic = Arithmetic { model, hardware: &Hardware::fastest_cpu(), weights: None, cache: None };
    for request in requests(&mut StdRng::seed_from_u64(8), model) {
        let request = Request { prompt_logprobs: None, ..request };
        let whole = Run::new(arithmetic, ALONE).complete(request.clone());
        let generated = whole[..10].iter().map(|token| token.id).collect();
        assert_eq!(bits(&Run::new(arithmetic, ALONE).complete(Request { generated, ..request })), bits(&whole[10..]));
    }
}
