//! What all the layers of one block table share in a batch. It refers to the stream's tables, so it is valid until the
//! step ends.

use std::ops::Range;

use flowrig_device::Batch;
use flowrig_program::Selection;
use flowrig_step::Span;

use super::index::Round;
use super::prefixes::{SharedPrefix, shared_prefixes};
use super::schedule::{Layer, Schedule, schedule};
use crate::cache::Caches;
use crate::driver::Address;
use crate::stream::Stream;

/// One span, as attention sees it.
pub(super) struct Context {
    /// This counts from the batch's first row.
    pub first_row: usize,
    pub positions: Range<usize>,
    /// The list of its blocks, and the index within the sequence of the first of them.
    pub blocks: Address,
    pub first_block: usize,
}

pub(crate) struct AttentionPlan {
    pub(super) rows: Range<usize>,
    pub(super) block_size: usize,
    pub(super) contexts: Vec<Context>,
    /// The table with each row's block and position.
    pub(super) places: Address,
    /// Each row sees so many later positions in a layer that sees whole crops. It is empty without crops.
    pub(super) aheads: Vec<u32>,
    pub(super) aheads_table: Address,
    /// Whether each span is one token, in a block that no other span has.
    pub(super) rows_are_independent: bool,
    pub(super) prefixes: Vec<SharedPrefix>,
    /// A schedule is made on first use, for each kind of layer.
    schedules: Vec<(Layer, Schedule)>,
    /// So are the table of rows and the rounds of each kind of indexer.
    pub(super) indexings: Vec<(Selection, Address, Vec<Round>)>,
}

impl AttentionPlan {
    /// Returns a plan for each of the batch's block tables.
    pub fn for_tables(stream: &mut Stream, caches: &Caches, batch: &Batch) -> Vec<Self> {
        let tables = batch.spans.first().map_or(0, |span| span.tables.len());
        (0..tables).map(|table| Self::new(stream, caches, batch, table)).collect()
    }

    fn new(stream: &mut Stream, caches: &Caches, Batch { rows, spans, .. }: &Batch, table: usize) -> Self {
        let block_size = caches.block_size;
        let mut places = Vec::with_capacity(rows.len());
        let mut contexts = Vec::with_capacity(spans.len());
        for span in *spans {
            let table = &span.tables[table];
            let last_block = table.blocks.iter().fold(0, |last, &block| last.max(block));
            assert!(table.blocks.is_empty() || (last_block as usize) < caches.size.blocks);
            contexts.push(Context {
                first_row: places.len(),
                positions: span.positions(),
                blocks: stream.list(&table.blocks),
                first_block: table.first,
            });
            let place = |position: usize| [table.blocks[position / block_size - table.first], position as u32];
            places.extend(span.positions().map(place));
        }
        assert_eq!(places.len(), rows.len());
        let aheads = aheads(spans);
        let has_single_tokens = spans.iter().all(|span| span.tokens.len() == 1);
        Self {
            rows: rows.clone(),
            block_size,
            contexts,
            rows_are_independent: has_single_tokens && are_unshared(&places, spans, table),
            places: stream.table(&places),
            aheads_table: stream.table(&aheads),
            aheads,
            prefixes: shared_prefixes(spans, table, block_size),
            schedules: Vec::new(),
            indexings: Vec::new(),
        }
    }

    pub(super) fn schedule(&mut self, stream: &mut Stream, layer: Layer) -> Schedule {
        if let Some(&(_, schedule)) = self.schedules.iter().find(|(own, _)| *own == layer) {
            return schedule;
        }
        let schedule = schedule(stream, self, layer);
        self.schedules.push((layer, schedule));
        schedule
    }
}

fn aheads(spans: &[Span]) -> Vec<u32> {
    // A span can end within a crop only in a model whose attention makes no use of this.
    let ahead = |span: &Span, own: usize| (span.last_in_crop(own).min(span.positions().end - 1) - own) as u32;
    if spans.iter().all(|span| span.crops.is_empty() || span.tokens.len() < 2) {
        return Vec::new();
    }
    spans.iter().flat_map(|span| span.positions().map(move |own| ahead(span, own))).collect()
}

/// Says whether the block of each of the `places` appears only once in the spans' tables.
fn are_unshared(places: &[[u32; 2]], spans: &[Span], table: usize) -> bool {
    let bound = places.iter().map(|&[block, _]| block as usize + 1).max().unwrap_or(0);
    let mut is_written = vec![false; bound];
    if places.iter().any(|&[block, _]| std::mem::replace(&mut is_written[block as usize], true)) {
        return false;
    }
    let written_in = |span: &Span| {
        span.tables[table].blocks.iter().filter(|&&block| is_written.get(block as usize) == Some(&true)).count()
    };
    spans.iter().all(|span| written_in(span) == 1)
}
