//! The arguments of the indexer's kernels, which `kernels/index.cuh` and `kernels/index_choose.cu` mirror.

use bytemuck::{Pod, Zeroable};

use crate::cache::PagedView;
use crate::driver::Address;

/// Every address of rows is that of the batch's first row.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Arguments {
    pub input_queries: Address,
    pub keys: Address,
    /// This and `key_bias` may be null.
    pub weights: Address,
    /// Here and in `gains` and `epsilons`, the queries' entry comes before the keys'.
    pub rotations: [Address; 2],
    pub gains: [Address; 2],
    pub key_bias: Address,
    pub cache: PagedView,
    /// The table with each row's list of blocks and its position.
    pub row_table: Address,
    /// The table with the address and the number of the tasks that score.
    pub list: Address,
    /// The rotated queries in 16 bits.
    pub queries: Address,
    pub scores: Address,
    pub query_stride: u32,
    pub key_stride: u32,
    pub weight_stride: u32,
    pub rotation_stride: u32,
    pub epsilons: [f32; 2],
    pub rows: u32,
    /// The kernel that stores starts with this one of its heads.
    pub first_head: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ChoiceArguments {
    /// The table with the address and the number of the choices.
    pub list: Address,
    pub scratch: Address,
    pub selection: Address,
    pub selection_stride: u32,
    pub groups: u32,
}
