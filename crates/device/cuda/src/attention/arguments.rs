//! The arguments of all of attention's kernels, which `kernels/attention.cuh` mirrors.

use std::f32::consts::LOG2_E;

use bytemuck::{Pod, Zeroable};
use flowrig_program::Attend;

use super::Output;
use crate::cache::PagedView;
use crate::driver::Address;
use crate::model::Model;
use crate::operand::Operand;

/// Every address of rows is that of the batch's first row.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Arguments {
    pub input_queries: Address,
    /// These are null if the operation stores nothing.
    pub keys: Address,
    pub values: Address,
    /// Here and in `gains` and `epsilons`, the queries' entry comes before the keys', and that before the values'.
    pub rotations: [Address; 2],
    pub gains: [Address; 3],
    pub sinks: Address,
    pub selection: Address,
    pub distance_biases: Address,
    pub cache: PagedView,
    /// An encoder's keys and values in 16 bits.
    pub packed: Address,
    /// The table with the number of later positions that each row sees within its crop.
    pub aheads: Address,
    /// The table with each row's block and position.
    pub places: Address,
    /// The table with the address and the number of the kernel's tasks.
    pub list: Address,
    /// The rotated queries in 16 bits.
    pub queries: Address,
    /// The saved states of softmaxes that other CTAs go on from.
    pub states: Address,
    /// These count the finished splits of each context, and are zero between kernels.
    pub counters: Address,
    /// A quantized cache's result waits here for the Hadamard transform.
    pub rotated_output: Address,
    /// If this is null, the result goes to `operand`.
    pub output: Address,
    pub operand: Operand,
    pub query_stride: u32,
    pub key_stride: u32,
    pub selection_stride: u32,
    pub rotation_stride: u32,
    pub output_stride: u32,
    pub rows: u32,
    pub kv_heads: u32,
    /// These three describe the selection. Without one, no position is sparse.
    pub groups: u32,
    pub group_len: u32,
    pub first_sparse_position: u32,
    /// A query sees so many positions up to its own, and in an encoder as many from its own on.
    pub window: u32,
    /// This counts tiles.
    pub longest_partition: u32,
    pub epsilons: [f32; 3],
    /// A product of a query and a key, times this, is the power of two that the cap's tanh is computed from.
    pub cap_scale: f32,
    /// Such a product or its tanh, times this, is the power of two that is its weight.
    pub exponent_scale: f32,
    /// Whether the decode kernel does the work of the store kernel.
    pub stores_rows: u32,
    /// Whether earlier positions may be read while earlier kernels run, since none of those writes this cache.
    pub may_prefetch: u32,
    /// The biases go so far to each side of a query.
    pub biased_distance: u32,
    /// A bias, times this, is what it adds to a product of a query and a key.
    pub bias_scale: f32,
    pub unused: u32,
}

impl Arguments {
    /// Returns what follows from the operation alone, for the rows from `first_row` on. The rest is zero.
    pub fn of(model: &Model, attend: &Attend, first_row: usize) -> Self {
        let [queries, rotations] = [attend.queries, attend.rotations].map(|id| &model.buffers[id]);
        let [key_norm, value_norm] = attend.stored.map_or([None; 2], |stored| [stored.key_norm, stored.value_norm]);
        let norms = [attend.query_norm, key_norm, value_norm].map(|norm| norm.map(|id| &model.norms[id]));
        let mut arguments = Self {
            input_queries: queries.row(first_row),
            rotations: [rotations.row(first_row), 0],
            gains: norms.map(|norm| norm.map_or(0, |norm| norm.gains.address)),
            sinks: attend.sinks.map_or(0, |id| model.vectors[id].address),
            query_stride: queries.stride() as u32,
            rotation_stride: rotations.stride() as u32,
            first_sparse_position: i32::MAX as u32,
            epsilons: norms.map(|norm| norm.map_or(0.0, |norm| norm.epsilon)),
            cap_scale: attend.score_cap.map_or(0.0, |cap| 2.0 * LOG2_E * attend.score_scale / cap),
            exponent_scale: LOG2_E * attend.score_cap.unwrap_or(attend.score_scale),
            ..Self::zeroed()
        };
        if let Some(stored) = attend.stored {
            let matrix = &model.buffers[stored.buffer];
            arguments.keys = matrix.at(first_row, stored.first_key);
            arguments.values = matrix.at(first_row, stored.first_value);
            arguments.key_stride = matrix.stride() as u32;
            arguments.rotations[1] = model.buffers[stored.rotations].row(first_row);
        }
        if let Some(selection) = attend.selection {
            let matrix = &model.buffers[selection.buffer];
            arguments.selection = matrix.row(first_row);
            arguments.selection_stride = matrix.stride() as u32;
            arguments.groups = selection.groups as u32;
            arguments.group_len = selection.group_len as u32;
            arguments.first_sparse_position = selection.first_sparse_position().min(i32::MAX as usize) as u32;
        }
        arguments
    }

    pub fn writing(self, output: Output, first_row: usize) -> Self {
        match output {
            Output::Matrix(matrix) => {
                Self { output: matrix.row(first_row), output_stride: matrix.stride() as u32, ..self }
            }
            Output::Operand(operand) => Self { operand, ..self },
        }
    }
}
