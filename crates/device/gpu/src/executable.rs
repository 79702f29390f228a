//! Runs a program on a GPU. `run` only records kernels in the [`crate::stream`], which sends them to the driver.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use flowrig_device::parameters::HostParameters;
use flowrig_device::{Answer, Batch, BatchId, Executable, ExpertCounter, Limits, Settings, Submission, phase_of};
use flowrig_program::{BufferId, Ids, Operation, Program, VectorId};
use flowrig_step::{CacheEntry, Query};

use crate::adapter::Adapter;
use crate::attention_plan::AttentionPlan;
use crate::cache::Caches;
use crate::experts::{self, HeldExperts};
use crate::kernel::Kernel;
use crate::matrix::Matrix;
use crate::model::Model;
use crate::requirements::{WorkingMemory, check_limits};
use crate::sampler::{self, PendingAnswers, Sampler};
use crate::self_attention::Segments;
use crate::states::StatePlan;
use crate::stream::Counts;
use crate::tiles::Tile;
use crate::workspace::Workspace;
use crate::{attention, convolution, index, linear, project_heads, residual_streams, rows, scan, self_attention};

pub struct GpuExecutable {
    gpu: Workspace,
    model: Model,
    caches: Caches,
    mixtures: Vec<HeldExperts>,
    /// Whether each expert's number of rows is read back after every step, which makes the step wait for the GPU.
    counts_experts: bool,
    head_rows: usize,
    /// These are the kinds of id that the program looks up.
    id_kinds: Vec<Ids>,
    sampler: Sampler,
    /// These are the batches of the step so far.
    batches: Vec<Prepared>,
}

/// What `prepare` works out once for a batch, for all its operations to use.
struct Prepared {
    rows: Range<usize>,
    ids: HashMap<Ids, Vec<u32>>,
    selected: Vec<usize>,
    segments: Segments,
    /// There is a plan for each block table.
    attention: Vec<AttentionPlan>,
    /// There is a plan if the batch has spans and the program has states.
    states: Option<StatePlan>,
}

const HAS_STATES: &str = "the batch has spans, and the program has states";

/// Returns all the kernels that an operation may launch, so that they are compiled before the first step.
fn kernels(gpu: &Workspace, Model { program, linears, .. }: &Model, operation: &Operation) -> Vec<Kernel> {
    match operation {
        Operation::Embed(embed) => vec![Kernel::Embed(linears[embed.table].format)],
        Operation::Project(project) => linear::kernels(gpu, &linears[project.linear], project.norm.is_some(), false),
        Operation::Normalise(normalise) => vec![rows::norm_kernel(normalise)],
        Operation::SumSquares(_) => vec![Kernel::SumSquares],
        Operation::Attend(attend) => attention::kernels(program, attend),
        Operation::SelfAttend(attend) => self_attention::kernels(attend),
        Operation::Index(own) => index::kernels(program, own),
        Operation::ProjectHeads(_) => vec![Kernel::ProjectHeads],
        Operation::Convolve(_) => vec![Kernel::Convolve],
        Operation::Scan(operation) => scan::kernels(operation),
        Operation::Gate(_) => vec![Kernel::Gate],
        Operation::Map(map) => vec![rows::map_kernel(map)],
        Operation::Pool(_) => vec![Kernel::Pool],
        Operation::Experts(experts) => {
            let mixture = &program.mixtures[experts.mixture];
            let gate_up = linear::kernels(gpu, &linears[mixture.gate_up], experts.norm.is_some(), true);
            let down = linear::kernels(gpu, &linears[mixture.down], false, true);
            [gate_up, down, vec![Kernel::Pick { has_sigmoids: mixture.routing.sigmoid.is_some() }, Kernel::Combine]]
                .concat()
        }
        Operation::Streams(operation) => vec![residual_streams::kernel(*operation)],
        Operation::Select { .. } => vec![Kernel::Select],
        Operation::Exchange(_) => Vec::new(),
    }
}

