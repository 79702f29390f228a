//! Drives the real scheduler and a model on a device from one thread, so that a test decides what happens between
//! steps.

use std::any::Any;
use std::sync::Arc;

use flowrig_device::{CacheSettings, Settings};
use flowrig_gpu::{Counts, GpuExecutable};
use flowrig_quant::{CacheFormat, FloatFormat, WeightFormat};
use flowrig_runner::{Runner, StepExecutor};
use flowrig_scheduler::{Config, Event, Request, Scheduler, StepTimes};
use flowrig_step::{Capacity, Executor, Masks, RequestId, Token};
use flowrig_weights::Weights;

use crate::fixtures::Model;
use crate::hardware::Hardware;
use crate::pictures::Fixture;

/// The Llama fixtures have more rows in their tables than this, and those must never be sampled.
pub const TOKENIZER_LEN: usize = 400;

/// The choices that may change the bits. A format of `None` is the default one.
#[derive(Clone, Copy)]
pub struct Arithmetic<'a> {
    pub model: &'a Model,
    pub hardware: &'a Hardware,
    pub weights: Option<WeightFormat>,
    pub cache: Option<CacheFormat>,
}

impl std::fmt::Display for Arithmetic<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} on {:?}, weights {:?}, cache {:?}", self.model.name, self.hardware, self.weights, self.cache)
    }
}

/// The choices that must not change the bits.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub threads: usize,
    pub step_tokens: usize,
    pub block_size: usize,
    /// This leaves the scheduler just the blocks that one sequence of this length needs, and few state slots.
    pub tight_for: Option<usize>,
    pub max_running: usize,
    pub tunes: bool,
}

pub const ALONE: Schedule =
    Schedule { threads: 1, step_tokens: 512, block_size: 16, tight_for: None, max_running: 1, tunes: false };

/// What a test can see of a GPU and do to it.
pub struct GpuHandles {
    pub counts: Arc<Counts>,
    /// Calling this destroys the device.
    pub unplug: Box<dyn FnOnce()>,
}

pub struct Run {
    pub executor: StepExecutor,
    pub scheduler: Scheduler,
    /// The scored and then the sampled tokens of each request.
    pub tokens: Vec<Vec<Token>>,
    pub cached_tokens: usize,
    /// This counts the rows of the steps that were not planned ahead.
    pub computed_tokens: usize,
    /// The events of exports and imports, which a test has to take and pass on.
    pub transfers: Vec<(RequestId, Event)>,
    pub gpu: Option<GpuHandles>,
}

impl Run {
    pub fn new(arithmetic: Arithmetic, schedule: Schedule) -> Self {
        Self::with_weights(arithmetic, &arithmetic.model.weights(), schedule)
    }

    /// Takes the model's `weights`, to which a drafter may have been added.
    pub fn with_weights(arithmetic: Arithmetic, weights: &Weights, schedule: Schedule) -> Self {
        let Arithmetic { model, hardware, weights: wanted, cache } = arithmetic;
        let cache = CacheSettings {
            format: hardware.formats(weights, wanted, cache).cache,
            block_size: schedule.block_size,
            max_bytes: usize::MAX,
            max_blocks: 4096 / schedule.block_size,
            max_sequences: schedule.max_running,
        };
        let settings = Settings {
            weight_format: wanted,
            cache,
            max_step_tokens: schedule.step_tokens,
            tokenizer_len: TOKENIZER_LEN,
            counts_experts: false,
            tunes: schedule.tunes,
        };
        let device = hardware.open(schedule.threads);
        let mut runner = Runner::load(device.as_ref(), weights, &settings, None).unwrap();
        if let Some(fixture) = Fixture::of(model) {
            let stored = WeightFormat::Float(FloatFormat::Bf16);
            let attention = if let CacheFormat::Float(format) = cache.format { format } else { FloatFormat::Bf16 };
            runner.add_tower(fixture.load(device.as_ref(), wanted.unwrap_or(stored), attention));
        }
        let gpu = (runner.executable() as &dyn Any).downcast_ref::<GpuExecutable>();
        let gpu = gpu.map(|gpu| GpuHandles { counts: gpu.counts(), unplug: Box::new(gpu.plug()) });
        let executor = StepExecutor::new(runner);

        let mut capacity = executor.capacity();
        if let Some(len) = schedule.tight_for {
            let holds = |&blocks: &usize| Capacity { blocks, ..capacity.clone() }.max_tokens() >= len;
            capacity.blocks = (1..=capacity.blocks).find(holds).unwrap();
            capacity.states = capacity.states.min(2 * schedule.max_running);
        }
        let config = Config {
            max_model_len: model.spec.max_positions,
            max_running: schedule.max_running,
            prefix_caching: true,
            target_gap: None,
        };
        let scheduler = Scheduler::new(config, capacity);
        Self {
            executor,
            scheduler,
            tokens: Vec::new(),
            cached_tokens: 0,
            computed_tokens: 0,
            transfers: Vec::new(),
            gpu,
        }
    }

