//! Linear layers: packed once, then multiplied in register tiles with the norm before and the activation after fused in.
//!
//! Weights lie in panels of one tile's width. Within a panel, each step of the inner dimension is one contiguous run of
//! vectors, so a tile reads it front to back.

mod dense;
mod encode;
mod experts;
mod finish;
mod mxfp4;
mod pack;
mod product;
mod quantize;
mod routes;

pub(crate) use encode::EncodedRows;
pub use experts::Expert;
use flowrig_quant::{Activation, WeightFormat};
pub use pack::{LinearSource, ReadRows};
pub use routes::{Choice, Routes};

use crate::Isa;
use crate::matrix::padded;
use crate::memory::Region;

/// A weight matrix, packed for one instruction set.
pub struct Linear {
    isa: Isa,
    format: WeightFormat,
    inputs: usize,
    outputs: usize,
    /// If it is gated, the first half of each panel holds gates, and the second half the values that they scale.
    activation: Activation,
    panels: Region,
    panel_count: usize,
    /// One for each packed column. Only int8 uses them.
    scales: Vec<f32>,
    /// The same for minus each column's surplus.
    corrections: Vec<i32>,
    /// One for each packed column.
    bias: Option<Vec<f32>>,
}

impl Linear {
    /// After the last comes the first again.
    #[inline(always)]
    fn panel(&self, index: usize) -> &[u8] {
        let bytes = self.format.bytes(self.isa.tile_columns() * padded(self.inputs));
        &self.panels.as_slice()[if index < self.panel_count { index * bytes } else { 0 }..][..bytes]
    }
}

/// What a product does to its output matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    Overwrite,
    Add,
}
