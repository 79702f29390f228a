//! Fits attention's kernels to a layer's heads and to the GPU's shared memory and registers.

use std::io;

use flowrig_program::{Attend, Program, SelfAttend};
use flowrig_quant::FloatFormat;

use super::arguments::Arguments;
use super::layout::{CTA_HEADS, HEAD_LANES, Layout};
use super::partitions::TILE;
use crate::gpu::Gpu;
use crate::kernel::{Kernel, Source, Variant, source};
use crate::stream::Stream;

/// Whether prefill uses Hopper's warpgroup products. They give the bits of `mma`, which decode uses.
const PREFILLS_WITH_WARPGROUPS: bool = true;

/// The most queries in a task of each kernel.
pub(super) const DECODE_QUERIES: usize = 16;
pub(super) const PREFILL_QUERIES: usize = 128;
pub(super) const GATHER_QUERIES: usize = 32;

pub(super) const PREFILL_THREADS: usize = 256;
/// The registers of the gathering kernel set these limits.
const MAX_QUERY_WIDTH: usize = 576;
const MAX_VALUE_WIDTH: usize = 512;
/// Each CTA takes so much shared memory beyond what it asks for.
pub(super) const RESERVED_SHARED_BYTES: usize = 1024;

/// All that attention's kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Shape {
    pub layout: Layout,
    /// The number of query heads that share a KV head.
    pub group: usize,
    has_cap: bool,
    /// An encoder has no cache.
    is_paged: bool,
    sees_whole_crops: bool,
    rotary_pairs: usize,
    /// This says whether the queries, the keys and the values have a norm.
    has_norms: [bool; 3],
    vector_len: usize,
}

#[derive(Clone, Copy)]
pub(super) struct ShapeKernels {
    pub store: Kernel<Arguments>,
    /// These are the prefill and the decode kernel, or for a gathered cache those that gather and that fold.
    pub attend: [Kernel<Arguments>; 2],
    /// In a layer that sees whole crops, this takes the place of the first of those if the batch has crops.
    pub within_crops: Option<Kernel<Arguments>>,
    /// Only a quantized cache has this.
    pub unrotate: Option<Kernel<Arguments>>,
    /// So many CTAs of the kernel that decodes fit a multiprocessor.
    pub resident_ctas: usize,
    /// The prefill kernel goes through a context so many times, each for some channels of the values.
    pub passes: usize,
}

impl Shape {
    /// `layout` is that of the operation's cache.
    pub fn of(program: &Program, attend: &Attend, layout: Layout) -> Self {
        let layout = Layout { is_latent: attend.is_latent, ..layout };
        let rotary_pairs = program.buffers[attend.rotations].columns / 2;
        let Attend { query_norm, stored, .. } = *attend;
        let norms = stored.map_or([query_norm, query_norm, None], |own| [query_norm, own.key_norm, own.value_norm]);
        let [first_key, first_value] = stored.map_or([0; 2], |own| [own.first_key, own.first_value]);
        Self {
            layout,
            group: attend.heads / program.paged_caches[attend.cache].kv_heads,
            has_cap: attend.score_cap.is_some(),
            is_paged: true,
            sees_whole_crops: attend.sees_whole_crops,
            rotary_pairs,
            has_norms: norms.map(|norm| norm.is_some()),
            vector_len: layout.vector_len(&[rotary_pairs, first_key, first_value]),
        }
    }

    pub fn of_encoder(program: &Program, attend: &SelfAttend, format: FloatFormat) -> Self {
        let size = attend.head_size;
        let layout =
            Layout { key_size: size, value_size: size, format: format.into(), is_latent: false, is_gathered: false };
        let rotary_pairs = attend.rotations.map_or(0, |rotations| program.buffers[rotations].columns / 2);
        Self {
            layout,
            group: 1,
            has_cap: false,
            is_paged: false,
            sees_whole_crops: false,
            rotary_pairs,
            has_norms: [attend.norms.is_some(); 3],
            vector_len: layout.vector_len(&[rotary_pairs]),
        }
    }

