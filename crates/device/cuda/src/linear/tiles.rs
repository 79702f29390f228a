//! The ways to divide a product among CTAs and warps. All give the same bits, so speed alone chooses between them.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::format::{Format, RUN_SLICES, SPLITS, STRIP_ROWS};
use crate::gpu::Gpu;
use crate::operand::Element;

/// More stages than this gain nothing.
const MAX_STAGES: usize = 16;
/// On Hopper, a tile for few rows takes at most this much shared memory, so that the next product fits beside it and
/// can fetch its first weights early.
const SHARING_BYTES: usize = 104 << 10;

/// The part of a product that a CTA computes at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tile {
    pub tokens: usize,
    /// So many warps take different weight rows, each `warp_strips` strips of 16.
    pub strip_warps: usize,
    pub warp_strips: usize,
    /// So many warps take the same weight rows, each for one partial sum.
    pub split_warps: usize,
    /// Whether it uses Hopper's warpgroup products.
    pub uses_warpgroups: bool,
    pub stage_slices: usize,
    pub stages: usize,
}

impl Tile {
    pub(super) fn strips(self) -> usize {
        self.strip_warps * self.warp_strips
    }

    /// One warp copies. The largest tiles have a whole warpgroup for that, which gives its registers to the others.
    pub(super) fn threads(self) -> usize {
        let needs_registers = self.uses_warpgroups && self.strip_warps == 8 && self.tokens >= 128;
        32 * (self.strip_warps * self.split_warps + if needs_registers { 4 } else { 1 })
    }

    /// Returns how many CTAs must fit the registers of a multiprocessor. A small tile leaves some for the next product
    /// and a small kernel. Two CTAs of 17 warps have 56 registers a thread, which hold the sums of only eight tokens.
    pub(super) fn resident_ctas(self) -> usize {
        match self.tokens * self.warp_strips {
            // With fewer than 80 registers a thread, the compiler runs a warpgroup's products one at a time.
            0..=16 if self.uses_warpgroups => 768 / self.threads(),
            0..=8 => (1024 / self.threads()).clamp(2, 4),
            9..=16 => (1024 / self.threads()).clamp(1, 4),
            _ => 1,
        }
    }

    pub(super) fn shared_bytes(self, format: Format) -> usize {
        let slice_bytes =
            self.tokens * format.slice_bytes() + self.strips() * format.piece_bytes(format.has_wide_codes);
        let barriers = 2 * size_of::<u64>();
        let partial_sums = (self.split_warps - 1) * self.strips() * self.tokens.div_ceil(8) * 4 * 32;
        self.stages * (self.stage_slices * slice_bytes + barriers) + partial_sums * size_of::<f32>()
    }

    /// Returns the tiles that may be the fastest for some product in this format, in rising order of their tokens.
    pub(super) fn all(gpu: &Gpu, format: Format) -> Vec<Self> {
        let shapes = match format.element {
            Element::Fp8 => Self::for_fp8(gpu),
            _ if format.splits() > 1 => Self::for_groups(gpu),
            _ => Self::for_plain_weights(gpu),
        };
        let mut tiles = Vec::from_iter(shapes.into_iter().filter_map(|tile| tile.with_stages(gpu, format)));
        tiles.sort_by_key(|tile| tile.tokens);
        tiles
    }

    fn warps(tokens: usize, [strip_warps, warp_strips]: [usize; 2], stage_slices: usize) -> Self {
        Self { tokens, strip_warps, warp_strips, split_warps: 1, uses_warpgroups: false, stage_slices, stages: 0 }
    }

    fn warpgroups(tokens: usize, groups: usize, stage_slices: usize) -> Self {
        Self { uses_warpgroups: true, ..Self::warps(tokens, [4 * groups, 1], stage_slices) }
    }

    fn for_few_rows(tokens: usize) -> [Self; 4] {
        [(2, 4), (3, 4), (4, 2), (2, 8)].map(|(warps, slices)| Self::warps(tokens, [warps, 1], slices))
    }

