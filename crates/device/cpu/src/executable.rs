//! Runs a program's operations on the kernels. Each is finished when its call returns.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use flowrig_device::sampling::name_tokens;
use flowrig_device::{Answer, Batch, BatchId, Executable, ExpertCounter, Limits, Submission, phase_of};
use flowrig_kernels::{self as kernels, AttentionPlan, Convolution, Kernels, Matrix, SequenceRows, StateRows};
use flowrig_program::{
    BufferId, Convolve, Embed, Form, Ids, Operation, Program, Project, ProjectHeads, Store, VectorId,
};
use flowrig_step::{CacheEntry, Query, Span};

use crate::attention::Attention;
use crate::caches::Caches;
use crate::encoder::Encoder;
use crate::parameters::Parameters;
use crate::scan::recurrence;
use crate::{rows, sampling};

/// A program on the CPU. Some of it is public, so that ranks can send, sum and route rows without copying them.
pub struct CpuExecutable {
    pub kernels: Kernels,
    pub buffers: Vec<Matrix>,
    pub(crate) program: Arc<Program>,
    pub parameters: Parameters,
    pub(crate) caches: Caches,
    pub(crate) head_rows: usize,
    /// These two are what the program's methods of the same names return, which every batch needs.
    pub(crate) id_kinds: Vec<Ids>,
    pub(crate) sees_whole_crops: bool,
    /// Whether an encoder's attention may round its operands to bf16, as a cache of that format or a narrower one
    /// would.
    pub(crate) rounds_attention: bool,
    /// The batches and the answers of the step so far.
    pub(crate) batches: Vec<Prepared>,
    pub(crate) answers: Vec<Answer>,
}

/// What `prepare` works out once for a batch, for all its operations to use.
pub(crate) struct Prepared {
    rows: Range<usize>,
    /// These are the rows' ids for each kind of embedding table that the program has.
    ids: Vec<(Ids, Vec<u32>)>,
    selected: Vec<usize>,
    segments: Vec<Range<usize>>,
    /// There is a plan for each block table, which all the layers of that table share.
    attention: Vec<AttentionPlan>,
    /// If the batch has crops, these are the plans for the layers in which a crop's tokens see each other.
    within_crops: Vec<AttentionPlan>,
    /// This has an entry for each span, unless the program has no state.
    states: Vec<StateRows>,
}

pub(crate) const DISTINCT: &str = "an operation's buffers are distinct";

