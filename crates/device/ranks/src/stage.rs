//! One stage of a pipeline: the ranks that hold parts of the same layers, and the spare matrices that they exchange
//! rows in.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use flowrig_kernels::{Kernels, Matrix};
use flowrig_spec::shard::even_part;

use crate::mpi::{Tag, Transfer, World};

pub struct Stage {
    pub(crate) world: Arc<World>,
    /// This rank's number within its stage, and the number of ranks there.
    pub(crate) part: usize,
    pub(crate) parts: usize,
    /// The rows of each spare matrix, and the columns of the residual stream.
    shape: (usize, usize),
    spares: Vec<Matrix>,
}

impl Stage {
    pub fn new(world: &Arc<World>, parts: usize, max_rows: usize, columns: usize) -> Self {
        // In expert parallelism, every other part may return a result for each row of this part's share. Shares are
        // rounded up, so that can exceed `max_rows`.
        let shape = (max_rows + parts, columns);
        Self { world: Arc::clone(world), part: world.rank % parts, parts, shape, spares: Vec::new() }
    }

    /// Returns each other part of the stage, with its rank.
    pub(crate) fn others(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let (own, first) = (self.part, self.world.rank - self.part);
        (0..self.parts).filter(move |&part| part != own).map(move |part| (part, first + part))
    }

    /// Returns the rows that a part is responsible for when the stage divides `rows` among its ranks.
    pub fn share(&self, part: usize, rows: &Range<usize>) -> Range<usize> {
        let share = even_part(rows.len(), part, self.parts);
        rows.start + share.start..rows.start + share.end
    }

    pub(crate) fn spare(&mut self, kernels: &mut Kernels) -> io::Result<Matrix> {
        self.spare_of(kernels, self.shape.1)
    }

    /// Returns a spare matrix for rows of any width, such as the mean squares of a norm across ranks.
    pub(crate) fn spare_of(&mut self, kernels: &mut Kernels, columns: usize) -> io::Result<Matrix> {
        match self.spares.iter().rposition(|spare| spare.columns() == columns) {
            Some(index) => Ok(self.spares.remove(index)),
            None => kernels.matrix(self.shape.0, columns),
        }
    }

    pub(crate) fn give_back(&mut self, spare: Matrix) {
        // The first term of a sum comes in one of the program's own buffers, which is too small to serve as a spare.
        if spare.rows() == self.shape.0 {
            self.spares.push(spare);
        }
    }

    /// Gives each part the others' shares of `rows`.
    pub(crate) fn gather_shares(&self, matrix: &mut Matrix, rows: &Range<usize>) -> io::Result<()> {
        let spans = Vec::from_iter((0..self.parts).map(|part| matrix.span(self.share(part, rows))));
        let mut transfer = Transfer::new(&self.world, Tag::Rows, matrix.take());
        for (part, rank) in self.others() {
            transfer.send(rank, [spans[self.part].clone()])?;
            transfer.receive(rank, [spans[part].clone()])?;
        }
        transfer.finish().map(|whole| *matrix = whole)
    }
}
