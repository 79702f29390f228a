//! Drives a scheduler as the engine does, over the fake executor, and audits it after every call.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use flowrig_scheduler::*;

use crate::executor::*;
use crate::image_encoder::inputs;

const BAD_WORD: [u32; 3] = [1, 0, 1];

/// A request and all that has been reported for it.
#[derive(Debug, Default)]
pub struct Record {
    pub request: Request,
    has_bad_word: bool,
    pub cached_tokens: Option<usize>,
    pub scored: Vec<u32>,
    pub output: Vec<u32>,
    pub pooled: Option<Vec<f32>>,
    pub finish: Option<Finish>,
    /// What has not been sent yet of the import that the request has asked for.
    unsent: Option<Bytes>,
    pub exported: Vec<u8>,
}

impl Record {
    pub fn context(&self) -> Vec<u32> {
        [&self.request.prompt[..], &self.request.generated, &self.output].concat()
    }

    fn truth(&self, span: &Span) -> Truth<'_> {
        let mut tokens = [&self.context(), span.draft_tokens().unwrap_or_default()].concat();
        // A request that was cancelled is not told the token that its last row awaited.
        if self.finish == Some(Finish::Cancelled) && tokens.len() < span.positions().end {
            tokens.extend(span.tokens.last());
        }
        Truth { request: &self.request, inputs: inputs(&self.request, &tokens), tokens }
    }

    /// Returns the token that follows `context` for this request.
    pub fn next_token(&self, context: &[u32]) -> u32 {
        let token = next_token(context);
        let output = [&context[self.request.prompt.len()..], &[token]].concat();
        token ^ u32::from(self.has_bad_word && output.ends_with(&BAD_WORD))
    }

    /// Returns the output and the finish that this request would have on a machine of its own.
    pub fn expected(&self) -> (Vec<u32>, Finish) {
        let Request { prompt, generated, max_tokens, stop_tokens, .. } = &self.request;
        let mut context = [&prompt[..], generated].concat();
        let mut finish = Finish::Length;
        while context.len() < prompt.len() + max_tokens && finish == Finish::Length {
            context.push(self.next_token(&context));
            if stop_tokens.contains(&context[context.len() - 1]) {
                finish = Finish::StopToken;
            }
        }
        (context.split_off(prompt.len() + generated.len()), finish)
    }
}

pub struct Harness {
    pub scheduler: Scheduler,
    pub records: HashMap<RequestId, Record>,
    /// Every step that has been planned, as it was submitted.
    pub steps: Vec<Step>,
    pub capacity: Capacity,
    config: Config,
    pub executor: FakeExecutor,
    pub in_flight: VecDeque<Step>,
    /// The values of the awaited draft tokens of the step in flight.
    revealed: Vec<(RequestId, Vec<u32>)>,
    pub awaited_drafts: usize,
    pub loans: usize,
    next_id: u64,
    times: StepTimes,
    /// This request's next sample is retracted, as if its mask were late.
    pub late: Option<RequestId>,
    pub retractions: usize,
    /// Each sampling span gets a draft token for each entry, which says whether that token is right.
    pub drafts: Vec<bool>,
    /// Each sampling span of a guided step gets this many masks, and so loses any further samples.
    pub masks: usize,
}

pub fn capacity(blocks: usize, block_size: usize, max_step_tokens: usize) -> Capacity {
    Capacity {
        blocks,
        block_size,
        block_bytes: BLOCK_BYTES,
        windows: vec![None],
        vocab_size: 2,
        max_step_tokens,
        steps_in_flight: 1,
        ..Capacity::default()
    }
}

pub fn with_states(states: usize, capacity: Capacity) -> Capacity {
    Capacity { states, state_bytes: STATE_BYTES, ..capacity }
}

impl Harness {
    pub fn new(capacity: Capacity, max_running: usize) -> Self {
        Self::with_target(capacity, max_running, None)
    }

    pub fn with_target(capacity: Capacity, max_running: usize, target_gap: Option<Duration>) -> Self {
        Self::with_config(capacity, Config { max_model_len: 1000, max_running, prefix_caching: true, target_gap })
    }

