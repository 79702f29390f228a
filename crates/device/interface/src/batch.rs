//! The rows that operations work on, and what a device works out from their spans.

use std::ops::Range;

use flowrig_program::Ids;
use flowrig_step::Span;

/// The rows that some operations work on.
#[derive(Clone, Debug, Default)]
pub struct Batch<'a> {
    pub rows: Range<usize>,
    /// In the forward section, these are the spans whose tokens the rows hold, one after the other. Only operations
    /// that embed tokens or use a cache need them. In the head, they come from [`crate::selected_spans`].
    pub spans: &'a [Span],
    /// In the head (the LM head's section), this lists the row of the forward section that each row is copied from.
    /// A learned drafter's batches have it too, so only the target's forward section is without it.
    pub selected: &'a [usize],
    /// These are ranges of the forward section's rows, which are not empty. In that section they rise and cover `rows`,
    /// and are needed only without spans. In the head, there is one for each row to pool.
    pub segments: &'a [Range<usize>],
    /// Whether these are a learned drafter's rows at positions that the forward section has not reached yet.
    pub looks_ahead: bool,
}

impl<'a> Batch<'a> {
    pub fn of_spans(first_row: usize, spans: &'a [Span]) -> Self {
        let tokens: usize = spans.iter().map(|span| span.tokens.len()).sum();
        Self { rows: first_row..first_row + tokens, spans, ..Self::default() }
    }

    /// Returns the segments that were given, or else one for each span.
    pub fn all_segments(&self) -> Vec<Range<usize>> {
        if !self.segments.is_empty() {
            return self.segments.to_vec();
        }
        let mut end = self.rows.start;
        let rows_of = |span: &Span| {
            end += span.tokens.len();
            end - span.tokens.len()..end
        };
        self.spans.iter().map(rows_of).collect()
    }

    /// Returns the id that each row looks up in an embedding table.
    pub fn ids(&self, kind: Ids) -> Vec<u32> {
        let mut ids = Vec::with_capacity(self.rows.len());
        for span in self.spans {
            match kind {
                Ids::Tokens => ids.extend(&span.tokens),
                Ids::Positions => ids.extend(span.positions().map(|position| position as u32)),
                Ids::PositionsAfter(padding) => ids.extend(span.tokens.iter().scan(padding, |last, &token| {
                    *last += u32::from(token != padding);
                    Some(if token == padding { padding } else { *last })
                })),
                Ids::Types => {
                    let second = span.second_text.unwrap_or(usize::MAX);
                    ids.extend(span.positions().map(|position| u32::from(position >= second)));
                }
            }
        }
        ids
    }
}
