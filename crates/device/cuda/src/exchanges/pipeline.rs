//! Passes a step's rows from stage to stage, and from the last back to the first.
//!
//! A send holds up its GPU until the other rank receives. With a step in every stage, each would wait for the next, all
//! around the ring. So the first stage then takes the oldest step back while it sends, and holds it for its head.

use std::collections::VecDeque;
use std::io;

use flowrig_program::{Exchange, Operation, Program, Store};

use super::kernels::Terms;
use super::stage::{Stage, receive_rows, send_rows};
use crate::driver::Transfer;
use crate::matrix::Matrix;
use crate::stream::Stream;

/// Only the first stage has anything here.
pub(super) struct Pipeline {
    /// These are the steps that have come back before their head runs, oldest first, with their numbers of rows.
    held: VecDeque<(Matrix, usize)>,
    /// These are the numbers of rows of the later steps, which are still in other stages.
    away: VecDeque<usize>,
    spares: Vec<Matrix>,
}

/// Returns the width of the rows that come back, for each step that the stage may have to hold.
fn spare_widths(program: &Program) -> Vec<usize> {
    match program.head.first() {
        Some(&Operation::Exchange(Exchange::Receive(buffer))) => {
            vec![program.buffers[buffer].columns; program.layout.pipeline]
        }
        _ => Vec::new(),
    }
}

impl Pipeline {
    pub fn bytes(program: &Program, step_tokens: usize) -> usize {
        spare_widths(program).into_iter().map(|columns| Matrix::bytes(step_tokens, columns)).sum()
    }

    pub fn new(stream: &Stream, program: &Program, step_tokens: usize) -> io::Result<Self> {
        let spares = spare_widths(program).into_iter().map(|columns| Matrix::new(stream, step_tokens, columns));
        Ok(Self { held: VecDeque::new(), away: VecDeque::new(), spares: spares.collect::<io::Result<_>>()? })
    }

    pub fn send(&mut self, stream: &mut Stream, stage: &Stage, residual: &Matrix, rows: usize) {
        let mut transfers = vec![send_rows(neighbour(stage, 1), residual, 0..rows)];
        if stage.ranks.start == 0 {
            self.away.push_back(rows);
        }
        if self.away.len() == stage.layout.pipeline {
            transfers.extend(self.hold_oldest(stage));
        }
        transfer(stream, stage, transfers);
    }

    /// The first stage takes all rows of its oldest step, however many its head needs.
    pub fn receive(&mut self, stream: &mut Stream, stage: &Stage, residual: &Matrix, rows: usize) {
        if let Some((held, rows)) = self.held.pop_front() {
            stage.kernels.sum(stream, Terms::single(held.row(0), 0), &held, rows, residual.row(0), Store::Overwrite);
            return self.spares.push(held);
        }
        let rows = self.away.pop_front().unwrap_or(rows);
        transfer(stream, stage, vec![receive_rows(neighbour(stage, stage.layout.pipeline - 1), residual, 0..rows)]);
    }

    pub fn hold_all(&mut self, stream: &mut Stream, stage: &Stage) {
        while let Some(receive) = self.hold_oldest(stage) {
            transfer(stream, stage, vec![receive]);
        }
    }

    fn hold_oldest(&mut self, stage: &Stage) -> Option<Transfer> {
        let rows = self.away.pop_front()?;
        let spare = self.spares.pop().expect("no more steps are in flight than there are stages");
        let receive = receive_rows(neighbour(stage, stage.layout.pipeline - 1), &spare, 0..rows);
        self.held.push_back((spare, rows));
        Some(receive)
    }
}

/// Returns the rank with the same part that is so many stages later. The first stage follows the last.
fn neighbour(stage: &Stage, stages: usize) -> usize {
    (stage.hosts.rank() + stages * stage.layout.tensor) % stage.layout.ranks()
}

/// These transfers stay out of graphs. NCCL wants both sides to capture them together, but stages work on different
/// steps.
fn transfer(stream: &mut Stream, stage: &Stage, transfers: Vec<Transfer>) {
    let communicator = stage.communicator;
    stream.call_between_runs(move |queue| communicator.transfer(queue, &transfers));
}