    pub fn with_config(capacity: Capacity, config: Config) -> Self {
        Self {
            scheduler: Scheduler::new(config, capacity.clone()),
            records: HashMap::new(),
            steps: Vec::new(),
            executor: FakeExecutor::new(capacity.clone()),
            capacity,
            config,
            in_flight: VecDeque::new(),
            revealed: Vec::new(),
            awaited_drafts: 0,
            loans: 0,
            next_id: 0,
            times: StepTimes::default(),
            late: None,
            retractions: 0,
            drafts: Vec::new(),
            masks: usize::MAX,
        }
    }

    pub fn add(&mut self, request: Request) -> Result<RequestId, Refusal> {
        self.next_id += 1;
        let id = RequestId(self.next_id);
        self.scheduler.add(id, request.clone())?;
        self.records.insert(id, Record { request, ..Record::default() });
        self.check();
        Ok(id)
    }

    pub fn add_with_bad_word(&mut self, request: Request) -> Result<RequestId, Refusal> {
        let id = self.add(Request { banned_runs: Arc::new(BannedRuns::from_iter([BAD_WORD.into()])), ..request })?;
        self.records.get_mut(&id).unwrap().has_bad_word = true;
        Ok(id)
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.scheduler.cancel(id);
        self.check();
    }

    pub fn set_pause(&mut self, id: RequestId, pause: Option<Pause>) {
        self.scheduler.set_pause(id, pause);
        self.check();
    }

    /// Returns the blocks and the bytes of the state that a transfer of a request's tokens from `start` on consists of.
    fn transfer(&self, id: RequestId, start: usize) -> (Vec<Block>, Vec<u8>) {
        let Capacity { block_size, ref windows, states, .. } = self.capacity;
        let record = &self.records[&id];
        let context = inputs(&record.request, &record.context());
        let salt = &record.request.cache_salt;
        let indices = start / block_size..(context.len() - 1) / block_size;
        let kv = |table, position| Some(Kv { context: context[..=position].into(), salt: salt.clone(), table });
        let block = |table, positions: Range<usize>| positions.map(|position| kv(table, position)).collect();
        let stripe =
            |index| (0..windows.len()).map(move |table| block(table, index * block_size..(index + 1) * block_size));
        let state = state_to_bytes(state_after(salt, &context[..indices.end * block_size]));
        (indices.clone().flat_map(stripe).collect(), if states > 0 && !indices.is_empty() { state } else { Vec::new() })
    }

    /// Checks that a request has exported its prompt from `start` on, or a beginning of that if it was cancelled.
    pub fn check_export(&self, id: RequestId, start: usize) {
        let (blocks, state) = self.transfer(id, start);
        let Record { exported, finish, .. } = &self.records[&id];
        let (indices, exported_state) = exported.split_at(exported.len().min(blocks.len() * BLOCK_BYTES));
        let moved = |&index| self.executor.moved[usize::from_le_bytes(index)].clone();
        let exported_blocks = Vec::from_iter(indices.as_chunks().0.iter().map(moved));
        let is_cut = *finish == Some(Finish::Cancelled) && blocks.starts_with(&exported_blocks);
        assert!(is_cut || exported_blocks == blocks && exported_state == state);
    }

    /// Sends at most `bytes` more of an import that a request has asked for, as another worker would. Zero gives up.
    pub fn import(&mut self, id: RequestId, bytes: usize) {
        let Some(record) = self.records.get_mut(&id) else { return };
        let Some(mut unsent) = record.unsent.take() else { return };
        self.scheduler.import(id, (bytes > 0).then(|| unsent.split_to(bytes.min(unsent.len()))));
        record.unsent = (bytes > 0).then_some(unsent);
        self.check();
    }

