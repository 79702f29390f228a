//! Fits attention's kernels to a layer's heads and to the GPU's shared memory and registers.

use std::io;

use flowrig_program::{Attend, PagedCache, Program};
use flowrig_quant::cache::HEAD_MULTIPLE;
use flowrig_quant::{CacheFormat, FloatFormat};

use super::arguments::Arguments;
use super::partitions::TILE;
use crate::gpu::Gpu;
use crate::kernel::{Kernel, Source, Variant, source};
use crate::stream::Stream;

/// Whether prefill uses Hopper's warpgroup products. They give the bits of `mma`, which decode uses.
const PREFILLS_WITH_WARPGROUPS: bool = true;

/// The most queries in a task of either kernel.
pub(super) const DECODE_QUERIES: usize = 16;
pub(super) const PREFILL_QUERIES: usize = 128;

/// The kernels that work on single heads take so many in a CTA.
pub(super) const CTA_HEADS: usize = 16;
const HEAD_LANES: usize = 16;

/// A lane holds a quarter of a key's width in registers, which sets this limit.
const MAX_HEAD_SIZE: usize = 512;
/// Each CTA takes so much shared memory beyond what it asks for.
const RESERVED_SHARED_BYTES: usize = 1024;

/// All that attention's kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Shape {
    pub key_size: usize,
    pub value_size: usize,
    /// The number of query heads that share a KV head.
    pub group: usize,
    rotary_pairs: usize,
    has_norms: bool,
    has_cap: bool,
    pub format: CacheFormat,
}

#[derive(Clone, Copy)]
pub(super) struct ShapeKernels {
    pub store: Kernel<Arguments>,
    pub decode: Kernel<Arguments>,
    pub prefill: Kernel<Arguments>,
    /// Only a quantized cache has this.
    pub unrotate: Option<Kernel<Arguments>>,
    /// So many CTAs of the decode kernel fit a multiprocessor.
    pub resident_ctas: usize,
    /// The prefill kernel goes through a context so many times, each for some channels of the values.
    pub passes: usize,
}

impl Shape {
    pub fn of(program: &Program, attend: &Attend, format: CacheFormat) -> Self {
        let PagedCache { kv_heads, key_head_size, value_head_size, .. } = program.paged_caches[attend.cache];
        Self {
            key_size: key_head_size,
            value_size: value_head_size,
            group: attend.heads / kv_heads,
            rotary_pairs: program.buffers[attend.rotations].columns / 2,
            has_norms: attend.query_norm.is_some(),
            has_cap: attend.score_cap.is_some(),
            format,
        }
    }

    pub fn key_width(&self) -> usize {
        self.key_size.next_multiple_of(HEAD_MULTIPLE)
    }

    pub fn value_width(&self) -> usize {
        self.value_size.next_multiple_of(HEAD_MULTIPLE)
    }

    pub fn is_quantized(&self) -> bool {
        !matches!(self.format, CacheFormat::Float(_))
    }

    /// Returns the size of the saved state of one query's softmax.
    pub fn state_bytes(&self) -> usize {
        (self.value_width() + 4) * size_of::<f32>()
    }

    pub fn position_bytes(&self) -> usize {
        self.format.head_bytes(self.key_size) + self.format.head_bytes(self.value_size)
    }

    /// Returns the size of `Stages` in `kernels/attention_copies.cuh`, for steps that have so many channels in 16 bits
    /// and so many bytes for each position in the cache.
    fn stage_bytes(&self, channels: usize, cached_bytes: usize, in_use: usize, ahead: usize) -> usize {
        let wide_bytes = channels * size_of::<u16>();
        let arriving_bytes = if self.is_quantized() { wide_bytes + ahead * cached_bytes } else { ahead * wide_bytes };
        TILE * (in_use * wide_bytes + arriving_bytes)
    }

