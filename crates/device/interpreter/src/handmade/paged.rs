//! Checks the ways in which steps can use the blocks, for any operations that keep a paged cache.

use std::ops::Range;

use flowrig_device::{Batch, Executable};
use flowrig_program::{BufferId, Operation};
use flowrig_quant::CacheFormat;
use flowrig_step::{BlockTable, CacheEntry, EncodedCrop, Grid, Span};
use rand::prelude::*;

use super::{Model, bits, span};

/// A batch has this many spans with blocks of their own, each of which needs at most two.
const SPANS: usize = 5;
const DRAFT_TOKENS: usize = 4;

/// Returns a model for a sequence of `len` tokens, which must be at least 40 and more than a block. It has one block
/// table.
pub(super) fn model(len: usize, block_size: usize, format: CacheFormat) -> Model {
    let mut model = Model::new(len);
    model.program.windows = vec![None];
    model.settings.cache.format = format;
    model.settings.cache.block_size = block_size;
    model.settings.cache.max_blocks = len.div_ceil(block_size) + 2 * SPANS;
    model.settings.cache.max_sequences = SPANS;
    model
}

pub(super) fn span_in(blocks: &[u32], block_size: usize, positions: Range<usize>) -> Span {
    let table = BlockTable { first: 0, blocks: blocks[..positions.end.div_ceil(block_size)].to_vec() };
    Span { tables: vec![table], ..span(positions) }
}

/// Which tokens a step computes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Tokens {
    Right,
    /// These are draft tokens that will be rejected.
    Wrong,
    Faulty,
}

/// What the input buffers of a model's operations hold for one sequence, with a row for each position.
pub(super) struct Sequence<'a> {
    pub model: &'a Model,
    /// These depend on the tokens.
    pub activations: Vec<(BufferId, Vec<f32>)>,
    /// These stay the same for other tokens: rotations, and selections.
    pub positional: Vec<(BufferId, Vec<f32>)>,
    pub output: BufferId,
    /// The positions of each crop whose tokens see each other.
    pub crops: &'a [Range<usize>],
}

