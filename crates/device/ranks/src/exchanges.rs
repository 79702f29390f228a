//! Carries out a program's *exchanges*, its operations between ranks, on matrices in the host's memory. MPI sends the
//! matrices without a copy. A *part* is a rank's index within its pipeline stage, and a *term* is its addend in a sum.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use flowrig_cpu::{CpuExecutable, kernel_store};
use flowrig_device::{Batch, Executable};
use flowrig_kernels::{Kernels, Matrix};
use flowrig_program::{Exchange, Operation, Store};
use flowrig_spec::Layout;
use flowrig_spec::shard::aligned_part;

use crate::mpi::{Tag, Transfer, World};
use crate::shuffle::Shuffle;
use crate::stage::Stage;
use crate::sums::Sum;

/// From this many rows on, a matrix product is bound by arithmetic. Splitting a larger batch, and so reading the
/// weights twice, then costs little.
pub(crate) const ARITHMETIC_ROWS: usize = 64;

pub(crate) struct Exchanges {
    stage: Stage,
    layout: Layout,
    /// The sums that have been started, oldest first.
    sums: VecDeque<Sum>,
    /// The residual streams that are on their way to the next stage.
    sent: VecDeque<Transfer<Matrix>>,
    /// On the first stage, this counts the steps whose rows have yet to come back from the last.
    steps_away: usize,
}

impl Exchanges {
    pub fn new(world: &Arc<World>, layout: Layout, max_rows: usize, hidden_size: usize) -> Self {
        let stage = Stage::new(world, layout.tensor, max_rows, hidden_size);
        Self { stage, layout, sums: VecDeque::new(), sent: VecDeque::new(), steps_away: 0 }
    }

    /// Carries out any exchange except `SpreadExperts` (expert parallelism), which `shuffle` does. `buffers` are the
    /// program's.
    pub fn run(
        &mut self,
        exchange: &Exchange,
        kernels: &mut Kernels,
        buffers: &mut [Matrix],
        rows: Range<usize>,
    ) -> io::Result<()> {
        match *exchange {
            Exchange::StartSum { term, scatters } => {
                // MPI owns the term until it is sent, and the next microbatch needs the buffer before that.
                let spare = self.stage.spare_of(kernels, buffers[term].columns())?;
                let term = std::mem::replace(&mut buffers[term], spare);
                Sum::start(&mut self.stage, kernels, term, rows, scatters).map(|sum| self.sums.push_back(sum))
            }
            Exchange::FinishSum { output, store } => {
                let sum = self.sums.pop_front().expect("a program starts each sum that it finishes");
                sum.finish(&mut self.stage, kernels, &mut buffers[output], kernel_store(store))
            }
            Exchange::Send(buffer) => self.send(kernels, &mut buffers[buffer], rows),
            Exchange::Receive(buffer) => self.receive(&mut buffers[buffer]),
            Exchange::GatherLogits { own, all: None } => self.send_logits(&mut buffers[own], rows),
            Exchange::GatherLogits { own, all: Some(all) } => {
                let [own, all] = buffers.get_disjoint_mut([own, all]).expect("the two differ in width");
                self.gather_logits(own, all, rows)
            }
            Exchange::SpreadExperts { .. } => unreachable!("spread experts also need the device"),
        }
    }

    /// Routes this rank's share of the rows, takes those to their experts, and gives all ranks the results.
    pub fn shuffle(
        &mut self,
        cpu: &mut CpuExecutable,
        [router, experts]: &[Operation; 2],
        owners: &[usize],
        rows: Range<usize>,
    ) -> io::Result<()> {
        let Operation::Experts(experts) = experts else { unreachable!("the experts follow their router") };
        assert_eq!(rows.start, 0, "a step with spread experts is not split into microbatches");
        let share = self.stage.share(self.stage.part, &rows);
        let batch = cpu.prepare(&Batch { rows: share.clone(), ..Batch::default() });
        cpu.run(std::slice::from_ref(router), batch)?;
        let picks = &cpu.parameters.mixture(experts).pick(&mut cpu.kernels, &cpu.buffers[experts.scores], share);
        let overlaps = picks.len() >= owners.len() * ARITHMETIC_ROWS;

        let mixture = cpu.parameters.mixture(experts);
        let [residual, inner] = cpu.buffers.get_disjoint_mut([experts.input, experts.inner]).expect("they are two");
        Shuffle { rows: rows.end, picks, chosen: mixture.chosen(), owners, overlaps }.run(
            &mut self.stage,
            &mut cpu.kernels,
            residual,
            &mut |kernels, rows, picks, input, output| {
                mixture.run(kernels, rows, picks, Some(input), inner, (output, Store::Overwrite))
            },
        )?;
        self.stage.gather_shares(residual, &rows)
    }