    fn for_some_rows(gpu: &Gpu) -> Vec<Self> {
        let warpgroups = |tokens| [1, 2].map(|groups| Self::warpgroups(tokens, groups, RUN_SLICES));
        match gpu.is_hopper {
            true => [32, 64, 96, 128].into_iter().flat_map(warpgroups).collect(),
            false => [32, 64].map(|tokens| Self::warps(tokens, [4, 1], RUN_SLICES)).into(),
        }
    }

    fn for_many_rows(gpu: &Gpu) -> Vec<Self> {
        match gpu.is_hopper {
            true => [128, 160, 192, 224, 256].map(|tokens| Self::warpgroups(tokens, 2, 1)).into(),
            false => vec![Self::warps(64, [4, 2], 1), Self::warps(96, [8, 2], 1), Self::warps(112, [4, 2], 1)],
        }
    }

    fn for_plain_weights(gpu: &Gpu) -> Vec<Self> {
        let few = [1, 8, 16, 32].into_iter().flat_map(Self::for_few_rows);
        few.chain(Self::for_some_rows(gpu)).chain(Self::for_many_rows(gpu)).collect()
    }

    fn for_groups(gpu: &Gpu) -> Vec<Self> {
        let few = [1, 8, 16, 32].into_iter().flat_map(|tokens| {
            let turns = if tokens == 1 { 2 } else { 1 };
            [([2, 1], turns), ([3, 1], turns), ([2, 2], 1), ([4, 1], 1)].map(|(warps, turns)| Self {
                split_warps: SPLITS,
                ..Self::warps(tokens, warps, turns * SPLITS * RUN_SLICES)
            })
        });
        few.chain(Self::for_some_rows(gpu)).collect()
    }

    /// `mma` and `wgmma` round sums of FP8 differently, so all tiles of a GPU use the same one. Each slice has
    /// sums of its own beside the tile's, so the registers hold fewer tokens than in other formats.
    fn for_fp8(gpu: &Gpu) -> Vec<Self> {
        if !gpu.is_hopper {
            let few = [8, 16, 32].into_iter().flat_map(Self::for_few_rows);
            let many = [(64, [4, 2]), (64, [8, 1]), (128, [4, 1])].map(|(tokens, warps)| Self::warps(tokens, warps, 1));
            return few.chain(Self::for_some_rows(gpu)).chain(many).collect();
        }
        let few = [8, 16, 32, 64].map(|tokens| [(tokens, 1, 2), (tokens, 1, 4), (tokens, 2, 2)]).concat();
        let many = [(96, 1, 1), (96, 2, 1), (128, 1, 1), (128, 2, 1), (160, 2, 1)];
        few.into_iter().chain(many).map(|(tokens, groups, slices)| Self::warpgroups(tokens, groups, slices)).collect()
    }

    /// Gives the tile as many stages as fit, if two do.
    fn with_stages(self, gpu: &Gpu, format: Format) -> Option<Self> {
        let within = |bytes: usize, least: usize| {
            let all = (least..=MAX_STAGES).rev().map(|stages| Self { stages, ..self });
            all.into_iter().find(|tile| tile.shared_bytes(format) <= bytes.min(gpu.properties.shared_bytes))
        };
        within(SHARING_BYTES, 3).filter(|_| self.tokens <= 32).or_else(|| within(usize::MAX, 2))
    }

    /// Says whether the tile is worth timing for an operand, or an expert, with about so many rows.
    pub(super) fn suits(self, rows: usize, largest_tokens: usize) -> bool {
        match rows {
            0..=32 => (rows / 2..=(2 * rows - 1).max(8)).contains(&self.tokens) && (self.tokens > 1 || rows == 1),
            _ => ((rows / 4).clamp(32, largest_tokens / 2)..=2 * rows).contains(&self.tokens),
        }
    }
}

impl fmt::Display for Tile {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { tokens, stages, stage_slices, .. } = self;
        let instruction = if self.uses_warpgroups { "wgmma" } else { "mma" };
        let warps = self.strip_warps * self.split_warps;
        write!(
            formatter,
            "{instruction} {tokens}x{} ({warps} warps, {stages}x{stage_slices} slices)",
            self.strips() * STRIP_ROWS
        )
    }
}
