//! The engine, over an executor that the test holds by hand.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use flowrig_engine::{Engine, Generation, Stopped};
use flowrig_scheduler::*;

const CONFIG: Config = Config { max_model_len: 10_000, max_running: 2 };

/// Hands each step to the test, and fails when the test has left. Every token is its position modulo ten.
struct Shown {
    steps: SyncSender<Step>,
    in_flight: VecDeque<Step>,
}

fn capacity() -> Capacity {
    Capacity { blocks: 5000, block_size: 2, vocab_size: 10, max_step_tokens: 4, steps_in_flight: 1 }
}

fn outcome(step: &Step) -> Outcome {
    let queries = step.spans.iter().flat_map(|span| span.queries.iter().map(|query| (span.request, query.position)));
    let pick =
        |(request, position)| Pick { request, position, token: Ok(Token { id: position as u32 % 10, logprobs: None }) };
    Outcome { picks: queries.map(pick).collect() }
}

impl Executor for Shown {
    fn capacity(&self) -> Capacity {
        capacity()
    }

    fn submit(&mut self, step: Step) -> Result<(), ExecutorError> {
        self.in_flight.push_back(step.clone());
        Ok(self.steps.send(step)?)
    }

    fn wait(&mut self) -> Result<Outcome, ExecutorError> {
        Ok(outcome(&self.in_flight.pop_front().unwrap()))
    }
}

fn start(buffered_steps: usize) -> (Engine, Receiver<Step>) {
    let (steps, receiver) = sync_channel(buffered_steps);
    (Engine::start(Shown { steps, in_flight: VecDeque::new() }, CONFIG).unwrap(), receiver)
}

fn request(prompt_len: usize, max_tokens: usize) -> Request {
    Request { prompt: vec![1; prompt_len], max_tokens, ..Request::default() }
}

async fn events(mut generation: Generation) -> Vec<(usize, Event)> {
    let mut events = Vec::new();
    while let Some(event) = generation.next().await.unwrap() {
        events.push(event);
    }
    events
}

#[tokio::test]
async fn a_bare_scheduler_replays_the_steps_and_events_of_a_run() {
    let (engine, steps) = start(1000);
    let requests = vec![request(9, 5), request(3, 0), request(12, 2), request(1, 7)];
    let seen = events(engine.submit(requests.clone()).unwrap()).await;

    let mut scheduler = Scheduler::new(CONFIG, capacity());
    (0..).zip(requests).for_each(|(id, request)| scheduler.add(RequestId(id), request).unwrap());
    for step in steps.try_iter() {
        assert_eq!(scheduler.schedule().as_ref(), Some(&step));
        scheduler.apply(outcome(&step));
    }
    assert_eq!(scheduler.schedule(), None);
    assert_eq!(seen, scheduler.take_events().map(|(id, event)| (id.0 as usize, event)).collect::<Vec<_>>());
}

#[tokio::test]
async fn leaving_ends_the_work_whether_queued_in_prefill_or_in_decode() {
    let (engine, steps) = start(0);
    let generation = engine.submit(vec![request(1, 5000), request(5000, 1), request(1, 5000)]).unwrap();
    steps.iter().take(3).for_each(drop);
    assert_eq!(engine.load().map(|load| (load.running, load.waiting)), Ok((2, 1)));
    drop(generation);

    // This runs after the cancellations, and the step that was under way may still precede it.
    let marker = engine.submit(vec![request(1, 1)]).unwrap();
    assert!(steps.iter().take(2).any(|step| step.spans.iter().all(|span| span.request == RequestId(3))));
    events(marker).await;
    assert_eq!(engine.load(), Ok(Load::default()));
}

#[tokio::test]
async fn one_refused_request_refuses_its_whole_group() {
    let (engine, steps) = start(1000);
    assert!(matches!(engine.submit(vec![request(2, 1), request(10_000, 1)]), Err(Refusal::ContextLength { .. })));
    events(engine.submit(vec![request(3, 1)]).unwrap()).await;
    assert_eq!(steps.try_iter().map(|step| step.token_count()).collect::<Vec<_>>(), [3]);
}

#[tokio::test]
async fn a_failed_executor_ends_running_and_later_requests() {
    let (engine, steps) = start(0);
    drop(steps);
    for _ in 0..2 {
        assert_eq!(engine.submit(vec![request(1, 1)]).unwrap().next().await, Err(Stopped));
    }
    assert_eq!(tokio::time::timeout(Duration::from_secs(60), engine.stopped()).await, Ok(Stopped));
}
