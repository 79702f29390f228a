//! Weights that stay in the layouts of [`flowrig_quant::groups`].
//!
//! A panel is a list of groups, each its units' codes, then each column's scale in f16, then any minima. A unit is four
//! steps of the integer product, packed into as many planes as its codes have pairs of bits. Codes stand for levels
//! plus an offset that makes them unsigned. Each column's scales are relative to a power of two in `Linear::scales`.

mod encode;
mod pack;
mod product;

use std::ops::Range;
use std::sync::Arc;

use flowrig_quant::groups::{BLOCK, Codes, Layout, UNIT};
pub(super) use pack::read_column;
pub(super) use product::{MAX_ROWS, run};

/// Inputs that one lane takes in a step.
const LANE_BYTES: usize = 4;
const UNIT_STEPS: usize = UNIT / LANE_BYTES;

pub(super) struct Groups {
    pub is_rotated: bool,
    /// Of experts, the first that has rows gives it for all.
    order: Option<Vec<u32>>,
    pub panels: Vec<Panel>,
}

pub(super) struct Panel {
    pub bytes: Range<usize>,
    runs: Arc<[Run]>,
}

/// Consecutive blocks of a panel that have one layout.
#[derive(Clone, Copy)]
struct Run {
    layout: Layout,
    units: usize,
    offset: u8,
    /// Whether no level with its offset is above 127.
    is_narrow: bool,
    /// For four-bit codes: each level with its offset.
    table: [u8; 16],
}

impl Run {
    fn new(layout: Layout, blocks: usize) -> Self {
        let levels = layout.codes.levels();
        let offset = levels.iter().min().map_or(0, |&least| least.min(0).unsigned_abs());
        let unsigned = |level: &i8| level.cast_unsigned().wrapping_add(offset);
        let table = if let Codes::Four(levels) = &layout.codes { levels.each_ref().map(unsigned) } else { [0; 16] };
        let is_narrow = levels.iter().all(|level| unsigned(level) < 128);
        Self { layout, units: blocks * BLOCK / UNIT, offset, is_narrow, table }
    }

    #[inline(always)]
    fn group_units(&self) -> usize {
        self.layout.group / UNIT
    }

    /// Of one column.
    #[inline(always)]
    fn bytes(&self) -> usize {
        self.units / self.group_units() * self.layout.group_bytes()
    }
}
