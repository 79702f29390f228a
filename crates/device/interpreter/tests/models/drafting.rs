//! Runs learned drafters under the real scheduler and speculator. A wrong row or position in a drafter changes no
//! reply, so its draft tokens are compared with those that it makes after the same text as a whole prompt, and those
//! with the reference's.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_scheduler::{Event, Request, Transfer};
use flowrig_spec::DrafterSpec;
use flowrig_step::{AWAITED, DraftRound, DraftRow, Executor, Mask, PlacedCrop, Sampling};

use crate::drafters::Head;
use crate::fixtures::{Model, folder};
use crate::hardware::Hardware;
use crate::pictures::Fixture;
use crate::run::{ALONE, Arithmetic, Run, Schedule};
use crate::speculative_run::{DEPTH, SpeculativeRun};

const BUSY: Schedule = Schedule { step_tokens: 24, tight_for: Some(96), max_running: 3, ..ALONE };

fn arithmetic<'a>(head: &'a Head, hardware: &'a Hardware) -> Arithmetic<'a> {
    let exact = matches!(hardware, Hardware::Cpu(_)).then_some(FloatFormat::F32);
    Arithmetic { model: &head.target, hardware, weights: exact.map(WeightFormat::Float), cache: exact.map(Into::into) }
}

fn start(head: &Head, hardware: &Hardware, schedule: Schedule) -> SpeculativeRun {
    SpeculativeRun::new(Run::with_weights(arithmetic(head, hardware), &head.weights(), schedule))
}

/// Where only three tokens are allowed, even a random drafter is often right.
fn request(index: usize, max_tokens: usize) -> Request {
    let few = Sampling { allowed: Some(Mask::allowing(&[3, 19, 44])), ..Sampling::default() };
    let sampling = match index % 3 {
        0 => few,
        1 => Sampling { frequency_penalty: 0.4, repetition_penalty: 1.5, ..few },
        _ => Sampling { temperature: 0.0, ..Sampling::default() },
    };
    Request {
        prompt: (0..[40, 5, 21][index % 3]).map(|position| (7 * position + index as u32) % 50).collect(),
        max_tokens,
        sampling: Arc::new(Sampling { seed: index as u64, ..sampling }),
        logprobs: Some(1),
        ..Request::default()
    }
}

/// Computes a request's tokens in one span, and returns the token that follows, and then `depth` draft tokens with
/// their probabilities.
fn draft_after_prompt(run: &mut Run, request: Request, depth: usize) -> (u32, Vec<(u32, Option<f32>)>) {
    let known = [&request.prompt[..], &request.generated].concat();
    let id = run.add(Request { cache_salt: run.tokens.len().to_string(), max_tokens: 80, ..request });
    let inputs = [&known[1..], &[AWAITED]].concat();
    // The steps before that span encode its crops.
    while run.tokens[id.0 as usize].is_empty() {
        let mut step = run.scheduler.schedule(&Default::default()).unwrap();
        step.spans.iter_mut().for_each(|span| span.drafter_inputs = inputs[span.positions()].to_vec());
        run.executor.submit(step).unwrap();
        run.finish_step();
    }
    run.scheduler.schedule(&Default::default()).unwrap();
    let round = |position: usize| {
        let tables = run.scheduler.lend_blocks(id, position - 1).unwrap();
        let round = DraftRound { rows: vec![DraftRow { request: id, position, tables }], waits: true };
        run.executor.draft(&round).unwrap()[0].map(|draft| (draft.id, draft.probability)).unwrap()
    };
    let drafts = (known.len() + 1..).take(depth).map(round).collect();
    run.scheduler.cancel(id);
    (run.tokens[id.0 as usize][0].id, drafts)
}

