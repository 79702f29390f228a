//! The engine, over an executor that the test holds by hand.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use flowrig_engine::{Engine, Failure, Generation, Guide, Stopped};
use flowrig_scheduler::*;

const CONFIG: Config = Config { max_model_len: 10_000, max_running: 2, prefix_caching: true, target_gap: None };

/// Hands each step to the test, and fails when the test has left. Every token is its position modulo ten,
/// or else the first that its mask allows.
struct HeldExecutor {
    steps: SyncSender<Step>,
    in_flight: VecDeque<Step>,
}

fn capacity() -> Capacity {
    Capacity {
        blocks: 5000,
        block_size: 2,
        block_bytes: 1,
        windows: vec![None],
        vocab_size: 10,
        max_step_tokens: 4,
        steps_in_flight: 1,
        ..Capacity::default()
    }
}

fn outcome(step: &Step) -> Outcome {
    let queries = step.spans.iter().flat_map(|span| span.queries.iter().map(|query| (span.request, query)));
    let pick = |(request, &Query { position, ref want, .. })| {
        let id = match want {
            Want::Sample(Draw { mask: Some(mask), .. }) => mask.0[0].trailing_zeros(),
            _ => position as u32 % 10,
        };
        Pick { request, position, token: Ok(Token { id, logprobs: None }) }
    };
    Outcome { picks: queries.map(pick).collect(), ..Outcome::default() }
}

impl Executor for HeldExecutor {
    fn capacity(&self) -> Capacity {
        capacity()
    }

    fn submit(&mut self, step: Step) -> Result<(), ExecutorError> {
        self.in_flight.push_back(step.clone());
        Ok(self.steps.send(step)?)
    }

    fn wait(&mut self, masks: Masks) -> Result<Outcome, ExecutorError> {
        let mut step = self.in_flight.pop_front().unwrap();
        step.constrain(masks);
        Ok(outcome(&step))
    }
}

fn start(buffered_steps: usize) -> (Engine, Receiver<Step>) {
    let (steps, receiver) = sync_channel(buffered_steps);
    (
        Engine::start(Box::new(HeldExecutor { steps, in_flight: VecDeque::new() }), CONFIG, None, || ()).unwrap(),
        receiver,
    )
}

fn request(prompt_len: usize, max_tokens: usize) -> Request {
    Request { prompt: vec![1; prompt_len], max_tokens, ..Request::default() }
}

async fn events(mut generation: Generation) -> Vec<(usize, Event)> {
    let mut events = Vec::new();
    while let Some(report) = generation.next().await.unwrap() {
        events.push((report.index, report.event));
    }
    events
}

#[tokio::test]
async fn a_bare_scheduler_replays_the_steps_and_events_of_a_run() {
    let (engine, steps) = start(1000);
    let requests = vec![request(9, 5), request(3, 0), request(12, 2), request(1, 7)];
    let seen = events(engine.submit(requests.clone(), None).unwrap()).await;

    let mut scheduler = Scheduler::new(CONFIG, capacity());
    (0..).zip(requests).for_each(|(id, request)| scheduler.add(RequestId(id), request).unwrap());
    for step in steps.try_iter() {
        assert_eq!(scheduler.schedule(&StepTimes::default()).as_ref(), Some(&step));
        scheduler.apply(outcome(&step));
    }
    assert_eq!(scheduler.schedule(&StepTimes::default()), None);
    assert_eq!(seen, scheduler.take_events().map(|(id, event)| (id.0 as usize, event)).collect::<Vec<_>>());
}

