//! Runs a program on a GPU. `run` only records kernels in the [`crate::stream`], which sends them to the driver.

mod inspection;
mod link;
mod overlap;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use flowrig_device::parameters::HostParameters;
use flowrig_device::{Answer, Batch, BatchId, Executable, ExpertCounter, Limits, Link, Settings, Submission, phase_of};
use flowrig_program::{BufferId, Operation, Program, Section};
use flowrig_step::{CacheEntry, Query, Span};

use self::overlap::Overlap;
use crate::attention::{Attention, AttentionPlan, Indexers, Output};
use crate::cache::Caches;
use crate::convolution::{Convolutions, StatePlan};
use crate::driver::Address;
use crate::exchanges::{Exchanges, Resources};
use crate::experts::Router;
use crate::fusion;
use crate::gpu::Gpu;
use crate::linear::{Embeddings, HeadProducts, Products};
use crate::model::{Model, buffer_shapes};
use crate::nano_batches::StepSize;
use crate::norms::{NormShape, Normalisations};
use crate::requirements::{cache_settings, head_rows};
use crate::residual_streams::ResidualStreams;
use crate::rows::{Gates, Selection};
use crate::sampler::{PendingAnswers, Sampler};
use crate::scan::{ScanPlan, Scans};
use crate::stream::{Branch, Stream};

pub struct CudaExecutable {
    /// This comes first, since dropping it waits for the kernels that use the rest.
    stream: Stream,
    model: Model,
    embeddings: Embeddings,
    products: Products,
    head_products: HeadProducts,
    attention: Attention,
    indexers: Indexers,
    convolutions: Convolutions,
    scans: Scans,
    gating: Gates,
    normalisations: Normalisations,
    selection: Selection,
    residual_streams: ResidualStreams,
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

/// What `prepare` works out once for a batch, for all its operations to use.
struct Prepared {
    rows: Range<usize>,
    size: StepSize,
    /// These are tables of the rows' token ids, and of the rows that they are selected from.
    tokens: Address,
    selected: Address,
    /// There is a plan for each block table.
    attention: Vec<AttentionPlan>,
    /// These are there if the batch has spans, and the program has convolutions or scans.
    states: Option<StatePlan>,
    scans: Option<ScanPlan>,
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
        let mut embeddings = Embeddings::default();
        let mut products = Products::new(&stream, &program, step_tokens)?;
        let head_products = HeadProducts::new(&mut stream, &model)?;
        let attention = Attention::new(&mut stream, &program, settings)?;
        let indexers = Indexers::new(&mut stream, &program, settings)?;
        let mut convolutions = Convolutions::default();
        let scans = Scans::new(&mut stream, &program, step_tokens)?;
        let mut gating = Gates::default();
        let mut normalisations = Normalisations::default();
        let selection = Selection::new(&mut stream);
        let mut residual_streams = ResidualStreams::default();
        let router = Router::new(&mut stream, &program, settings)?;
        let sampler = Sampler::new(&mut stream, &program, step_tokens)?;
        let exchange_resources = Resources::new(&mut stream, &program, step_tokens)?;

