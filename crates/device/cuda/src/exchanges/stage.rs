//! The ranks that hold parts of the same layers, and the memory in which one of them receives the others' rows.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use flowrig_device::Hosts;
use flowrig_program::{Exchange, Operation, Program};
use flowrig_spec::Layout;
use flowrig_spec::shard::even_part;

use super::kernels::{RowKernels, Terms};
use crate::driver::{Address, Buffer, Communicator, Transfer};
use crate::matrix::Matrix;
use crate::stream::Stream;

/// One buffer takes what arrives, and the other the rows that a shuffle has gathered to send. One sum follows the other
/// also with two microbatches, so they need no buffers of their own.
pub(super) struct Inboxes([Buffer; 2]);

impl Inboxes {
    /// This is the same on all ranks of a stage.
    pub fn bytes_of_each(program: &Program, step_tokens: usize) -> usize {
        let parts = program.layout.tensor;
        let of_term = |term: usize| Matrix::bytes(step_tokens + parts, program.buffers[term].columns);
        let operations = program.operations().chain(program.device_operations());
        let needed = operations.filter(|_| parts > 1).map(|operation| match *operation {
            Operation::Exchange(Exchange::StartSum { term, .. }) => of_term(term),
            Operation::Experts(experts) => of_term(experts.output),
            Operation::Exchange(Exchange::GatherLogits { .. }) => parts * Matrix::bytes(1, program.vocab_size),
            _ => 0,
        });
        needed.max().unwrap_or(0)
    }

    pub fn new(stream: &Stream, program: &Program, step_tokens: usize) -> io::Result<Self> {
        let zeroed = || Buffer::zeroed(&stream.context, Self::bytes_of_each(program, step_tokens));
        Ok(Self([zeroed()?, zeroed()?]))
    }
}

pub(super) struct Stage {
    pub layout: Layout,
    pub ranks: Range<usize>,
    /// This is the rank's number within its stage.
    pub part: usize,
    pub communicator: &'static Communicator,
    pub hosts: Arc<dyn Hosts>,
    pub kernels: RowKernels,
    pub inbox: Buffer,
    pub outbox: Buffer,
}

impl Stage {
    pub fn new(
        layout: Layout,
        communicator: &'static Communicator,
        hosts: Arc<dyn Hosts>,
        kernels: RowKernels,
        Inboxes([inbox, outbox]): Inboxes,
    ) -> Self {
        let part = hosts.rank() % layout.tensor;
        let first = hosts.rank() - part;
        Self { layout, ranks: first..first + layout.tensor, part, communicator, hosts, kernels, inbox, outbox }
    }

    pub fn parts(&self) -> usize {
        self.ranks.len()
    }

    /// Returns each other part, with its rank.
    pub fn others(&self) -> impl Iterator<Item = (usize, usize)> {
        self.ranks.clone().enumerate().filter(|&(part, _)| part != self.part)
    }

    /// Returns the rows that a part is responsible for when the stage divides `rows` among its ranks.
    pub fn share(&self, part: usize, rows: &Range<usize>) -> Range<usize> {
        let share = even_part(rows.len(), part, self.parts());
        rows.start + share.start..rows.start + share.end
    }

    /// Returns this rank's term together with those in its inbox.
    pub fn terms(&self, own: Address, places: Address) -> Terms {
        Terms { own, others: self.inbox.address, places, own_part: self.part, parts: self.parts() }
    }

    /// Records transfers among the stage's ranks, all of which do so at this point.
    pub fn transfer(&self, stream: &mut Stream, transfers: Vec<Transfer>) {
        let (communicator, key) = (self.communicator, bytemuck::cast_slice(&transfers).to_vec());
        stream.call(&key, move |queue| communicator.transfer(queue, &transfers));
    }

    /// Gives each part the others' shares of `rows`.
    pub fn gather_shares(&self, stream: &mut Stream, matrix: &Matrix, rows: &Range<usize>) {
        let pair = |(part, rank)| {
            [send_rows(rank, matrix, self.share(self.part, rows)), receive_rows(rank, matrix, self.share(part, rows))]
        };
        self.transfer(stream, self.others().flat_map(pair).collect());
    }
}

pub(super) fn send_rows(to: usize, matrix: &Matrix, rows: Range<usize>) -> Transfer {
    Transfer::send(to, matrix.row(rows.start), Matrix::bytes(rows.len(), matrix.columns))
}

pub(super) fn receive_rows(from: usize, matrix: &Matrix, rows: Range<usize>) -> Transfer {
    Transfer::receive(from, matrix.row(rows.start), Matrix::bytes(rows.len(), matrix.columns))
}

/// Returns the address and the size of some rows in a buffer that is used as a matrix with so many columns.
pub(super) fn rows_in(buffer: &Buffer, rows: Range<usize>, columns: usize) -> (Address, usize) {
    assert!(Matrix::bytes(rows.end, columns) <= buffer.bytes);
    (buffer.address + Matrix::bytes(rows.start, columns) as Address, Matrix::bytes(rows.len(), columns))
}