impl GpuExecutable {
    /// Does the work of [`flowrig_device::Device::compile`], for parameters that need not come from a checkpoint.
    pub fn load(
        adapter: &Adapter,
        program: Arc<Program>,
        parameters: HostParameters,
        settings: &Settings,
    ) -> io::Result<Self> {
        check_limits(&program)?;
        let mut gpu = Workspace::open(adapter)?;
        let WorkingMemory { head_rows, buffers, scratch } =
            WorkingMemory::of(&program, settings.max_step_tokens, adapter.max_buffer_bytes);
        scratch.into_iter().try_for_each(|need| gpu.reserve(need).map(drop))?;
        let buffers = buffers.into_iter().map(|shape| Matrix::new(&gpu.stream, shape)).collect::<io::Result<_>>()?;
        let model = Model::load(&mut gpu.stream, program, buffers, parameters)?;
        let program = &model.program;
        let held = |counter| HeldExperts::new(&mut gpu.stream, counter);
        let mixtures = ExpertCounter::for_mixtures(program).into_iter().map(held).collect::<io::Result<Vec<_>>>()?;
        for operation in program.device_operations() {
            gpu.stream.compile(kernels(&gpu, &model, operation));
        }
        gpu.stream.compile(program.logits.iter().flat_map(|_| [Kernel::Edit, Kernel::Draw, Kernel::Score]));
        gpu.stream.compile(program.drafter.as_ref().and_then(|drafter| drafter.token_ids).map(|_| Kernel::NameTokens));
        Ok(Self {
            id_kinds: program.id_kinds(),
            caches: Caches::allocate(&mut gpu.stream, program, settings.cache)?,
            counts_experts: settings.counts_experts && !mixtures.is_empty(),
            sampler: Sampler::new(),
            batches: Vec::new(),
            gpu,
            model,
            mixtures,
            head_rows,
        })
    }

    pub fn counts(&self) -> Arc<Counts> {
        Arc::clone(&self.gpu.stream.connection.counts)
    }

    /// Makes all products use one tile, so that tests and benchmarks can compare tiles.
    pub fn use_tile(&mut self, tile: Tile) {
        self.gpu.tiles = vec![tile];
    }

    /// Returns a function that destroys the device, with which tests imitate a reset of its driver.
    #[doc(hidden)]
    pub fn plug(&self) -> impl FnOnce() + use<> {
        let device = self.gpu.stream.connection.device.clone();
        move || device.destroy()
    }

    fn record(&mut self, operation: &Operation, batch: BatchId) {
        let Self { gpu, model, caches, .. } = self;
        let Prepared { rows, ids, selected, segments, attention, states } = &mut self.batches[batch];
        let rows = rows.clone();
        let _span = phase_of(&model.program, operation).map(|phase| phase.span());
        match operation {
            _ if rows.is_empty() => {}
            Operation::Embed(embed) => {
                let answers = gpu.scratch(sampler::ANSWERS);
                linear::embed(gpu, model, embed, rows.start, &ids[&embed.ids], &answers);
            }
            Operation::Project(project) => linear::project(gpu, model, project, rows),
            Operation::Normalise(normalise) => rows::normalise(&mut gpu.stream, model, normalise, rows),
            Operation::SumSquares(squares) => rows::sum_squares(&mut gpu.stream, model, squares, rows),
            Operation::Attend(attend) => {
                let plan = &mut attention[model.program.paged_caches[attend.cache].table];
                attention::attend(gpu, model, caches, attend, plan);
            }
            Operation::SelfAttend(attend) => self_attention::attend(gpu, model, attend, rows, segments),
            Operation::Index(own) => {
                index::index(gpu, model, caches, own, &attention[model.program.paged_caches[own.cache].table]);
            }
            Operation::ProjectHeads(project) => project_heads::project(&mut gpu.stream, model, project, rows),
            Operation::Convolve(convolve) => {
                let plan = states.as_ref().expect(HAS_STATES);
                convolution::convolve(&mut gpu.stream, model, caches, convolve, plan);
            }
            Operation::Scan(operation) => {
                scan::scan(&mut gpu.stream, model, caches, operation, states.as_ref().expect(HAS_STATES));
            }
            Operation::Gate(gate) => rows::gate(&mut gpu.stream, model, gate, rows),
            Operation::Map(map) => rows::map(&mut gpu.stream, model, map, rows),
            Operation::Pool(pool) => rows::pool(&mut gpu.stream, model, pool, rows, &segments.ranges),
            Operation::Experts(mix) => experts::mix(gpu, model, &self.mixtures[mix.mixture], mix, rows),
            &Operation::Streams(operation) => residual_streams::run(&mut gpu.stream, &model.buffers, operation, rows),
            &Operation::Select { input, output } => {
                model.buffers[output].select(&mut gpu.stream, rows.start, &model.buffers[input], selected);
            }
            Operation::Exchange(_) => unreachable!("the ranks carry out exchanges"),
        }
    }
}