        if gpu.tunes && settings.tunes {
            for operation in program.device_operations() {
                match operation {
                    Operation::Embed(embed) => embeddings.declare(&mut stream, &model, embed.table),
                    Operation::Convolve(convolve) => _ = convolutions.declare(&mut stream, convolve),
                    Operation::Streams(own) => _ = residual_streams.declare(&mut stream, &model.buffers, *own),
                    Operation::Normalise(own) => _ = normalisations.declare(&mut stream, NormShape::of(own)),
                    Operation::SumSquares(own) => _ = normalisations.declare(&mut stream, NormShape::of_squares(own)),
                    Operation::Gate(gate) => _ = gating.declare(&mut stream, gate.function),
                    _ => {}
                }
            }
            let max_tokens = |section| if section == Section::Head { head_rows } else { step_tokens };
            let operations =
                fusion::of_program(&model).map(|(operation, fusion, section)| (operation, fusion, max_tokens(section)));
            products.tune(&mut stream, &model, operations)?;
        }
        let overlap = Overlap::new(&stream, &model, &products, settings)?;
        let caches = Caches::allocate(&stream, &program, cache_settings(&stream, settings.cache, free_before)?)?;
        let mut loaded = Self {
            stream,
            model,
            embeddings,
            products,
            head_products,
            attention,
            indexers,
            convolutions,
            scans,
            gating,
            normalisations,
            selection,
            residual_streams,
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

    fn record_all(&mut self, operations: &[Operation], batch: BatchId) {
        for (operation, fusion) in operations.iter().zip(fusion::of_run(&self.model, operations)) {
            self.record(operation, fusion, batch);
        }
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

    fn record(&mut self, operation: &Operation, fusion: fusion::Fusion, batch: BatchId) {
        let Self { stream, model, .. } = self;
        let products = match &mut self.overlap {
            Some(overlap) if stream.branch() == Branch::Second => &mut overlap.products,
            _ => &mut self.products,
        };
        let prepared = &mut self.batches[batch];
        let rows = prepared.rows.clone();
        let _span = phase_of(&model.program, operation).map(|phase| phase.span());
        let operand = fusion.passes_on.then(|| products.passed_operand(rows.len()));
        match operation {
            _ if rows.is_empty() => {}
            Operation::Embed(embed) => {
                self.embeddings.run(stream, model, embed, rows, prepared.tokens, self.sampler.earlier_answers());
            }
            Operation::Project(project) => products.project(stream, model, project, rows, fusion),
            Operation::Attend(attend) => {
                let output = operand.map_or(Output::Matrix(&model.buffers[attend.output]), Output::Operand);
                self.attention.attend(stream, model, &self.caches, attend, &mut prepared.attention, output);
            }
            Operation::Index(index) => self.indexers.run(stream, model, &self.caches, index, &mut prepared.attention),
            Operation::ProjectHeads(project) => self.head_products.run(stream, model, project, rows, operand),
            Operation::Experts(experts) => self.router.mix(stream, model, products, experts, rows),
            Operation::Normalise(normalise) => self.normalisations.run(stream, model, normalise, rows),
            Operation::SumSquares(squares) => self.normalisations.sum_squares(stream, model, squares, rows),
            Operation::Convolve(convolve) => {
                let plan = prepared.states.as_ref().expect("the batch has spans, and the program has states");
                self.convolutions.run(stream, model, &self.caches, convolve, plan);
            }
            Operation::Scan(scan) => {
                let plan = prepared.scans.as_ref().expect("the batch has spans, and the program has the operation");
                self.scans.run(stream, model, &self.caches, scan, plan, operand);
            }
            Operation::Gate(gate) => self.gating.run(stream, model, gate, rows, operand),
            &Operation::Streams(own) => self.residual_streams.run(stream, &model.buffers, own, rows),
            &Operation::Select { input, output } => {
                self.selection.run(stream, &model.buffers[input], prepared.selected, &model.buffers[output], rows);
            }
            Operation::SelfAttend(_) | Operation::Map(_) | Operation::Pool(_) => todo!(),
            Operation::Exchange(_) => unreachable!("the ranks carry out exchanges"),
        }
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
        let stream = &mut self.stream;
        let has_states = !batch.spans.is_empty() && self.model.program.state_caches.len() > self.scans.state_caches;
        self.batches.push(Prepared {
            rows: batch.rows.clone(),
            size: StepSize::of(batch.spans),
            tokens: stream.table(&Vec::from_iter(batch.spans.iter().flat_map(|span| span.tokens.iter().copied()))),
            selected: stream.table(&Vec::from_iter(batch.selected.iter().map(|&row| row as u32))),
            attention: AttentionPlan::for_tables(stream, &self.caches, batch),
            states: has_states.then(|| StatePlan::new(stream, batch, self.caches.size.states)),
            scans: self.scans.plan(stream, &self.caches, batch),
        });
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
        self.sampler.sample(&mut self.stream, &self.model.buffers[logits], queries, tokenizer_len);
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
