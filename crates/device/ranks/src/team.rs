//! The other ranks, as one rank's decoder sees them.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use flowrig_cpu::{CoreShare, Cpu};
use flowrig_kernels::{Choice, Matrix, Store};
use flowrig_model::{Device, Mixed, Mixture, Peers, Reach};
use flowrig_scheduler::Span;
use flowrig_spec::shard::blocks;
use flowrig_spec::{Layout, Routing, Shard};

use crate::message::{self, Command, Outbox};
use crate::mpi::{Tag, Transfer};
use crate::sums::Sum;
use crate::{Group, Shuffle, Stage};

/// With this many rows for a layer's weights, reading those once more costs little.
const ARITHMETIC_ROWS: usize = 64;

pub struct Team {
    stage: Stage,
    layout: Layout,
    /// For each of its layers.
    owners: Vec<Option<Vec<usize>>>,
    commands: Outbox,
    sums: VecDeque<Sum>,
    /// On their way to the next stage.
    streams: VecDeque<Transfer<Matrix>>,
    /// On the first stage, those that have yet to come back.
    streams_away: usize,
    /// Rank 0's, for the whole vocabulary.
    logits: Option<Matrix>,
    /// Until the thread that runs steps has entered them.
    cores: Option<CoreShare>,
    is_loading: Arc<AtomicBool>,
    _life: Arc<()>,
}

impl Team {
    pub fn new(group: &Group, cpu: &mut Cpu, shard: &Shard, max_rows: usize) -> io::Result<Self> {
        let logit_rows = cpu.max_logit_rows(shard.spec.vocab_size);
        Self::with_logit_rows(group, cpu, shard, [max_rows, logit_rows])
    }

    pub(crate) fn with_logit_rows(
        group: &Group,
        cpu: &mut Cpu,
        shard: &Shard,
        [max_rows, logit_rows]: [usize; 2],
    ) -> io::Result<Self> {
        let (world, layout, vocab_size, life) = (&group.world, shard.layout, shard.spec.vocab_size, Arc::new(()));
        group.team.get_or_init(|| Arc::downgrade(&life));
        let gathers_logits = world.rank == 0 && layout.tensor > 1;
        Ok(Self {
            stage: Stage::new(world, layout.tensor, max_rows, shard.spec.hidden_size),
            layout,
            owners: shard.cuts.iter().map(|cut| cut.owners.clone()).collect(),
            commands: Outbox::new(world, Tag::Command),
            sums: VecDeque::new(),
            streams: VecDeque::new(),
            streams_away: 0,
            logits: gathers_logits.then(|| cpu.buffer(logit_rows, vocab_size)).transpose()?,
            cores: Some(group.cores),
            is_loading: Arc::clone(&group.is_loading),
            _life: life,
        })
    }

    /// The rank with the same part, so many stages further round the ring.
    fn neighbour(&self, stages: usize) -> usize {
        (self.stage.world.rank + stages * self.layout.tensor) % self.layout.ranks()
    }

    fn is_first_stage(&self) -> bool {
        self.stage.world.rank < self.layout.tensor
    }

    /// MPI cannot end while a message is unreceived.
    fn drain(&mut self) -> io::Result<()> {
        let world = &self.stage.world;
        for _ in 0..self.streams_away {
            let from = self.neighbour(self.layout.pipeline - 1);
            let (_, len) = world.wait(|_| world.probe(Some(from), Tag::Stream))?;
            let mut transfer = Transfer::new(world, Tag::Stream, vec![0_u8; len]);
            transfer.receive(from, Some(0..len))?;
            transfer.finish()?;
        }
        self.streams.drain(..).try_for_each(|stream| stream.finish().map(drop))?;
        self.commands.flush()
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.stage.world.fail("its decoder has panicked".into());
        }
        // An error has failed the world.
        self.drain().ok();
    }
}

impl Peers<Cpu> for Team {
    fn agree_on_blocks(&mut self, blocks: usize) -> io::Result<usize> {
        let all = message::share(&self.stage.world, blocks)?;
        self.is_loading.store(false, Relaxed);
        Ok(all.into_iter().fold(blocks, usize::min))
    }

    fn announce_forward(&mut self, spans: &[Span]) -> io::Result<()> {
        self.cores.take().into_iter().for_each(CoreShare::enter);
        if self.stage.world.rank > 0 {
            return Ok(());
        }
        self.commands.send(1..self.layout.ranks(), &Command::Forward(spans.iter().map(Into::into).collect()))
    }

    fn announce_logits(&mut self, rows: &[usize]) -> io::Result<()> {
        if self.stage.world.rank > 0 {
            return Ok(());
        }
        self.commands.send(1..self.layout.tensor, &Command::Logits(rows.to_vec()))
    }

