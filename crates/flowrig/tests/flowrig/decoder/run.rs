use std::sync::Arc;

use flowrig_checkpoint::Folder;
use flowrig_cpu::{Cpu, Isa};
use flowrig_gpu::{Adapter, Counts, Gpu};
use flowrig_model::{CacheSettings, Decoder, Settings, Weights, read_spec};
use flowrig_quant::{CacheFormat, WeightFormat};
use flowrig_scheduler::{Capacity, Config, Event, Executor, Masks, Request, RequestId, Scheduler, StepTimes, Token};
use flowrig_spec::ModelSpec;

pub const MODELS: [&str; 3] = ["chat-bf16", "base-f16", "base-f32"];
pub const QUANTIZED_GGUF: &str = "gguf/mixtral-quantized-00001-of-00002.gguf";
pub const TOKENIZER_LEN: usize = 400;

fn fixtures_in(parent: &str) -> Vec<String> {
    let entries = crate::support::fixture(parent).read_dir().unwrap();
    let mut models = Vec::from_iter(entries.map(|entry| format!("{parent}/{}", entry.unwrap().file_name().display())));
    models.sort();
    models
}

/// The checkpoints that this version of Transformers wrote, at least one of each family.
pub fn families(version: u32) -> Vec<String> {
    fixtures_in(&format!("families/transformers-{version}"))
}

/// In bf16, at least one of each architecture.
pub fn gguf_files() -> Vec<String> {
    let is_model = |name: &String| name.ends_with(".gguf") && !name.contains("blocks") && !name.contains("quantized");
    fixtures_in("gguf").into_iter().filter(is_model).collect()
}

/// Those of other people's tools.
pub fn quantized_checkpoints() -> Vec<String> {
    [fixtures_in("quantized"), vec![QUANTIZED_GGUF.into()]].concat()
}

pub fn spec(model: &str) -> ModelSpec {
    read_spec(&folder(model)).unwrap()
}

pub fn folder(model: &str) -> Folder {
    Folder::locate(crate::support::fixture(model).to_str().unwrap(), None).unwrap()
}

#[derive(Clone, Debug)]
pub enum Hardware {
    Cpu(Isa),
    Gpu(Adapter),
}

impl Hardware {
    pub fn cpus() -> Vec<Self> {
        Isa::available().into_iter().map(Self::Cpu).collect()
    }

    pub fn gpus() -> Vec<Self> {
        Adapter::for_tests().into_iter().map(Self::Gpu).collect()
    }
}

/// What may change the bits. `None` is the checkpoint's format.
#[derive(Clone, Copy, Debug)]
pub struct Arithmetic<'a> {
    pub model: &'a str,
    pub hardware: &'a Hardware,
    pub weights: Option<WeightFormat>,
    pub cache: Option<CacheFormat>,
}

/// What must not.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub threads: usize,
    pub step_tokens: usize,
    pub block_size: usize,
    /// Leaves the scheduler just the blocks that one sequence of this length needs.
    pub tight_for: Option<usize>,
    pub max_running: usize,
}

pub const ALONE: Schedule = Schedule { threads: 1, step_tokens: 512, block_size: 16, tight_for: None, max_running: 1 };

pub struct Run {
    pub decoder: Box<dyn Executor>,
    pub scheduler: Scheduler,
    /// The scored and then the sampled tokens of each request.
    pub tokens: Vec<Vec<Token>>,
    pub cached_tokens: usize,
    /// Of a GPU: what it has done, and a way to end it.
    pub counts: Arc<Counts>,
    pub plug: Option<Box<dyn FnOnce()>>,
}

