//! Fits the kernels of a scan to its heads and to the GPU.

use std::io;

use flowrig_program::{OutputGate, Program, Rule, Scan};

use super::Arguments;
use super::plan::RUN_TOKENS;
use crate::kernel::{Kernel, Variant, source};
use crate::stream::Stream;

/// A CTA's registers hold a whole head's state, which sets this limit.
const MAX_HEAD_SIZE: usize = 256;
/// The kernel for short spans has a warp for each token, and at least one for each of four other jobs.
const MAX_SHORT_TOKENS: usize = 8;
const MIN_SHORT_WARPS: usize = 4;
/// A warp of that kernel holds so many columns of a state.
const SHORT_WARP_COLUMNS: usize = 16;
/// The kernel for long spans holds so many in a CTA.
pub(super) const LONG_CTA_COLUMNS: usize = 32;
/// Keys are padded to a multiple of this.
const KEY_MULTIPLE: usize = 32;
/// The kernel that filters long spans takes so many heads in a CTA.
pub(super) const FILTER_CTA_HEADS: usize = 4;

/// All that the kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    is_mamba: bool,
    /// Whether the output gate is SiLU, and not the sigmoid.
    has_silu: bool,
    has_bias: bool,
    key_size: usize,
    value_size: usize,
    /// The number of value heads that share a key head.
    group: usize,
    taps: usize,
    /// Whether every head and every row of a state starts at a multiple of 16 bytes.
    pub is_aligned: bool,
}

#[derive(Clone, Copy)]
pub(super) struct ShapeKernels {
    pub short: Kernel<Arguments>,
    pub filter: Kernel<Arguments>,
    pub long: Kernel<Arguments>,
    /// Only the delta rule has this step.
    pub norm: Option<Kernel<Arguments>>,
}

impl Shape {
    pub fn of(program: &Program, scan: &Scan) -> Self {
        let [history, state] = [scan.history, scan.state].map(|id| program.state_caches[id].offset);
        let lengths = [scan.key_head_size, scan.value_head_size, history, state, program.state_len()];
        Self {
            is_mamba: matches!(scan.rule, Rule::Mamba { .. }),
            has_silu: !matches!(scan.rule, Rule::Delta { gate: OutputGate::Sigmoid, .. }),
            has_bias: scan.filter_bias.is_some(),
            key_size: scan.key_head_size,
            value_size: scan.value_head_size,
            group: scan.value_heads / scan.key_heads,
            taps: scan.width,
            is_aligned: lengths.iter().all(|len| len.is_multiple_of(4)),
        }
    }

    fn short_warps(&self) -> usize {
        self.value_size.div_ceil(SHORT_WARP_COLUMNS).max(MIN_SHORT_WARPS)
    }

    /// Returns the most tokens of a short span.
    pub fn short_tokens(&self) -> usize {
        self.short_warps().min(MAX_SHORT_TOKENS)
    }

    /// Returns the size of `Stage` in `kernels/scan_state.cuh`.
    fn stage_bytes(&self, tokens: usize, columns: usize) -> usize {
        let floats = tokens * (2 * self.key_size.next_multiple_of(KEY_MULTIPLE) + columns + 2);
        floats.next_multiple_of(4) * size_of::<f32>()
    }

    fn check(&self) -> io::Result<()> {
        let Self { key_size, value_size, taps, .. } = *self;
        let layer = if self.is_mamba { "a Mamba layer" } else { "a Gated DeltaNet" };
        let message = if key_size.max(value_size) > MAX_HEAD_SIZE {
            format!(
                "{layer} has heads of {key_size} by {value_size}, but the CUDA device takes at most \
                 {MAX_HEAD_SIZE} by {MAX_HEAD_SIZE}"
            )
        } else if taps > RUN_TOKENS {
            format!("{layer} has a convolution of {taps}, but the CUDA device takes at most {RUN_TOKENS}")
        } else {
            return Ok(());
        };
        Err(io::Error::new(io::ErrorKind::Unsupported, message))
    }

    pub fn declare(&self, stream: &mut Stream) -> io::Result<ShapeKernels> {
        self.check()?;
        let short_tokens = self.short_tokens();
        let value_width = self.value_size.next_multiple_of(SHORT_WARP_COLUMNS);
        let other_bytes = (2 * short_tokens * value_width + MAX_SHORT_TOKENS) * size_of::<f32>();
        let short_bytes = self.stage_bytes(short_tokens, value_width) + other_bytes;
        // One CTA's state travels while another computes, if the registers allow.
        let resident_ctas = if self.key_size.max(self.value_size) <= 128 { 2 } else { 1 };

        // The kernel for long spans has two stages, and two of its CTAs should fit a multiprocessor.
        let gate_bytes = usize::from(self.is_mamba) * LONG_CTA_COLUMNS * size_of::<f32>();
        let long_bytes = |tokens| 2 * (self.stage_bytes(tokens, LONG_CTA_COLUMNS) + tokens * gate_bytes);
        let stage_tokens = if 2 * long_bytes(32) < stream.gpu.properties.shared_bytes { 32 } else { 16 };

        let common = [
            ("IS_MAMBA", self.is_mamba.into()),
            ("HAS_SILU", self.has_silu.into()),
            ("HAS_BIAS", self.has_bias.into()),
            ("KEY_SIZE", self.key_size),
            ("VALUE_SIZE", self.value_size),
            ("GROUP", self.group),
            ("TAPS", self.taps),
            ("RUN_TOKENS", RUN_TOKENS),
            ("IS_ALIGNED", self.is_aligned.into()),
        ];
        let mut declare = |source, warps: usize, shared_bytes, own: &[(&'static str, usize)]| {
            let constants = [&common, own].concat();
            stream.kernels.declare(Variant { source, constants, threads: 32 * warps, shared_bytes })
        };
        let short = [("SHORT_TOKENS", short_tokens), ("RESIDENT_CTAS", resident_ctas)];
        Ok(ShapeKernels {
            short: declare(source!("scan_short"), self.short_warps(), short_bytes, &short),
            filter: declare(source!("scan_filter"), FILTER_CTA_HEADS, 0, &[]),
            long: declare(source!("scan_long"), 4, long_bytes(stage_tokens), &[("STAGE_TOKENS", stage_tokens)]),
            norm: (!self.is_mamba).then(|| declare(source!("scan_norm"), RUN_TOKENS, 0, &[])),
        })
    }
}
