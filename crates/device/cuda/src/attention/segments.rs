//! An encoder's attention. `attention_store` prepares the heads of all rows that the batch can see, and packs them in
//! 16 bits. `attention_segments` then attends for the batch's own rows.

use std::f32::consts::LOG2_E;
use std::io;
use std::ops::Range;

use bytemuck::Zeroable;
use flowrig_device::{Batch, Settings};
use flowrig_program::{Operation, Program, SelfAttend};
use flowrig_quant::FloatFormat;
use flowrig_quant::cache::HEAD_MULTIPLE;

use super::arguments::Arguments;
use super::layout::{CTA_HEADS, MAX_UNGATHERED_SIZE};
use super::partitions::TILE;
use super::schedule::{TaskList, Work};
use super::shape::{PREFILL_QUERIES, PREFILL_THREADS, RESERVED_SHARED_BYTES, Shape};
use super::task::Task;
use super::{Output, check_factor};
use crate::driver::{Address, Buffer};
use crate::gpu::Gpu;
use crate::kernel::{Kernel, Variant, source};
use crate::model::Model;
use crate::stream::{Cost, Stream};

/// No segment is as long as this, and kernels can add it to any position.
const UNLIMITED_REACH: usize = 1 << 29;
/// Up to this width, the registers of a multiprocessor hold two CTAs, unless they add distance biases.
const MAX_SHARING_WIDTH: usize = 64;

/// The segments of a batch.
pub(crate) struct SegmentPlan {
    rows: Range<usize>,
    pub segments: Vec<Range<usize>>,
    listed: Vec<Tasks>,
}

/// The tasks of a batch, for one reach.
#[derive(Clone)]
struct Tasks {
    reach: usize,
    work: Work,
    count: usize,
    /// These rows of the buffer have all the keys that any of them sees.
    seen: Range<usize>,
}

impl SegmentPlan {
    pub fn new(batch: &Batch) -> Self {
        Self { rows: batch.rows.clone(), segments: batch.all_segments(), listed: Vec::new() }
    }

    /// Lists the tasks on first use.
    fn tasks(&mut self, stream: &mut Stream, reach: usize) -> Tasks {
        if let Some(tasks) = self.listed.iter().find(|tasks| tasks.reach == reach) {
            return tasks.clone();
        }
        let mut list = TaskList::default();
        let mut seen = self.rows.clone();
        for segment in &self.segments {
            let own = segment.start.max(self.rows.start)..segment.end.min(self.rows.end);
            for first in own.clone().step_by(PREFILL_QUERIES) {
                let queries = PREFILL_QUERIES.min(own.end - first);
                let keys = first.saturating_sub(reach).max(segment.start)..(first + queries + reach).min(segment.end);
                seen = seen.start.min(keys.start)..seen.end.max(keys.end);
                list.work.scores += queries * keys.len().min(2 * reach + 1);
                list.tasks.push(Task {
                    first_row: (first - self.rows.start) as u32,
                    first_position: (first - segment.start) as u32,
                    queries: queries as u32,
                    start: (keys.start - segment.start) as u32,
                    end: (keys.end - segment.start) as u32,
                    ..Task::zeroed()
                });
            }
        }
        let tasks = Tasks { reach, count: list.tasks.len(), work: list.upload(stream, 0), seen };
        self.listed.push(tasks.clone());
        tasks
    }
}

/// The kernels for one kind of heads.
#[derive(Clone, Copy)]
struct Kernels {
    store: Kernel<Arguments>,
    attend: Kernel<Arguments>,
    passes: usize,
    resident_ctas: usize,
}

/// Returns the kernel that attends, with the fewest passes and then the most CTAs on a multiprocessor, and those two.
fn fit(gpu: &Gpu, shape: &Shape, has_biases: bool) -> Option<(Variant, usize, usize)> {
    let width = Some(shape.layout.key_width()).filter(|&width| width <= MAX_UNGATHERED_SIZE)?;
    let passes = width.div_ceil(128);
    let pass_width = width.div_ceil(passes).next_multiple_of(HEAD_MULTIPLE);
    let resident = if width <= MAX_SHARING_WIDTH && !has_biases { 2 } else { 1 };
    [3, 2, 1].into_iter().find_map(|ahead| {
        let suits_warpgroups = passes == 1 && (width.is_multiple_of(32) || width == 80) && ahead > 1;
        let uses_warpgroups = gpu.is_hopper && suits_warpgroups;
        let wide_bytes = (width + pass_width) * size_of::<u16>();
        let bytes = TILE * shape.layout.stage_bytes(wide_bytes, 0, 1 + usize::from(uses_warpgroups), ahead);
        let constants = [
            ("AHEAD", ahead),
            ("PASS_WIDTH", pass_width),
            ("USES_WARPGROUPS", uses_warpgroups.into()),
            ("PARKED", 0),
            ("RESIDENT_CTAS", resident),
            ("HAS_DISTANCE_BIASES", has_biases.into()),
        ];
        let variant = || shape.variant(source!("attention_segments"), PREFILL_THREADS, bytes, &constants);
        let fits = resident * bytes + (resident - 1) * RESERVED_SHARED_BYTES <= gpu.properties.shared_bytes;
        fits.then(|| (variant(), passes, resident))
    })
}

