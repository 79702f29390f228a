//! Linear layers, which are packed once at load time and run with the norm before and the activation after fused in.
//!
//! Weights are cut into *panels*, each the outputs that one register tile covers, so a weight row becomes a panel's
//! *column*. Within a panel, each step of the inner dimension is contiguous, so a tile reads it front to back. A call
//! encodes the input rows (`encode`), makes tasks (`dense`, `experts`), and runs `product` and `finish` on each tile.

mod dense;
mod encode;
mod experts;
mod finish;
mod groups;
mod heads;
mod mxfp4;
mod pack;
mod panel;
mod panel_writer;
mod product;
mod quantize;
mod router;
mod routes;
mod units;

pub(crate) use encode::EncodedRows;
pub use experts::Expert;
pub(crate) use finish::gate;
use flowrig_quant::{Activation, FloatFormat};
pub use heads::HeadLinears;
pub use pack::{LinearSource, ReadRows};
pub(crate) use panel::SharedSums;
pub use router::Router;
pub use routes::{Choice, Pick, Routes, SigmoidChoice};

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
    /// With a gated activation, the first half of each panel holds gates, and the second half their values.
    activation: Activation,
    panels: Region,
    panel_count: usize,
    /// The size of each panel. It is unused for `Packing::Groups`, whose panels differ in size.
    panel_bytes: usize,
    /// The scale of each column, for the integer formats.
    scales: Vec<f32>,
    /// For int8, what to add to each column's sum to cancel its surplus (see [`crate::integer`]).
    corrections: Vec<i32>,
    bias: Option<Vec<f32>>,
}

impl Linear {
    /// Returns a panel's bytes. An index past the end gives the first panel, so callers can always prefetch the next.
    #[inline(always)]
    fn panel(&self, index: usize) -> &[u8] {
        let index = if index < self.panel_count { index } else { 0 };
        match &self.packing {
            Packing::Groups(groups) => &self.panels.as_slice()[groups.panels[index].bytes.clone()],
            _ => &self.panels.as_slice()[index * self.panel_bytes..][..self.panel_bytes],
        }
    }

    /// Whether both layers can use the same encoded input and the same kernel.
    fn is_like(&self, other: &Self) -> bool {
        let is_packed_alike = match (&self.packing, &other.packing) {
            (Packing::Float(own), Packing::Float(other)) => own == other,
            (Packing::Groups(own), Packing::Groups(other)) => {
                (own.is_rotated, own.is_mxfp4) == (other.is_rotated, other.is_mxfp4)
            }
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
