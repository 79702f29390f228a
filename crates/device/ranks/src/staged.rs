//! Exchanges for a device whose memory MPI cannot reach. Rows are staged through the host, where they are summed and
//! sent just as a CPU's are.

use std::io;
use std::ops::Range;

use flowrig_device::{BatchId, Executable};
use flowrig_kernels::{CoreShare, Isa, Kernels, Matrix};
use flowrig_program::{BufferId, Exchange, Operation, Program, Store};

use crate::exchanges::Exchanges;

/// The host's copies of a program's buffers. Only those that are exchanged are ever touched, and so take memory.
pub(crate) struct Staging {
    kernels: Kernels,
    buffers: Vec<Matrix>,
}

impl Staging {
    pub fn new(program: &Program, cores: CoreShare, max_rows: usize, head_rows: usize) -> io::Result<Self> {
        let mut kernels = Kernels::on_share(Isa::vectors()[0], 1, cores)?;
        let mut buffers = Vec::new();
        for buffer in &program.buffers {
            buffers.push(kernels.matrix(buffer.rows(max_rows, head_rows), buffer.columns)?);
        }
        Ok(Self { kernels, buffers })
    }

    pub fn run(
        &mut self,
        exchanges: &mut Exchanges,
        exchange: &Exchange,
        device: &mut dyn Executable,
        batch: BatchId,
        rows: Range<usize>,
    ) -> io::Result<()> {
        let mut exchange = exchange.clone();
        let (read, written): (Option<BufferId>, Option<BufferId>) = match exchange {
            Exchange::SpreadExperts { operations, .. } => {
                // Every rank routes all rows, which keeps the choice of experts on the device.
                device.run(&operations[..], batch)?;
                let Operation::Experts(experts) = operations[1] else {
                    unreachable!("the experts follow their router")
                };
                let start = Exchange::StartSum { term: experts.output, scatters: false };
                let finish = Exchange::FinishSum { output: experts.input, store: Store::Add };
                return [start, finish]
                    .iter()
                    .try_for_each(|step| self.run(exchanges, step, device, batch, rows.clone()));
            }
            Exchange::StartSum { term, ref mut scatters } => {
                // Since every rank routes all rows, each needs the whole sum, and not only its share of the rows.
                *scatters = false;
                (Some(term), None)
            }
            Exchange::FinishSum { output, store } => ((store == Store::Add).then_some(output), Some(output)),
            Exchange::Send(buffer) => (Some(buffer), None),
            Exchange::Receive(buffer) => (None, Some(buffer)),
            Exchange::GatherLogits { own, all } => (Some(own), all),
        };
        if let Some(buffer) = read {
            let (values, copy) = (device.read_rows(buffer, rows.clone())?, &mut self.buffers[buffer]);
            rows.clone()
                .zip(values.chunks(copy.columns()))
                .for_each(|(row, values)| copy.row_mut(row).copy_from_slice(values));
        }
        exchanges.run(&exchange, &mut self.kernels, &mut self.buffers, rows.clone())?;
        if let Some(buffer) = written {
            let values = Vec::from_iter(rows.clone().map(|row| self.buffers[buffer].row(row))).concat();
            device.write_rows(buffer, rows, &values);
        }
        Ok(())
    }
}
