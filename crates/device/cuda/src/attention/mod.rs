//! Causal attention over the paged cache, as flash attention on tensor cores.
//!
//! `attention_store` rotates the heads and stores the keys and values. `attention_prefill` then attends for long spans
//! and for shared prefixes, and `attention_decode` for short spans. If all spans are single tokens, the decode kernel
//! also does the storing, and is the only one. All share the arithmetic in `kernels/attention_softmax.cuh`, so a
//! position gets the same bits in any of them.
//!
//! Latent attention, sparse attention and the widest heads have a *gathered* cache. For that, `attention_gather`
//! attends for all spans, and `attention_fold` joins the splits of long contexts.
//!
//! Encoders have no cache, and attend within their `segments`.

mod arguments;
mod gathered;
mod index;
mod layout;
mod partitions;
mod plan;
mod prefixes;
mod schedule;
mod segments;
mod shape;
mod task;

use std::io;

use flowrig_device::Settings;
use flowrig_program::{Attend, Operation, Program, Selection};
use flowrig_quant::CacheFormat;

use self::arguments::Arguments;
pub(crate) use self::index::Indexers;
use self::layout::{CTA_HEADS, Layout};
use self::partitions::Partitions;
pub(crate) use self::plan::AttentionPlan;
use self::schedule::{Layer, Work};
pub(crate) use self::segments::{SegmentPlan, SelfAttention};
use self::shape::{Shape, ShapeKernels};
use crate::cache::{Caches, stored_format};
use crate::driver::Buffer;
use crate::matrix::Matrix;
use crate::model::Model;
use crate::operand::Operand;
use crate::stream::{Cost, Stream};

/// There is room for so many saved states for each query of a full step, up to limits for all heads together.
const STATES_PER_QUERY: usize = 64;
const MAX_STATES: usize = 192 << 10;
const MAX_STATE_BYTES: usize = 196 << 20;

/// Where attention writes its result.
pub(crate) enum Output<'a> {
    Matrix(&'a Matrix),
    /// This is in bf16, and its rows count from the batch's first row.
    Operand(Operand),
}

/// The kernels and the scratch memory of all of a program's attention.
pub(crate) struct Attention {
    /// Each paged cache has one.
    layouts: Vec<Layout>,
    kernels: Vec<(Shape, ShapeKernels)>,
    queries: Buffer,
    rotated_output: Buffer,
    states: Buffer,
    counters: Buffer,
    /// This says for each paged cache whether a kernel of this step writes it.
    is_written: Vec<bool>,
}

fn attends(program: &Program) -> impl Iterator<Item = &Attend> {
    program.device_operations().filter_map(|own| if let Operation::Attend(attend) = own { Some(attend) } else { None })
}

fn check_factor(factor: f32) -> io::Result<()> {
    let message = "the CUDA device needs attention's scale and cap to be positive";
    (factor.is_normal() && factor > 0.0)
        .then_some(())
        .ok_or_else(|| io::Error::new(io::ErrorKind::Unsupported, message))
}

/// Says whether a quantized cache's result can wait for its Hadamard transform in the operation's own output.
fn unrotates_in_place(program: &Program, attend: &Attend, shape: &Shape) -> bool {
    shape.layout.value_size == shape.layout.value_width()
        && program.buffers[attend.output].columns == attend.heads * shape.layout.value_size
}

/// Returns the sizes of the rotated queries and of the rotated output.
fn row_buffer_bytes(program: &Program, format: CacheFormat, step_tokens: usize) -> [usize; 2] {
    attends(program).fold([0; 2], |[query_bytes, rotated_bytes], attend| {
        let shape @ Shape { layout, .. } = Shape::of(program, attend, Layout::of(program, attend.cache, format));
        let is_apart = layout.is_quantized() && !unrotates_in_place(program, attend, &shape);
        let queries = step_tokens * attend.heads;
        let rotated = if is_apart { queries * layout.value_width() * size_of::<f32>() } else { 0 };
        [query_bytes.max(queries * layout.query_width() * size_of::<u16>()), rotated_bytes.max(rotated)]
    })
}

impl Attention {
    /// Returns the most memory that grows with the step, in any format of the cache.
    pub fn working_bytes(program: &Program, step_tokens: usize) -> usize {
        row_buffer_bytes(program, CacheFormat::Int8, step_tokens).iter().sum()
    }