impl Sequence<'_> {
    fn len(&self) -> usize {
        self.model.settings.max_step_tokens
    }

    pub fn blocks_in_order(&self) -> Vec<u32> {
        (0..self.len().div_ceil(self.model.settings.cache.block_size) as u32).collect()
    }

    /// No span may end within a crop, so such a one goes on to the crop's end.
    pub fn span(&self, blocks: &[u32], positions: Range<usize>) -> Span {
        let own = self.crops.iter().filter(|crop| crop.start < positions.end && positions.start < crop.end);
        let end = own.clone().map(|crop| crop.end).fold(positions.end, usize::max);
        let encoded =
            |crop: &Range<usize>| EncodedCrop::new(crop.start, Grid { height: 1, width: crop.len() }, [].into());
        let span = span_in(blocks, self.model.settings.cache.block_size, positions.start..end);
        Span { crops: own.map(encoded).collect(), ..span }
    }

    /// Returns the rows of `all` that the spans' positions have. The rows repeat beyond the sequence's end.
    fn gather(&self, all: &[f32], spans: &[Span]) -> Vec<f32> {
        let columns = all.len() / self.len();
        let row = |position: usize| &all[position % self.len() * columns..][..columns];
        spans.iter().flat_map(Span::positions).flat_map(row).copied().collect()
    }

    /// Runs the operations on one batch, and returns its rows of the output.
    pub fn run(
        &self,
        device: &mut dyn Executable,
        operations: &[Operation],
        spans: &[Span],
        tokens: Tokens,
    ) -> Vec<f32> {
        let count: usize = spans.iter().map(|span| span.tokens.len()).sum();
        let batch = Batch::of_spans((self.len() - count).min(3), spans);
        for (buffer, all) in &self.activations {
            let mut values = self.gather(all, spans);
            match tokens {
                Tokens::Right => {}
                Tokens::Wrong => values.iter_mut().for_each(|value| *value = 0.5 - 2.0 * *value),
                Tokens::Faulty => values.fill(f32::NAN),
            }
            device.write_rows(*buffer, batch.rows.clone(), &values);
        }
        for (buffer, all) in &self.positional {
            device.write_rows(*buffer, batch.rows.clone(), &self.gather(all, spans));
        }
        let stale = vec![12345.0; count * self.model.program.buffers[self.output].columns];
        device.write_rows(self.output, batch.rows.clone(), &stale);
        let prepared = device.prepare(&batch);
        device.run(operations, prepared).unwrap();
        device.submit().unwrap();
        device.read_rows(self.output, batch.rows).unwrap()
    }

    /// Runs all the model's operations.
    pub fn step(&self, device: &mut dyn Executable, spans: &[Span], tokens: Tokens) -> Vec<f32> {
        self.run(device, &self.model.program.forward, spans, tokens)
    }

    /// Returns the output of the whole sequence and that of a sequence of NaN, after checking that the first has the
    /// same bits in steps that end at the rising `cuts`, and in batches. The blocks in order then hold the sequence.
    pub fn check_bits(&self, device: &mut dyn Executable, cuts: &[usize], case: &str) -> [Vec<f32>; 2] {
        let len = self.len();
        let in_order = self.blocks_in_order();
        let mut shuffled = in_order.clone();
        shuffled.shuffle(&mut StdRng::seed_from_u64(7));
        let whole = self.step(device, &[self.span(&shuffled, 0..len)], Tokens::Right);
        // What an earlier owner has left in the blocks must not matter.
        let faulty = self.step(device, &[self.span(&in_order, 0..len)], Tokens::Faulty);
        let check = |device: &mut dyn Executable, spans: &[Span], drafts: &[Span]| {
            self.step(device, drafts, Tokens::Wrong);
            let actual = self.step(device, spans, Tokens::Right);
            let positions = Vec::from_iter(spans.iter().map(Span::positions));
            assert!(bits(&actual) == bits(&self.gather(&whole, spans)), "the bits differ at {positions:?} of {case}");
        };

        let mut start = 0;
        for end in cuts.iter().copied().filter(|&cut| 0 < cut && cut < len).chain([len]) {
            let drafts = self.span(&in_order, start..len.min(start + DRAFT_TOKENS));
            check(device, &[self.span(&in_order, start..end)], &[drafts]);
            start = end;
        }
        // The first of these spans reads what the second writes. No two spans may write to one block.
        let block_size = self.model.settings.cache.block_size;
        let edge = (len - 1) / block_size * block_size;
        let sharing = [edge..len.min(edge + 5), edge - 7..edge].map(|own| self.span(&in_order, own));
        check(device, &sharing, &sharing);
        let decode: [_; SPANS] = [len - 1, 0, len / 2, 16, len - 6].map(|position| position..position + 1);
        let mixed: [_; SPANS] = [3..4, len - 11..len, 13..22, len / 2..len / 2 + 2, len - 3..len - 2];
        for batch in [decode, mixed] {
            let spans = self.branch(device, batch);
            check(device, &spans, &spans);
        }
        [whole, faulty]
    }

    /// Returns spans that repeat these positions as after a prefix hit. Each writes to copies of the sequence's blocks.
    fn branch(&self, device: &mut dyn Executable, batch: [Range<usize>; SPANS]) -> [Span; SPANS] {
        let in_order = self.blocks_in_order();
        let mut free_blocks = in_order.len() as u32..;
        batch.map(|positions| {
            let first_written = positions.start / self.model.settings.cache.block_size;
            let mut span = self.span(&in_order, positions);
            for (block, free) in span.tables[0].blocks[first_written..].iter_mut().zip(&mut free_blocks) {
                let bytes = device.read_cache(&[CacheEntry::Block(*block)]).unwrap();
                device.write_cache(CacheEntry::Block(free), &bytes);
                *block = free;
            }
            span
        })
    }
}