    fn send_stream(&mut self, cpu: &mut Cpu, hidden: &mut Matrix, rows: usize) -> io::Result<()> {
        // With more than one for each step in flight, the oldest has long been received.
        let spare = match self.streams.len() > self.layout.pipeline {
            true => self.streams.pop_front().expect("there are some").finish()?,
            false => cpu.buffer(hidden.rows(), hidden.columns())?,
        };
        let span = hidden.span(0..rows);
        let mut stream = Transfer::new(&self.stage.world, Tag::Stream, std::mem::replace(hidden, spare));
        stream.send(self.neighbour(1), [span])?;
        self.streams.push_back(stream);
        self.streams_away += usize::from(self.is_first_stage());
        Ok(())
    }

    fn receive_stream(&mut self, _: &mut Cpu, hidden: &mut Matrix, _: usize) -> io::Result<()> {
        self.streams_away -= usize::from(self.is_first_stage());
        let (span, mut stream) =
            (hidden.span(0..hidden.rows()), Transfer::new(&self.stage.world, Tag::Stream, hidden.take()));
        stream.receive(self.neighbour(self.layout.pipeline - 1), [span])?;
        stream.finish().map(|filled| *hidden = filled)
    }

    fn overlaps(&self, rows: usize) -> bool {
        self.layout.tensor > 1 && self.owners.iter().all(Option::is_none) && rows >= 2 * ARITHMETIC_ROWS
    }

    fn term(&mut self, cpu: &mut Cpu) -> io::Result<Matrix> {
        self.stage.spare(&mut cpu.kernels)
    }

    fn start_sum(&mut self, cpu: &mut Cpu, term: Matrix, rows: Range<usize>, reach: Reach) -> io::Result<()> {
        Sum::start(&mut self.stage, &mut cpu.kernels, term, rows, reach).map(|sum| self.sums.push_back(sum))
    }

    fn finish_sum(&mut self, cpu: &mut Cpu, output: &mut Matrix, adds: bool) -> io::Result<()> {
        let (sum, store) =
            (self.sums.pop_front().expect("it was started"), if adds { Store::Add } else { Store::Overwrite });
        sum.finish(&mut self.stage, &mut cpu.kernels, output, store)
    }

    fn share(&self, rows: usize) -> Range<usize> {
        self.stage.share(self.stage.part, &(0..rows))
    }

    fn add_experts(
        &mut self,
        cpu: &mut Cpu,
        mixture: Mixture<Cpu>,
        hidden: &mut Matrix,
        rows: usize,
    ) -> io::Result<()> {
        let Mixture { layer, experts, routing: &Routing { chosen, normalises, .. }, scores, inner } = mixture;
        let (own, owners) = (self.share(rows), self.owners[layer].as_deref().expect("its experts are spread"));
        let overlaps = own.len() * chosen >= owners.len() * ARITHMETIC_ROWS;
        let picks = &cpu.kernels.pick(scores, own, Choice { count: chosen, normalises });
        Shuffle { rows, picks, chosen, owners, overlaps }.run(
            &mut self.stage,
            &mut cpu.kernels,
            hidden,
            &mut |kernels, rows, picks, input, output| {
                experts.mix(kernels, rows, picks, inner, Mixed::Into(input, output));
            },
        )?;
        self.stage.gather_shares(hidden, &(0..rows))
    }

    fn gather_logits<'a>(
        &'a mut self,
        _: &mut Cpu,
        own: &'a mut Matrix,
        rows: usize,
    ) -> io::Result<Option<&'a mut Matrix>> {
        let segments = |matrix: &Matrix, columns: Range<usize>| {
            let starts = (0..rows).map(|row| matrix.span(row..row).start);
            Vec::from_iter(
                starts.map(|start| start + size_of::<f32>() * columns.start..start + size_of::<f32>() * columns.end),
            )
        };
        let Some(all) = &mut self.logits else {
            let (segments, mut sending) =
                (segments(own, 0..own.columns()), Transfer::new(&self.stage.world, Tag::Logits, own.take()));
            sending.send(0, segments)?;
            *own = sending.finish()?;
            return Ok(None);
        };
        (0..rows).for_each(|row| all.row_mut(row)[..own.columns()].copy_from_slice(own.row(row)));
        let of_part = |(part, rank)| (rank, segments(all, blocks(all.columns(), part, self.layout.tensor)));
        let (parts, mut receiving) = (
            Vec::from_iter(self.stage.others().map(of_part)),
            Transfer::new(&self.stage.world, Tag::Logits, all.take()),
        );
        parts.into_iter().try_for_each(|(rank, segments)| receiving.receive(rank, segments))?;
        *all = receiving.finish()?;
        Ok(Some(all))
    }
}