#[tokio::test]
async fn leaving_ends_the_work_whether_queued_in_prefill_or_in_decode() {
    let (engine, steps) = start(0);
    let generation = engine.submit(vec![request(1, 5000), request(5000, 1), request(1, 5000)], None).unwrap();
    steps.iter().take(3).for_each(drop);
    assert_eq!(engine.status().map(|status| (status.load.running, status.load.waiting)), Ok((2, 1)));
    drop(generation);

    // This runs after the cancellations, and the step that was under way may still precede it.
    let marker = engine.submit(vec![request(1, 1)], None).unwrap();
    assert!(steps.iter().take(2).any(|step| step.spans.iter().all(|span| span.request == RequestId(3))));
    events(marker).await;
    assert_eq!(engine.status().unwrap().load, Load::default());
}

#[tokio::test]
async fn one_refused_request_refuses_its_whole_group() {
    let (engine, steps) = start(1000);
    assert!(matches!(engine.submit(vec![request(2, 1), request(10_000, 1)], None), Err(Refusal::ContextLength { .. })));
    events(engine.submit(vec![request(3, 1)], None).unwrap()).await;
    assert_eq!(steps.try_iter().map(|step| step.token_count()).collect::<Vec<_>>(), [3]);
}

#[tokio::test]
async fn a_failed_executor_ends_running_and_later_requests() {
    let (engine, steps) = start(0);
    drop(steps);
    for _ in 0..2 {
        let mut generation = engine.submit(vec![request(1, 1)], None).unwrap();
        // The first may have been reported as started.
        assert_eq!(generation.next().await.and(generation.next().await), Err(Stopped.into()));
    }
    assert_eq!(tokio::time::timeout(Duration::from_secs(60), engine.stopped()).await, Ok(Stopped));
}

#[tokio::test]
async fn a_reader_that_stalls_has_its_work_paused_and_loses_nothing() {
    let (engine, steps) = start(100_000);
    let stalled = engine.submit(vec![request(1, 4000); 2], None).unwrap();
    // Both places are taken, so this runs only once they are given up.
    events(engine.submit(vec![request(2, 3)], None).unwrap()).await;
    assert!(steps.try_iter().count() < 1100);
    assert_eq!(events(stalled).await.len(), 2 * 4001);
}

#[test]
fn a_step_that_hangs_shows_in_the_status() {
    let (engine, steps) = start(0);
    assert_eq!(engine.status().unwrap().step_time(), Duration::ZERO);
    let _generation = engine.submit(vec![request(1, 9)], None).unwrap();
    steps.recv().unwrap();
    let has_hung = |_| {
        std::thread::sleep(Duration::from_millis(10));
        engine.status().unwrap().step_time() > Duration::from_millis(50)
    };
    assert!((0..6000).any(has_hung));
}

/// Allows only the token after the last, up to 9. It waits for the gate each time.
#[derive(Clone)]
struct Counting {
    next: u32,
    gate: Arc<Mutex<()>>,
}

impl Guide for Counting {
    fn fork(&self) -> Box<dyn Guide> {
        Box::new(self.clone())
    }

    fn advance(&mut self, tokens: &[u32]) -> Result<Mask, String> {
        drop(self.gate.lock());
        self.next = tokens.last().map_or(self.next, |last| last + 1);
        if self.next > 9 { Err("too far".into()) } else { Ok(Mask::allowing(&[self.next])) }
    }
}

#[tokio::test]
#[allow(clippy::await_holding_lock)]
async fn a_late_mask_holds_up_only_its_own_request_and_is_never_skipped() {
    let (engine, _steps) = start(1000);
    let guide = Counting { next: 6, gate: Arc::default() };
    let gate = guide.gate.lock().unwrap();
    let mut guided = engine.submit(vec![request(1, 9)], Some(Arc::new(guide.clone()))).unwrap();
    assert_eq!(events(engine.submit(vec![request(1, 50)], None).unwrap()).await.len(), 51);
    drop(gate);

    guided.next().await.unwrap();
    for id in 6..=9 {
        assert_eq!(guided.next().await.unwrap().unwrap().event, Event::Sampled(Token { id, logprobs: None }, None));
    }
    assert_eq!(guided.next().await, Err(Failure::Guide("too far".into())));
}
