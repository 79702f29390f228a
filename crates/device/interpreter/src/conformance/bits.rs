//! Checks that a row's logits have the same bits however a device is asked to compute them.

use std::io;
use std::ops::Range;

use flowrig_device::{Batch, Executable, HostInputs, selected_spans, single_span};
use flowrig_program::{Operation, Program};
use flowrig_step::{BlockId, CacheEntry, Preceding, RequestId, Span};
use flowrig_weights::Weights;
use rand::prelude::*;

use super::STALE_BYTE;
use super::steps::Plan;
use crate::formats::BLOCK_SIZE;

/// Steps take these numbers of rows in turn. Equal steps in a row let a device replay what it has recorded.
const STEP_ROWS: [usize; 18] = [1, 1, 1, 1, 2, 7, 8, 9, 16, 17, 33, 64, 1, 129, 65, 256, 32, 3];
/// The numbers of sequences that decode together, and then again as many as the buffers have rows.
const DECODE_ROWS: [usize; 4] = [2, 9, 9, 40];
/// This prime spreads the positions of those sequences.
const POSITION_STRIDE: usize = 101;

/// Returns the blocks that the check needs for each block table.
pub(super) fn blocks_per_table(plan: &Plan) -> usize {
    plan.longest().div_ceil(BLOCK_SIZE) + plan.buffer_rows()
}

/// Adds the differences to `failures`. The program must be a whole model's.
pub(super) fn check(
    executable: &mut dyn Executable,
    weights: &Weights,
    plan: &Plan,
    failures: &mut Vec<String>,
) -> io::Result<()> {
    let program = &*weights.program;
    let mut random = StdRng::seed_from_u64(1);
    let tokens = (0..plan.longest()).map(|_| random.random_range(0..program.vocab_size as u32)).collect();
    let max_rows = plan.buffer_rows();
    let mut run = Run { executable, program, inputs: HostInputs::new(weights), tokens, operations_per_call: 1 };
    let one_by_one = run.in_steps(&[max_rows])?;
    run.operations_per_call = usize::MAX;
    let expected = run.in_steps(&[max_rows])?;
    let mut compare = |case: &str, logits: &[f32], positions: &[usize]| {
        let rows = logits.chunks(program.vocab_size).zip(positions);
        let differences = Vec::from_iter(rows.filter_map(|(row, &position)| {
            let mut pairs = row.iter().zip(&expected[position * program.vocab_size..]);
            let (own, other) = pairs.find(|(own, other)| own.to_bits() != other.to_bits() || own.is_nan())?;
            Some(format!("position {position}, where a logit is {own} and not {other}"))
        }));
        failures.extend(differences.first().map(|first| {
            format!("the bits differ {case}, in {} of {} rows, first at {first}", differences.len(), positions.len())
        }));
    };
    let all = Vec::from_iter(0..plan.longest());
    compare("when the operations run one by one", &one_by_one, &all);
    compare("in smaller steps", &run.in_steps(&STEP_ROWS.map(|rows| rows.min(max_rows)))?, &all);
    // A recurrent sublayer has no state to resume from at those positions.
    if program.state_len() == 0 {
        let mut positions = (0..).map(|index| (plan.longest() - 1 + index * POSITION_STRIDE) % plan.longest());
        for rows in DECODE_ROWS.into_iter().chain([max_rows]) {
            let positions = Vec::from_iter(positions.by_ref().take(rows));
            compare(&format!("when {rows} sequences decode together"), &run.decode(&positions)?, &positions);
        }
    }
    Ok(())
}

/// Computes the logits of one sequence of `tokens` in several ways.
struct Run<'a> {
    executable: &'a mut dyn Executable,
    program: &'a Program,
    inputs: HostInputs,
    tokens: Vec<u32>,
    operations_per_call: usize,
}

impl Run<'_> {
    /// The sequence's blocks are the first ones.
    fn own_blocks(&self) -> BlockId {
        (self.tokens.len().div_ceil(BLOCK_SIZE) * self.program.windows.len()) as BlockId
    }

    fn span(&self, positions: Range<usize>) -> Span {
        let preceding = Preceding::after(&self.tokens[..positions.start]);
        Span { preceding, ..single_span(self.program, BLOCK_SIZE, positions.start, &self.tokens[positions]) }
    }

    /// Computes the whole sequence afresh, in steps that take these numbers of rows in turn.
    fn in_steps(&mut self, step_rows: &[usize]) -> io::Result<Vec<f32>> {
        let stale = vec![STALE_BYTE; self.executable.limits().cache.block_bytes];
        (0..self.own_blocks()).for_each(|block| self.executable.write_cache(CacheEntry::Block(block), &stale));
        let mut logits = Vec::new();
        let mut start = 0;
        for rows in step_rows.iter().cycle() {
            let end = self.tokens.len().min(start + rows);
            if start == end {
                break;
            }
            logits.extend(self.step(&[self.span(start..end)])?);
            start = end;
        }
        Ok(logits)
    }

    /// Computes each of these positions again, as the next token of a sequence of its own. As after a prefix hit, each
    /// shares all blocks but its last.
    fn decode(&mut self, positions: &[usize]) -> io::Result<Vec<f32>> {
        let mut spans = Vec::new();
        let mut spare = self.own_blocks();
        let blocks = self.executable.read_cache(&Vec::from_iter((0..spare).map(CacheEntry::Block)))?;
        let blocks = Vec::from_iter(blocks.chunks(self.executable.limits().cache.block_bytes));
        for (index, &position) in positions.iter().enumerate() {
            let mut span = self.span(position..position + 1);
            for last in span.tables.iter_mut().filter_map(|table| table.blocks.last_mut()) {
                self.executable.write_cache(CacheEntry::Block(spare), blocks[*last as usize]);
                *last = spare;
                spare += 1;
            }
            spans.push(Span { request: RequestId(index as u64), ..span });
        }
        self.step(&spans)
    }

    /// Returns the logits of all rows. They are read only after the step, which a device may run as one graph.
    fn step(&mut self, spans: &[Span]) -> io::Result<Vec<f32>> {
        let program = self.program;
        let forward = Batch::of_spans(0, spans);
        self.inputs.write(self.executable, spans)?;
        self.run(&program.forward, &forward)?;
        let mut logits = Vec::new();
        for selected in Vec::from_iter(forward.rows.clone()).chunks(self.executable.limits().head_rows) {
            let spans = &selected_spans(program, &forward, selected);
            self.run(&program.head, &Batch { rows: 0..selected.len(), spans, selected, ..Batch::default() })?;
            let step = self.executable.submit()?;
            self.executable.wait(step)?;
            let buffer = program.logits.expect("a whole model has logits");
            logits.extend(self.executable.read_rows(buffer, 0..selected.len())?);
        }
        Ok(logits)
    }

    fn run(&mut self, operations: &[Operation], batch: &Batch) -> io::Result<()> {
        let batch = self.executable.prepare(batch);
        operations.chunks(self.operations_per_call).try_for_each(|operations| self.executable.run(operations, batch))
    }
}
