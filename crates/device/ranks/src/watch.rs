//! Notices a rank that has died, frozen or failed, and then ends the group.
//!
//! Rank 0 and each other rank exchange heartbeats on threads of their own, so neither a long step nor a slow download
//! counts as silence.

use std::io::{self, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use flowrig_device::ExpertCounter;
use serde::{Deserialize, Serialize};

use crate::message::{ExpertCount, Outbox, try_receive};
use crate::mpi::{Tag, World};

const BEAT: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(100);
/// After a failure, rank 0 has this long to end its requests with an error before it aborts the job. The other ranks
/// wait twice as long before they abort it themselves.
const FAREWELL: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
struct Beat {
    is_last: bool,
    wants_stop: bool,
    failure: Option<String>,
    counts: Vec<ExpertCount>,
}

pub(crate) struct Watch {
    world: Arc<World>,
    /// These count the ticks since each rank's last heartbeat. Unlike a clock, they do not advance while this process
    /// is suspended.
    silences: Vec<AtomicU32>,
    pub is_closing: AtomicBool,
    pub is_closed: AtomicBool,
    /// Signal handlers set these.
    pub has_lost_a_rank: Arc<AtomicBool>,
    pub has_stop_signal: Arc<AtomicBool>,
    /// On rank 0, this says that another rank has had a stop signal.
    pub is_asked_to_stop: AtomicBool,
    pub counters: OnceLock<Vec<ExpertCounter>>,
    counts: Mutex<Vec<Vec<ExpertCount>>>,
}

impl Watch {
    pub fn start(world: &Arc<World>, max_silence: Duration) -> io::Result<Arc<Self>> {
        let watch = Arc::new(Self {
            world: Arc::clone(world),
            silences: (0..world.size).map(|_| AtomicU32::new(0)).collect(),
            counts: Mutex::new(vec![Vec::new(); world.size]),
            is_closing: Default::default(),
            is_closed: Default::default(),
            has_lost_a_rank: Default::default(),
            has_stop_signal: Default::default(),
            is_asked_to_stop: Default::default(),
            counters: Default::default(),
        });
        let (beating, judging) = (Arc::clone(&watch), Arc::clone(&watch));
        thread::Builder::new().name("flowrig-beats".into()).spawn(move || match beating.beat() {
            Ok(()) => beating.is_closed.store(true, Relaxed),
            Err(error) => drop(beating.world.fail(error.to_string())),
        })?;
        // This thread stays out of MPI, where a call to a frozen rank may never return.
        thread::Builder::new().name("flowrig-watch".into()).spawn(move || judging.judge(max_silence))?;
        Ok(watch)
    }

    /// Rank 0 exchanges heartbeats with every other rank, and those only with rank 0.
    fn partners(&self) -> impl Iterator<Item = usize> {
        self.world.others().filter(|&rank| rank == 0 || self.world.rank == 0)
    }

    /// Returns the expert counts that each other rank has last reported.
    pub fn counts(&self) -> MutexGuard<'_, Vec<Vec<ExpertCount>>> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends and receives heartbeats until both sides have sent their last.
    fn beat(&self) -> io::Result<()> {
        let (world, mut outbox, mut open) = (&self.world, Outbox::new(&self.world, Tag::Beat), self.partners().count());
        let (mut due, mut is_last, mut wants_stop) = (Instant::now(), false, false);
        while open > 0 || !is_last {
            if !is_last && (Instant::now() >= due || self.is_closing.load(Relaxed)) {
                (due, is_last) = (Instant::now() + BEAT, self.is_closing.load(Relaxed));
                let counts = self.counters.get().into_iter().flatten().flat_map(ExpertCount::of).collect();
                outbox.send(
                    self.partners(),
                    &Beat { is_last, wants_stop, failure: world.failure().map(Into::into), counts },
                )?;
                // A stop signal is reported one heartbeat late. If it went to all ranks, rank 0 then gets its own
                // signal first.
                wants_stop = self.has_stop_signal.load(Relaxed);
            }
            while let Some((rank, beat)) = try_receive::<Beat>(world, None, Tag::Beat)? {
                self.silences[rank].store(0, Relaxed);
                self.is_asked_to_stop.fetch_or(beat.wants_stop, Relaxed);
                beat.failure.into_iter().for_each(|reason| drop(world.fail(format!("rank {rank}: {reason}"))));
                self.counts()[rank] = beat.counts;
                open -= usize::from(beat.is_last);
            }
            sleep(TICK);
        }
        outbox.flush()
    }

    /// Waits for a failure, which may be a rank's silence, and then ends all ranks.
    fn judge(&self, max_silence: Duration) {
        while self.world.failure().is_none() {
            sleep(TICK);
            if self.has_lost_a_rank.load(Relaxed) {
                self.world.fail("the launcher says that a rank has died".into());
            }
            if let Some(rank) =
                self.partners().find(|&rank| TICK * self.silences[rank].fetch_add(1, Relaxed) > max_silence)
            {
                self.world.fail(format!(
                    "rank {rank} has died or hangs: it has been silent for {max_silence:?}, which is \
                     --distributed-timeout-seconds"
                ));
            }
        }
        sleep(if self.world.rank == 0 { FAREWELL } else { 2 * FAREWELL });
        let reason = self.world.failure().unwrap_or_default().replace(char::is_control, " ");
        writeln!(io::stderr(), "error: {reason}").ok();
        abort(&self.world);
    }
}

pub(crate) fn abort(world: &Arc<World>) -> ! {
    // The launcher drops output that it has not yet passed on.
    sleep(TICK);
    let world = Arc::clone(world);
    thread::spawn(move || world.abort());
    sleep(Duration::from_secs(1));
    std::process::exit(1)
}
