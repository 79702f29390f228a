//! The unit of work of the kernels that attend, which `kernels/attention.cuh` mirrors.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::partitions::{Partitions, TILE, tiles_in};
use super::plan::Context;
use crate::driver::Address;

pub(super) const NO_STATE: i32 = -1;

/// Some queries and a range of positions. It is carried out once for each KV head.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Task {
    pub blocks: Address,
    /// This lists the rows of the tokens that share a prefix. Without it, tokens have the rows from `first_row` on.
    pub rows: Address,
    pub first_block: u32,
    pub first_row: u32,
    /// The position of the first token.
    pub first_position: u32,
    /// Queries are counted from the first token on, and each token has one for each head of the group.
    pub first_query: u32,
    pub queries: u32,
    pub start: u32,
    pub end: u32,
    /// From this index on, the queries have the states that a shared prefix has left.
    pub resumed_state: i32,
    /// If there is such a state, the task saves its queries' states instead of writing results. They start here, and
    /// each query has one for each split.
    pub first_state: i32,
    /// The task is this one of the `splits` of a context. The last decode task to finish, by their `counter`, folds
    /// them all. A task with no positions only folds.
    pub split: u32,
    pub splits: u32,
    pub counter: u32,
}

impl Task {
    /// Returns a task that has all of a span's fields, and no queries yet.
    pub fn of(context: &Context) -> Self {
        Self {
            blocks: context.blocks,
            first_block: context.first_block as u32,
            first_row: context.first_row as u32,
            first_position: context.positions.start as u32,
            resumed_state: NO_STATE,
            first_state: NO_STATE,
            splits: 1,
            ..Self::zeroed()
        }
    }

    fn positions(&self) -> Range<usize> {
        self.start as usize..self.end as usize
    }

    pub fn tiles(&self) -> usize {
        tiles_in(&self.positions())
    }

    /// Cuts the task at its partitions. Folding is not associative, so only the first split can have several, up to
    /// about `first_tiles`.
    pub fn split(self, partitions: Partitions, first_tiles: usize, first_state: usize) -> Vec<Self> {
        let Range { start, end } = self.positions();
        let first_end = partitions.around(start + first_tiles * TILE).start.max(partitions.around(start).end);
        let mut cuts = vec![start, first_end];
        while let Some(&cut) = cuts.last().filter(|&&cut| cut < end) {
            cuts.push(partitions.around(cut).end);
        }
        Vec::from_iter(cuts.windows(2).enumerate().map(|(split, cut)| Self {
            start: cut[0] as u32,
            end: cut[1].min(end) as u32,
            resumed_state: if split == 0 { self.resumed_state } else { NO_STATE },
            first_state: first_state as i32,
            split: split as u32,
            splits: cuts.len() as u32 - 1,
            ..self
        }))
    }

    /// Returns the tasks that fold this split and its siblings, with up to so many queries `each`.
    pub fn folds(self, each: u32) -> impl Iterator<Item = Self> {
        (0..self.queries).step_by(each as usize).map(move |first| Self {
            first_query: self.first_query + first,
            queries: each.min(self.queries - first),
            end: 0,
            start: 0,
            first_state: self.first_state + (first * self.splits) as i32,
            ..self
        })
    }
}
