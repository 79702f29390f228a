//! How the heads of a paged cache lie in global and in shared memory, as `kernels/cache.cuh` and `kernels/gather.cuh`
//! define it.

use flowrig_program::{Operation, PagedCache, PagedCacheId, Program};
use flowrig_quant::cache::HEAD_MULTIPLE;
use flowrig_quant::{CacheFormat, FloatFormat};

use crate::gpu::Gpu;

/// The kernels that work on single heads take so many in a CTA, with so many lanes for each.
pub(super) const CTA_HEADS: usize = 16;
pub(super) const HEAD_LANES: usize = 16;

/// The prefill and the decode kernel hold whole queries in a warp's registers, which sets this limit.
pub(super) const MAX_UNGATHERED_SIZE: usize = 256;
/// A gathering kernel has at most so many steps on their way, and no more than hide the latency of memory.
const MAX_GATHERED_AHEAD: usize = 6;
const MAX_BYTES_AHEAD: usize = 112 << 10;
/// Rows in shared memory are padded by this, and copies take aligned runs of it.
const RUN_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Layout {
    pub key_size: usize,
    pub value_size: usize,
    pub format: CacheFormat,
    pub is_latent: bool,
    /// Whether each position's channels lie together, so that any positions can be read without waste.
    pub is_gathered: bool,
}

impl Layout {
    /// Returns the layout for an operation that is not latent. All operations on a cache must agree on the order of its
    /// channels, so one that needs it gathered decides for all.
    pub fn of(program: &Program, cache: PagedCacheId, format: CacheFormat) -> Self {
        let PagedCache { key_head_size: key_size, value_head_size: value_size, .. } = program.paged_caches[cache];
        let gathers = |operation: &Operation| match operation {
            Operation::Attend(attend) => attend.cache == cache && (attend.is_latent || attend.selection.is_some()),
            Operation::Index(index) => index.cache == cache,
            _ => false,
        };
        let is_gathered = key_size.max(value_size) > MAX_UNGATHERED_SIZE || program.device_operations().any(gathers);
        Self { key_size, value_size, format, is_latent: false, is_gathered }
    }

    pub fn key_width(&self) -> usize {
        self.key_size.next_multiple_of(HEAD_MULTIPLE)
    }

    pub fn value_width(&self) -> usize {
        self.value_size.next_multiple_of(HEAD_MULTIPLE)
    }

    pub fn query_width(&self) -> usize {
        self.key_width() + if self.is_latent { self.value_width() } else { 0 }
    }

    pub fn is_quantized(&self) -> bool {
        !matches!(self.format, CacheFormat::Float(_))
    }

    pub fn position_bytes(&self) -> usize {
        self.format.head_bytes(self.key_size) + self.format.head_bytes(self.value_size)
    }

    fn bits(&self) -> usize {
        match self.format {
            CacheFormat::Float(_) => 16,
            CacheFormat::Int8 => 8,
            CacheFormat::Int4 => 4,
        }
    }

    pub fn constants(&self) -> [(&'static str, usize); 6] {
        [
            ("KEY_SIZE", self.key_size),
            ("VALUE_SIZE", self.value_size),
            ("CACHE_BITS", self.bits()),
            ("IS_BF16", (self.format == FloatFormat::Bf16.into()).into()),
            ("IS_LATENT", self.is_latent.into()),
            ("IS_GATHERED", self.is_gathered.into()),
        ]
    }

    /// Returns the number of floats that kernels load at once from heads that these offsets lead to.
    pub fn vector_len(&self, offsets: &[usize]) -> usize {
        if [self.key_size, self.value_size].iter().chain(offsets).all(|offset| offset.is_multiple_of(4)) {
            4
        } else {
            1
        }
    }

    /// Returns the size of `Stages` in `kernels/stages.cuh` for one position, which takes so many bytes in 16 bits and
    /// so many when it arrives.
    pub fn stage_bytes(&self, wide_bytes: usize, copied_bytes: usize, in_use: usize, ahead: usize) -> usize {
        in_use * wide_bytes + if self.is_quantized() { wide_bytes + ahead * copied_bytes } else { ahead * wide_bytes }
    }

    /// Returns how many steps ahead a kernel gathers tiles of so many `rows`, and its shared memory with `other_bytes`.
    pub fn gathering(&self, gpu: &Gpu, rows: usize, other_bytes: usize) -> Option<(usize, usize)> {
        let wide_bytes = self.query_width().max(self.value_width()) * size_of::<u16>() + RUN_BYTES;
        let [key, value] = [self.key_width(), self.value_width()]
            .map(|width| (width * self.bits() / 8).next_multiple_of(RUN_BYTES) + RUN_BYTES);
        let copied_bytes = if self.is_latent { key + value } else { key.max(value) };
        let in_use = usize::from(!self.is_quantized());
        (1..=MAX_GATHERED_AHEAD).rev().find_map(|ahead| {
            let bytes = rows * self.stage_bytes(wide_bytes, copied_bytes, in_use, ahead);
            let is_useful = bytes - rows * wide_bytes <= MAX_BYTES_AHEAD;
            (is_useful && bytes + other_bytes <= gpu.properties.shared_bytes).then_some((ahead, bytes + other_bytes))
        })
    }
}
