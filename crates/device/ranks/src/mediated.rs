//! The other ranks, for a device whose memory MPI cannot reach. Rows go through the host, where the same [`Team`] sums
//! and sends them as for a CPU.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use flowrig_cpu::{Cpu, Isa};
use flowrig_kernels::Matrix;
use flowrig_model::{Device, Mixed, Mixture, Peers, Reach};
use flowrig_scheduler::Span;
use flowrig_spec::Shard;

use crate::{Group, Team};

pub struct Mediated<D: Device> {
    team: Team,
    cpu: Cpu,
    /// The host's copies of the residual stream, and of this rank's logits.
    hidden: Matrix,
    logits: Matrix,
    /// One is enough, since a sum starts by copying it.
    term: Option<D::Buffer>,
    /// The rows of each sum that is under way.
    open: VecDeque<Range<usize>>,
    /// Rank 0's, for the whole vocabulary.
    all_logits: Option<D::Buffer>,
}

fn copy<A: Device, B: Device>(
    from: (&mut A, &A::Buffer),
    to: (&mut B, &mut B::Buffer),
    rows: Range<usize>,
) -> io::Result<()> {
    from.0.read(from.1, rows.clone()).map(|values| to.0.write(&values, to.1, rows))
}

impl<D: Device> Mediated<D> {
    pub fn new(group: &Group, device: &mut D, shard: &Shard, max_rows: usize) -> io::Result<Self> {
        let (mut cpu, spec) = (Cpu::on_share(Isa::available()[0], 1, group.cores)?, &shard.spec);
        let (logit_rows, is_cut) = (device.max_logit_rows(spec.vocab_size).min(max_rows), shard.layout.tensor > 1);
        Ok(Self {
            team: Team::with_logit_rows(group, &mut cpu, shard, [max_rows, logit_rows])?,
            hidden: cpu.buffer(max_rows, spec.hidden_size)?,
            logits: cpu.buffer(logit_rows, shard.vocabulary.len())?,
            term: is_cut.then(|| device.buffer(max_rows, spec.hidden_size)).transpose()?,
            open: VecDeque::new(),
            all_logits: (is_cut && group.rank() == 0)
                .then(|| device.buffer(logit_rows, spec.vocab_size))
                .transpose()?,
            cpu,
        })
    }
}

impl<D: Device<Buffer: Send>> Peers<D> for Mediated<D> {
    fn agree_on_blocks(&mut self, blocks: usize) -> io::Result<usize> {
        self.team.agree_on_blocks(blocks)
    }

    fn announce_forward(&mut self, spans: &[Span]) -> io::Result<()> {
        self.team.announce_forward(spans)
    }

    fn announce_logits(&mut self, rows: &[usize]) -> io::Result<()> {
        self.team.announce_logits(rows)
    }

    fn send_stream(&mut self, device: &mut D, hidden: &mut D::Buffer, rows: usize) -> io::Result<()> {
        copy((device, hidden), (&mut self.cpu, &mut self.hidden), 0..rows)?;
        self.team.send_stream(&mut self.cpu, &mut self.hidden, rows)
    }

    fn receive_stream(&mut self, device: &mut D, hidden: &mut D::Buffer, rows: usize) -> io::Result<()> {
        self.team.receive_stream(&mut self.cpu, &mut self.hidden, rows)?;
        copy((&mut self.cpu, &self.hidden), (device, hidden), 0..rows)
    }

    fn overlaps(&self, rows: usize) -> bool {
        self.team.overlaps(rows)
    }

    fn term(&mut self, _: &mut D) -> io::Result<D::Buffer> {
        Ok(self.term.take().expect("each term starts its sum before the next is made"))
    }

    /// Every rank gets all rows, since that is its share.
    fn start_sum(&mut self, device: &mut D, term: D::Buffer, rows: Range<usize>, _: Reach) -> io::Result<()> {
        let mut on_host = self.team.term(&mut self.cpu)?;
        copy((device, self.term.insert(term)), (&mut self.cpu, &mut on_host), rows.clone())?;
        self.open.push_back(rows.clone());
        self.team.start_sum(&mut self.cpu, on_host, rows, Reach::All)
    }

    fn finish_sum(&mut self, device: &mut D, output: &mut D::Buffer, adds: bool) -> io::Result<()> {
        let rows = self.open.pop_front().expect("it was started");
        if adds {
            copy((&mut *device, output), (&mut self.cpu, &mut self.hidden), rows.clone())?;
        }
        self.team.finish_sum(&mut self.cpu, &mut self.hidden, adds)?;
        copy((&mut self.cpu, &self.hidden), (device, output), rows)
    }

    /// Routing all rows everywhere keeps the choice of experts on the device.
    fn share(&self, rows: usize) -> Range<usize> {
        0..rows
    }

    fn add_experts(
        &mut self,
        device: &mut D,
        mixture: Mixture<D>,
        hidden: &mut D::Buffer,
        rows: usize,
    ) -> io::Result<()> {
        let (Mixture { experts, routing, scores, inner, .. }, mut term) = (mixture, self.term(device)?);
        device.add_experts(experts, routing, scores, inner, Mixed::Into(hidden, &mut term), 0..rows);
        self.start_sum(device, term, 0..rows, Reach::All)?;
        self.finish_sum(device, hidden, true)
    }

    fn gather_logits<'a>(
        &'a mut self,
        device: &mut D,
        own: &'a mut D::Buffer,
        rows: usize,
    ) -> io::Result<Option<&'a mut D::Buffer>> {
        copy((&mut *device, own), (&mut self.cpu, &mut self.logits), 0..rows)?;
        let gathered = self.team.gather_logits(&mut self.cpu, &mut self.logits, rows)?;
        let Some((gathered, all)) = gathered.zip(self.all_logits.as_mut()) else { return Ok(None) };
        copy((&mut self.cpu, gathered), (device, all), 0..rows).map(|()| Some(all))
    }
}