fn self_attends(program: &Program) -> impl Iterator<Item = &SelfAttend> {
    program.device_operations().filter_map(|own| if let Operation::SelfAttend(own) = own { Some(own) } else { None })
}

/// Returns the size of a row's queries in 16 bits. Its keys and its values each take as much.
fn query_bytes(attend: &SelfAttend) -> usize {
    attend.heads * attend.head_size.next_multiple_of(HEAD_MULTIPLE) * size_of::<u16>()
}

/// The kernels and the scratch memory of all of an encoder's attention.
pub(crate) struct SelfAttention {
    format: FloatFormat,
    /// There is an entry for each shape, and for whether it has distance biases.
    kernels: Vec<((Shape, bool), Kernels)>,
    /// The first third has the queries, and the rest the keys and values.
    heads: Buffer,
}

impl SelfAttention {
    pub fn working_bytes(program: &Program, step_tokens: usize) -> usize {
        3 * step_tokens * self_attends(program).map(query_bytes).max().unwrap_or(0)
    }

    pub fn new(stream: &mut Stream, program: &Program, settings: &Settings) -> io::Result<Self> {
        let is_bf16 = settings.cache.format == FloatFormat::Bf16.into();
        let format = if is_bf16 { FloatFormat::Bf16 } else { FloatFormat::F16 };
        let mut kernels = Vec::new();
        for attend in self_attends(program) {
            check_factor(attend.score_scale)?;
            let key @ (shape, has_biases) =
                (Shape::of_encoder(program, attend, format), attend.distance_biases.is_some());
            if kernels.iter().all(|&(other, _)| other != key) {
                let (variant, passes, resident_ctas) =
                    fit(&stream.gpu, &shape, has_biases).ok_or_else(|| shape.too_wide())?;
                let [store, attend] =
                    [shape.per_head(source!("attention_store")), variant].map(|own| stream.kernels.declare(own));
                kernels.push((key, Kernels { store, attend, passes, resident_ctas }));
            }
        }
        let heads = Buffer::zeroed(&stream.context, Self::working_bytes(program, settings.max_step_tokens))?;
        Ok(Self { format, kernels, heads })
    }

    pub fn attend(
        &self,
        stream: &mut Stream,
        model: &Model,
        attend: &SelfAttend,
        plan: &mut SegmentPlan,
        output: Output,
    ) {
        let key = (Shape::of_encoder(&model.program, attend, self.format), attend.distance_biases.is_some());
        let &(_, kernels) = self.kernels.iter().find(|(own, _)| *own == key).expect("the program has the operation");
        let reach = attend.reach.unwrap_or(usize::MAX).min(UNLIMITED_REACH);
        let Tasks { work, count, seen, .. } = plan.tasks(stream, reach);
        let SelfAttend { heads, head_size, .. } = *attend;
        assert!(3 * seen.end * query_bytes(attend) <= self.heads.bytes);

        let storing = Arguments { rows: seen.len() as u32, ..self.arguments(model, attend, seen.start) };
        let cost = Cost::moving(6 * seen.len() * 3 * heads * head_size);
        stream.launch(kernels.store, (seen.len() * 2 * heads).div_ceil(CTA_HEADS), &storing, cost);

        let first_row = plan.rows.start;
        let attending =
            Arguments { list: work.list, window: reach as u32 + 1, ..self.arguments(model, attend, first_row) };
        let ctas = (count * heads * kernels.passes).min(kernels.resident_ctas * stream.multiprocessors());
        let cost = Cost {
            operations: 4 * work.scores * heads * head_size,
            ..Cost::moving(2 * seen.len() * query_bytes(attend))
        };
        stream.launch(kernels.attend, ctas, &attending.writing(output, first_row), cost);
    }

    /// Returns what both kernels take, for the rows from `first_row` on.
    fn arguments(&self, model: &Model, attend: &SelfAttend, first_row: usize) -> Arguments {
        let input = &model.buffers[attend.input];
        let width = attend.heads * attend.head_size;
        let rotations = attend.rotations.map(|id| &model.buffers[id]);
        let norms = attend.norms.map(|norms| norms.map(|id| &model.norms[id]));
        let biases = attend.distance_biases.map(|id| &model.vectors[id]);
        let skipped_bytes = first_row * query_bytes(attend);
        Arguments {
            input_queries: input.row(first_row),
            keys: input.at(first_row, width),
            values: input.at(first_row, 2 * width),
            rotations: [rotations.map_or(0, |rotations| rotations.row(first_row)); 2],
            gains: norms.map_or([0; 3], |norms| norms.map(|norm| norm.gains.address)),
            distance_biases: biases.map_or(0, |biases| biases.address),
            queries: self.heads.address + skipped_bytes as Address,
            packed: self.heads.address + (self.heads.bytes / 3 + 2 * skipped_bytes) as Address,
            query_stride: input.stride() as u32,
            key_stride: input.stride() as u32,
            rotation_stride: rotations.map_or(0, |rotations| rotations.stride() as u32),
            kv_heads: attend.heads as u32,
            epsilons: norms.map_or([0.0; 3], |norms| norms.map(|norm| norm.epsilon)),
            exponent_scale: LOG2_E * attend.score_scale,
            biased_distance: biases.map_or(0, |biases| (biases.bytes / size_of::<f32>() / attend.heads / 2) as u32),
            bias_scale: attend.score_scale.recip(),
            ..Arguments::zeroed()
        }
    }
}
