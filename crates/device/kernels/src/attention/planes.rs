//! Puts each KV head into the memory of the NUMA node whose threads attend to it.
//!
//! Attention's tasks are in the order of their KV heads, so each node's threads start on an equal range of heads. Those
//! heads take only kilobytes of a block, while memory is placed in huge pages. So the cache is divided into a *plane*
//! for each node, and a block's *pieces*, each of which is one node's heads of one layer, are dealt to them in turn.
//! Blocks are exported with their pieces in order, so machines with other numbers of nodes can import them.

use std::ops::Range;

#[derive(Clone, Copy, Debug)]
pub(super) struct Planes {
    pub count: usize,
    /// The bytes that a block takes in each plane.
    pub block_stride: usize,
    piece_bytes: usize,
    plane_bytes: usize,
}

impl Planes {
    pub fn one(block_bytes: usize) -> Self {
        Self { count: 1, block_stride: block_bytes, piece_bytes: block_bytes.max(1), plane_bytes: 0 }
    }

    /// Takes each layer's number of KV heads, and its bytes in a block. Any block can serve any layers, so there is
    /// only one plane unless all layers have the same size, and the nodes divide their heads.
    pub fn new(nodes: usize, layers: &[(usize, usize)], block_bytes: usize, blocks: usize) -> Self {
        let Some(&(_, first_bytes)) = layers.first().filter(|_| nodes > 1) else { return Self::one(block_bytes) };
        if layers.iter().any(|&(kv_heads, bytes)| bytes != first_bytes || !kv_heads.is_multiple_of(nodes)) {
            return Self::one(block_bytes);
        }
        let block_stride = block_bytes / nodes;
        Self { count: nodes, block_stride, piece_bytes: first_bytes / nodes, plane_bytes: blocks * block_stride }
    }

    /// Returns where this byte of the first block lies in the cache.
    #[inline(always)]
    pub fn locate(&self, byte: usize) -> usize {
        if self.count == 1 {
            return byte;
        }
        let piece = byte / self.piece_bytes;
        piece % self.count * self.plane_bytes + piece / self.count * self.piece_bytes + byte % self.piece_bytes
    }

    /// Returns where the pieces of a block lie, in their order.
    pub fn pieces(self, block: usize) -> impl Iterator<Item = Range<usize>> {
        let firsts = (0..self.count * self.block_stride).step_by(self.piece_bytes);
        firsts.map(move |first| block * self.block_stride + self.locate(first)).map(move |at| at..at + self.piece_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_head_lies_in_the_plane_of_its_node_and_blocks_fill_the_cache() {
        // There are five blocks of three layers, whose four heads take ten bytes each.
        let planes = Planes::new(2, &[(4, 40); 3], 120, 5);
        let mut cache = [None; 600];
        for block in 0..5 {
            for (byte, at) in planes.pieces(block).flatten().enumerate() {
                assert_eq!(at, block * planes.block_stride + planes.locate(byte));
                cache[at] = Some(byte % 40 / 20);
            }
        }
        assert_eq!(cache.as_slice(), [[Some(0); 300], [Some(1); 300]].concat());
        for layers in [[(4, 40), (4, 80)], [(3, 60), (3, 60)]] {
            assert!(Planes::new(2, &layers, 120, 5).pieces(2).flatten().eq(240..360));
        }
    }
}
