//! Works out what the kernels of attention need to know about a batch, and cuts the batch into *rounds*: ranges of rows
//! that are few enough for the scratch memory.
//!
//! *The tables* are the step's one buffer of integer lists for kernels (see [`crate::stream`]), of which block tables
//! are only a part. [`crate::geometry`] defines stripes and splits.

use std::collections::HashMap;
use std::ops::Range;

use flowrig_device::Batch;
use flowrig_program::Selection;
use flowrig_step::Span;

use crate::geometry::*;
use crate::stream::Stream;

/// What all the layers of one block table share in a batch. It refers to the tables, so it is valid until the step
/// ends.
pub(crate) struct AttentionPlan {
    pub rows: Range<usize>,
    /// For each row, this has its position and the index of its span.
    pub positions: Vec<(usize, usize)>,
    /// For each span, this has the first position that its block table covers.
    first_held: Vec<usize>,
    pub last_block: usize,
    /// From this index on, the tables hold each row's position and the start of its block table.
    pub places: usize,
    /// This is there if some span has a crop.
    pub crop_ends: Option<CropEnds>,
    /// The rounds are listed on first use.
    rounds: HashMap<Pattern, Vec<Round>>,
}

/// The last position that each row sees, in a sublayer in which the tokens of a crop see each other.
pub(crate) struct CropEnds {
    positions: Vec<usize>,
    /// The tables hold the same from this index on.
    pub listed: usize,
}

impl CropEnds {
    fn new(stream: &mut Stream, spans: &[Span], table: usize, block_size: usize) -> Self {
        let mut positions = Vec::new();
        for span in spans {
            // A crop reaches beyond the span's blocks only in a model whose tokens never see ahead.
            let end = span.tables[table].end() * block_size;
            positions.extend(span.positions().map(|position| span.last_in_crop(position).min(end - 1)));
        }
        Self { listed: stream.add_table(positions.iter().copied()), positions }
    }
}

/// All that a sublayer's rounds depend on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Pattern {
    /// The number of queries of a row that share a KV head.
    pub group: usize,
    pub window: usize,
    pub sees_whole_crops: bool,
    /// The most rows whose partial results fit into the scratch memory.
    pub max_rows: usize,
    pub sparsity: Option<Sparsity>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Sparsity {
    pub group_len: usize,
    pub groups: usize,
    /// The most rows whose selected keys and values fit into the scratch memory.
    pub max_rows: usize,
}

impl Sparsity {
    pub fn of(Selection { group_len, groups, .. }: Selection, max_rows: usize) -> Self {
        Self { group_len, groups, max_rows }
    }

    /// Returns the number of positions that a row sees.
    fn seen(self, position: usize) -> usize {
        ((position + 1) / self.group_len).min(self.groups) * self.group_len + (position + 1) % self.group_len
    }
}

/// The work of the `fold` kernel on some rows, for one KV head. A *task* is one split of the context for a few queries.
#[derive(Clone, Default)]
pub(crate) struct Round {
    /// These count from the batch's first row.
    pub rows: Range<usize>,
    /// Whether each row reads a gathered copy of the positions that it sees, as a sequence with a single block.
    pub is_gathered: bool,
    /// This is the plan's `places`, or their like for those copies.
    pub places: usize,
    /// From this index on, the tables hold each task's first query, its number of queries, and its first position.
    pub tasks: usize,
    pub task_count: usize,
    /// For the kernel's cost, these count the positions that are read, and the pairs of a row and a position that it
    /// sees.
    pub reads: usize,
    pub pairs: usize,
}

impl AttentionPlan {
    pub fn new(stream: &mut Stream, Batch { rows, spans, .. }: &Batch, table: usize, block_size: usize) -> Self {
        let blocks = spans.iter().flat_map(|span| &span.tables[table].blocks).map(|&block| block as usize);
        let mut start = stream.add_table(blocks.clone());
        let mut places = Vec::new();
        let mut positions = Vec::new();
        for (index, span) in spans.iter().enumerate() {
            let table = &span.tables[table];
            assert!(span.positions().end <= table.end() * block_size);
            // This is where the sequence's first block would be listed. If it wraps round, adding an index wraps it
            // back.
            places.extend(span.positions().flat_map(|position| [position, start.wrapping_sub(table.first)]));
            positions.extend(span.positions().map(|position| (position, index)));
            start += table.blocks.len();
        }
        assert_eq!(positions.len(), rows.len());
        let has_crops = spans.iter().any(|span| !span.crops.is_empty());
        Self {
            rows: rows.clone(),
            positions,
            first_held: spans.iter().map(|span| span.tables[table].first * block_size).collect(),
            last_block: blocks.max().unwrap_or(0),
            places: stream.add_table(places),
            crop_ends: has_crops.then(|| CropEnds::new(stream, spans, table, block_size)),
            rounds: HashMap::new(),
        }
    }

