//! Runs the head of a model that gives one vector for a whole text.

use std::io;
use std::ops::Range;

use flowrig_device::{Batch, Submission, single_span};
use flowrig_spec::PoolingMode;
use flowrig_step::{BlockId, NotFinite, RequestId, Span, StateId};

use crate::runner::Runner;

/// The vector of each span that has asked for one.
pub(crate) type Pooled = Vec<(RequestId, Result<Vec<f32>, NotFinite>)>;

/// Returns the rows of the step that each span pools, if it asks for that.
fn segments(spans: &[Span]) -> Vec<(RequestId, Range<usize>)> {
    let segment = |(span, rows): (&Span, Range<usize>)| {
        // A text that is all instruction still has its last token pooled.
        let skipped = span.pools_from?.saturating_sub(span.start).min(span.tokens.len() - 1);
        Some((span.request, rows.start + skipped..rows.end))
    };
    spans.iter().zip(Batch::of_spans(0, spans).all_segments()).filter_map(segment).collect()
}

impl Runner {
    /// Runs the head for the `spans` of the oldest step whose head has not run yet, and submits the step.
    pub(crate) fn pool(&mut self, spans: &[Span]) -> io::Result<(Pooled, Submission)> {
        let pooler = self.pooler.as_ref().expect("only a model with a pooler gets here");
        let (requests, segments): (Vec<_>, Vec<_>) = segments(spans).into_iter().unzip();
        let row = |rows: &Range<usize>| if pooler.pooling == PoolingMode::First { rows.start } else { rows.end - 1 };
        let rows = Vec::from_iter(segments.iter().map(row));
        let gives_verdict = pooler.gives_verdict();
        let width = self.program.buffers[self.program.outputs[0]].columns;
        let mut values = Vec::with_capacity(rows.len() * width);
        let submission = self.head_of_segments(&rows, &segments, &mut |executable, buffer, rows| {
            executable.read_rows(buffer, 0..rows.len()).map(|own| values.extend(own))
        })?;
        let vector = |row: &[f32]| {
            let vector = if gives_verdict { vec![row[1] - row[0]] } else { row.to_vec() };
            if vector.iter().all(|value| value.is_finite()) { Ok(vector) } else { Err(NotFinite) }
        };
        Ok((requests.into_iter().zip(values.chunks(width).map(vector)).collect(), submission))
    }

    /// Pools whole `texts` in one step, without a scheduler. Their spans get places in the caches here, which must have
    /// room for all of them.
    pub fn pool_texts(&mut self, texts: &[Span]) -> io::Result<Vec<Result<Vec<f32>, NotFinite>>> {
        let mut spans = Vec::new();
        let mut next_block = 0;
        for (slot, text) in texts.iter().enumerate() {
            let Span { mut tables, mut state, .. } =
                single_span(&self.program, self.capacity.block_size, 0, &text.tokens);
            for block in tables.iter_mut().flat_map(|table| &mut table.blocks) {
                *block = next_block as BlockId;
                next_block += 1;
            }
            state.writes.iter_mut().for_each(|write| write.slot = slot as StateId);
            spans.push(Span { tables, state, pools_from: text.pools_from.or(Some(0)), ..text.clone() });
        }
        assert!(next_block <= self.capacity.blocks);
        self.forward(&spans)?;
        let (pooled, submission) = self.pool(&spans)?;
        self.executable.wait(submission)?;
        Ok(pooled.into_iter().map(|(_, vector)| vector).collect())
    }
}
