//! Linear layers whose weights stay in the layouts of [`flowrig_quant::groups`]: int4, GGUF's types, GPTQ and AWQ.
//!
//! A *panel* holds the weights of one register tile's outputs, which are its *columns*, as a list of groups. Each group
//! is the codes of its units, then each column's scale in f16, then any minima. A *unit* is 16 inputs, or four
//! iterations (*steps*) of the integer product. Its codes are packed into *planes* of one 32-bit lane for each column,
//! and take one plane for every two bits of their width. The product uses *levels*, the integers that codes stand for,
//! plus an offset that makes them unsigned. Each column's scales are relative to a power of two in `Linear::scales`.

#[cfg(target_arch = "x86_64")]
pub(super) mod amx;
mod batch;
mod chunk;
mod decode;
mod encode;
#[cfg(target_arch = "aarch64")]
pub(super) mod i8mm;
mod pack;
mod panel;
mod product;

use std::ops::Range;
use std::sync::Arc;

use flowrig_quant::groups::{BLOCK, Codes, Layout, UNIT};
pub(super) use pack::read_column;
pub(super) use product::{MAX_ROWS, TASK_ROWS, run};

/// The number of inputs that one lane multiplies in a step.
const LANE_BYTES: usize = 4;
const UNIT_STEPS: usize = UNIT / LANE_BYTES;
/// Up to the first level, some CPUs have a faster product. Up to the second, they can add two steps in 16 bits.
const MAX_NARROW_LEVEL: u8 = 127;
const MAX_PAIRED_LEVEL: u8 = 63;

pub(super) struct Groups {
    pub is_rotated: bool,
    /// Whether the weights are not rotated, and all have the layout of MXFP4.
    pub is_mxfp4: bool,
    /// See `Scheme::order`. Experts share one encoded input, so the first busy expert's order applies to all.
    order: Option<Vec<u32>>,
    pub panels: Vec<Panel>,
}

impl Groups {
    /// Returns the steps in each of a panel's groups, if they all have as many.
    pub fn common_steps(&self, panel: usize) -> Option<usize> {
        let runs = &self.panels[panel].runs;
        runs.iter().all(|run| run.layout.group == runs[0].layout.group).then(|| runs[0].layout.group / LANE_BYTES)
    }
}

pub(super) struct Panel {
    pub bytes: Range<usize>,
    runs: Arc<[Run]>,
}

/// A stretch of a panel's inner dimension that has one layout.
#[derive(Clone, Copy)]
struct Run {
    layout: Layout,
    units: usize,
    offset: u8,
    /// The largest level plus `offset`.
    top_level: u8,
    /// For four-bit codes, this maps each code to its level plus `offset`.
    table: [u8; 16],
}

impl Run {
    fn new(layout: Layout, blocks: usize) -> Self {
        let levels = layout.codes.levels();
        let offset = levels.iter().min().map_or(0, |&least| least.min(0).unsigned_abs());
        let unsigned = |level: &i8| level.cast_unsigned().wrapping_add(offset);
        let table = if let Codes::Four(levels) = &layout.codes { levels.each_ref().map(unsigned) } else { [0; 16] };
        let top_level = levels.iter().map(unsigned).max().unwrap_or(0);
        Self { layout, units: blocks * BLOCK / UNIT, offset, top_level, table }
    }

    #[inline(always)]
    fn group_units(&self) -> usize {
        self.layout.group / UNIT
    }

    /// Returns the size of the run in one column of the panel.
    #[inline(always)]
    fn bytes(&self) -> usize {
        self.units / self.group_units() * self.layout.group_bytes()
    }
}
