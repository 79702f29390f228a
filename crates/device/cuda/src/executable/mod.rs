//! Runs a program on a GPU. `run` only records kernels in the [`crate::stream`], which sends them to the driver.

mod inspection;
mod link;
mod overlap;
mod record;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use flowrig_device::parameters::HostParameters;
use flowrig_device::{Answer, Batch, BatchId, Executable, ExpertCounter, Limits, Link, Settings, Submission};
use flowrig_program::{BufferId, Ids, Operation, Program, Section, VectorId};
use flowrig_step::{CacheEntry, Query, Span};

use self::overlap::Overlap;
use self::record::{Prepared, SmallKernels};
use crate::attention::{Attention, Indexers, SelfAttention};
use crate::cache::Caches;
use crate::exchanges::{Exchanges, Resources};
use crate::experts::Router;
use crate::fusion;
use crate::gpu::Gpu;
use crate::linear::{HeadProducts, Products};
use crate::model::{Model, buffer_shapes};
use crate::nano_batches::StepSize;
use crate::requirements::{cache_settings, head_rows};
use crate::rows::Selection;
use crate::sampler::{PendingAnswers, Sampler};
use crate::scan::Scans;
use crate::stream::Stream;

pub struct CudaExecutable {
    /// This comes first, since dropping it waits for the kernels that use the rest.
    stream: Stream,
    model: Model,
    id_kinds: Vec<Ids>,
    small: SmallKernels,
    products: Products,
    head_products: HeadProducts,
    attention: Attention,
    self_attention: SelfAttention,
    indexers: Indexers,
    scans: Scans,
    selection: Selection,
    router: Router,
    sampler: Sampler,
    /// A shard of a model has the first until the ranks have met, and then the second if they use NCCL.
    exchange_resources: Option<Resources>,
    exchanges: Option<Exchanges>,
    caches: Caches,
    head_rows: usize,
    overlap: Option<Overlap>,
    /// These are the batches of the step so far.
    batches: Vec<Prepared>,
}

impl CudaExecutable {
    /// Does the work of [`flowrig_device::Device::compile`], for parameters that need not come from a checkpoint.
    pub fn load(gpu: &Gpu, program: Arc<Program>, parameters: HostParameters, settings: &Settings) -> io::Result<Self> {
        let mut stream = Stream::open(gpu)?;
        let free_before = stream.context.free_bytes()?;
        let step_tokens = settings.max_step_tokens;
        let head_rows = head_rows(&program, step_tokens);
        let model =
            Model::load(&stream, Arc::clone(&program), &buffer_shapes(&program, step_tokens, head_rows), parameters)?;
        let mut small = SmallKernels::default();
        let mut products = Products::new(&stream, &program, step_tokens)?;
        let head_products = HeadProducts::new(&mut stream, &model)?;
        let attention = Attention::new(&mut stream, &program, settings)?;
        let self_attention = SelfAttention::new(&mut stream, &program, settings)?;
        let indexers = Indexers::new(&mut stream, &program, settings)?;
        let scans = Scans::new(&mut stream, &program, step_tokens)?;
        let selection = Selection::new(&mut stream);
        let router = Router::new(&mut stream, &program, settings)?;
        let sampler = Sampler::new(&mut stream, &program, step_tokens)?;
        let exchange_resources = Resources::new(&mut stream, &program, step_tokens)?;

        if gpu.tunes && settings.tunes {
            program.device_operations().for_each(|operation| small.declare(&mut stream, &model, operation));
            let max_tokens = |section| if section == Section::Head { head_rows } else { step_tokens };
            let operations =
                fusion::of_program(&model).map(|(operation, fusion, section)| (operation, fusion, max_tokens(section)));
            products.tune(&mut stream, &model, operations)?;
        }
        let overlap = Overlap::new(&stream, &model, &products, settings)?;
        let caches =
            Caches::allocate(&stream, &program, cache_settings(&stream, &program, settings.cache, free_before)?)?;
        let mut loaded = Self {
            stream,
            model,
            id_kinds: program.id_kinds(),
            small,
            products,
            head_products,
            attention,
            self_attention,
            indexers,
            scans,
            selection,
            router,
            sampler,
            exchange_resources,
            exchanges: None,
            caches,
            head_rows,
            overlap,
            batches: Vec::new(),
        };
        loaded.tune_overlap(settings)?;
        // A model that is only checked stays watched.
        if settings.tunes {
            loaded.stream.context.watch(None)?;
        }
        Ok(loaded)
    }

