//! The all-reduce of tensor parallelism. Ranks exchange their terms, and a kernel adds them in the order of the ranks.

use std::ops::Range;

use flowrig_program::Store;

use super::stage::{Stage, rows_in, send_rows};
use crate::driver::Transfer;
use crate::matrix::Matrix;
use crate::stream::Stream;

/// Sending each rank a whole term takes one round of transfers. If each rank sums only its share of the rows and then
/// passes it on, that takes two rounds but fewer bytes. NVLink moves about this much in the time of a round.
const MAX_WHOLE_BYTES: usize = 1 << 20;

pub(super) struct Sum<'a> {
    pub term: &'a Matrix,
    pub output: &'a Matrix,
    pub store: Store,
    pub rows: Range<usize>,
    /// Whether each rank ends up with only its share of the summed rows, as in a reduce-scatter.
    pub scatters: bool,
}

impl Sum<'_> {
    pub fn run(self, stream: &mut Stream, stage: &Stage) {
        let Self { term, output, store, rows, scatters } = self;
        let bytes = Matrix::bytes(rows.len(), term.columns);
        let is_large = bytes * (stage.parts() - 2) > MAX_WHOLE_BYTES || bytes * (stage.parts() - 1) > stage.inbox.bytes;
        let is_in_shares = scatters || is_large;
        let summed_by = |part| if is_in_shares { stage.share(part, &rows) } else { rows.clone() };
        let own = summed_by(stage.part);
        let pair = |(index, (part, rank)): (usize, _)| {
            let (address, bytes) = rows_in(&stage.inbox, index * own.len()..(index + 1) * own.len(), term.columns);
            [send_rows(rank, term, summed_by(part)), Transfer::receive(rank, address, bytes)]
        };
        stage.transfer(stream, stage.others().enumerate().flat_map(pair).collect());
        let terms = stage.terms(term.row(own.start), 0);
        stage.kernels.sum(stream, terms, output, own.len(), output.row(own.start), store);
        if is_in_shares && !scatters {
            stage.gather_shares(stream, output, &rows);
        }
    }
}
