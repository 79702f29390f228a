//! Seeded random runs, in which a two-token vocabulary and tiny pools force sharing, eviction and preemption.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use flowrig_scheduler::*;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::executor::pool;
use crate::harness::{Harness, capacity, with_states};
use crate::image_encoder::{ROW_BYTES, image_encoder, inputs, place};

#[derive(Clone, Copy, Default)]
struct Model {
    has_states: bool,
    sees: bool,
    pools: bool,
}

/// There are few pictures, shapes and places, so that prompts often differ in only one of them.
fn random_crops(prompt: &mut Vec<u32>, capacity: &Capacity, rng: &mut StdRng) -> Vec<PlacedCrop> {
    let Some(encoder) = capacity.image_encoder else { return Vec::new() };
    let mut crops = Vec::new();
    let mut end = 0;
    for _ in 0..rng.random_range(0..4) {
        let (height, width) = [(1, 1), (2, 2), (2, 3), (3, 2)][rng.random_range(0..4)];
        let crop = place(end + rng.random_range(0..3), rng.random_range(0..2), Grid { height, width });
        if !encoder.is_bidirectional || height * width <= capacity.max_step_tokens {
            end = crop.positions().end;
            prompt.resize(prompt.len().max(end), 0);
            prompt[crop.positions()].fill(0);
            crops.push(crop);
        }
    }
    crops
}

fn random_request_for(capacity: &Capacity, rng: &mut StdRng) -> Request {
    let mut request = random_request(rng);
    request.crops = random_crops(&mut request.prompt, capacity, rng);
    if !capacity.pools {
        return request;
    }
    let Request { prompt, crops, cache_salt, claim, .. } = request;
    let first = rng.random_range(0..prompt.len().max(1));
    let pooling = Some(Pooling { first, second_text: rng.random_bool(0.3).then_some(first) });
    Request { prompt, crops, pooling, cache_salt, claim, ..Request::default() }
}

fn random_request(rng: &mut StdRng) -> Request {
    let mut tokens = |lengths: std::ops::Range<usize>| -> Vec<u32> {
        (0..rng.random_range(lengths)).map(|_| u32::from(rng.random_bool(0.2))).collect()
    };
    let prompt = tokens(0..16);
    let generated = tokens(0..3);
    let cache_salt = if rng.random_bool(0.2) { "other".into() } else { String::new() };
    let claim = Claim { client: rng.random_range(0..3), priority: rng.random_range(-1..2), sibling: 0 };
    if rng.random_bool(0.15) {
        let transfer = Transfer::Export { start: rng.random_range(0..8) };
        return Request { prompt, cache_salt, claim, transfer, ..Request::default() };
    }
    let sampling = match rng.random_range(0..6) {
        0 => Sampling { repetition_penalty: 1.1, ..Sampling::default() },
        1 => Sampling { presence_penalty: 0.5, ..Sampling::default() },
        _ => Sampling::default(),
    };
    Request {
        prompt,
        generated: if rng.random_bool(0.2) { generated } else { Vec::new() },
        max_tokens: rng.random_range(0..14),
        stop_tokens: if rng.random_bool(0.2) { vec![1] } else { Vec::new() },
        sampling: Arc::new(sampling),
        prompt_logprobs: rng.random_bool(0.2).then_some(0),
        transfer: if rng.random_bool(0.3) { Transfer::Import { min_tokens: 3 } } else { Transfer::None },
        cache_salt,
        turn_start: rng.random_range(0..16),
        may_retract: rng.random_bool(0.5),
        claim,
        ..Request::default()
    }
}

/// A third of the seeds run ahead, and await their draft tokens. The others have up to four steps in flight.
fn random_capacity(seed: u64, Model { has_states, sees, pools }: Model, rng: &mut StdRng) -> Capacity {
    let tables = rng.random_range(1..4);
    let max_step_tokens = [rng.random_range(1..5), rng.random_range(1..24)][rng.random_range(0..2)];
    let runs_ahead = seed % 3 == 2;
    let mut capacity = Capacity {
        windows: (0..tables).map(|_| rng.random_bool(0.6).then(|| rng.random_range(1..9))).collect(),
        steps_in_flight: if runs_ahead { 1 } else { rng.random_range(1..5) },
        runs_ahead,
        ..capacity(rng.random_range(3 * tables..14 * tables), rng.random_range(1..5), max_step_tokens)
    };
    capacity.pools = pools;
    if pools && !has_states && rng.random_bool(0.5) {
        capacity.takes_whole_prompts = true;
        capacity.windows.truncate(rng.random_range(0..2) * tables);
    } else if sees {
        capacity.image_encoder = Some(image_encoder(rng.random_range(0.1..3.0), !has_states && rng.random_bool(0.5)));
    }
    if has_states { with_states(rng.random_range(2..20), capacity) } else { capacity }
}