impl CpuExecutable {
    fn run_one(&mut self, operation: &Operation, batch: BatchId) {
        let _span = phase_of(&self.program, operation).map(|phase| phase.span());
        let Self { kernels, buffers, parameters, caches, .. } = self;
        let Prepared { rows, ids, selected, segments, attention, within_crops, states } = &self.batches[batch];
        let rows = rows.clone();
        match (operation, &parameters.fp8) {
            (Operation::Project(project), Some(fp8)) => {
                return fp8.project(kernels, parameters, buffers, project, rows);
            }
            (Operation::Experts(experts), Some(fp8)) => return fp8.mix(kernels, parameters, buffers, experts, rows),
            _ => {}
        }
        match *operation {
            Operation::Embed(Embed { table, ids: kind, first_token, scale, output, store }) => {
                let (_, ids) = ids.iter().find(|(own, _)| *own == kind).expect("the operation is the program's");
                let ids = Vec::from_iter(ids.iter().map(|id| id.wrapping_sub(first_token)));
                let output = (&mut buffers[output], kernel_store(store));
                kernels.look_up(parameters.linear(table), &ids, scale, output, rows.start);
            }
            Operation::Project(ref project @ Project { input, norm, output, .. }) => {
                let [input, output] = buffers.get_disjoint_mut([input, output]).expect(DISTINCT);
                let norm = norm.map(|norm| &parameters.norms[norm]);
                parameters.project(kernels, project, (input, rows), norm, output);
            }
            Operation::Normalise(ref normalise) => rows::normalise(kernels, parameters, buffers, normalise, rows),
            Operation::SumSquares(ref squares) => rows::sum_squares(kernels, buffers, squares, rows),
            Operation::Attend(ref attend) => {
                let table = self.program.paged_caches[attend.cache].table;
                let plan = within_crops.get(table).filter(|_| attend.sees_whole_crops).unwrap_or(&attention[table]);
                Attention { kernels, buffers, parameters, cache: &mut caches.paged, plan }.attend(attend);
            }
            Operation::SelfAttend(ref attend) => {
                Encoder { kernels, buffers, parameters, rows, segments }.attend(attend, self.rounds_attention);
            }
            Operation::Pool(ref pool) => Encoder { kernels, buffers, parameters, rows, segments }.pool(pool),
            Operation::Map(ref map) => Encoder { kernels, buffers, parameters, rows, segments }.map(map),
            Operation::Index(ref index) => {
                let plan = &attention[self.program.paged_caches[index.cache].table];
                Attention { kernels, buffers, parameters, cache: &mut caches.paged, plan }.index(index);
            }
            Operation::ProjectHeads(ProjectHeads { input, passed, linear, output, .. }) => {
                let [input, output] = buffers.get_disjoint_mut([input, output]).expect(DISTINCT);
                kernels.project_heads(input, rows, passed, parameters.head_linears(linear), output);
            }
            Operation::Convolve(Convolve { form, input, filters, bias, width, state, output }) => {
                let [input, output] = buffers.get_disjoint_mut([input, output]).expect(DISTINCT);
                let layer = Convolution {
                    width,
                    filters: &parameters.vectors[filters],
                    bias: bias.map(|bias| &parameters.vectors[bias][..]),
                    state_offset: self.program.state_caches[state].offset,
                };
                let form = match form {
                    Form::Gated => kernels::Form::Gated,
                    Form::Activated => kernels::Form::Activated,
                    Form::Dilated(dilation) => kernels::Form::Dilated(dilation),
                };
                kernels.filter(form, states, &mut caches.states, layer, input, output);
            }
            Operation::Scan(ref scan) => {
                let all = [scan.input, scan.filtered, scan.output];
                let [input, filtered, output] = buffers.get_disjoint_mut(all).expect(DISTINCT);
                let layer = recurrence(&self.program, parameters, scan);
                kernels.scan(states, &mut caches.states, layer, input, filtered, output);
            }
            Operation::Gate(ref gate) => rows::gate(kernels, buffers, gate, rows),
            Operation::Experts(ref experts) => {
                let mixture = parameters.mixture(experts);
                let picks = mixture.pick(kernels, &buffers[experts.scores], rows.clone());
                let [mut inner, mut output] = [experts.inner, experts.output].map(|id| buffers[id].take());
                let input = (experts.input != experts.output).then(|| &buffers[experts.input]);
                mixture.run(kernels, rows, &picks, input, &mut inner, (&mut output, experts.store));
                buffers[experts.inner] = inner;
                buffers[experts.output] = output;
            }
            Operation::Streams(operation) => crate::streams::run(kernels, buffers, operation, rows),
            Operation::Select { input, output } => {
                let [input, output] = buffers.get_disjoint_mut([input, output]).expect(DISTINCT);
                rows.zip(selected).for_each(|(row, &from)| output.copy_row(row, input, from));
            }
            Operation::Exchange(_) => unreachable!("the ranks carry out exchanges"),
        }
    }
}

impl Executable for CpuExecutable {
    fn limits(&self) -> Limits {
        Limits { cache: self.caches.size, head_rows: self.head_rows, runs_ahead: false }
    }

    fn expert_counters(&self) -> Vec<ExpertCounter> {
        self.parameters.counters.clone()
    }

