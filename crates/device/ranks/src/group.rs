//! A rank's life: it joins the group, loads its shard when rank 0 says so, repeats rank 0's steps, and leaves.

use std::io::{self, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use flowrig_cpu::{CoreShare, machine};
use flowrig_runner::Runner;
use flowrig_step::Span;
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGINT, SIGTERM, SIGUSR1};

use crate::message::{self, Command, ExpertCount, Load, Outbox, VERSION, WireEntry};
use crate::mpi::{Tag, Transfer, World};
use crate::watch::{self, Watch};

/// Ranks may take this many times `max_silence` to join, since launchers take long to reach many hosts.
const START_TIMEOUTS: u32 = 10;

/// What a rank needs to know to join its group.
pub struct GroupSettings {
    /// All ranks must have the same value for each of these names.
    pub settings: Vec<(String, String)>,
    /// A rank that has sent no heartbeat for this long counts as dead.
    pub max_silence: Duration,
    pub step_timeout: Duration,
    /// Whether rank 0 finishes its requests after a stop signal, for which it needs the others.
    pub drains: bool,
}

/// Each rank introduces itself to all others with this.
#[derive(Serialize, Deserialize)]
struct Hello {
    host: String,
    cpus: Vec<usize>,
    settings: Vec<(String, String)>,
}

/// This process as one of the ranks of an MPI job.
pub struct Group {
    pub(crate) world: Arc<World>,
    watch: Arc<Watch>,
    drains: bool,
    /// This rank's place among the ranks of its host that may use the same cores.
    pub cores: CoreShare,
    /// How many ranks this host has, and which of them this one is.
    pub host_ranks: usize,
    pub host_rank: usize,
    /// This rank's part of the memory that its host had free before any rank loaded.
    pub memory: usize,
    difference: Option<String>,
    /// While this is set, the ranks are waiting for each other's shards, and hear no command.
    pub(crate) is_loading: Arc<AtomicBool>,
    /// This weak reference is alive as long as this rank's runner is, and MPI is not ended before then.
    pub(crate) peers_alive: OnceLock<Weak<()>>,
}

impl Group {
    pub fn join(GroupSettings { settings, max_silence, step_timeout, drains }: GroupSettings) -> io::Result<Self> {
        let memory = machine::available_memory();
        let world = exiting_after(max_silence.saturating_mul(START_TIMEOUTS), || {
            let world = World::start(step_timeout)?;
            // Versions are compared before any message that another version might read otherwise.
            match message::share(&world, VERSION.to_owned())?.iter().enumerate().find(|(_, own)| *own != VERSION) {
                Some((rank, other)) => Err(io::Error::other(format!(
                    "rank {rank} is flowrig {other}, but rank {} is {VERSION}; use one version on all hosts",
                    world.rank
                ))),
                None => Ok(world),
            }
        })?;
        let watch = Watch::start(&world, max_silence)?;
        // MPICH's launcher sends this signal when a rank has died, unless it kills all ranks itself.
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
            peers_alive: OnceLock::new(),
        })
    }

    pub fn rank(&self) -> usize {
        self.world.rank
    }

    pub fn size(&self) -> usize {
        self.world.size
    }

    /// Describes the first setting in which two ranks differ, if there is one.
    pub fn difference(&self) -> Option<&str> {
        self.difference.as_deref()
    }

    /// Whether another rank has had a stop signal.
    pub fn is_asked_to_stop(&self) -> bool {
        self.watch.is_asked_to_stop.load(Relaxed)
    }

    /// Returns how often the other ranks' experts have been chosen, as of those ranks' last heartbeat.
    pub fn counts(&self) -> Vec<ExpertCount> {
        self.watch.counts().concat()
    }

    fn order(&self, command: &Command) -> io::Result<()> {
        let mut outbox = Outbox::new(&self.world, Tag::Command);
        outbox.send(self.world.others(), command)?;
        outbox.flush()
    }

    /// Makes the other ranks load their shards. Rank 0 calls this before it loads its own.
    pub fn order_load(&self, load: Load) -> io::Result<()> {
        self.is_loading.store(true, Relaxed);
        self.order(&Command::Load(load))
    }

    /// Waits for rank 0's order to load. Returns `None` if rank 0 has no use for the model after all.
    pub fn await_load(&self) -> io::Result<Option<Load>> {
        Ok(if let Command::Load(load) = message::receive(&self.world, 0, Tag::Command)? { Some(load) } else { None })
    }

    /// Repeats the calls of rank 0's runner on this rank's, until rank 0 stops.
    pub fn follow(&self, mut runner: Runner, load: &Load) -> io::Result<()> {
        if load.wants_counts {
            self.watch.counters.get_or_init(|| runner.expert_counters());
        }
        for signal in [SIGTERM, SIGINT].into_iter().filter(|_| self.drains) {
            signal_hook::flag::register(signal, Arc::clone(&self.watch.has_stop_signal))?;
        }
        loop {
            // Nobody waits for this rank's device, so only this tells of a fault, while rank 0 waits for its rows.
            let poll = |_| {
                runner.executable().link().map_or(Ok(()), |link| link.poll())?;
                message::try_receive(&self.world, Some(0), Tag::Command)
            };
            match self.world.wait(poll)?.1 {
                Command::Forward(spans) => runner.forward(&Vec::from_iter(spans.into_iter().map(Span::from)))?,
                Command::Head(rows) => drop(runner.head(&rows, &mut |_, _, _| Ok(()))?),
                Command::Drafter(pass) => {
                    runner.run_drafter(&pass.into())?;
                    runner.executable().submit()?;
                }
                Command::ReadCache(entries) => {
                    let bytes = runner.executable().read_cache(&Vec::from_iter(entries.iter().map(|entry| entry.0)))?;
                    let all = 0..bytes.len();
                    let mut transfer = Transfer::new(&self.world, Tag::Cache, bytes);
                    transfer.send(0, [all])?;
                    transfer.finish()?;
                }
                Command::WriteCache(WireEntry(entry), bytes) => runner.executable().write_cache(entry, &bytes),
                Command::Load(_) | Command::Stop => return Ok(()),
            }
        }
    }

    /// Reports a failure of this rank. Rank 0 hears of it with the next heartbeat, and ends the group.
    pub fn fail(&self, reason: String) {
        self.world.fail(reason);
    }

    /// Ends MPI. On rank 0, the engine must be stopping. If a rank has failed or is still loading, this aborts all
    /// ranks and does not return.
    pub fn leave(&self) {
        if self.close().is_ok() {
            return self.world.finalize();
        }
        while self.rank() > 0 {
            // This rank's failure has yet to reach rank 0. The thread that watches the heartbeats ends the process.
            std::thread::park();
        }
        watch::abort(&self.world)
    }

    fn close(&self) -> io::Result<()> {
        if self.is_loading.load(Relaxed) || self.world.failure().is_some() {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        self.world.wait(|_| Ok(self.peers_alive.get().is_none_or(|alive| alive.strong_count() == 0).then_some(())))?;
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

/// Exits the process if `start` takes too long, since MPI's start waits without end for a rank that never calls it.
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