fn random_run(seed: u64, model: Model) -> Harness {
    let mut rng = StdRng::seed_from_u64(seed);
    let capacity = random_capacity(seed, model, &mut rng);
    let config = Config {
        max_model_len: 1000,
        max_running: rng.random_range(1..7),
        prefix_caching: rng.random_bool(0.95),
        target_gap: rng.random_bool(0.3).then(|| Duration::from_millis(rng.random_range(1..12))),
    };
    let mut harness = Harness::with_config(capacity.clone(), config);
    if model.sees {
        harness.scheduler.limit_row_bytes(rng.random_range(1..30) * ROW_BYTES);
    }
    let max_len = capacity.max_tokens().min(if capacity.takes_whole_prompts { capacity.max_step_tokens } else { 1000 });
    let mut added = 0u64;
    for _ in 0..200 {
        let recent = RequestId(added - rng.random_range(0..=added.min(5)));
        match rng.random_range(0..15) {
            0..3 => {
                let request = random_request_for(&capacity, &mut rng);
                let len = request.prompt.len() + request.max_tokens.max(request.generated.len());
                let can_run = !request.prompt.is_empty() && len <= max_len;
                let add = if rng.random_bool(0.2) { Harness::add_with_bad_word } else { Harness::add };
                for _ in 0..if rng.random_bool(0.1) { 3 } else { 1 } {
                    assert_eq!(add(&mut harness, request.clone()).is_ok(), can_run);
                    added += 1;
                }
            }
            3 => harness.cancel(RequestId(rng.random_range(0..=added))),
            4 | 5 => harness
                .set_pause(recent, [None, None, Some(Pause::Brief), Some(Pause::Indefinite)][rng.random_range(0..4)]),
            6 => harness.late = Some(recent),
            7 => {
                // No step runs ahead of one with draft tokens.
                let most = if capacity.runs_ahead && rng.random_bool(0.6) { 0 } else { 5 };
                harness.drafts = (0..rng.random_range(0..=most)).map(|_| rng.random_bool(0.7)).collect();
                harness.masks = if rng.random_bool(0.2) { rng.random_range(1..3) } else { usize::MAX };
            }
            8 => {
                for id in 0..=added {
                    let bytes = rng.random_range(1..6 * capacity.stripe_bytes().max(1));
                    harness.import(RequestId(id), if rng.random_bool(0.2) { 0 } else { bytes });
                }
            }
            _ => drop(harness.turn()),
        }
    }
    (0..=added).for_each(|id| harness.set_pause(RequestId(id), None));
    harness.run_to_end();
    harness
}

fn check_outputs(harness: &Harness, seed: u64) {
    for (&id, record) in &harness.records {
        if let Transfer::Export { start } = record.request.transfer {
            harness.check_export(id, start);
        }
        let (output, finish) = record.expected();
        let scored = if record.request.prompt_logprobs.is_some() { &record.request.prompt[1..] } else { &[] };
        if record.finish == Some(Finish::Cancelled) {
            assert!(output.starts_with(&record.output) && scored.starts_with(&record.scored), "seed {seed}");
        } else {
            assert_eq!((&record.output, record.finish), (&output, Some(finish)), "seed {seed}");
            assert_eq!(record.scored, scored, "seed {seed}");
            let inputs = inputs(&record.request, &record.request.prompt);
            let pooled = record.request.pooling.map(|pooling| pool(&inputs[pooling.first..]));
            assert_eq!(record.pooled, pooled, "seed {seed}");
        }
    }
}

