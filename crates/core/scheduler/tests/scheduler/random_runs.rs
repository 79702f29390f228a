//! A two-token vocabulary and a tiny pool force sharing, eviction and preemption.

use std::time::Duration;

use flowrig_scheduler::{AWAITED, Capacity, Claim, Finish, Load, Pause, Request, RequestId, Transfer};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::harness::{Harness, capacity};

fn random_request(rng: &mut StdRng) -> Request {
    let mut tokens = |lengths: std::ops::Range<usize>| -> Vec<u32> {
        (0..rng.random_range(lengths)).map(|_| u32::from(rng.random_bool(0.2))).collect()
    };
    let (prompt, generated) = (tokens(0..16), tokens(0..3));
    let cache_salt = if rng.random_bool(0.2) { "other".into() } else { String::new() };
    let claim = Claim { client: rng.random_range(0..3), priority: rng.random_range(-1..2), sibling: 0 };
    if rng.random_bool(0.15) {
        let transfer = Transfer::Export { start: rng.random_range(0..8) };
        return Request { prompt, cache_salt, claim, transfer, ..Request::default() };
    }
    Request {
        prompt,
        generated: if rng.random_bool(0.2) { generated } else { Vec::new() },
        max_tokens: rng.random_range(0..14),
        stop_tokens: if rng.random_bool(0.2) { vec![1] } else { Vec::new() },
        prompt_logprobs: rng.random_bool(0.2).then_some(0),
        transfer: if rng.random_bool(0.3) { Transfer::Import { min_tokens: 3 } } else { Transfer::None },
        cache_salt,
        claim,
        ..Request::default()
    }
}

/// The last third of the seeds plan their steps ahead.
fn random_run(seed: u64) -> Harness {
    let mut rng = StdRng::seed_from_u64(seed);
    let tables = rng.random_range(1..4);
    let max_step_tokens = [rng.random_range(1..5), rng.random_range(1..24)][rng.random_range(0..2)];
    let pool = Capacity {
        windows: (0..tables).map(|_| rng.random_bool(0.6).then(|| rng.random_range(1..9))).collect(),
        steps_in_flight: rng.random_range(1..5),
        ..capacity(rng.random_range(3 * tables..14 * tables), rng.random_range(1..5), max_step_tokens)
    };
    let pool = if seed >= 1000 { Capacity { steps_in_flight: 1, runs_ahead: true, ..pool } } else { pool };
    let target = rng.random_bool(0.3).then(|| Duration::from_millis(rng.random_range(1..12)));
    let mut harness = Harness::with_target(pool.clone(), rng.random_range(1..7), target);
    let mut added = 0u64;
    for _ in 0..200 {
        let recent = RequestId(added - rng.random_range(0..=added.min(5)));
        match rng.random_range(0..15) {
            0..3 => {
                let request = random_request(&mut rng);
                let len = request.prompt.len() + request.max_tokens.max(request.generated.len());
                let can_run = !request.prompt.is_empty() && len <= pool.max_tokens();
                assert_eq!(harness.add(request).is_ok(), can_run);
                added += 1;
            }
            3 => harness.cancel(RequestId(rng.random_range(0..=added))),
            4 | 5 => harness
                .set_pause(recent, [None, None, Some(Pause::Brief), Some(Pause::Indefinite)][rng.random_range(0..4)]),
            6 => harness.late = Some(recent),
            7 => harness.guesses = (0..rng.random_range(0..6)).map(|_| rng.random_bool(0.7)).collect(),
            8 => (0..=added).for_each(|id| harness.import(RequestId(id), rng.random_range(0..5))),
            _ => drop(harness.turn()),
        }
    }
    (0..=added).for_each(|id| harness.set_pause(RequestId(id), None));
    harness.run_to_end();
    harness
}

#[test]
fn every_request_gets_the_output_that_it_would_get_alone() {
    let (mut preemptions, mut cached_tokens, mut cancelled, mut accepted, mut rejected) = (0, 0, 0, 0, 0);
    let (mut imported, mut exported, mut awaited) = (0, 0, 0);
    for seed in 0..1500 {
        let harness = random_run(seed);
        awaited += harness.steps.iter().flat_map(|step| &step.spans).filter(|span| span.tokens == [AWAITED]).count();
        imported += harness.steps.iter().map(|step| step.imports.len()).sum::<usize>();
        let Load { preemptions: more, guesses, .. } = harness.scheduler.load();
        preemptions += more;
        (accepted, rejected) = (accepted + guesses.accepted, rejected + guesses.tried - guesses.accepted);
        for (&id, record) in &harness.records {
            if let Transfer::Export { start } = record.request.transfer {
                let size = harness.capacity.block_size;
                let rows = start / size..(record.request.prompt.len() - 1) / size;
                let blocks = Vec::from_iter(rows.flat_map(|row| harness.row(id, row)));
                let is_cut = record.finish == Some(Finish::Cancelled) && blocks.starts_with(&record.exported);
                assert!(is_cut || record.exported == blocks, "seed {seed}");
                exported += record.exported.len();
            }
            let (output, finish) = record.expected();
            let scored = if record.request.prompt_logprobs.is_some() { &record.request.prompt[1..] } else { &[] };
            cached_tokens += record.cached_tokens.unwrap_or(0);
            if record.finish == Some(Finish::Cancelled) {
                cancelled += 1;
                assert!(output.starts_with(&record.output) && scored.starts_with(&record.scored), "seed {seed}");
            } else {
                assert_eq!((&record.output, record.finish), (&output, Some(finish)), "seed {seed}");
                assert_eq!(record.scored, scored, "seed {seed}");
            }
        }
    }
    assert!(preemptions > 100 && cached_tokens > 1000 && cancelled > 100, "the runs must reach the hard cases");
    assert!(accepted > 1000 && rejected > 1000 && imported > 1000 && exported > 1000, "{imported}, {exported}");
    assert!(awaited > 1000, "{awaited}");
}

#[test]
fn the_same_events_give_the_same_steps() {
    for seed in 0..50 {
        assert!(random_run(seed).steps == random_run(seed).steps, "seed {seed}");
    }
}
