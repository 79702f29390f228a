//! Cancels the computation of a grammar's token mask if it takes too long.
//!
//! llguidance limits how many parser items a mask adds, but not their cost, which in an ambiguous grammar grows with
//! the square of the reply's length. So a thread watches each mask's CPU time, which other load does not inflate.

use std::sync::{Condvar, Mutex, MutexGuard, Once, PoisonError};
use std::thread::ThreadId;
use std::time::Duration;

use flowrig_profile::ThreadClock;
use llguidance::CancellationHandle;

/// A debug build gets more time, because unoptimised code is over ten times slower.
pub(super) const MAX_CPU_TIME: Duration = Duration::from_millis(if cfg!(debug_assertions) { 3000 } else { 250 });
const INTERVAL: Duration = Duration::from_millis(20);
/// The thread stays awake for this many idle intervals, so that a stream of masks does not have to wake it each time.
const LINGER: usize = 50;

struct Watched {
    thread: ThreadId,
    clock: ThreadClock,
    deadline: Duration,
    handle: CancellationHandle,
}

static WATCHED: Mutex<Vec<Watched>> = Mutex::new(Vec::new());
static HAS_WORK: Condvar = Condvar::new();

fn watched() -> MutexGuard<'static, Vec<Watched>> {
    WATCHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// While this lives, the calling thread's work is cancelled through the handle once it has taken [`MAX_CPU_TIME`].
pub(super) struct Watch(ThreadId);

impl Watch {
    pub fn start(handle: CancellationHandle) -> Self {
        static STARTED: Once = Once::new();
        STARTED.call_once(|| {
            std::thread::Builder::new().name("flowrig-watchdog".into()).spawn(run).expect("a thread can be started");
        });
        let (thread, clock) = (std::thread::current().id(), ThreadClock::of_this_thread());
        watched().push(Watched { thread, clock, deadline: clock.read() + MAX_CPU_TIME, handle });
        HAS_WORK.notify_one();
        Self(thread)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        watched().retain(|watched| watched.thread != self.0);
    }
}

fn run() {
    loop {
        drop(HAS_WORK.wait_while(watched(), |watched| watched.is_empty()));
        for _ in 0..LINGER {
            std::thread::sleep(INTERVAL);
            watched()
                .iter()
                .filter(|watched| watched.clock.read() > watched.deadline)
                .for_each(|watched| watched.handle.cancel());
        }
    }
}