    /// Submits steps while there is room, then completes one. Returns false if there was nothing to do.
    pub fn turn(&mut self) -> bool {
        while let Some(mut step) = self.plan_step() {
            step.is_guided = !self.capacity.runs_ahead || step.sampling_requests().any(|id| self.late == Some(id));
            if !self.capacity.runs_ahead || self.in_flight.is_empty() {
                self.revealed = self.add_drafts(&mut step);
            }
            assert!(step.token_count() + step.work().encoded <= self.capacity.max_step_tokens);
            self.steps.push(step.clone());
            self.in_flight.push_back(step);
        }
        let Some(mut step) = self.in_flight.pop_front() else { return false };
        let truths = Vec::from_iter(step.spans.iter().map(|span| self.records[&span.request].truth(span)));
        let mut outcome = self.executor.run(&step, &truths);
        outcome.drafts = std::mem::take(&mut self.revealed);
        if step.is_guided && self.masks < usize::MAX {
            let masks = vec![Mask::allowing(&[0, 1]); self.masks];
            step.constrain(step.sampling_requests().map(|id| (id, masks.clone())).collect());
            let queries =
                step.spans.iter().flat_map(|span| span.queries.iter().map(|query| (span.request, query.position)));
            let queries = Vec::from_iter(queries);
            outcome.picks.retain(|pick| queries.contains(&(pick.request, pick.position)));
        }
        if self.config.target_gap.is_some() {
            self.times.observe(step.work(), time_of(step.work()));
        }
        let may_retract = |id: RequestId| self.capacity.states == 0 || self.records[&id].request.may_retract;
        let is_late = |late| step.is_guided && step.sampling_requests().any(|id| id == late && may_retract(id));
        if let Some(id) = self.late.take_if(|late| is_late(*late)) {
            self.scheduler.retract(id, &mut outcome);
            self.retractions += 1;
        }
        self.fill_in_awaited_tokens(&outcome);
        self.scheduler.apply(outcome);
        self.check();
        true
    }

    fn plan_step(&mut self) -> Option<Step> {
        let step = match self.in_flight.len() {
            steps if steps < self.capacity.steps_in_flight => self.scheduler.schedule(&self.times),
            1 if self.capacity.runs_ahead && self.in_flight[0].lets_next_run_ahead() => {
                self.scheduler.schedule_ahead(&self.times)
            }
            _ => None,
        };
        self.check();
        step
    }

    /// Runs until all requests have ended. Imports that are still open are given up.
    pub fn run_to_end(&mut self) {
        let is_idle = |_| {
            let has_run = self.turn();
            let importing = self.records.iter().filter(|(_, record)| record.unsent.is_some()).map(|(&id, _)| id).min();
            importing.inspect(|&id| self.import(id, 0)).is_none() && !has_run
        };
        assert!((0..10_000).any(is_idle), "no progress");
        assert!(self.records.values().all(|record| record.finish.is_some()));
        let Load { held_blocks, held_states, .. } = self.scheduler.load();
        assert_eq!(held_blocks + held_states, 0);
    }

    /// Runs one request to its end, and returns its record.
    pub fn complete(&mut self, request: Request) -> &Record {
        let id = self.add(request).unwrap();
        self.run_to_end();
        &self.records[&id]
    }

    pub fn tokens_computed(&self) -> usize {
        self.steps.iter().map(Step::token_count).sum()
    }

    pub fn check(&mut self) {
        self.scheduler.audit().unwrap();
        let Load { running, held_states, .. } = self.scheduler.load();
        assert!((self.capacity.pools || running <= self.config.max_running) && held_states <= 2 * running);
        for (id, event) in Vec::from_iter(self.scheduler.take_events()) {
            let record = self.records.get_mut(&id).unwrap();
            assert_eq!(record.finish, None, "nothing follows the end");
            record.finish = event.finish();
            match event {
                Event::Pooled(vector) => record.pooled = Some(vector),
                Event::Started { cached_tokens } => assert!(record.cached_tokens.replace(cached_tokens).is_none()),
                Event::Importing { start } => {
                    let (blocks, state) = self.transfer(id, start);
                    let bytes = blocks.into_iter().flat_map(|block| self.executor.block_to_bytes(block)).chain(state);
                    self.records.get_mut(&id).unwrap().unsent = Some(bytes.collect());
                }
                Event::Exported(bytes) => record.exported.extend(bytes),
                Event::Scored(token) => record.scored.push(token.id),
                Event::Sampled(token, _) => record.output.push(token.id),
                Event::Finished(_) => {}
            }
        }
    }
}