    /// Returns the size of the saved state of one query's softmax.
    pub fn state_bytes(&self) -> usize {
        (self.layout.value_width() + 4) * size_of::<f32>()
    }

    pub fn variant(
        &self,
        source: Source,
        threads: usize,
        shared_bytes: usize,
        own: &[(&'static str, usize)],
    ) -> Variant {
        let common = [("GROUP", self.group), ("HAS_CAP", self.has_cap.into()), ("IS_PAGED", self.is_paged.into())];
        Variant { source, constants: [&self.layout.constants()[..], &common, own].concat(), threads, shared_bytes }
    }

    /// Returns the constants of the kernels that prepare heads.
    fn head_constants(&self) -> [(&'static str, usize); 5] {
        let [query, key, value] = self.has_norms.map(usize::from);
        [
            ("ROTARY_PAIRS", self.rotary_pairs),
            ("VECTOR", self.vector_len),
            ("HAS_QUERY_NORM", query),
            ("HAS_KEY_NORM", key),
            ("HAS_VALUE_NORM", value),
        ]
    }

    /// Returns a kernel that works on single heads.
    pub fn per_head(&self, source: Source) -> Variant {
        self.variant(source, CTA_HEADS * HEAD_LANES, 0, &self.head_constants())
    }

    /// Returns the error for heads that no variant of a kernel can take.
    pub fn too_wide(&self) -> io::Error {
        let Layout { key_size, value_size, format, .. } = self.layout;
        let heads = format!("keys of {key_size} and values of {value_size} channels in {format}");
        let message = format!("attention over {heads} does not fit a multiprocessor of this GPU");
        io::Error::new(io::ErrorKind::Unsupported, message)
    }

    /// Returns the decode kernel, and how many of its CTAs fit a multiprocessor. A CTA copies nothing between two
    /// tasks, so several with short pipelines are better than one with a long one.
    fn decode(&self, gpu: &Gpu) -> Option<(Variant, usize)> {
        let layout = &self.layout;
        let [key_width, value_width] = [layout.key_width(), layout.value_width()];
        let widest = key_width.max(value_width);
        let new_row = self.group.min(DECODE_QUERIES) * (key_width + 8) + key_width + value_width;
        let exchange_bytes = DECODE_QUERIES * TILE * size_of::<f32>() + new_row * size_of::<u16>() + 16;
        let most_resident = if widest <= 128 { 3 } else { 2 };
        let choices = [(3, 5), (3, 4), (2, 5), (2, 4), (2, 3), (2, 2), (1, 4), (1, 3), (1, 2), (1, 1)];
        choices.into_iter().find_map(|(resident, ahead)| {
            let stage_bytes = layout.stage_bytes(widest * size_of::<u16>(), layout.format.head_bytes(widest), 1, ahead);
            let bytes = TILE * stage_bytes + exchange_bytes;
            let fits = resident * bytes + (resident - 1) * RESERVED_SHARED_BYTES <= gpu.properties.shared_bytes;
            let constants =
                [&self.head_constants()[..], &[("AHEAD", ahead), ("MOST_RESIDENT", most_resident)]].concat();
            let variant = || (self.variant(source!("attention_decode"), 128, bytes, &constants), resident);
            (fits && resident <= most_resident).then(variant)
        })
    }

    /// Returns the prefill kernel with passes of this `width` and so many steps `ahead`, if it fits.
    fn prefill_with(&self, gpu: &Gpu, width: usize, ahead: usize) -> Option<Variant> {
        let layout = &self.layout;
        let suits_warpgroups = layout.key_width() <= 128 && width.is_multiple_of(32) && ahead > 1;
        let uses_warpgroups = PREFILLS_WITH_WARPGROUPS && gpu.is_hopper && suits_warpgroups;
        let in_use = if uses_warpgroups { 2 } else { usize::from(!layout.is_quantized()) };
        let wide_bytes = (layout.key_width() + width) * size_of::<u16>();
        let stage_bytes = TILE * layout.stage_bytes(wide_bytes, layout.position_bytes(), in_use, ahead);
        // A lane has a register for every four channels of a query, and one for each channel of a pass. Where these
        // leave too few, it parks some in shared memory, if need be in the place of the second step's values.
        let is_crowded = layout.key_width() / 4 + width > 176;
        let reused_bytes = if ahead == 1 && !layout.is_quantized() { TILE * width * size_of::<u16>() } else { 0 };
        let choices: &[_] = if is_crowded { &[(48, 0), (32, 0), (16, 0), (16, reused_bytes)] } else { &[(0, 0)] };
        choices.iter().find_map(|&(parked, saved_bytes)| {
            let bytes = stage_bytes - saved_bytes + parked * PREFILL_THREADS * size_of::<f32>();
            let constants = [
                ("AHEAD", ahead),
                ("PASS_WIDTH", width),
                ("USES_WARPGROUPS", uses_warpgroups.into()),
                ("PARKED", parked),
            ];
            let variant = || self.variant(source!("attention_prefill"), PREFILL_THREADS, bytes, &constants);
            (bytes <= gpu.properties.shared_bytes).then(variant)
        })
    }

    /// Returns the prefill kernel with the fewest passes that fits, and their number.
    fn prefill(&self, gpu: &Gpu) -> Option<(Variant, usize)> {
        let value_width = self.layout.value_width();
        let all_passes = value_width.div_ceil(128)..=value_width / 16;
        all_passes.flat_map(|passes| [3, 2, 1].map(|ahead| (passes, ahead))).find_map(|(passes, ahead)| {
            let width = value_width.div_ceil(passes).next_multiple_of(16);
            Some((self.prefill_with(gpu, width, ahead)?, value_width.div_ceil(width)))
        })
    }

    fn gather(&self, gpu: &Gpu) -> Option<Variant> {
        const ROWS: usize = TILE / 2;
        // This is the size of the kernel's `Exchange`.
        let query_bytes = (ROWS + 8) * (4 * size_of::<f32>() + size_of::<u16>()) + 5 * size_of::<f32>();
        let (ahead, bytes) = self.layout.gathering(gpu, ROWS, GATHER_QUERIES * query_bytes)?;
        let fits = self.layout.query_width() <= MAX_QUERY_WIDTH && self.layout.value_width() <= MAX_VALUE_WIDTH;
        fits.then(|| self.variant(source!("attention_gather"), 256, bytes, &[("AHEAD", ahead)]))
    }

    pub fn declare(&self, stream: &mut Stream) -> io::Result<ShapeKernels> {
        let gpu = &stream.gpu;
        let variants = if self.layout.is_gathered {
            self.gather(gpu).map(|gather| ((gather, 1), (self.variant(source!("attention_fold"), 128, 0, &[]), 1)))
        } else {
            self.prefill(gpu).zip(self.decode(gpu))
        };
        let ((first, passes), (second, resident_ctas)) = variants.ok_or_else(|| self.too_wide())?;
        let seeing_ahead = |sees: bool| {
            let constants = [&first.constants[..], &[("SEES_AHEAD", sees.into())]].concat();
            Variant { constants, ..first.clone() }
        };
        let kernels = &mut stream.kernels;
        let unrotate = self.layout.is_quantized().then(|| self.per_head(source!("attention_unrotate")));
        Ok(ShapeKernels {
            store: kernels.declare(self.per_head(source!("attention_store"))),
            attend: [seeing_ahead(false), second].map(|variant| kernels.declare(variant)),
            within_crops: self.sees_whole_crops.then(|| kernels.declare(seeing_ahead(true))),
            unrotate: unrotate.map(|variant| kernels.declare(variant)),
            resident_ctas,
            passes,
        })
    }
}
