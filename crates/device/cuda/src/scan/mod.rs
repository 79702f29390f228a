//! A Gated DeltaNet or Mamba-2 between its linear layers: a short convolution, a recurrence, and for the former a gated
//! norm.
//!
//! `scan_short` does all of it for *short* spans, such as those that decode or verify a draft. Long spans need more
//! CTAs than there are heads, so `scan_filter`, `scan_long` and `scan_norm` take a step each. They all share the
//! arithmetic in `kernels/scan_heads.cuh` and `kernels/scan_state.cuh`, so a row gets the same bits in any span.

mod plan;
mod shape;

use std::collections::HashMap;
use std::io;

use bytemuck::{Pod, Zeroable};
use flowrig_device::Batch;
use flowrig_program::{Operation, Program, Rule, Scan};

pub(crate) use self::plan::ScanPlan;
use self::shape::{FILTER_CTA_HEADS, LONG_CTA_COLUMNS, Shape, ShapeKernels};
use crate::cache::Caches;
use crate::driver::{Address, Buffer};
use crate::matrix::Matrix;
use crate::model::Model;
use crate::operand::Operand;
use crate::stream::{Cost, Stream};

/// `kernels/scan.cuh` mirrors this. Every address of rows is that of the batch's first row.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    tasks: Address,
    input: Address,
    filters: Address,
    biases: Address,
    a_log: Address,
    dt_bias: Address,
    /// The delta rule has gains, and Mamba-2 has skips.
    gains: Address,
    skips: Address,
    /// These two lie in the first slot.
    histories: Address,
    states: Address,
    /// These count the CTAs that have read the history of a head of queries or keys, and are zero between kernels.
    counters: Address,
    filtered: Address,
    output: Address,
    /// If this has bytes, the results go there in bf16, and `output` is only scratch memory.
    operand: Operand,
    slot_stride: u64,
    input_stride: u32,
    filtered_stride: u32,
    output_stride: u32,
    key_heads: u32,
    channels: u32,
    epsilon: f32,
    /// Whether states may be read while earlier kernels run, since none of those writes them.
    may_prefetch: u32,
    /// The column of the input at which the rates start.
    first_rate: u32,
}

/// The kernels and the scratch memory of all of a program's scans.
pub(crate) struct Scans {
    kernels: HashMap<Shape, ShapeKernels>,
    counters: Buffer,
    /// So many of the program's state caches belong to scans.
    pub state_caches: usize,
    /// This says for each state cache whether a kernel of this step writes it.
    is_written: Vec<bool>,
}

impl Scans {
    pub fn new(stream: &mut Stream, program: &Program, step_tokens: usize) -> io::Result<Self> {
        let mut kernels = HashMap::new();
        let mut key_heads = 0;
        let mut state_caches = 0;
        for operation in program.device_operations() {
            let Operation::Scan(scan) = operation else { continue };
            let shape = Shape::of(program, scan);
            kernels.insert(shape, shape.declare(stream)?);
            key_heads = key_heads.max(scan.key_heads);
            state_caches += [scan.history, scan.state].len();
        }
        let counters = Buffer::zeroed(&stream.context, step_tokens * 2 * key_heads * size_of::<u32>())?;
        Ok(Self { kernels, counters, state_caches, is_written: vec![false; program.state_caches.len()] })
    }

    /// Returns a batch's plan, if the program has scans.
    pub fn plan(&self, stream: &mut Stream, caches: &Caches, batch: &Batch) -> Option<ScanPlan> {
        let short_tokens = self.kernels.keys().map(Shape::short_tokens).min().filter(|_| !batch.spans.is_empty())?;
        Some(ScanPlan::new(stream, batch, caches.size.states, short_tokens))
    }

    /// The next step starts with the upload of its tables, which waits for all kernels of this one.
    pub fn end_step(&mut self) {
        self.is_written.fill(false);
    }

    /// Records the kernels of an operation. With an `operand`, they write that, and not the operation's output.
    pub fn run(
        &mut self,
        stream: &mut Stream,
        model: &Model,
        caches: &Caches,
        scan: &Scan,
        plan: &ScanPlan,
        operand: Option<Operand>,
    ) {
        let shape = Shape::of(&model.program, scan);
        let kernels = self.kernels[&shape];
        let [input, filtered, output] = [scan.input, scan.filtered, scan.output].map(|id| &model.buffers[id]);
        let [filters, a_log, dt_bias] = [scan.filters, scan.a_log, scan.dt_bias].map(|id| model.vectors[id].address);
        let [history, state] = [scan.history, scan.state].map(|id| model.program.state_caches[id]);
        let [histories, states] = [history, state].map(|own| caches.states() + (own.offset * size_of::<f32>()) as u64);
        let was_written = std::mem::replace(&mut self.is_written[scan.state], true);
        let (gains, epsilon, skips) = match scan.rule {
            Rule::Delta { norm, .. } => (model.norms[norm].gains.address, model.norms[norm].epsilon, 0),
            Rule::Mamba { skips } => (0, 0.0, model.vectors[skips].address),
        };
        let channels = scan.channels();
        let arguments = Arguments {
            tasks: 0,
            input: input.row(plan.rows.start),
            filters,
            biases: scan.filter_bias.map_or(0, |id| model.vectors[id].address),
            a_log,
            dt_bias,
            gains,
            skips,
            histories,
            states,
            counters: self.counters.address,
            filtered: filtered.row(plan.rows.start),
            output: output.row(plan.rows.start),
            operand: operand.unwrap_or(Operand::zeroed()),
            slot_stride: (caches.size.state_bytes / size_of::<f32>()) as u64,
            input_stride: input.stride() as u32,
            filtered_stride: filtered.stride() as u32,
            output_stride: output.stride() as u32,
            key_heads: scan.key_heads as u32,
            channels: channels as u32,
            epsilon,
            may_prefetch: (shape.is_aligned && !was_written).into(),
            first_rate: scan.rates().first as u32,
        };

        let heads = scan.value_heads;
        let slot_bytes = 2 * (history.len + state.len) * size_of::<f32>();
        let long_bytes = |columns| Matrix::bytes(plan.long_tokens, columns);
        let short_bytes = Matrix::bytes(plan.rows.len() - plan.long_tokens, input.columns + output.columns);
        let filter_ctas = (2 * scan.key_heads + heads).div_ceil(FILTER_CTA_HEADS);
        let long_ctas = heads * scan.value_head_size.div_ceil(LONG_CTA_COLUMNS);
        let launches = [
            (Some(kernels.filter), plan.runs, filter_ctas, long_bytes(2 * channels)),
            (
                Some(kernels.long),
                plan.long,
                long_ctas,
                long_bytes(channels + output.columns) + plan.long.count * slot_bytes,
            ),
            (kernels.norm, plan.runs, heads, long_bytes(3 * output.columns)),
            (Some(kernels.short), plan.short, heads, short_bytes + plan.short.count * slot_bytes),
        ];
        for (kernel, tasks, task_ctas, bytes) in launches {
            let Some(kernel) = kernel else { continue };
            let arguments = Arguments { tasks: tasks.table, ..arguments };
            stream.launch(kernel, tasks.count * task_ctas, &arguments, Cost::moving(bytes));
        }
    }
}