impl Run {
    pub fn new(arithmetic: Arithmetic, schedule: Schedule) -> Self {
        let (spec, tensors) = (spec(arithmetic.model), folder(arithmetic.model).tensors().unwrap());
        let weights = Weights::find(&spec, &tensors).unwrap();
        assert_eq!(weights.unused(), [""; 0], "in {}", arithmetic.model);
        let cache = CacheSettings {
            format: arithmetic.cache.unwrap_or(weights.format().into()),
            block_size: schedule.block_size,
            max_bytes: usize::MAX,
            max_blocks: 4096 / schedule.block_size,
        };
        let settings = Settings {
            weight_format: arithmetic.weights,
            cache,
            max_step_tokens: schedule.step_tokens,
            tokenizer_len: TOKENIZER_LEN,
        };
        let (mut counts, mut plug) = Default::default();
        let decoder: Box<dyn Executor> = match arithmetic.hardware {
            Hardware::Cpu(isa) => {
                Box::new(Decoder::load(Cpu::new(*isa, schedule.threads).unwrap(), &weights, settings).unwrap())
            }
            Hardware::Gpu(adapter) => {
                let gpu = Gpu::new(adapter).unwrap();
                (counts, plug) = (gpu.counts(), Some(Box::new(gpu.plug()) as _));
                Box::new(Decoder::load(gpu, &weights, settings).unwrap())
            }
        };
        let config = Config {
            max_model_len: spec.max_positions,
            max_running: schedule.max_running,
            prefix_caching: true,
            target_gap: None,
        };
        let mut capacity = decoder.capacity();
        if let Some(len) = schedule.tight_for {
            let holds = |&blocks: &usize| Capacity { blocks, ..capacity.clone() }.max_tokens() >= len;
            capacity.blocks = (1..=capacity.blocks).find(holds).unwrap();
        }
        Self {
            scheduler: Scheduler::new(config, capacity),
            decoder,
            tokens: Vec::new(),
            cached_tokens: 0,
            counts,
            plug,
        }
    }

    pub fn add(&mut self, request: Request) {
        self.scheduler.add(RequestId(self.tokens.len() as u64), request).unwrap();
        self.tokens.push(Vec::new());
    }

    /// Returns false if there was nothing to do.
    pub fn step(&mut self) -> bool {
        self.step_with(|_, _| Vec::new())
    }

    /// `guess` gets a request's index, and how many tokens it has been given.
    pub fn step_with(&mut self, mut guess: impl FnMut(usize, usize) -> Vec<u32>) -> bool {
        let Some(mut step) = self.scheduler.schedule(&StepTimes::default()) else { return false };
        let mut room = self.decoder.capacity().max_step_tokens - step.token_count();
        for span in step.spans.iter_mut().filter(|span| span.guesses().is_some() && span.queries.len() == 1) {
            let index = span.request.0 as usize;
            let guesses = guess(index, self.tokens[index].len());
            if let Some(rows) = self.scheduler.guess(span.request, &guesses[..guesses.len().min(room)]) {
                room -= rows.tokens.len();
                span.append(rows);
            }
        }
        self.decoder.submit(step).unwrap();
        self.finish_step();
        true
    }

    /// Plans each step while the one before it runs, as far as it can. Returns how many were planned so.
    pub fn run_ahead(&mut self, mut after_step: impl FnMut(&mut Self)) -> usize {
        let (times, mut ahead) = (StepTimes::default(), 0);
        while let Some(first) = self.scheduler.schedule(&times) {
            self.decoder.submit(first).unwrap();
            let mut is_in_flight = true;
            while is_in_flight {
                is_in_flight =
                    self.scheduler.schedule_ahead(&times).map(|next| self.decoder.submit(next).unwrap()).is_some();
                ahead += usize::from(is_in_flight);
                self.finish_step();
                after_step(self);
            }
        }
        ahead
    }

    fn finish_step(&mut self) {
        self.scheduler.apply(self.decoder.wait(Masks::new()).unwrap());
        self.scheduler.audit().unwrap();
        for (id, event) in self.scheduler.take_events() {
            match event {
                Event::Scored(token) | Event::Sampled(token, _) => self.tokens[id.0 as usize].push(token),
                Event::Started { cached_tokens } => self.cached_tokens += cached_tokens,
                Event::Finished(_) | Event::Importing { .. } | Event::Exported(_) => {}
            }
        }
    }

    pub fn complete(&mut self, request: Request) -> Vec<Token> {
        self.add(request);
        while self.step() {}
        self.tokens.last().unwrap().clone()
    }
}
