//! The all-reduce of tensor parallelism. Each rank of a pipeline stage has one *term* of the sum: a matrix of rows.
//!
//! `MPI_Allreduce` picks its order of addition by the size of the message, which would make a row's bits depend on
//! its batch. So ranks exchange their terms, and add them in the order of their ranks.

use std::io;
use std::ops::Range;

use flowrig_kernels::{Kernels, Matrix, Store};

use crate::mpi::{Tag, Transfer};
use crate::stage::Stage;

/// Sending each rank a whole term takes one round of messages. If each rank sums only its share of the rows and then
/// passes it on, that takes two rounds but fewer bytes. The second way is used once it saves more than this.
const MAX_WHOLE_BYTES: usize = 64 << 10;

/// A sum whose terms are on their way.
pub(crate) struct Sum {
    own: Transfer<Matrix>,
    others: Vec<Transfer<Matrix>>,
    rows: Range<usize>,
    /// Whether each rank ends up with only its share of the summed rows, as in a reduce-scatter.
    scatters: bool,
    /// Whether each rank adds up only its share of the rows. Both ways give the same bits.
    is_in_shares: bool,
}

impl Sum {
    pub fn start(
        stage: &mut Stage,
        kernels: &mut Kernels,
        term: Matrix,
        rows: Range<usize>,
        scatters: bool,
    ) -> io::Result<Self> {
        let is_large = term.span(rows.clone()).len() * (stage.parts - 2) > MAX_WHOLE_BYTES;
        let is_in_shares = scatters || is_large;
        let summed_by = |part| term.span(if is_in_shares { stage.share(part, &rows) } else { rows.clone() });
        let spans = Vec::from_iter((0..stage.parts).map(summed_by));
        let columns = term.columns();
        let mut own = Transfer::new(&stage.world, Tag::Term, term);
        let mut others = Vec::new();
        for (part, rank) in stage.others() {
            own.send(rank, [spans[part].clone()])?;
            let spare = stage.spare_of(kernels, columns)?;
            let mut other = Transfer::new(&stage.world, Tag::Term, spare);
            other.receive(rank, [spans[stage.part].clone()])?;
            others.push(other);
        }
        Ok(Self { own, others, rows, scatters, is_in_shares })
    }

    pub fn finish(self, stage: &mut Stage, kernels: &mut Kernels, output: &mut Matrix, store: Store) -> io::Result<()> {
        let Self { own, others, rows, scatters, is_in_shares } = self;
        let others = others.into_iter().map(Transfer::finish).collect::<io::Result<Vec<_>>>()?;
        let mut terms = Vec::from_iter(&others);
        terms.insert(stage.part, own.memory());
        let summed = if is_in_shares { stage.share(stage.part, &rows) } else { rows.clone() };
        kernels.sum_rows(output, summed, store, &|row, listed| listed.extend(terms.iter().map(|term| term.row(row))));
        if is_in_shares && !scatters {
            stage.gather_shares(output, &rows)?;
        }
        others.into_iter().for_each(|spare| stage.give_back(spare));
        own.finish().map(|spare| stage.give_back(spare))
    }
}