    fn forget_batches(&mut self) {
        self.batches.clear();
        self.attention.end_step();
        self.scans.end_step();
    }

    /// A step that runs ahead stays one graph. An idle GPU starts on the layers while the host goes on, perhaps to wait
    /// for a grammar's masks. Ranks have to end their runs at the same points.
    fn start_if_idle(&mut self, operations: &[Operation]) -> io::Result<()> {
        let has_attention = operations.iter().any(|operation| matches!(operation, Operation::Attend(_)));
        if has_attention && self.exchanges.is_none() && self.stream.is_idle()? {
            self.stream.flush()?;
        }
        Ok(())
    }
}

impl Executable for CudaExecutable {
    fn limits(&self) -> Limits {
        Limits { cache: self.caches.size, head_rows: self.head_rows, runs_ahead: true }
    }

    fn expert_counters(&self) -> Vec<ExpertCounter> {
        self.router.counts.counters.clone()
    }

    fn prepare(&mut self, batch: &Batch) -> BatchId {
        let prepared = self.plan(batch);
        self.batches.push(prepared);
        self.batches.len() - 1
    }

    fn run(&mut self, operations: &[Operation], batch: BatchId) -> io::Result<()> {
        self.record_all(operations, batch);
        self.start_if_idle(operations)
    }

    fn overlaps(&self, spans: &[Span]) -> bool {
        self.shares_of(StepSize::of(spans)).is_some()
    }

    fn run_beside(&mut self, operations: &[Operation], microbatches: [BatchId; 2]) -> io::Result<()> {
        let [first, second] = microbatches.map(|batch| self.batches[batch].size);
        let step = StepSize { rows: first.rows + second.rows, positions: first.positions + second.positions };
        match self.shares_of(step) {
            Some(shares) => self.record_beside(operations, microbatches, shares),
            None => microbatches.into_iter().for_each(|batch| self.record_all(operations, batch)),
        }
        self.start_if_idle(operations)
    }

    fn sample(&mut self, logits: BufferId, queries: &[&Query], tokenizer_len: usize) {
        self.sampler.sample(&mut self.stream, &self.model.buffers[logits], queries, tokenizer_len, None);
    }

    fn sample_among(&mut self, logits: BufferId, queries: &[&Query], token_ids: VectorId) {
        let logits = &self.model.buffers[logits];
        let token_ids = Some(self.model.vectors[token_ids].address);
        self.sampler.sample(&mut self.stream, logits, queries, logits.columns, token_ids);
    }

    fn next_answer_id(&self) -> u32 {
        self.sampler.next_answer_id()
    }

    fn submit(&mut self) -> io::Result<Submission> {
        self.forget_batches();
        self.router.counts.request(&mut self.stream, self.sampler.has_queries())?;
        Ok(Box::new(self.sampler.end_step(&mut self.stream)?))
    }

    fn wait(&mut self, step: Submission) -> io::Result<Vec<Answer>> {
        let answers = step.downcast::<PendingAnswers>().expect("the step was submitted here").wait()?;
        self.router.counts.collect().map(|()| answers)
    }

    fn read_rows(&mut self, buffer: BufferId, rows: Range<usize>) -> io::Result<Vec<f32>> {
        self.model.buffers[buffer].read(&mut self.stream, rows)
    }

    fn write_rows(&mut self, buffer: BufferId, rows: Range<usize>, values: &[f32]) {
        self.model.buffers[buffer].write(&mut self.stream, rows, values);
    }

    fn read_cache(&mut self, entries: &[CacheEntry]) -> io::Result<Vec<u8>> {
        self.exchanges.iter_mut().for_each(|exchanges| exchanges.release_last_stage(&mut self.stream));
        let places = entries.iter().map(|&entry| self.caches.locate(entry));
        let readbacks = Vec::from_iter(places.map(|(address, bytes)| self.stream.request(address, bytes)));
        self.stream.flush()?.wait()?;
        Ok(readbacks.iter().map(|readback| readback.values::<u8>()).collect::<Vec<_>>().concat())
    }

    fn write_cache(&mut self, entry: CacheEntry, bytes: &[u8]) {
        let (address, len) = self.caches.locate(entry);
        assert_eq!(bytes.len(), len);
        self.stream.write(address, bytes);
    }

    fn link(&mut self) -> Option<&mut dyn Link> {
        Some(self)
    }
}