    /// Returns the rank with the same part that is `stages` stages later. The first stage follows the last.
    fn neighbour(&self, stages: usize) -> usize {
        (self.stage.world.rank + stages * self.layout.tensor) % self.layout.ranks()
    }

    fn is_first_stage(&self) -> bool {
        self.stage.world.rank < self.layout.tensor
    }

    fn send(&mut self, kernels: &mut Kernels, residual: &mut Matrix, rows: Range<usize>) -> io::Result<()> {
        // Once there are more transfers than steps in flight, the oldest has been received, and its matrix can be
        // reused.
        let spare = match self.sent.len() > self.layout.pipeline {
            true => self.sent.pop_front().expect("there are some").finish()?,
            false => kernels.matrix(residual.rows(), residual.columns())?,
        };
        let bytes = residual.span(rows);
        let mut transfer = Transfer::new(&self.stage.world, Tag::Stream, std::mem::replace(residual, spare));
        transfer.send(self.neighbour(1), [bytes])?;
        self.sent.push_back(transfer);
        self.steps_away += usize::from(self.is_first_stage());
        Ok(())
    }

    fn receive(&mut self, residual: &mut Matrix) -> io::Result<()> {
        self.steps_away -= usize::from(self.is_first_stage());
        let bytes = residual.span(0..residual.rows());
        let mut transfer = Transfer::new(&self.stage.world, Tag::Stream, residual.take());
        transfer.receive(self.neighbour(self.layout.pipeline - 1), [bytes])?;
        transfer.finish().map(|filled| *residual = filled)
    }

    fn send_logits(&self, own: &mut Matrix, rows: Range<usize>) -> io::Result<()> {
        let segments = segments(own, rows, 0..own.columns());
        let mut transfer = Transfer::new(&self.stage.world, Tag::Logits, own.take());
        transfer.send(0, segments)?;
        transfer.finish().map(|sent| *own = sent)
    }

    fn gather_logits(&self, own: &Matrix, all: &mut Matrix, rows: Range<usize>) -> io::Result<()> {
        rows.clone().for_each(|row| all.row_mut(row)[..own.columns()].copy_from_slice(own.row(row)));
        let tokens_of = |part| aligned_part(all.columns(), part, self.layout.tensor);
        let parts = Vec::from_iter(
            self.stage.others().map(|(part, rank)| (rank, segments(all, rows.clone(), tokens_of(part)))),
        );
        let mut transfer = Transfer::new(&self.stage.world, Tag::Logits, all.take());
        parts.into_iter().try_for_each(|(rank, segments)| transfer.receive(rank, segments))?;
        transfer.finish().map(|filled| *all = filled)
    }

    /// Receives and sends what is still under way, since MPI cannot end while a message is unreceived.
    pub fn drain(&mut self) -> io::Result<()> {
        let world = &self.stage.world;
        for _ in 0..self.steps_away {
            let from = self.neighbour(self.layout.pipeline - 1);
            let (_, len) = world.wait(|_| world.probe(Some(from), Tag::Stream))?;
            let mut transfer = Transfer::new(world, Tag::Stream, vec![0_u8; len]);
            transfer.receive(from, Some(0..len))?;
            transfer.finish()?;
        }
        self.sent.drain(..).try_for_each(|transfer| transfer.finish().map(drop))
    }
}

/// Returns where these columns of each of the rows lie in a matrix's bytes.
fn segments(matrix: &Matrix, rows: Range<usize>, columns: Range<usize>) -> Vec<Range<usize>> {
    let starts = rows.map(|row| matrix.span(row..row).start);
    starts.map(|start| start + size_of::<f32>() * columns.start..start + size_of::<f32>() * columns.end).collect()
}