impl Executable for GpuExecutable {
    fn limits(&self) -> Limits {
        Limits { cache: self.caches.size, head_rows: self.head_rows, runs_ahead: true }
    }

    fn expert_counters(&self) -> Vec<ExpertCounter> {
        self.mixtures.iter().map(|held| held.counter.clone()).collect()
    }

    fn prepare(&mut self, batch: &Batch) -> BatchId {
        let stream = &mut self.gpu.stream;
        // Any other batch uses blocks that the forward section has begun.
        if batch.selected.is_empty() || batch.looks_ahead {
            self.caches.clear_new_blocks(stream, batch.spans);
        }
        let tables = 0..batch.spans.first().map_or(0, |span| span.tables.len());
        let has_states = !batch.spans.is_empty() && !self.caches.state_banks.is_empty();
        self.batches.push(Prepared {
            rows: batch.rows.clone(),
            ids: self.id_kinds.iter().map(|&kind| (kind, batch.ids(kind))).collect(),
            segments: Segments::new(batch.all_segments()),
            selected: batch.selected.to_vec(),
            attention: tables.map(|table| AttentionPlan::new(stream, batch, table, self.caches.block_size)).collect(),
            states: has_states.then(|| StatePlan::new(stream, &self.caches, batch)),
        });
        self.batches.len() - 1
    }

    fn run(&mut self, operations: &[Operation], batch: BatchId) -> io::Result<()> {
        operations.iter().for_each(|operation| self.record(operation, batch));
        Ok(())
    }

    fn sample(&mut self, logits: BufferId, queries: &[&Query], tokenizer_len: usize) {
        self.sampler.sample(&mut self.gpu, &self.model.buffers[logits], queries, tokenizer_len, None);
    }

    fn sample_among(&mut self, logits: BufferId, queries: &[&Query], token_ids: VectorId) {
        let logits = &self.model.buffers[logits];
        self.sampler.sample(&mut self.gpu, logits, queries, logits.columns, Some(&self.model.vectors[token_ids]));
    }

    fn next_answer_id(&self) -> u32 {
        self.sampler.next_answer_id()
    }

    fn submit(&mut self) -> io::Result<Submission> {
        self.batches.clear();
        if self.counts_experts {
            experts::update_counters(&mut self.gpu.stream, &mut self.mixtures)?;
        }
        Ok(Box::new(self.sampler.end_step(self.gpu.stream.end_step()?)))
    }

    fn wait(&mut self, step: Submission) -> io::Result<Vec<Answer>> {
        step.downcast::<PendingAnswers>().expect("the step was submitted here").wait(&mut self.gpu.stream)
    }

    fn read_rows(&mut self, buffer: BufferId, rows: Range<usize>) -> io::Result<Vec<f32>> {
        self.model.buffers[buffer].read(&mut self.gpu.stream, rows)
    }

    fn write_rows(&mut self, buffer: BufferId, rows: Range<usize>, values: &[f32]) {
        self.model.buffers[buffer].write(&mut self.gpu.stream, rows, values);
    }

    fn read_cache(&mut self, entries: &[CacheEntry]) -> io::Result<Vec<u8>> {
        let parts = Vec::from_iter(entries.iter().flat_map(|&entry| self.caches.parts(entry)));
        Ok(bytemuck::cast_slice(&self.gpu.stream.read(&parts)?).to_vec())
    }

    fn write_cache(&mut self, entry: CacheEntry, mut bytes: &[u8]) {
        for (buffer, words) in self.caches.parts(entry) {
            let part = bytes.split_off(..4 * words.len()).expect("the bytes are those of a whole entry");
            self.gpu.stream.write(buffer, 4 * words.start, part);
        }
    }
}
