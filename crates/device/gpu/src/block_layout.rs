//! Decides where each KV head of each paged cache lies within a block.
//!
//! Any block can serve any block table, so each table has its own layout of the same bytes. The pool of blocks may be
//! larger than the largest buffer that a kernel can bind, so a block is cut into *segments* that no head of any table
//! crosses, and these can go to different buffers. The layout depends only on the program, so that GPUs with other
//! limits can exchange blocks.

use std::collections::HashMap;

use flowrig_program::PagedCache;

use crate::geometry::{HALF_QUAD_BYTES, head_quads};

/// A segment holds up to this many of the largest heads. More leave less padding if tables have heads of different
/// sizes, but then fewer blocks fit into a binding.
const MAX_SEGMENT_HEADS: usize = 4;

#[derive(Default)]
pub(crate) struct Segment {
    pub bytes: usize,
    /// Whether some cache has heads both here and in the segment before.
    pub continues_cache: bool,
}

pub(crate) struct BlockLayout {
    pub segments: Vec<Segment>,
    /// For each KV head of each cache, this has its segment and its offset in bytes within that segment.
    pub places: Vec<Vec<(usize, usize)>>,
}

/// Returns the size of the keys and values that one KV head has in a block.
pub(crate) fn head_bytes(cache: &PagedCache, block_size: usize) -> usize {
    block_size * (head_quads(cache.key_head_size) + head_quads(cache.value_head_size)) * HALF_QUAD_BYTES
}

impl BlockLayout {
    /// Returns the layout with the smallest blocks, and among those the one with the smallest segments.
    pub fn new(caches: &[PagedCache], block_size: usize) -> Self {
        let largest = caches.iter().map(|cache| head_bytes(cache, block_size)).max().unwrap_or(0);
        let layouts = (1..=MAX_SEGMENT_HEADS).map(|heads| Self::fill(caches, block_size, heads * largest));
        layouts.min_by_key(Self::block_bytes).expect("the range is not empty")
    }

    /// Each table fills the segments with its heads in order. A segment is as large as the fullest table makes it.
    fn fill(caches: &[PagedCache], block_size: usize, max_segment_bytes: usize) -> Self {
        let mut layout = Self { segments: Vec::new(), places: vec![Vec::new(); caches.len()] };
        let mut table_ends = HashMap::new();
        for (cache, places) in caches.iter().zip(&mut layout.places) {
            let bytes = head_bytes(cache, block_size);
            let (index, offset) = table_ends.entry(cache.table).or_insert((0, 0));
            for head in 0..cache.kv_heads {
                if *offset + bytes > max_segment_bytes {
                    *index += 1;
                    *offset = 0;
                }
                if *index == layout.segments.len() {
                    layout.segments.push(Segment::default());
                }
                places.push((*index, *offset));
                let segment = &mut layout.segments[*index];
                segment.continues_cache |= head > 0 && *offset == 0;
                *offset += bytes;
                segment.bytes = segment.bytes.max(*offset);
            }
        }
        layout
    }

    pub fn block_bytes(&self) -> usize {
        self.segments.iter().map(|segment| segment.bytes).sum()
    }
}

#[test]
fn a_block_is_no_larger_than_its_fullest_table() {
    let cache = |table, kv_heads, key_head_size, value_head_size| PagedCache {
        table,
        kv_heads,
        key_head_size,
        value_head_size,
    };
    let values_per_token = |caches: &[PagedCache]| BlockLayout::new(caches, 16).block_bytes() / 16 / 2;
    assert_eq!(values_per_token(&[]), 0);
    assert_eq!(values_per_token(&[cache(0, 3, 192, 128), cache(0, 1, 64, 64), cache(0, 2, 16, 48)]), 960 + 128 + 128);
    assert_eq!(values_per_token(&[cache(0, 2, 256, 256), cache(1, 4, 128, 128)]), 1024);
    assert_eq!(values_per_token(&[cache(0, 8, 192, 128), cache(1, 10, 128, 128)]), 2560);
}
