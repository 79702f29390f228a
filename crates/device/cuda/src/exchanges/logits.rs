//! Joins the logits of each rank's part of the vocabulary on rank 0.

use std::ops::Range;

use flowrig_spec::shard::aligned_part;

use super::stage::{Stage, send_rows};
use crate::driver::{Address, Transfer};
use crate::matrix::Matrix;
use crate::stream::Stream;

/// NCCL moves only consecutive bytes, so the parts arrive in the inbox, as many rows at a time as fit there.
pub(super) fn gather(
    stream: &mut Stream,
    stage: &Stage,
    own: &Matrix,
    all: Option<&Matrix>,
    vocab_size: usize,
    rows: Range<usize>,
) {
    let tokens_of = |part| aligned_part(vocab_size, part, stage.parts());
    let row_bytes: usize = (1..stage.parts()).map(|part| Matrix::bytes(1, tokens_of(part).len())).sum();
    let round_rows = stage.inbox.bytes / row_bytes;
    for round in rows.clone().step_by(round_rows).map(|start| start..rows.end.min(start + round_rows)) {
        let Some(all) = all else {
            stage.transfer(stream, vec![send_rows(stage.ranks.start, own, round)]);
            continue;
        };
        let bytes_of = |part| Matrix::bytes(round.len(), tokens_of(part).len());
        let place_of = |part| stage.inbox.address + (1..part).map(bytes_of).sum::<usize>() as Address;
        let receive = |(part, rank)| Transfer::receive(rank, place_of(part), bytes_of(part));
        stage.transfer(stream, stage.others().map(receive).collect());
        for part in 0..stage.parts() {
            let input = if part == 0 { own.row(round.start) } else { place_of(part) };
            stage.kernels.copy(stream, input, all, round.clone(), tokens_of(part));
        }
    }
}
