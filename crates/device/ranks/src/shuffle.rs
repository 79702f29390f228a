//! The all-to-all of expert parallelism, modelled on FUSCO. It takes rows to the ranks that hold their experts, and
//! brings the outputs back. A *pick* is one expert that a row has chosen, with its weight.
//!
//! No row is ever permuted. MPI gathers a rank's rows straight from the residual stream, by a list of byte ranges, and
//! the experts' kernels read them by index from where they land. A row goes to a rank once, and returns as one sum.

use std::io;
use std::ops::Range;

use flowrig_kernels::{Kernels, Matrix, Pick, Store};

use crate::mpi::{Tag, Transfer};
use crate::stage::Stage;

/// Runs this rank's experts on some rows of the first matrix, given their picks, and writes their sums to the second.
pub type Mix<'a> = dyn FnMut(&mut Kernels, Range<usize>, &[Pick], &Matrix, &mut Matrix) + 'a;

/// One exchange for expert parallelism. Each rank of the stage (a part) has routed its own share of the rows.
pub struct Shuffle<'a> {
    /// The number of rows of all parts together.
    pub rows: usize,
    /// There are `chosen` picks for each row of this part's share.
    pub picks: &'a [Pick],
    pub chosen: usize,
    /// The part that holds each expert.
    pub owners: &'a [usize],
    /// Whether this rank runs its own rows through its experts while the other ranks' rows are still on their way. That
    /// reads the weights twice.
    pub overlaps: bool,
}

/// The rows that the other parts have sent here, one part's after the other's.
struct Arrivals {
    rows: Transfer<Matrix>,
    picks: Vec<Pick>,
    /// Each sender's rank, and where its rows lie.
    runs: Vec<(usize, Range<usize>)>,
}