/// Returns how often a run has taken each of the paths that are hard to get right.
fn count_paths(harness: &Harness) -> Vec<(&'static str, usize)> {
    let Load { preemptions, drafts, .. } = harness.scheduler.load();
    let records = || harness.records.values();
    let spans = || harness.steps.iter().flat_map(|step| &step.spans);
    let ahead = || spans().filter(|span| span.tokens == [AWAITED]);
    let has_penalties = |span: &&Span| harness.records[&span.request].request.sampling.has_penalties();
    let is_repeated = |step: &Step, span: &Span| {
        let repeats = |next: &Span| next.request == span.request && next.positions().end == span.positions().end;
        span.tokens == [AWAITED] && step.spans.iter().any(repeats)
    };
    let repeated = harness
        .steps
        .windows(2)
        .filter(|pair| !pair[0].is_guided && pair[0].spans.iter().any(|span| is_repeated(&pair[1], span)));
    let imports = || harness.steps.iter().flat_map(|step| &step.imports).map(|import| import.entry);
    let exports = || harness.steps.iter().flat_map(|step| &step.exports).flat_map(|export| export.entries.clone());
    let is_state = |entry: &CacheEntry| matches!(entry, CacheEntry::State(_));
    let mut counts = vec![
        ("prefix hits", records().filter(|record| record.cached_tokens > Some(0)).count()),
        ("cancellations", records().filter(|record| record.finish == Some(Finish::Cancelled)).count()),
        ("preemptions", preemptions as usize),
        ("accepted draft tokens", drafts.accepted as usize),
        ("rejected draft tokens", (drafts.tried - drafts.accepted) as usize),
        ("awaited draft tokens", harness.awaited_drafts),
        ("loans of blocks", harness.loans),
        ("retracted samples", harness.retractions),
        ("imported entries", imports().count()),
        ("exported entries", exports().count()),
        ("rows run ahead", ahead().count()),
        ("rows run ahead with penalties", ahead().filter(has_penalties).count()),
        ("rows run ahead and repeated for a bad word", repeated.count()),
    ];
    if harness.capacity.pools {
        counts.truncate(3);
        counts.push(("pooled vectors", records().filter(|record| record.pooled.is_some()).count()));
    } else if harness.capacity.states > 0 {
        counts.push(("imported states", imports().filter(is_state).count()));
        counts.push(("exported states", exports().filter(is_state).count()));
        let is_in_place = |span: &&Span| span.state.writes.iter().any(|write| Some(write.slot) == span.state.read);
        counts.push(("states overwritten in place", spans().filter(is_in_place).count()));
        counts.push(("snapshots within a span", spans().filter(|span| span.state.writes.len() > 1).count()));
    }
    if let Some(encoder) = harness.capacity.image_encoder {
        let pieces = || harness.steps.iter().flat_map(|step| &step.encodings);
        let begun = pieces().filter(|piece| piece.piece.start == 0).count();
        let finished = pieces().filter(|piece| piece.piece.end == encoder.cost(piece.crop.grid)).count();
        let starts_in_crop = |span: &&Span| span.crops.first().is_some_and(|crop| crop.start < span.start);
        counts.push(("later pieces of crops", pieces().count() - begun));
        counts.push(("crops given up", begun - finished));
        let kind = ["spans that start in a crop", "spans that start in a bidirectional crop"];
        counts.push((kind[usize::from(encoder.is_bidirectional)], spans().filter(starts_in_crop).count()));
    }
    counts
}

/// Runs the models in turn, and checks that each hard path is taken more than `least` times.
fn check_random_runs(models: &[Model], seeds: u64, least: usize) {
    let mut totals = BTreeMap::<_, usize>::new();
    for seed in 0..seeds {
        let harness = random_run(seed, models[seed as usize % models.len()]);
        check_outputs(&harness, seed);
        count_paths(&harness).into_iter().for_each(|(path, count)| *totals.entry(path).or_default() += count);
    }
    println!("{totals:#?}");
    assert!(totals.values().all(|&count| count > least), "the runs must reach the hard cases: {totals:#?}");
}

#[test]
fn every_request_gets_the_output_that_it_would_get_alone() {
    check_random_runs(&[Model::default()], 1500, 500);
}

#[test]
fn every_request_gets_the_output_that_it_would_get_alone_from_a_model_with_states() {
    check_random_runs(&[Model { has_states: true, ..Model::default() }], 1500, 500);
}

#[test]
fn every_position_gets_the_rows_of_its_own_crop() {
    check_random_runs(&[false, true].map(|has_states| Model { has_states, sees: true, pools: false }), 800, 100);
}

#[test]
fn every_text_gets_its_own_vector() {
    let kinds = [(false, false), (false, true), (true, false), (true, true)];
    check_random_runs(&kinds.map(|(has_states, sees)| Model { has_states, sees, pools: true }), 400, 15);
}

#[test]
fn the_same_events_give_the_same_steps() {
    for seed in 0..50 {
        let model = Model { has_states: seed % 2 == 1, sees: seed % 4 > 1, pools: false };
        assert!(random_run(seed, model).steps == random_run(seed, model).steps, "seed {seed}");
    }
}