    pub fn new(stream: &mut Stream, program: &Program, settings: &Settings) -> io::Result<Self> {
        let format = stored_format(settings.cache.format);
        let layouts = Vec::from_iter((0..program.paged_caches.len()).map(|cache| Layout::of(program, cache, format)));
        let mut kernels: Vec<(Shape, ShapeKernels)> = Vec::new();
        let mut state_bytes = 0;
        let mut most_states = 0;
        for attend in attends(program) {
            [attend.score_scale].into_iter().chain(attend.score_cap).try_for_each(check_factor)?;
            let shape = Shape::of(program, attend, layouts[attend.cache]);
            if kernels.iter().all(|(other, _)| *other != shape) {
                kernels.push((shape, shape.declare(stream)?));
            }
            let states = settings.max_step_tokens * attend.heads * STATES_PER_QUERY;
            let states = states.min(MAX_STATES).min(MAX_STATE_BYTES / shape.state_bytes());
            state_bytes = state_bytes.max(states * shape.state_bytes());
            most_states = most_states.max(states);
        }
        let [query_bytes, rotated_bytes] = row_buffer_bytes(program, format, settings.max_step_tokens);
        let context = &stream.context;
        Ok(Self {
            layouts,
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
        let shape = Shape::of(&model.program, attend, self.layouts[attend.cache]);
        let &(_, kernels) = self.kernels.iter().find(|(own, _)| *own == shape).expect("the program has the operation");
        let layout = shape.layout;
        let window = attend.window.unwrap_or(usize::MAX).min(i32::MAX as usize);
        let max_states = (self.states.bytes / shape.state_bytes()).min(self.counters.bytes / size_of::<u32>());
        // A step without crops takes the same kernels as in a model that has none.
        let within_crops = kernels.within_crops.filter(|_| !plan.aheads.is_empty());
        let sees_ahead = within_crops.is_some();
        let attending = [within_crops.unwrap_or(kernels.attend[0]), kernels.attend[1]];
        let layer = Layer {
            kv_heads,
            group: shape.group,
            window,
            sees_ahead,
            is_gathered: layout.is_gathered,
            selection: attend.selection.map(|selection| Selection { buffer: 0, ..selection }),
            resident_ctas: kernels.resident_ctas,
            passes: kernels.passes,
            max_states: max_states / kv_heads,
        };
        let schedule = plan.schedule(stream, layer);
        let only_decodes = !layout.is_gathered && schedule[0].ctas == 0;
        let stores_rows = plan.rows_are_independent && only_decodes && !layout.is_quantized();

        let first_row = plan.rows.start;
        let rows = plan.rows.len();
        let rotated_output = if unrotates_in_place(&model.program, attend, &shape) {
            model.buffers[attend.output].row(first_row)
        } else {
            self.rotated_output.address
        };
        let arguments = Arguments {
            cache: caches.paged(attend.cache),
            places: plan.places,
            aheads: plan.aheads_table,
            queries: self.queries.address,
            states: self.states.address,
            counters: self.counters.address,
            rotated_output,
            rows: rows as u32,
            kv_heads: kv_heads as u32,
            window: window as u32,
            longest_partition: Partitions::new(window).longest as u32,
            stores_rows: stores_rows.into(),
            may_prefetch: (!std::mem::replace(&mut self.is_written[attend.cache], true) && stores_rows).into(),
            ..Arguments::of(model, attend, first_row)
        };
        let arguments = arguments.writing(output, first_row);

        if !stores_rows {
            let stored_heads = attend.stored.map_or(0, |_| kv_heads);
            let channels = attend.heads * layout.query_width() + stored_heads * (layout.key_size + layout.value_size);
            let ctas = (rows * (attend.heads + stored_heads)).div_ceil(CTA_HEADS);
            stream.launch(kernels.store, ctas, &arguments, Cost::moving(6 * rows * channels));
        }
        for (kernel, Work { list, ctas, reads, scores }) in attending.into_iter().zip(schedule) {
            let cost = Cost {
                operations: 2 * scores * kv_heads * (attend.query_size(cache) + layout.value_size),
                ..Cost::moving(reads * kv_heads * layout.position_bytes())
            };
            stream.launch(kernel, ctas, &Arguments { list, ..arguments }, cost);
        }
        if let Some(unrotate) = kernels.unrotate {
            let cost = Cost::moving(8 * rows * attend.heads * layout.value_size);
            stream.launch(unrotate, (rows * attend.heads).div_ceil(CTA_HEADS), &arguments, cost);
        }
    }
}
