//! Checks when a learned drafter is fed and asked, on a machine whose steps take a known time.

use std::time::Duration;

use flowrig_scheduler::*;
use flowrig_speculation::{Drafter, DraftsAllowed, Planning, Speculator};

const BLOCK_SIZE: usize = 16;

/// The model always samples zero. Its drafter is sure and right, but for every fourth position.
struct Machine(Vec<Pick>);

impl Executor for Machine {
    fn capacity(&self) -> Capacity {
        Capacity {
            blocks: 4000,
            block_size: BLOCK_SIZE,
            windows: vec![None],
            vocab_size: 2,
            max_step_tokens: 512,
            steps_in_flight: 1,
            ..Capacity::default()
        }
    }

    fn submit(&mut self, step: Step) -> Result<(), ExecutorError> {
        for Span { request, queries, .. } in step.spans {
            let token = || Ok(Token { id: 0, logprobs: None });
            self.0.extend(queries.iter().map(|query| Pick { request, position: query.position, token: token() }));
        }
        Ok(())
    }

    fn wait(&mut self, _: Masks) -> Result<Outcome, ExecutorError> {
        Ok(Outcome { picks: std::mem::take(&mut self.0), ..Outcome::default() })
    }

    fn draft(&mut self, round: &DraftRound) -> Result<Vec<Option<Draft>>, ExecutorError> {
        let draft = |row: &DraftRow| match row.position % 4 {
            0 => Draft { id: 1, probability: Some(0.05) },
            _ => Draft { id: 0, probability: Some(0.95) },
        };
        Ok(round.rows.iter().map(draft).map(Some).collect())
    }
}

/// Reading the weights takes as long as ten rows. A step takes hours, so that the drafter's real time does not count.
fn time_of(work: Work) -> Duration {
    Duration::from_secs(3600 * (10 + work.rows as u64))
}

/// Runs a request for each of `max_tokens`, and returns the steps.
fn run(max_tokens: impl Iterator<Item = usize>, mut times: StepTimes) -> Vec<Step> {
    let mut machine = Machine(Vec::new());
    let config = Config { max_model_len: 2000, max_running: 200, prefix_caching: false, target_gap: None };
    let mut scheduler = Scheduler::new(config, machine.capacity());
    for (id, max_tokens) in (0..).zip(max_tokens) {
        scheduler.add(RequestId(id), Request { prompt: vec![1; 20], max_tokens, ..Request::default() }).unwrap();
    }
    let mut speculator = Speculator::new(Drafter::learned(), 8);
    let mut steps = Vec::new();
    while let Some(mut step) = scheduler.schedule(&times) {
        let planning = Planning { scheduler: &mut scheduler, executor: &mut machine, times: &times, step_target: None };
        speculator.extend(&mut step, planning, |_| DraftsAllowed::Any).unwrap();
        times.observe(step.work(), time_of(step.work()));
        machine.submit(step.clone()).unwrap();
        scheduler.apply(machine.wait(Masks::new()).unwrap());
        steps.push(step);
    }
    steps
}

#[test]
fn the_drafter_rests_under_load_and_then_drafts_up_to_its_first_unlikely_token() {
    let steps = run([900].into_iter().chain([80; 199]), StepTimes::default());
    let is_busy = |step: &&Step| step.spans.len() == 200;
    assert!(steps.iter().filter(is_busy).count() > 60 && steps.iter().filter(is_busy).all(Step::lets_next_run_ahead));
    assert_eq!(steps[0].spans[0].drafter_inputs.len(), BLOCK_SIZE, "only a text's first block is fed under load");
    for step in &steps[steps.len() - 50..steps.len() - 1] {
        assert_eq!(step.spans[0].draft_tokens(), Some(&[0; 3][..]));
    }
}

#[test]
fn a_lone_stream_drafts_although_its_first_steps_made_rows_look_too_dear() {
    let mut times = StepTimes::default();
    for (rows, slowness) in [(1, 1), (2, 4), (3, 8)] {
        let work = Work::of_span(20..20 + rows, rows);
        times.observe(work, slowness * time_of(work));
    }
    let steps = run([400].into_iter(), times);
    assert!(steps.len() < 200, "{} steps", steps.len());
}