impl Shuffle<'_> {
    /// Adds the experts' outputs to this part's share of `hidden`. The parts' sums are added in rank order, so a row
    /// gets the same bits in whichever share it lies.
    pub fn run(&self, stage: &mut Stage, kernels: &mut Kernels, hidden: &mut Matrix, mix: &mut Mix) -> io::Result<()> {
        let own = stage.share(stage.part, &(0..self.rows));
        let bound = Vec::from_iter((0..stage.parts).map(|part| self.bound_for(part, &own)));
        let (picks_out, rows_out) = self.dispatch(stage, hidden.take(), &bound, &own)?;
        let Arrivals { rows: arriving, mut picks, runs } = self.expect(stage, kernels)?;
        let input = rows_out.memory();
        let arrived = picks.len() / self.chosen;
        let mut output = stage.spare(kernels)?;

        let early = self.overlaps.then(|| stage.spare(kernels)).transpose()?.map(|mut early| {
            mix(kernels, own.clone(), self.picks, input, &mut early);
            early
        });
        let mut arrivals = arriving.finish()?;
        if early.is_none() {
            let staying = &bound[stage.part];
            let rows = arrived..arrived + staying.len();
            kernels.sum_rows(&mut arrivals, rows, Store::Overwrite, &|row, terms| {
                terms.push(input.row(staying[row - arrived]))
            });
            picks.extend(staying.iter().flat_map(|&row| self.picks_of(row, &own)));
        }
        mix(kernels, 0..picks.len() / self.chosen, &picks, &arrivals, &mut output);

        let spans = Vec::from_iter(runs.into_iter().map(|(rank, rows)| (rank, output.span(rows))));
        let mut outputs = Transfer::new(&stage.world, Tag::Combine, output);
        spans.into_iter().try_for_each(|(rank, span)| outputs.send(rank, [span]))?;
        let (returned, starts) = Self::collect(stage, arrivals, &bound)?;
        *hidden = rows_out.finish()?;
        let (own_part, output) = (stage.part, outputs.memory());
        kernels.sum_rows(hidden, own, Store::Add, &|row, terms| {
            for (part, rows) in bound.iter().enumerate() {
                terms.extend(rows.binary_search(&row).ok().map(|index| match &early {
                    _ if part != own_part => returned.row(starts[part] + index),
                    Some(early) => early.row(row),
                    None => output.row(arrived + index),
                }));
            }
        });
        [returned, outputs.finish()?].into_iter().chain(early).for_each(|spare| stage.give_back(spare));
        picks_out.finish().map(drop)
    }

    fn picks_of(&self, row: usize, own: &Range<usize>) -> &[Pick] {
        &self.picks[(row - own.start) * self.chosen..][..self.chosen]
    }

    /// Returns the rows of this part's share that have picked an expert of `part`.
    fn bound_for(&self, part: usize, own: &Range<usize>) -> Vec<usize> {
        let is_there = |pick: &Pick| self.owners[pick.expert as usize] == part;
        own.clone().filter(|&row| self.picks_of(row, own).iter().any(is_there)).collect()
    }

    /// Starts to send each other part the rows that are bound for it, and their picks.
    fn dispatch(
        &self,
        stage: &Stage,
        hidden: Matrix,
        bound: &[Vec<usize>],
        own: &Range<usize>,
    ) -> io::Result<(Transfer<Vec<Pick>>, Transfer<Matrix>)> {
        let sent = stage.others().flat_map(|(part, _)| &bound[part]).flat_map(|&row| self.picks_of(row, own));
        let (mut picks, mut end) = (Transfer::new(&stage.world, Tag::Picks, Vec::from_iter(sent.copied())), 0);
        let (row_bytes, mut rows) = (hidden.span(0..1).len(), Transfer::new(&stage.world, Tag::Dispatch, hidden));
        for (part, rank) in stage.others() {
            let start = end;
            end += bound[part].len() * self.chosen * size_of::<Pick>();
            picks.send(rank, Some(start..end))?;
            rows.send(rank, bound[part].iter().map(|row| row * row_bytes..(row + 1) * row_bytes))?;
        }
        Ok((picks, rows))
    }

    /// Receives the other parts' picks, which tell how many rows follow, and starts to receive those rows.
    fn expect(&self, stage: &mut Stage, kernels: &mut Kernels) -> io::Result<Arrivals> {
        let (all, row_bytes) = (0..self.rows, self.chosen * size_of::<Pick>());
        let mut listing = Transfer::new(&stage.world, Tag::Picks, vec![Pick::default(); self.rows * self.chosen]);
        for (part, rank) in stage.others() {
            let Range { start, end } = stage.share(part, &all);
            listing.receive(rank, Some(start * row_bytes..end * row_bytes))?;
        }
        let ((listed, lens), spare) = (listing.finish_with_lens()?, stage.spare(kernels)?);
        let (mut picks, mut runs) = (Vec::new(), Vec::new());
        for ((part, rank), len) in stage.others().zip(lens) {
            let start = picks.len() / self.chosen;
            picks.extend(&listed[stage.share(part, &all).start * self.chosen..][..len / size_of::<Pick>()]);
            runs.push((rank, start..start + len / row_bytes));
        }
        let spans = Vec::from_iter(runs.iter().map(|(rank, rows)| (*rank, spare.span(rows.clone()))));
        let mut rows = Transfer::new(&stage.world, Tag::Dispatch, spare);
        spans.into_iter().try_for_each(|(rank, span)| rows.receive(rank, [span]))?;
        Ok(Arrivals { rows, picks, runs })
    }

    /// Receives the other parts' sums for this part's rows. It also returns the row at which each part's sums start.
    fn collect(stage: &Stage, spare: Matrix, bound: &[Vec<usize>]) -> io::Result<(Matrix, Vec<usize>)> {
        let (row_bytes, mut starts, mut end) = (spare.span(0..1).len(), vec![0; stage.parts], 0);
        let mut returning = Transfer::new(&stage.world, Tag::Combine, spare);
        for (part, rank) in stage.others() {
            (starts[part], end) = (end, end + bound[part].len());
            returning.receive(rank, Some(starts[part] * row_bytes..end * row_bytes))?;
        }
        Ok((returning.finish()?, starts))
    }
}
