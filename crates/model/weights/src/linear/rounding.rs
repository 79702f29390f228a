//! Rounds a layer of floats to int4 while it is read, which is what `serve -q int4` does.
//!
//! A few of a layer's inputs are far larger than the rest, and the errors of their weights cost most. So the first
//! *blocks* of 64 inputs get six or eight bits, and [`crate::ordering`] moves those inputs there. The widths follow from
//! the layer's shape, so its size is known before anything is read.

use std::io;
use std::ops::Range;

use flowrig_quant::groups::{BLOCK, Codes, Layout, Part, Row, Scheme};
use flowrig_quant::int4;

use super::LinearWeights;
use crate::rows::Rows;

/// To *widen* a block is to give it two more bits. A layer gets one widening for so many blocks. With their scales, a
/// model's layers then stay within the 4.5 bits of GGUF's Q4_0.
const BLOCKS_PER_WIDENING: usize = 6;
/// The first layer of a feed-forward network gains less from each, for its size.
const INNER_BLOCKS_PER_WIDENING: usize = 12;
/// A layer of this many blocks gets at least one.
const MIN_BLOCKS: usize = 4;

/// The order in which a rounded layer holds its inputs.
#[derive(Clone)]
pub(crate) struct InputOrder {
    /// The input that each column belongs to.
    pub inputs: Vec<u32>,
    /// Whether the layer before writes its outputs in this order, so that a device need not move them.
    pub is_given: bool,
}

impl LinearWeights<'_> {
    pub(crate) fn widenings(&self) -> usize {
        let blocks = self.inputs.div_ceil(BLOCK);
        let share = if self.activation.is_inner() { INNER_BLOCKS_PER_WIDENING } else { BLOCKS_PER_WIDENING };
        (blocks / share).max(usize::from(blocks >= MIN_BLOCKS))
    }

    fn int4_layouts(&self) -> Vec<Layout> {
        let widenings = self.widenings();
        let codes = |block: usize| match block {
            // No later layer averages out the errors of the embeddings and the output layer.
            _ if self.is_table => Codes::Six,
            0 if widenings > 1 => Codes::Eight,
            0 if widenings == 1 => Codes::Six,
            _ if block + 1 < widenings => Codes::Six,
            _ => int4::LAYOUT.codes,
        };
        (0..self.inputs.div_ceil(BLOCK)).map(|block| Layout { codes: codes(block), ..int4::LAYOUT }).collect()
    }

    pub(super) fn int4_scheme(&self) -> Scheme {
        let order = self.int4_order.as_ref().filter(|order| !order.is_given).map(|order| order.inputs.clone());
        Scheme { is_rotated: true, order, parts: vec![Part { rows: self.row_count(), layouts: self.int4_layouts() }] }
    }

    pub(super) fn int4_rows(&self) -> io::Result<Rows<'_>> {
        let read_floats = self.floats()?;
        let layouts = self.int4_layouts();
        let read = move |range: Range<usize>, rows: &mut [Row]| {
            let at_once = self.rows_at_once().min(rows.len()).max(1);
            let mut floats = vec![0.0; at_once * self.inputs];
            let mut ordered = Vec::new();
            for (first, rows) in range.step_by(at_once).zip(rows.chunks_mut(at_once)) {
                read_floats(first..first + rows.len(), &mut floats[..rows.len() * self.inputs])?;
                for (values, row) in floats.chunks_exact(self.inputs).zip(rows) {
                    let Some(order) = &self.int4_order else {
                        int4::encode(values, &layouts, row);
                        continue;
                    };
                    ordered.clear();
                    ordered.extend(order.inputs.iter().map(|&input| values[input as usize]));
                    int4::encode(&ordered, &layouts, row);
                }
            }
            Ok(())
        };
        Ok(Rows::Groups(self.int4_scheme(), Box::new(read)))
    }
}
