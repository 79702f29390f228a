use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use flowrig_scheduler::*;

/// The fake model: a function of the whole context, so that one wrong entry in the cache shows in the output.
pub fn next_token(context: &[u32]) -> u32 {
    let mixed =
        context.iter().fold(7u64, |state, &token| (state ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    (mixed >> 63) as u32
}

/// The fake machine: reading the weights takes 8 ms, behind which the first rows hide.
pub fn time_of(Work { rows, logit_rows, reads, pairs }: Work) -> Duration {
    Duration::from_micros(((400 * rows).max(8000) + 50 * logit_rows + reads + pairs / 5) as u64)
}

#[derive(Debug, Default)]
pub struct Record {
    pub request: Request,
    pub cached_tokens: Option<usize>,
    pub scored: Vec<u32>,
    pub output: Vec<u32>,
    pub finish: Option<Finish>,
    /// The block that its import needs next.
    pub next_row: Option<usize>,
    pub exported: Vec<Vec<Option<Entry>>>,
}

impl Record {
    fn context(&self) -> Vec<u32> {
        [&self.request.prompt[..], &self.request.generated, &self.output].concat()
    }

    fn seen_by(&self, span: &Span) -> Vec<u32> {
        let mut seen = [&self.context(), span.guesses().unwrap_or_default()].concat();
        // A request that was cancelled is not told the token that its last row awaited.
        if self.finish == Some(Finish::Cancelled) && seen.len() < span.positions().end {
            seen.extend(span.tokens.last());
        }
        seen
    }

    /// The output and the finish of this request on a machine of its own.
    pub fn expected(&self) -> (Vec<u32>, Finish) {
        let Request { prompt, generated, max_tokens, stop_tokens, .. } = &self.request;
        let (mut context, mut finish) = ([&prompt[..], generated].concat(), Finish::Length);
        while context.len() < prompt.len() + max_tokens && finish == Finish::Length {
            context.push(next_token(&context));
            if stop_tokens.contains(&context[context.len() - 1]) {
                finish = Finish::StopToken;
            }
        }
        (context.split_off(prompt.len() + generated.len()), finish)
    }
}

/// All that real keys and values depend on.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    context: Vec<u32>,
    salt: String,
    table: usize,
}

/// Drives a scheduler, and checks the invariants after every call.
pub struct Harness {
    pub scheduler: Scheduler,
    pub records: HashMap<RequestId, Record>,
    pub steps: Vec<Step>,
    pub capacity: Capacity,
    config: Config,
    cache: Vec<Option<Entry>>,
    /// The blocks outside the cache. As bytes, each is its index.
    moved: Vec<Vec<Option<Entry>>>,
    in_flight: VecDeque<Step>,
    next_id: u64,
    /// Its next draw is taken back, as if its mask were late.
    pub late: Option<RequestId>,
    /// For each of the next draws' guesses, whether it is right.
    pub guesses: Vec<bool>,
    pub times: StepTimes,
    has_target: bool,
}

pub fn capacity(blocks: usize, block_size: usize, max_step_tokens: usize) -> Capacity {
    let block_bytes = size_of::<usize>();
    Capacity {
        blocks,
        block_size,
        block_bytes,
        windows: vec![None],
        vocab_size: 2,
        max_step_tokens,
        steps_in_flight: 1,
        runs_ahead: false,
    }
}

impl Harness {
    pub fn new(capacity: Capacity, max_running: usize) -> Self {
        Self::with_target(capacity, max_running, None)
    }

    pub fn with_target(capacity: Capacity, max_running: usize, target_gap: Option<Duration>) -> Self {
        let config = Config { max_model_len: 1000, max_running, prefix_caching: true, target_gap };
        let (records, steps, in_flight, guesses, times) = Default::default();
        let cache = vec![None; capacity.blocks * capacity.block_size];
        Self {
            scheduler: Scheduler::new(config, capacity.clone()),
            records,
            steps,
            capacity,
            config,
            cache,
            moved: Vec::new(),
            in_flight,
            next_id: 0,
            late: None,
            guesses,
            times,
            has_target: target_gap.is_some(),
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

    pub fn cancel(&mut self, id: RequestId) {
        self.scheduler.cancel(id);
        self.check();
    }

    pub fn set_pause(&mut self, id: RequestId, pause: Option<Pause>) {
        self.scheduler.set_pause(id, pause);
        self.check();
    }

    /// What a sequence has in one block of each table.
    pub fn row(&self, id: RequestId, row: usize) -> Vec<Vec<Option<Entry>>> {
        let (record, size) = (&self.records[&id], self.capacity.block_size);
        let entry = |table, end| {
            Some(Entry { context: record.context()[..=end].into(), salt: record.request.cache_salt.clone(), table })
        };
        let block = |table| (row * size..(row + 1) * size).map(|position| entry(table, position)).collect();
        (0..self.capacity.windows.len()).map(block).collect()
    }

    /// Sends at most `rows` more rows to a request that has asked for them, as another worker would. Zero gives up.
    pub fn import(&mut self, id: RequestId, rows: usize) {
        let Some((record, first)) = self.records.get(&id).and_then(|record| Some((record, record.next_row?))) else {
            return;
        };
        let end = (first + rows).min((record.context().len() - record.output.len() - 1) / self.capacity.block_size);
        let blocks = Vec::from_iter((first..end).flat_map(|row| self.row(id, row)));
        let bytes = self.move_out(blocks);
        self.records.get_mut(&id).unwrap().next_row = (rows > 0).then_some(end);
        self.scheduler.import(id, (rows > 0).then_some(bytes));
        self.check();
    }

    fn move_out(&mut self, blocks: Vec<Vec<Option<Entry>>>) -> Bytes {
        let first = self.moved.len();
        self.moved.extend(blocks);
        (first..self.moved.len()).flat_map(usize::to_le_bytes).collect()
    }

    /// Submits steps while there is room, then completes one. Returns false if there was nothing to do.
    pub fn turn(&mut self) -> bool {
        loop {
            let step = match self.in_flight.back() {
                _ if self.in_flight.len() < self.capacity.steps_in_flight => self.scheduler.schedule(&self.times),
                Some(last) if self.capacity.runs_ahead && self.in_flight.len() == 1 && !last.is_guided => {
                    self.scheduler.schedule_ahead(&self.times)
                }
                _ => None,
            };
            self.check();
            let Some(mut step) = step else { break };
            step.is_guided = !self.capacity.runs_ahead || step.drawing().any(|id| self.late == Some(id));
            if !self.capacity.runs_ahead {
                self.add_guesses(&mut step);
            }
            assert!(step.token_count() <= self.capacity.max_step_tokens);
            self.steps.push(step.clone());
            self.in_flight.push_back(step);
        }
        let Some(step) = self.in_flight.pop_front() else { return false };
        let mut outcome = self.execute(&step);
        if self.has_target {
            self.times.observe(step.work(), time_of(step.work()));
        }
        if let Some(id) = self.late.take_if(|late| step.is_guided && step.drawing().any(|id| id == *late)) {
            self.scheduler.retract(id, &mut outcome);
        }
        for span in self.in_flight.iter_mut().flat_map(|step| &mut step.spans) {
            if let Some(awaited) = span.tokens.last_mut().filter(|token| **token == AWAITED) {
                let drawn = outcome.picks.iter().rfind(|pick| pick.request == span.request).unwrap();
                *awaited = drawn.token.as_ref().unwrap().id;
            }
        }
        self.scheduler.apply(outcome);
        self.check();
        true
    }

    fn add_guesses(&mut self, step: &mut Step) {
        let mut room = self.capacity.max_step_tokens - step.token_count();
        for span in step.spans.iter_mut().filter(|span| span.guesses().is_some()) {
            let mut tokens = self.records[&span.request].context();
            for &is_right in self.guesses.iter().take(room) {
                tokens.push(next_token(&tokens) ^ u32::from(!is_right));
            }
            if let Some(rows) = self.scheduler.guess(span.request, &tokens[span.positions().end..]) {
                room -= rows.tokens.len();
                span.append(rows);
            }
        }
        self.check();
    }

    pub fn run_to_end(&mut self) {
        let is_idle = |_| {
            let has_run = self.turn();
            let importing =
                self.records.iter().filter(|(_, record)| record.next_row.is_some()).map(|(&id, _)| id).min();
            importing.inspect(|&id| self.import(id, 0)).is_none() && !has_run
        };
        assert!((0..10_000).any(is_idle), "no progress");
        assert!(self.records.values().all(|record| record.finish.is_some()));
        assert_eq!(self.scheduler.load().held_blocks, 0);
    }

    pub fn tokens_computed(&self) -> usize {
        self.steps.iter().map(Step::token_count).sum()
    }

    fn execute(&mut self, step: &Step) -> Outcome {
        let Capacity { block_size, ref windows, .. } = self.capacity;
        let slot = |span: &Span, table: usize, position: usize| {
            let BlockTable { first, blocks } = &span.tables[table];
            blocks[position / block_size - first] as usize * block_size + position % block_size
        };
        let entry = |span: &Span, table: usize, position: usize| {
            let record = &self.records[&span.request];
            let (context, salt) = (record.seen_by(span)[..=position].to_vec(), record.request.cache_salt.clone());
            Some(Entry { context, salt, table })
        };
        let tables = || step.spans.iter().flat_map(|span| (0..windows.len()).map(move |table| (span, table)));
        let slots = |block: BlockId| block as usize * block_size..(block as usize + 1) * block_size;
        for Import { block, bytes } in &step.imports {
            self.cache[slots(*block)]
                .clone_from_slice(&self.moved[usize::from_le_bytes(bytes[..].try_into().unwrap())]);
        }
        for (span, table) in tables() {
            span.positions()
                .for_each(|position| self.cache[slot(span, table, position)] = entry(span, table, position));
        }
        for (span, table) in tables() {
            let first_seen = windows[table].map_or(0, |window| (span.start + 1).saturating_sub(window));
            assert_eq!(span.tables[table].first, first_seen / block_size, "blocks behind the window are let go");
            for position in first_seen..span.positions().end {
                assert_eq!(self.cache[slot(span, table, position)], entry(span, table, position));
            }
        }
        let mut outcome = Outcome::default();
        for Export { request, blocks } in &step.exports {
            let blocks = blocks.iter().map(|&block| self.cache[slots(block)].to_vec()).collect();
            outcome.exports.push((*request, self.move_out(blocks)));
        }
        for span in &step.spans {
            let (seen, end) = (self.records[&span.request].seen_by(span), span.positions().end);
            assert_eq!(span.tokens, seen[span.positions()]);
            for &Query { position, ref want, .. } in &span.queries {
                assert!((span.start + 1..=end).contains(&position));
                let id = match want {
                    Want::Score(token) => *token,
                    Want::Sample(..) => next_token(&seen[..position]),
                };
                outcome.picks.push(Pick { request: span.request, position, token: Ok(Token { id, logprobs: None }) });
            }
        }
        outcome
    }

    fn check(&mut self) {
        self.scheduler.audit().unwrap();
        assert!(self.scheduler.load().running <= self.config.max_running);
        for (id, event) in self.scheduler.take_events() {
            let record = self.records.get_mut(&id).unwrap();
            assert_eq!(record.finish, None, "nothing follows the end");
            record.finish = event.finish();
            match event {
                Event::Started { cached_tokens } => assert!(record.cached_tokens.replace(cached_tokens).is_none()),
                Event::Importing { start } => record.next_row = Some(start / self.capacity.block_size),
                Event::Exported(bytes) => {
                    let indices = bytes.as_chunks().0.iter().map(|&index| usize::from_le_bytes(index));
                    record.exported.extend(indices.map(|index| self.moved[index].clone()));
                }
                Event::Scored(token) => record.scored.push(token.id),
                Event::Sampled(token, _) => record.output.push(token.id),
                Event::Finished(_) => {}
            }
        }
    }
}