    fn prepare(&mut self, batch @ Batch { rows, spans, selected, .. }: &Batch) -> BatchId {
        let plan = |table: usize| {
            let sequences = spans.iter().map(|span: &Span| SequenceRows {
                positions: span.positions(),
                blocks: &span.tables[table].blocks,
                first_block: span.tables[table].first,
            });
            AttentionPlan::new(self.caches.block_size, rows.start, self.kernels.threads(), sequences)
        };
        let tables = 0..spans.first().map_or(0, |span| span.tables.len());
        let attention = tables.clone().map(plan).collect();
        let mut within_crops = Vec::new();
        if self.sees_whole_crops && spans.iter().any(|span| !span.crops.is_empty()) {
            let ahead = spans.iter().flat_map(|span| span.positions().map(|own| span.last_in_crop(own) - own));
            let ahead = Vec::from_iter(ahead);
            within_crops.extend(tables.map(|table| plan(table).looking_ahead(|row| ahead[row - rows.start])));
        }
        let ids = self.id_kinds.iter().map(|&kind| (kind, batch.ids(kind))).collect();
        let states = if self.program.state_caches.is_empty() { Vec::new() } else { state_rows(rows.start, spans) };
        self.batches.push(Prepared {
            rows: rows.clone(),
            ids,
            selected: selected.to_vec(),
            segments: batch.all_segments(),
            attention,
            within_crops,
            states,
        });
        self.batches.len() - 1
    }

    fn run(&mut self, operations: &[Operation], batch: BatchId) -> io::Result<()> {
        operations.iter().for_each(|operation| self.run_one(operation, batch));
        Ok(())
    }

    fn sample(&mut self, logits: BufferId, queries: &[&Query], tokenizer_len: usize) {
        self.answers.extend(sampling::answer_all(&mut self.kernels, &self.buffers[logits], queries, tokenizer_len));
    }

    fn sample_among(&mut self, logits: BufferId, queries: &[&Query], token_ids: VectorId) {
        let first = self.answers.len();
        self.sample(logits, queries, self.parameters.vectors[token_ids].len());
        name_tokens(&mut self.answers[first..], &self.parameters.vectors[token_ids]);
    }

    fn submit(&mut self) -> io::Result<Submission> {
        self.batches.clear();
        Ok(Box::new(std::mem::take(&mut self.answers)))
    }

    fn wait(&mut self, step: Submission) -> io::Result<Vec<Answer>> {
        Ok(*step.downcast().expect("the step was submitted here"))
    }

    fn read_rows(&mut self, buffer: BufferId, rows: Range<usize>) -> io::Result<Vec<f32>> {
        Ok(Vec::from_iter(rows.map(|row| self.buffers[buffer].row(row))).concat())
    }

    fn write_rows(&mut self, buffer: BufferId, rows: Range<usize>, values: &[f32]) {
        let buffer = &mut self.buffers[buffer];
        rows.zip(values.chunks_exact(buffer.columns()))
            .for_each(|(row, values)| buffer.row_mut(row).copy_from_slice(values));
    }

    fn read_cache(&mut self, entries: &[CacheEntry]) -> io::Result<Vec<u8>> {
        Ok(self.caches.read(entries))
    }

    fn write_cache(&mut self, entry: CacheEntry, bytes: &[u8]) {
        self.caches.write(entry, bytes);
    }
}

/// Translates the positions of each span's state writes to the rows of its batch.
fn state_rows(mut next_row: usize, spans: &[Span]) -> Vec<StateRows> {
    let translate = |span: &Span| {
        let rows = next_row..next_row + span.tokens.len();
        next_row = rows.end;
        let writes =
            span.state.writes.iter().map(|write| (rows.start + write.end - 1 - span.start, write.slot as usize));
        StateRows { read: span.state.read.map(|slot| slot as usize), writes: writes.collect(), rows }
    };
    spans.iter().map(translate).collect()
}

pub fn kernel_store(store: Store) -> kernels::Store {
    match store {
        Store::Overwrite => kernels::Store::Overwrite,
        Store::Add => kernels::Store::Add,
    }
}