fn assert_drafts_of_reference(head: &Head, oracle: &mut Run, tolerance: f32) {
    let (last, prompt) = head.tokens.split_last().unwrap();
    // The reference's text need not end with the target's likeliest token.
    let sampling = Sampling { temperature: 0.0, logit_bias: [(*last, 100.0)].into(), ..Sampling::default() };
    let request = Request { prompt: prompt.to_vec(), sampling: Arc::new(sampling), ..Request::default() };
    let (_, drafts) = draft_after_prompt(oracle, request, head.rounds.len());
    for ((id, probability), (expected, logits)) in drafts.into_iter().zip(&head.rounds) {
        let max = logits.iter().copied().fold(f32::MIN, f32::max);
        let inverse: f32 = logits.iter().map(|logit| (logit - max).exp()).sum();
        assert_eq!(id, *expected, "{}", head.name);
        assert!(probability.is_none_or(|own| (own * inverse - 1.0).abs() < tolerance), "{}", head.name);
    }
}

/// Checks every `stride`-th chain of draft tokens that `run` has verified for `requests`.
fn assert_drafts_of_prompts(head: &Head, oracle: &mut Run, run: &SpeculativeRun, requests: &[Request], stride: usize) {
    assert!(run.verified.iter().any(|chain| chain.drafts.len() == DEPTH), "{}", head.name);
    for chain in run.verified.iter().step_by(stride) {
        let (last, generated) = chain.output.split_last().unwrap();
        let request = Request { generated: generated.to_vec(), ..requests[chain.request].clone() };
        let (sampled, drafts) = draft_after_prompt(oracle, request, chain.drafts.len());
        let drafts = Vec::from_iter(drafts.into_iter().map(|(id, _)| id));
        assert_eq!((sampled, &drafts), (*last, &chain.drafts), "{} at {chain:?}", head.name);
    }
}

fn check(head: &Head, hardware: &Hardware, max_tokens: usize, stride: usize) -> SpeculativeRun {
    let requests = Vec::from_iter((0..3).map(|index| request(index, max_tokens)));
    let mut run = start(head, hardware, BUSY);
    run.has_guided_steps = true;
    requests.iter().for_each(|request| _ = run.run.add(request.clone()));
    while run.step(true) {}

    let mut plain = Run::new(arithmetic(head, hardware), ALONE);
    for (request, tokens) in requests.iter().zip(&run.run.tokens) {
        assert_eq!(format!("{tokens:?}"), format!("{:?}", plain.complete(request.clone())), "{}", head.name);
    }
    let oracle = &mut start(head, hardware, ALONE).run;
    assert_drafts_of_reference(head, oracle, if matches!(hardware, Hardware::Cpu(_)) { 1e-3 } else { 0.05 });
    assert_drafts_of_prompts(head, oracle, &run, &requests, stride);
    // A drafter with a vocabulary of its own is not told which tokens are allowed.
    let counts = run.run.scheduler.load().drafts;
    let has_all_tokens = head.spec.draft_vocab_size == head.target.spec.vocab_size;
    assert!(counts.accepted < counts.tried && (counts.accepted > 2 || !has_all_tokens), "{}: {counts:?}", head.name);
    run
}

#[test]
fn every_head_drafts_as_the_reference_and_changes_no_bit() {
    let preemptions = |head: &Head| check(head, &Hardware::fastest_cpu(), 50, 3).run.scheduler.load().preemptions;
    assert!(Head::all().iter().map(preemptions).sum::<u64>() > 0);
}

/// The first head has a vocabulary of its own, and the second has a target with recurrent layers.
const ON_GPUS: [&str; 2] = ["eagle3-speculators", "mtp-qwen3_5"];

#[test]
fn a_gpu_drafts_alike_without_waiting() {
    let Some(gpu) = Hardware::gpus().pop() else { return };
    ON_GPUS.iter().for_each(|name| _ = check(&Head::open(name), &gpu, 16, 5));

    let mut run = start(&Head::open(ON_GPUS[0]), &gpu, Schedule { max_running: 2, ..ALONE });
    (1..3).for_each(|index| _ = run.run.add(request(index, 60)));
    let counts_after = |steps: usize| {
        assert!((0..steps).all(|_| run.step(true)));
        let counts = &run.run.gpu.as_ref().unwrap().counts;
        [&counts.submissions, &counts.objects, &counts.draining_waits].map(|count| count.load(Relaxed))
    };
    let [before, after] = [12, 5].map(counts_after);
    assert_eq!([0, 1, 2].map(|index| after[index] - before[index]), [3 * 5, 0, 0]);
}

