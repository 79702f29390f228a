//! The latency target, on the fake machine.

use std::time::Duration;

use flowrig_scheduler::{Claim, Request, Step, StepTimes, Work};

use crate::executor::time_of;
use crate::harness::{Harness, capacity};

const TARGET: Duration = Duration::from_millis(24);

fn request(salt: usize, prompt_len: usize, max_tokens: usize, priority: i64) -> Request {
    let claim = Claim { priority, ..Claim::default() };
    Request { prompt: vec![0; prompt_len], max_tokens, cache_salt: salt.to_string(), claim, ..Request::default() }
}

/// Returns the steps of one streaming request, from its second token on, while other requests arrive.
fn steps_of_a_stream(target: Option<Duration>, others: impl Iterator<Item = Request>) -> Vec<Step> {
    let mut harness = Harness::with_target(capacity(500, 16, 256), 8, target);
    let stream = harness.add(request(0, 5, 40, 0)).unwrap();
    assert!(harness.turn());
    others.for_each(|request| drop(harness.add(request)));
    while harness.records[&stream].finish.is_none() {
        assert!(harness.turn());
    }
    assert_eq!(harness.records[&stream].output, harness.records[&stream].expected().0);
    assert_eq!(harness.steps.len(), 40, "the stream is in every step");
    harness.steps.split_off(1)
}

fn longest(steps: &[Step]) -> Duration {
    steps.iter().map(|step| time_of(step.work())).max().unwrap()
}

#[test]
fn prompts_and_a_backlog_fill_a_streams_steps_up_to_the_target() {
    for priority in [-1, 0, 1] {
        let others = || (1..20).map(|salt| request(salt, 150, 2, priority));
        // More urgent requests would take the stream's place.
        let others = || others().take(if priority < 0 { 7 } else { 19 });
        let steps = steps_of_a_stream(Some(TARGET), others());
        assert!(longest(&steps[5..]) <= TARGET.mul_f64(1.1), "{:?}", longest(&steps[5..]));
        assert!(steps[5..15].iter().all(|step| time_of(step.work()) > TARGET.mul_f64(0.8)));
    }
    assert!(longest(&steps_of_a_stream(None, [request(1, 250, 1, 0)].into_iter())) > 4 * TARGET);
}

#[test]
fn a_target_that_cannot_be_met_still_lets_prompts_in() {
    let steps = steps_of_a_stream(Some(Duration::from_millis(1)), [request(1, 100, 1, 0)].into_iter());
    assert_eq!(steps.iter().map(Step::token_count).sum::<usize>(), 39 + 100);
}

#[test]
fn streams_that_fill_the_target_hold_back_a_backlog_but_no_interactive_prompt() {
    let mut harness = Harness::with_target(capacity(500, 16, 256), 64, Some(Duration::from_millis(10)));
    (0..40).for_each(|salt| drop(harness.add(request(salt, 1, 100, 0))));
    (0..5).for_each(|_| assert!(harness.turn()));
    let [backlog, prompt] = [1, 0].map(|priority| harness.add(request(40, 30, 1, priority)).unwrap());
    (0..6).for_each(|_| assert!(harness.turn()));
    assert_eq!([backlog, prompt].map(|id| harness.records[&id].output.len()), [0, 1]);
}

#[test]
fn a_backlog_alone_is_not_slowed() {
    let mut harness = Harness::with_target(capacity(500, 16, 256), 8, Some(TARGET));
    harness.add(request(0, 300, 1, 1)).unwrap();
    harness.run_to_end();
    assert_eq!(harness.steps[0].token_count(), 256);
}

#[test]
fn the_model_of_step_times_predicts_new_shapes_and_follows_a_machine_that_slows() {
    let mut times = StepTimes::default();
    let step = |streams: usize, prompt: usize| {
        (0..streams).map(|stream| Work::of_decode(100 + 150 * stream)).sum::<Work>() + Work::of_span(0..prompt, 0)
    };
    for slowness in [1, 2] {
        for index in 0..600 {
            let work = step(1 + index % 13, [0, 0, 0, 10, 60, 0, 400][index % 7]);
            times.observe(work, time_of(work) * slowness);
        }
        for work in [step(1, 0), step(5, 30), step(20, 0), step(3, 200)] {
            let ratio = times.seconds(work) / (time_of(work) * slowness).as_secs_f64();
            assert!((0.85..1.15).contains(&ratio), "{ratio} for {work:?}");
        }
    }
}