    /// Says whether each span's block table has all the blocks that a window of this length reaches.
    pub fn holds(&self, window: usize) -> bool {
        self.positions.iter().all(|&(position, span)| self.first_held[span] <= (position + 1).saturating_sub(window))
    }

    /// Returns the positions that each span has among some rows.
    pub fn pieces(&self, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        self.positions[rows].chunk_by(|a, b| a.1 == b.1).map(|piece| piece[0].0..piece[0].0 + piece.len())
    }

    pub fn rounds(&mut self, stream: &mut Stream, pattern: Pattern) -> Vec<Round> {
        if !self.rounds.contains_key(&pattern) {
            assert!(self.holds(pattern.window));
            let mut rounds = Vec::new();
            let mut start = 0;
            while start < self.positions.len() {
                let round = self.round_from(stream, pattern, start);
                start = round.rows.end;
                rounds.push(round);
            }
            self.rounds.insert(pattern, rounds);
        }
        self.rounds[&pattern].clone()
    }

    /// A row that sees its whole context has the same bits whether or not it is gathered, so a few such rows join the
    /// round of the sparse ones after them.
    fn round_from(&self, stream: &mut Stream, pattern: Pattern, start: usize) -> Round {
        let rest = &self.positions[start..self.positions.len().min(start + pattern.max_rows)];
        let is_sparse = |own: Sparsity, position: usize| own.seen(position) <= position;
        let first_sparse = pattern.sparsity.and_then(|own| rest.iter().position(|row| is_sparse(own, row.0)));
        let gathered = pattern.sparsity.filter(|own| first_sparse.is_some_and(|first| first < own.max_rows));
        let Some(sparsity) = gathered else {
            let rows = start..start + first_sparse.unwrap_or(rest.len());
            let round = Round { rows: rows.clone(), places: self.places, ..Round::default() };
            let crop_ends = self.crop_ends.as_ref().filter(|_| pattern.sees_whole_crops);
            return round.with_tasks(stream, pattern, self.pieces(rows), crop_ends);
        };
        let seen = Vec::from_iter(rest.iter().take(sparsity.max_rows).map(|row| sparsity.seen(row.0)));
        let blocks = stream.add_table(0..seen.len());
        let places = stream.add_table(seen.iter().zip(blocks..).flat_map(|(seen, block)| [seen - 1, block]));
        // Kernels count rows from the start of the batch.
        let places = places.wrapping_sub(2 * start);
        let round = Round { rows: start..start + seen.len(), is_gathered: true, places, ..Round::default() };
        round.with_tasks(stream, pattern, seen.iter().map(|&seen| seen - 1..seen), None)
    }
}

impl Round {
    /// Lists the tasks, given the positions that each sequence has among the round's rows.
    fn with_tasks(
        mut self,
        stream: &mut Stream,
        pattern: Pattern,
        pieces: impl Iterator<Item = Range<usize>>,
        crop_ends: Option<&CropEnds>,
    ) -> Self {
        let Pattern { group, window, .. } = pattern;
        let first_seen = |position: usize| (position + 1).saturating_sub(window);
        let mut words = Vec::new();
        let mut first_query = self.rows.start * group;
        for positions in pieces {
            let queries = positions.len() * group;
            // The longest tasks come first, so that short ones fill the gaps at the end.
            for start in (0..queries).step_by(TASK_QUERIES).rev() {
                let count = TASK_QUERIES.min(queries - start);
                let first = first_seen(positions.start + start / group) / TILE_POSITIONS * TILE_POSITIONS;
                let last_row = (start + count - 1) / group;
                let last =
                    crop_ends.map_or(positions.start + last_row, |ends| ends.positions[first_query / group + last_row]);
                let stripes = (first / STRIPE..=last / STRIPE).take(SPLITS);
                words.extend(stripes.flat_map(|stripe| [first_query + start, count, first.max(stripe * STRIPE)]));
            }
            first_query += queries;
            self.reads += positions.end - first_seen(positions.start);
            self.pairs += positions.map(|position| position + 1 - first_seen(position)).sum::<usize>();
        }
        Self { task_count: words.len() / 3, tasks: stream.add_table(words), ..self }
    }
}