#[test]
fn cuda_drafts_alike_and_allocates_nothing() {
    let Some(gpu) = Hardware::cuda().pop() else { return };
    let head = Head::open(ON_GPUS[0]);
    check(&head, &gpu, 10, 7);

    if !flowrig_emulation::is_emulated() {
        return;
    }
    let mut run = start(&head, &gpu, ALONE);
    run.run.add(request(1, 60));
    let [before, after] = [12, 3].map(|steps| {
        assert!((0..steps).all(|_| run.step(true)));
        let counts = flowrig_emulation::counts();
        [counts.allocations, counts.kernel_launches]
    });
    assert_eq!(before, after, "steady steps are graphs, and allocate nothing");
}

#[test]
fn a_drafter_that_was_not_fed_resumes_and_reads_no_row_of_another_request() {
    for head in Head::all() {
        let [first, second] = [3, 6].map(|tenant| {
            let mut run = start(&head, &Hardware::fastest_cpu(), Schedule { max_running: 1, ..BUSY });
            run.run.add(request(tenant, 55));
            while run.step(true) {}
            run.verified.clear();
            run.run.add(request(2, 70));
            assert!((0..20).all(|_| run.step(false)));
            while run.step(true) {}
            format!("{:?}", &run.verified[..20])
        });
        assert_eq!(first, second, "{}", head.name);
    }
}

#[test]
fn imported_and_cached_blocks_serve_the_drafter() {
    let hardware = &Hardware::fastest_cpu();
    let head = &Head::open(ON_GPUS[1]);
    let requests = [(); 2].map(|()| Request { prompt: request(0, 0).prompt, ..request(2, 20) });
    let [mut prefill, mut decode] = [BUSY, ALONE].map(|schedule| start(head, hardware, schedule));
    let importer = decode.run.add(Request { transfer: Transfer::Import { min_tokens: 1 }, ..requests[0].clone() });
    while decode.step(true) {}
    let prompt = requests[0].prompt.clone();
    prefill.run.add(Request { prompt, transfer: Transfer::Export { start: 0 }, ..Request::default() });
    while prefill.step(true) {}
    for (_, event) in prefill.run.transfers.drain(..) {
        let Event::Exported(bytes) = event else { panic!("{event:?}") };
        decode.run.scheduler.import(importer, Some(bytes));
    }
    while decode.step(true) {}
    decode.run.add(requests[1].clone());
    while decode.step(true) {}
    assert_eq!(decode.run.cached_tokens, 32);
    assert_drafts_of_prompts(head, &mut start(head, hardware, ALONE).run, &decode, &requests, 1);
}

/// This model's RoPE gives the tokens after a picture earlier positions than their own.
#[test]
fn a_head_drafts_after_a_picture() {
    let hardware = &Hardware::fastest_cpu();
    let target = Model::open("pictures/qwen3_5");
    let spec = DrafterSpec::mtp(&folder(&target.name).config().unwrap(), &target.spec).unwrap();
    let crop = PlacedCrop { start: 3, ..Fixture::of(&target).unwrap().crops.remove(0) };
    let head = &Head { target, spec, ..Head::open("mtp-qwen3_5") };
    let prompt = (0..crop.positions().end as u32 + 2).collect();
    let requests = [Request { prompt, crops: vec![crop], ..request(2, 20) }];
    let mut run = start(head, hardware, Schedule { step_tokens: 7, ..ALONE });
    run.run.add(requests[0].clone());
    while run.step(true) {}
    assert_eq!(run.run.tokens[0], Run::new(arithmetic(head, hardware), ALONE).complete(requests[0].clone()));
    assert_drafts_of_prompts(head, &mut start(head, hardware, ALONE).run, &run, &requests, 2);
}