    fn variant(&self, source: Source, threads: usize, shared_bytes: usize, own: &[(&'static str, usize)]) -> Variant {
        let bits = match self.format {
            CacheFormat::Float(_) => 16,
            CacheFormat::Int8 => 8,
            CacheFormat::Int4 => 4,
        };
        let common = [
            ("KEY_SIZE", self.key_size),
            ("VALUE_SIZE", self.value_size),
            ("GROUP", self.group),
            ("ROTARY_PAIRS", self.rotary_pairs),
            ("HAS_NORMS", self.has_norms.into()),
            ("HAS_CAP", self.has_cap.into()),
            ("CACHE_BITS", bits),
            ("IS_BF16", (self.format == FloatFormat::Bf16.into()).into()),
        ];
        Variant { source, constants: [&common, own].concat(), threads, shared_bytes }
    }

    /// Returns the decode kernel, and how many of its CTAs fit a multiprocessor. A CTA copies nothing between two
    /// tasks, so several with short pipelines are better than one with a long one.
    fn decode(&self, gpu: &Gpu) -> Option<(Variant, usize)> {
        let widest = self.key_width().max(self.value_width());
        let new_row = self.group.min(DECODE_QUERIES) * (self.key_width() + 8) + self.key_width() + self.value_width();
        let exchange_bytes = DECODE_QUERIES * TILE * size_of::<f32>() + new_row * size_of::<u16>() + 16;
        let most_resident = if widest <= 128 { 3 } else { 2 };
        let choices = [(3, 5), (3, 4), (2, 5), (2, 4), (2, 3), (2, 2), (1, 4), (1, 3), (1, 2), (1, 1)];
        choices.into_iter().find_map(|(resident, ahead)| {
            let bytes = self.stage_bytes(widest, self.format.head_bytes(widest), 1, ahead) + exchange_bytes;
            let fits = resident * bytes + (resident - 1) * RESERVED_SHARED_BYTES <= gpu.properties.shared_bytes;
            let constants = [("AHEAD", ahead), ("MOST_RESIDENT", most_resident)];
            let variant = || (self.variant(source!("attention_decode"), 128, bytes, &constants), resident);
            (fits && resident <= most_resident).then(variant)
        })
    }

    /// Returns the prefill kernel with the fewest passes that fits, and their number.
    fn prefill(&self, gpu: &Gpu) -> Option<(Variant, usize)> {
        // A lane has a register for every four channels of a query, and one for each channel of a pass.
        let widest_pass = 128 - self.key_width().saturating_sub(256) * 3 / 8;
        let all_passes = self.value_width().div_ceil(widest_pass / 16 * 16)..=self.value_width() / 16;
        all_passes.flat_map(|passes| [3, 2, 1].map(|ahead| (passes, ahead))).find_map(|(passes, ahead)| {
            let width = self.value_width().div_ceil(passes).next_multiple_of(16);
            let suits_warpgroups = self.key_width() <= 128 && width.is_multiple_of(32) && ahead > 1;
            let uses_warpgroups = PREFILLS_WITH_WARPGROUPS && gpu.is_hopper && suits_warpgroups;
            let in_use = if uses_warpgroups { 2 } else { usize::from(!self.is_quantized()) };
            let bytes = self.stage_bytes(self.key_width() + width, self.position_bytes(), in_use, ahead);
            let constants = [("AHEAD", ahead), ("PASS_WIDTH", width), ("USES_WARPGROUPS", uses_warpgroups.into())];
            let variant = self.variant(source!("attention_prefill"), 256, bytes, &constants);
            (bytes <= gpu.properties.shared_bytes).then(|| (variant, self.value_width().div_ceil(width)))
        })
    }

    pub fn declare(&self, stream: &mut Stream) -> io::Result<ShapeKernels> {
        let is_possible = self.key_size.max(self.value_size) <= MAX_HEAD_SIZE;
        let variants = is_possible.then(|| self.decode(&stream.gpu).zip(self.prefill(&stream.gpu))).flatten();
        let Some(((decode, resident_ctas), (prefill, passes))) = variants else {
            let Self { key_size, value_size, format, .. } = self;
            let heads = format!("keys of {key_size} and values of {value_size} channels in {format}");
            let message = format!("attention over {heads} does not fit a multiprocessor of this GPU");
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        };
        let per_head = |source| self.variant(source, CTA_HEADS * HEAD_LANES, 0, &[]);
        let kernels = &mut stream.kernels;
        Ok(ShapeKernels {
            store: kernels.declare(per_head(source!("attention_store"))),
            decode: kernels.declare(decode),
            prefill: kernels.declare(prefill),
            unrotate: self.is_quantized().then(|| kernels.declare(per_head(source!("attention_unrotate")))),
            resident_ctas,
            passes,
        })
    }
}
