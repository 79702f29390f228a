//! Causal attention over the paged cache, as flash attention on tensor cores.
//!
//! `attention_store` rotates the heads and stores the keys and values. `attention_prefill` then attends for long spans
//! and for shared prefixes, and `attention_decode` for short spans. If all spans are single tokens, the decode kernel
//! also does the storing, and is the only one. All share the arithmetic in `kernels/attention_softmax.cuh`, so a
//! position gets the same bits in any of them.

mod arguments;
mod partitions;
mod plan;
mod prefixes;
mod schedule;
mod shape;
mod task;

use std::f32::consts::LOG2_E;
use std::io;

use bytemuck::Zeroable;
use flowrig_device::Settings;
use flowrig_program::{Attend, Operation, Program};
use flowrig_quant::CacheFormat;

use self::arguments::Arguments;
use self::partitions::Partitions;
pub(crate) use self::plan::AttentionPlan;
use self::schedule::{Layer, Work};
use self::shape::{CTA_HEADS, Shape, ShapeKernels};
use crate::cache::{Caches, SLAB, stored_format};
use crate::driver::{Address, Buffer};
use crate::matrix::Matrix;
use crate::model::Model;
use crate::operand::Operand;
use crate::stream::{Cost, Stream};

/// There is room for so many saved states for each query of a full step, up to a limit for all heads together.
const STATES_PER_QUERY: usize = 64;
const MAX_STATES: usize = 192 << 10;

/// Where attention writes its result.
pub(crate) enum Output<'a> {
    Matrix(&'a Matrix),
    /// This is in bf16, and its rows count from the batch's first row.
    Operand(Operand),
}

/// The kernels and the scratch memory of all of a program's attention.
pub(crate) struct Attention {
    format: CacheFormat,
    kernels: Vec<(Shape, ShapeKernels)>,
    queries: Buffer,
    rotated_output: Buffer,
    states: Buffer,
    counters: Buffer,
    /// This says for each paged cache whether a kernel of this step writes it.
    is_written: Vec<bool>,
}

impl Attention {
    pub fn new(stream: &mut Stream, program: &Program, settings: &Settings) -> io::Result<Self> {
        let format = stored_format(settings.cache.format);
        let mut kernels: Vec<(Shape, ShapeKernels)> = Vec::new();
        let mut query_bytes = 0;
        let mut rotated_bytes = 0;
        let mut state_bytes = 0;
        let mut most_states = 0;
        for operation in program.device_operations() {
            let Operation::Attend(attend) = operation else { continue };
            if [attend.score_scale].iter().chain(&attend.score_cap).any(|factor| !factor.is_normal() || *factor < 0.0) {
                let message = "the CUDA device needs attention's scale and cap to be positive";
                return Err(io::Error::new(io::ErrorKind::Unsupported, message));
            }
            let shape = Shape::of(program, attend, format);
            if kernels.iter().all(|(other, _)| *other != shape) {
                kernels.push((shape, shape.declare(stream)?));
            }
            let queries = settings.max_step_tokens * attend.heads;
            let states = MAX_STATES.min(queries * STATES_PER_QUERY);
            query_bytes = query_bytes.max(queries * shape.key_width() * size_of::<u16>());
            if shape.is_quantized() {
                rotated_bytes = rotated_bytes.max(queries * shape.value_width() * size_of::<f32>());
            }
            state_bytes = state_bytes.max(states * shape.state_bytes());
            most_states = most_states.max(states);
        }
        let context = &stream.context;
        Ok(Self {
            format,
            kernels,
            queries: Buffer::zeroed(context, query_bytes)?,
            rotated_output: Buffer::zeroed(context, rotated_bytes)?,
            states: Buffer::zeroed(context, state_bytes)?,
            counters: Buffer::zeroed(context, most_states * size_of::<u32>())?,
            is_written: vec![false; program.paged_caches.len()],
        })
    }

    /// The next step starts with the upload of its tables, which waits for all kernels of this one.
    pub fn end_step(&mut self) {
        self.is_written.fill(false);
    }

