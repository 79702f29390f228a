//! Decides the order in which a layer's inputs are stored, and how many bits each rotation block of them gets.
//!
//! As in Atom, outlier channels are gathered in a few blocks, and those are kept more precisely. A *block* is 64 inputs
//! that are rotated together, and to *widen* one is to give it more than four bits. An input's *energy* is the sum of
//! its squares over the calibration tokens.

use flowrig_quant::groups::BLOCK;

use crate::floats::Floats;
use crate::moments::Hessian;

/// The inputs are cut into at most this many slices, and reordered only within each, so that tensor parallelism can
/// still split the layer between slices.
const MAX_SLICES: usize = 8;
/// A block can be widened to these numbers of bits. Each step lowers the error by this share of the block's variance.
const WIDENINGS: [(u8, f64); 2] = [(6, 0.0066), (8, 0.00056)];

/// Returns the length of a slice, when `inputs` are cut into as many equal slices as possible that are each a multiple
/// of the rotation block and of `unit`.
pub(crate) fn slice_len(inputs: usize, unit: usize) -> usize {
    let fits = |len: &usize| len.is_multiple_of(BLOCK) && len.is_multiple_of(unit) && inputs.is_multiple_of(*len);
    (1..=MAX_SLICES).rev().map(|slices| inputs / slices).filter(|&len| len > 0).find(fits).unwrap_or(inputs)
}

/// Sorts the inputs of each slice by rising energy, so that its outliers share its last block.
pub(crate) fn order(hessian: &Hessian, inputs: usize, slice_len: usize) -> Vec<usize> {
    let mut order = Vec::from_iter(0..inputs);
    for slice in order.chunks_mut(slice_len) {
        slice.sort_by(|&a, &b| hessian.energy(a).total_cmp(&hessian.energy(b)));
    }
    order
}

pub(crate) struct Plan {
    /// The input that each stored column belongs to.
    pub order: Vec<usize>,
    /// The bits of each block's codes.
    pub bits: Vec<u8>,
    /// For each block, this is what an error as large as its whole variance would cost.
    pub stakes: Vec<f64>,
    rows: usize,
}

impl Plan {
    /// Starts with four bits everywhere. The stakes add up to `sensitivity`, which is what a relative error in the
    /// outputs costs.
    pub fn new(weights: &Floats, hessian: &Hessian, order: Vec<usize>, sensitivity: f64) -> Self {
        let mut squares = vec![0.0; weights.inputs];
        for row in weights.values.chunks_exact(weights.inputs) {
            squares.iter_mut().zip(row).for_each(|(sum, weight)| *sum += weight * weight);
        }
        let stake = |block: &[usize]| {
            let energy: f64 = block.iter().map(|&input| hessian.energy(input)).sum();
            energy * block.iter().map(|&input| f64::from(squares[input])).sum::<f64>()
        };
        let mut stakes = Vec::from_iter(order.chunks(BLOCK).map(stake));
        let total = stakes.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        stakes.iter_mut().for_each(|stake| *stake *= sensitivity / total);
        Self { order, bits: vec![4; stakes.len()], stakes, rows: weights.rows() }
    }

    pub fn weights(&self) -> usize {
        self.rows * self.bits.len() * BLOCK
    }
}

/// Widens the blocks that gain most for each added bit, until `spare_bits` run out, and subtracts what it has spent.
pub(crate) fn widen(plans: &mut [&mut Plan], spare_bits: &mut f64) {
    let mut options = Vec::new();
    for (index, plan) in plans.iter().enumerate() {
        for (block, stake) in plan.stakes.iter().enumerate() {
            let cost = (2 * plan.rows * BLOCK) as f64;
            options.extend(WIDENINGS.map(|(bits, gain)| (stake * gain / cost, cost, index, block, bits)));
        }
    }
    options.sort_by(|a, b| b.0.total_cmp(&a.0));
    for (_, cost, index, block, bits) in options {
        if cost > *spare_bits {
            break;
        }
        (plans[index].bits[block], *spare_bits) = (bits, *spare_bits - cost);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_are_whole_blocks_and_heads() {
        assert_eq!(
            [slice_len(2560, 1), slice_len(960, 192), slice_len(1024, 512), slice_len(24, 1)],
            [320, 192, 512, 24]
        );
    }
}
