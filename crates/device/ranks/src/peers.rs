//! The other ranks, as one rank's runner sees them.

use std::any::Any;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use flowrig_cpu::{CoreShare, CpuExecutable};
use flowrig_device::{BatchId, CacheSize, Executable, Link, Settings};
use flowrig_program::{Exchange, Operation, Program};
use flowrig_runner::{Call, Peers};
use flowrig_step::CacheEntry;
use flowrig_weights::Weights;

use crate::exchanges::{ARITHMETIC_ROWS, Exchanges};
use crate::group::Group;
use crate::hosts::MpiHosts;
use crate::message::{self, Command, Outbox, WireEntry};
use crate::mpi::{Tag, Transfer, World};
use crate::staged::Staging;

struct MpiPeers {
    world: Arc<World>,
    program: Arc<Program>,
    max_rows: usize,
    may_overlap: bool,
    min_overlapped_rows: usize,
    /// Whether the devices carry out the exchanges themselves.
    is_linked: bool,
    /// On rank 0, this counts the steps whose head has yet to run.
    open_steps: usize,
    exchanges: Exchanges,
    /// This is made at the first exchange, if the device is not the CPU.
    staging: Option<Staging>,
    commands: Outbox,
    /// The size of each rank's cache.
    caches: Vec<CacheSize>,
    cores: CoreShare,
    is_loading: Arc<AtomicBool>,
    /// The group waits for this to be dropped before it ends MPI.
    _alive: Arc<()>,
}

impl Group {
    /// Returns what the runner of this rank's `weights` needs of the other ranks, on any device.
    pub fn peers(&self, weights: &Weights, settings: &Settings) -> Box<dyn Peers> {
        let program = Arc::clone(&weights.program);
        let spreads = |operation: &Operation| matches!(operation, Operation::Exchange(Exchange::SpreadExperts { .. }));
        let alive = Arc::new(());
        self.peers_alive.get_or_init(|| Arc::downgrade(&alive));
        Box::new(MpiPeers {
            world: Arc::clone(&self.world),
            max_rows: settings.max_step_tokens,
            may_overlap: program.layout.tensor > 1 && !program.operations().any(spreads),
            min_overlapped_rows: 2 * ARITHMETIC_ROWS,
            is_linked: false,
            open_steps: 0,
            exchanges: Exchanges::new(&self.world, program.layout, settings.max_step_tokens, weights.spec.hidden_size),
            program,
            staging: None,
            commands: Outbox::new(&self.world, Tag::Command),
            caches: Vec::new(),
            cores: self.cores,
            is_loading: Arc::clone(&self.is_loading),
            _alive: alive,
        })
    }
}

impl MpiPeers {
    fn link_of<'a>(&self, executable: &'a mut dyn Executable) -> Option<&'a mut dyn Link> {
        executable.link().filter(|_| self.is_linked)
    }

    /// Returns each rank's byte ranges within the joined bytes of `entries`. There, each entry has the bytes of rank 0,
    /// then those of rank 1, and so on.
    fn parts(&self, entries: &[CacheEntry]) -> Vec<Vec<Range<usize>>> {
        let mut parts = vec![Vec::new(); self.caches.len()];
        let mut end = 0;
        for &entry in entries {
            for (cache, ranges) in self.caches.iter().zip(&mut parts) {
                ranges.push(end..end + cache.bytes_of(entry));
                end += cache.bytes_of(entry);
            }
        }
        parts
    }
}

impl Peers for MpiPeers {
    fn connect(&mut self, executable: &mut dyn Executable) -> io::Result<()> {
        // Stages may have different kinds of devices.
        let all_have_links = !message::share(&self.world, executable.link().is_some())?.contains(&false);
        if let Some(link) = executable.link().filter(|_| all_have_links)
            && link.open(Arc::new(MpiHosts(Arc::clone(&self.world))))?
        {
            self.is_linked = true;
            self.min_overlapped_rows = link.min_overlapped_rows();
        }
        Ok(())
    }

