//! A rank's life: it joins, loads when rank 0 says so, follows its steps, and leaves.

use std::io::{self, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use flowrig_cpu::{CoreShare, machine};
use flowrig_model::{Decoder, Device};
use flowrig_scheduler::Span;
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGINT, SIGTERM, SIGUSR1};

use crate::message::{self, Command, Outbox, VERSION};
use crate::mpi::Tag;
use crate::watch::{self, Watch};
use crate::{Count, Load, World};

/// Launchers take long to reach many hosts.
const START_TIMEOUTS: u32 = 10;

pub struct Terms {
    /// What all ranks must have alike, by name.
    pub settings: Vec<(String, String)>,
    pub max_silence: Duration,
    pub step_timeout: Duration,
    /// Whether rank 0 finishes its requests after a stop signal, for which it needs the others.
    pub drains: bool,
}

#[derive(Serialize, Deserialize)]
struct Hello {
    host: String,
    cpus: Vec<usize>,
    settings: Vec<(String, String)>,
}

pub struct Group {
    pub(crate) world: Arc<World>,
    watch: Arc<Watch>,
    drains: bool,
    /// Among the ranks of its host that may use the same cores.
    pub cores: CoreShare,
    /// How many ranks its host has, and which of them it is.
    pub host_ranks: usize,
    pub host_rank: usize,
    /// Its part of what the host had free before any rank loaded.
    pub memory: usize,
    difference: Option<String>,
    /// The ranks are waiting for each other's shards, and hear no command.
    pub(crate) is_loading: Arc<AtomicBool>,
    /// Lives as long as this rank's decoder.
    pub(crate) team: OnceLock<Weak<()>>,
}

impl Group {
    pub fn join(Terms { settings, max_silence, step_timeout, drains }: Terms) -> io::Result<Self> {
        let memory = machine::available_memory();
        let world = exiting_after(max_silence.saturating_mul(START_TIMEOUTS), || {
            let world = World::start(step_timeout)?;
            // Before any message that another version might read otherwise.
            match message::share(&world, VERSION.to_owned())?.iter().enumerate().find(|(_, own)| *own != VERSION) {
                Some((rank, other)) => Err(io::Error::other(format!(
                    "rank {rank} is flowrig {other}, but rank {} is {VERSION}; use one version on all hosts",
                    world.rank
                ))),
                None => Ok(world),
            }
        })?;
        let watch = Watch::start(&world, max_silence)?;
        // MPICH's launcher sends it, unless it kills all ranks itself.
        signal_hook::flag::register(SIGUSR1, Arc::clone(&watch.has_lost_a_rank))?;

        let host = sysinfo::System::host_name().unwrap_or_default();
        let all = message::share(&world, Hello { host, cpus: flowrig_kernels::allowed_cpus(), settings })?;
        let own = &all[world.rank];
        let sharers =
            |ranks: &[Hello]| ranks.iter().filter(|other| (&other.host, &other.cpus) == (&own.host, &own.cpus)).count();
        let neighbours = |ranks: &[Hello]| ranks.iter().filter(|other| other.host == own.host).count();
        Ok(Self {
            host_ranks: neighbours(&all),
            host_rank: neighbours(&all[..world.rank]),
            cores: CoreShare { index: sharers(&all[..world.rank]), count: sharers(&all) },
            memory: memory / neighbours(&all),
            difference: difference(&all),
            world,
            watch,
            drains,
            is_loading: Arc::default(),
            team: OnceLock::new(),
        })
    }

    pub fn rank(&self) -> usize {
        self.world.rank
    }

    pub fn size(&self) -> usize {
        self.world.size
    }

    /// The first setting that two ranks do not have alike.
    pub fn difference(&self) -> Option<&str> {
        self.difference.as_deref()
    }

    /// Whether another rank has had a stop signal.
    pub fn is_asked_to_stop(&self) -> bool {
        self.watch.is_asked_to_stop.load(Relaxed)
    }

    /// Of the other ranks' experts.
    pub fn counts(&self) -> Vec<Count> {
        self.watch.counts().concat()
    }

    fn order(&self, command: &Command) -> io::Result<()> {
        let mut outbox = Outbox::new(&self.world, Tag::Command);
        outbox.send(self.world.others(), command)?;
        outbox.flush()
    }

    /// On rank 0, before it loads its own shard.
    pub fn order_load(&self, load: Load) -> io::Result<()> {
        self.is_loading.store(true, Relaxed);
        self.order(&Command::Load(load))
    }

    /// On the others. `None` if rank 0 has no use for the model after all.
    pub fn await_load(&self) -> io::Result<Option<Load>> {
        Ok(if let Command::Load(load) = message::receive(&self.world, 0, Tag::Command)? { Some(load) } else { None })
    }

    /// Does as rank 0 does, until that stops.
    pub fn follow(&self, mut decoder: Decoder<impl Device>, load: &Load) -> io::Result<()> {
        if load.wants_counts {
            self.watch.tallies.get_or_init(|| decoder.tallies().to_vec());
        }
        for signal in [SIGTERM, SIGINT].into_iter().filter(|_| self.drains) {
            signal_hook::flag::register(signal, Arc::clone(&self.watch.has_stop_signal))?;
        }
        loop {
            match message::receive(&self.world, 0, Tag::Command)? {
                Command::Forward(rows) => decoder.forward(&Vec::from_iter(rows.into_iter().map(Span::from)))?,
                Command::Logits(rows) => drop(decoder.conclude(&rows, &mut |_, _, _| Ok(()))?),
                Command::Load(_) | Command::Stop => return Ok(()),
            }
        }
    }

    /// Rank 0 hears of it, and ends the group.
    pub fn fail(&self, reason: String) {
        self.world.fail(reason);
    }

    /// On rank 0, the engine must be stopping. Unless all ranks are well, this ends them and does not return.
    pub fn leave(&self) {
        if self.close().is_ok() {
            return self.world.finalize();
        }
        while self.rank() > 0 {
            // Its failure has yet to reach rank 0. The watch ends the wait.
            std::thread::park();
        }
        watch::abort(&self.world)
    }

    fn close(&self) -> io::Result<()> {
        if self.is_loading.load(Relaxed) || self.world.failure().is_some() {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        self.world.wait(|_| Ok(self.team.get().is_none_or(|team| team.strong_count() == 0).then_some(())))?;
        if self.rank() == 0 {
            self.order(&Command::Stop)?;
        }
        self.watch.is_closing.store(true, Relaxed);
        self.world.wait(|_| Ok(self.watch.is_closed.load(Relaxed).then_some(())))
    }
}

fn difference(all: &[Hello]) -> Option<String> {
    all.iter().enumerate().find_map(|(rank, Hello { host, settings, .. })| {
        let ((name, own), (_, first)) = settings.iter().zip(&all[0].settings).find(|(own, first)| own != first)?;
        Some(format!("{name} is {own} on rank {rank} ({host}), but {first} on rank 0"))
    })
}

/// MPI's start waits without end for a rank that never calls it.
fn exiting_after<T>(timeout: Duration, start: impl FnOnce() -> T) -> T {
    let (_until_done, done) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        if done.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout) {
            let remedy = "check that all have the same flags, and that their hosts reach each other";
            writeln!(io::stderr(), "error: not all ranks have joined after {timeout:?}; {remedy}").ok();
            std::process::exit(1);
        }
    });
    start()
}
