//! Linear layers: packed once, then multiplied in register tiles with the norm before and the activation after fused in.
//!
//! Weights lie in panels of one tile's width. Within a panel, each step of the inner dimension is one contiguous run of
//! vectors, so a tile reads it front to back.

mod dense;
mod encode;
mod experts;
mod finish;
mod groups;
mod mxfp4;
mod pack;
mod product;
mod quantize;
mod routes;

pub(crate) use encode::EncodedRows;
pub use experts::Expert;
use flowrig_quant::{Activation, FloatFormat};
pub use pack::{LinearSource, ReadRows};
pub use routes::{Choice, Pick, Routes};

use crate::Isa;
use crate::memory::Region;

enum Packing {
    Float(FloatFormat),
    Int8,
    Mxfp4,
    Groups(groups::Groups),
}

/// A weight matrix, packed for one instruction set.
pub struct Linear {
    isa: Isa,
    packing: Packing,
    inputs: usize,
    outputs: usize,
    /// If it is gated, the first half of each panel holds gates, and the second half the values that they scale.
    activation: Activation,
    panels: Region,
    panel_count: usize,
    /// Unless it is in groups.
    panel_bytes: usize,
    /// One for each packed column. Only integers use them.
    scales: Vec<f32>,
    /// For int8: minus each packed column's surplus.
    corrections: Vec<i32>,
    /// One for each packed column.
    bias: Option<Vec<f32>>,
}

impl Linear {
    /// After the last comes the first again.
    #[inline(always)]
    fn panel(&self, index: usize) -> &[u8] {
        let index = if index < self.panel_count { index } else { 0 };
        match &self.packing {
            Packing::Groups(groups) => &self.panels.as_slice()[groups.panels[index].bytes.clone()],
            _ => &self.panels.as_slice()[index * self.panel_bytes..][..self.panel_bytes],
        }
    }

    /// Whether one encoding of the inputs and one kernel serve both.
    fn is_like(&self, other: &Self) -> bool {
        let is_packed_alike = match (&self.packing, &other.packing) {
            (Packing::Float(own), Packing::Float(other)) => own == other,
            (Packing::Groups(own), Packing::Groups(other)) => own.is_rotated == other.is_rotated,
            (own, other) => std::mem::discriminant(own) == std::mem::discriminant(other),
        };
        is_packed_alike && (self.inputs, self.outputs) == (other.inputs, other.outputs)
    }
}

/// What a product does to its output matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    Overwrite,
    Add,
}