    fn join_caches(&mut self, own: CacheSize) -> io::Result<CacheSize> {
        let all = message::share(&self.world, [own.blocks, own.block_bytes, own.states, own.state_bytes])?;
        self.is_loading.store(false, Relaxed);
        let size = |[blocks, block_bytes, states, state_bytes]: [usize; 4]| CacheSize {
            blocks,
            block_bytes,
            states,
            state_bytes,
        };
        self.caches = all.into_iter().map(size).collect();
        let caches = || self.caches.iter();
        Ok(CacheSize {
            blocks: caches().map(|cache| cache.blocks).fold(own.blocks, usize::min),
            block_bytes: caches().map(|cache| cache.block_bytes).sum(),
            // A stage without a recurrent layer has no slots, and needs none.
            states: caches().filter(|cache| cache.state_bytes > 0).map(|cache| cache.states).min().unwrap_or(0),
            state_bytes: caches().map(|cache| cache.state_bytes).sum(),
        })
    }

    fn announce(&mut self, call: Call) -> io::Result<()> {
        match call {
            _ if self.world.rank > 0 => Ok(()),
            Call::Forward(spans) => {
                self.open_steps += 1;
                self.commands.send(self.world.others(), &Command::Forward(spans.iter().map(Into::into).collect()))
            }
            Call::Head(rows) => {
                self.open_steps = self.open_steps.saturating_sub(1);
                self.commands.send(1..self.program.layout.tensor, &Command::Head(rows.to_vec()))
            }
            Call::Drafter(pass) => self.commands.send(self.world.others(), &Command::Drafter(pass.into())),
        }
    }

    fn overlaps(&self, rows: usize) -> bool {
        self.may_overlap && rows >= self.min_overlapped_rows
    }

    fn exchange(
        &mut self,
        exchange: &Exchange,
        executable: &mut dyn Executable,
        batch: BatchId,
        rows: Range<usize>,
    ) -> io::Result<()> {
        if let Some(link) = self.link_of(executable) {
            return link.exchange(exchange, rows);
        }
        match ((&mut *executable as &mut dyn Any).downcast_mut::<CpuExecutable>(), exchange) {
            (Some(cpu), Exchange::SpreadExperts { operations, owners }) => {
                self.exchanges.shuffle(cpu, operations, owners, rows)
            }
            (Some(cpu), _) => self.exchanges.run(exchange, &mut cpu.kernels, &mut cpu.buffers, rows),
            (None, _) => {
                let staging = match &mut self.staging {
                    Some(staging) => staging,
                    none => none.insert(Staging::new(
                        &self.program,
                        self.cores,
                        self.max_rows,
                        executable.limits().head_rows,
                    )?),
                };
                staging.run(&mut self.exchanges, exchange, executable, batch, rows)
            }
        }
    }

    fn launch(&mut self, executable: &mut dyn Executable) -> io::Result<()> {
        self.link_of(executable).map_or(Ok(()), |link| link.launch())
    }

    fn close(&mut self, executable: &mut dyn Executable) {
        if self.is_linked && self.open_steps > 0 && self.world.failure().is_none() && !std::thread::panicking() {
            // Reading the cache makes every rank finish all its steps. After an error, the devices give them up.
            self.read_cache(executable, &[]).ok();
        }
    }

    fn read_cache(&mut self, executable: &mut dyn Executable, entries: &[CacheEntry]) -> io::Result<Vec<u8>> {
        self.commands
            .send(self.world.others(), &Command::ReadCache(entries.iter().copied().map(WireEntry).collect()))?;
        let parts = self.parts(entries);
        let mut all = vec![0; parts.iter().flatten().map(Range::len).sum()];
        let own = executable.read_cache(entries)?;
        let mut rest = &own[..];
        for range in &parts[0] {
            all[range.clone()].copy_from_slice(rest.split_off(..range.len()).expect("each entry has its size"));
        }
        let mut transfer = Transfer::new(&self.world, Tag::Cache, all);
        self.world.others().try_for_each(|rank| transfer.receive(rank, parts[rank].iter().cloned()))?;
        transfer.finish()
    }

    fn write_cache(&mut self, executable: &mut dyn Executable, entry: CacheEntry, bytes: &[u8]) -> io::Result<()> {
        let parts = self.parts(&[entry]);
        let part = |rank: usize| &bytes[parts[rank][0].clone()];
        for rank in self.world.others() {
            self.commands.send([rank], &Command::WriteCache(WireEntry(entry), part(rank).to_vec()))?;
        }
        executable.write_cache(entry, part(0));
        Ok(())
    }
}

impl Drop for MpiPeers {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.world.fail("its runner has panicked".into());
        }
        // An error here has already marked the `World` as failed, which reports it.
        self.exchanges.drain().and_then(|()| self.commands.flush()).ok();
    }
}