    /// Records the kernels of an operation, given the batch's plan for each block table.
    pub fn attend(
        &mut self,
        stream: &mut Stream,
        model: &Model,
        caches: &Caches,
        attend: &Attend,
        plans: &mut [AttentionPlan],
        output: Output,
    ) {
        let cache = &model.program.paged_caches[attend.cache];
        let kv_heads = cache.kv_heads;
        let plan = &mut plans[cache.table];
        let shape = Shape::of(&model.program, attend, self.format);
        let &(_, kernels) = self.kernels.iter().find(|(own, _)| *own == shape).expect("the program has the operation");
        let window = attend.window.unwrap_or(usize::MAX).min(i32::MAX as usize);
        let max_states = (self.states.bytes / shape.state_bytes()).min(self.counters.bytes / size_of::<u32>());
        let layer = Layer {
            kv_heads,
            group: shape.group,
            window,
            resident_ctas: kernels.resident_ctas,
            passes: kernels.passes,
            max_states: max_states / kv_heads,
        };
        let schedule = plan.schedule(stream, layer);
        let stores_rows = plan.rows_are_independent && schedule.prefill.ctas == 0 && !shape.is_quantized();

        let first_row = plan.rows.start;
        let rows = plan.rows.len();
        let (rotations, norms) =
            attend.plain(&model.program.paged_caches[attend.cache]).expect("the device has only plain attention");
        let qkv = &model.buffers[attend.queries];
        let rotations = rotations.map(|id| &model.buffers[id]);
        let norms = norms.map(|norms| norms.map(|id| &model.norms[id]));
        let mut arguments = Arguments {
            qkv: qkv.row(first_row),
            rotations: rotations.map(|matrix| matrix.row(first_row)),
            gains: norms.map_or([0; 2], |norms| norms.map(|norm| norm.gains.address)),
            sinks: attend.sinks.map_or(0, |id| model.vectors[id].address),
            cache: caches.paged(attend.cache),
            block_bytes: caches.size.block_bytes as Address,
            places: plan.places,
            queries: self.queries.address,
            states: self.states.address,
            counters: self.counters.address,
            rotated_output: self.rotated_output.address,
            qkv_stride: qkv.stride() as u32,
            rotation_stride: rotations[0].stride() as u32,
            rows: rows as u32,
            kv_heads: kv_heads as u32,
            block_slabs: (caches.block_size / SLAB) as u32,
            window: window as u32,
            longest_partition: Partitions::new(window).longest as u32,
            epsilons: norms.map_or([0.0; 2], |norms| norms.map(|norm| norm.epsilon)),
            cap_scale: attend.score_cap.map_or(0.0, |cap| 2.0 * LOG2_E * attend.score_scale / cap),
            exponent_scale: LOG2_E * attend.score_cap.unwrap_or(attend.score_scale),
            stores_rows: stores_rows.into(),
            may_prefetch: (!std::mem::replace(&mut self.is_written[attend.cache], true) && stores_rows).into(),
            ..Arguments::zeroed()
        };
        match output {
            Output::Matrix(matrix) => {
                arguments.output = matrix.row(first_row);
                arguments.output_stride = matrix.stride() as u32;
            }
            Output::Operand(operand) => arguments.operand = operand,
        }

        if !stores_rows {
            let ctas = (rows * (attend.heads + kv_heads)).div_ceil(CTA_HEADS);
            stream.launch(kernels.store, ctas, &arguments, Cost::moving(6 * rows * qkv.columns));
        }
        for (kernel, work) in [(kernels.prefill, schedule.prefill), (kernels.decode, schedule.decode)] {
            let Work { list, ctas, reads, scores } = work;
            let cost = Cost {
                operations: 2 * scores * kv_heads * (shape.key_size + shape.value_size),
                ..Cost::moving(reads * kv_heads * shape.position_bytes())
            };
            stream.launch(kernel, ctas, &Arguments { list, ..arguments }, cost);
        }
        if let Some(unrotate) = kernels.unrotate {
            let cost = Cost::moving(8 * rows * attend.heads * shape.value_size);
            stream.launch(unrotate, (rows * attend.heads).div_ceil(CTA_HEADS), &arguments, cost);
        }
    }
}
