//! What a step costs the host on a GPU, and what happens if the GPU goes away.

use std::sync::atomic::Ordering::Relaxed;

use flowrig_scheduler::{Masks, Request, StepTimes};

use super::run::{ALONE, Arithmetic, Hardware, Run, Schedule};

const STREAMS: usize = 3;

/// Its steps have more kernels than an idle GPU gets at once.
fn streams(hardware: &Hardware) -> Run {
    let arithmetic = Arithmetic { model: "families/transformers-5/gemma3_text", hardware, weights: None, cache: None };
    let mut run = Run::new(arithmetic, Schedule { max_running: STREAMS, ..ALONE });
    (0..STREAMS).for_each(|len| run.add(Request { prompt: vec![5; 1 + len], max_tokens: 40, ..Request::default() }));
    run
}

#[test]
fn a_steady_step_is_one_submission_that_makes_nothing_and_returns_only_tokens() {
    let Some(hardware) = Hardware::gpus().into_iter().next() else { return };
    let mut seen = Vec::new();
    streams(&hardware).run_ahead(|Run { counts, .. }| {
        seen.push([&counts.submissions, &counts.objects, &counts.bytes_read].map(|count| count.load(Relaxed)));
    });
    for pair in seen[2..38].windows(2) {
        assert_eq!([0, 1, 2].map(|index| pair[1][index] - pair[0][index]), [1, 0, 4 * STREAMS]);
    }
}

#[test]
fn a_lost_device_is_an_error_that_says_so() {
    let Some(hardware) = Hardware::gpus().into_iter().next() else { return };
    let mut run = streams(&hardware);
    run.step();
    run.plug.take().unwrap()();
    let step = run.scheduler.schedule(&StepTimes::default()).unwrap();
    let error = run.decoder.submit(step).and_then(|()| run.decoder.wait(Masks::new())).unwrap_err().to_string();
    assert!(error.starts_with("the GPU has failed") && error.contains("lost"), "{error}");
}