    pub fn add(&mut self, request: Request) -> RequestId {
        let id = RequestId(self.tokens.len() as u64);
        self.scheduler.add(id, request).unwrap();
        self.tokens.push(Vec::new());
        id
    }

    /// Runs one step, and returns false if there was nothing to do.
    pub fn step(&mut self) -> bool {
        self.step_with(|_, _| Vec::new())
    }

    /// Runs a step that verifies draft tokens. `draft` gets a request's index, and how many tokens it has been given.
    pub fn step_with(&mut self, mut draft: impl FnMut(usize, usize) -> Vec<u32>) -> bool {
        let Some(mut step) = self.scheduler.schedule(&StepTimes::default()) else { return false };
        let mut room = self.executor.capacity().max_step_tokens - step.token_count();
        for span in step.spans.iter_mut().filter(|span| span.draft_tokens().is_some() && span.queries.len() == 1) {
            let index = span.request.0 as usize;
            let drafts = draft(index, self.tokens[index].len());
            if let Some(rows) = self.scheduler.add_drafts(span.request, &drafts[..drafts.len().min(room)]) {
                room -= rows.tokens.len();
                span.append(rows);
            }
        }
        self.computed_tokens += step.token_count();
        self.executor.submit(step).unwrap();
        self.finish_step();
        true
    }

    /// Runs to the end, and plans each step while the one before it runs if it can. Returns how many were planned so.
    pub fn run_ahead(&mut self, mut after_step: impl FnMut(&mut Self)) -> usize {
        let times = StepTimes::default();
        let mut steps_ahead = 0;
        while let Some(first) = self.scheduler.schedule(&times) {
            self.executor.submit(first).unwrap();
            let mut is_in_flight = true;
            while is_in_flight {
                let next = self.scheduler.schedule_ahead(&times);
                is_in_flight = next.map(|next| self.executor.submit(next).unwrap()).is_some();
                steps_ahead += usize::from(is_in_flight);
                self.finish_step();
                after_step(self);
            }
        }
        steps_ahead
    }

    pub fn finish_step(&mut self) {
        self.scheduler.apply(self.executor.wait(Masks::new()).unwrap());
        self.take_events();
    }

    pub fn take_events(&mut self) {
        self.scheduler.audit().unwrap();
        for (id, event) in self.scheduler.take_events() {
            match event {
                Event::Scored(token) | Event::Sampled(token, _) => self.tokens[id.0 as usize].push(token),
                Event::Started { cached_tokens } => self.cached_tokens += cached_tokens,
                Event::Importing { .. } | Event::Exported(_) | Event::Pooled(_) => self.transfers.push((id, event)),
                Event::Finished(_) => {}
            }
        }
    }

    pub fn complete(&mut self, request: Request) -> Vec<Token> {
        self.add(request);
        while self.step() {}
        self.tokens.last().unwrap().clone()
    }
}
