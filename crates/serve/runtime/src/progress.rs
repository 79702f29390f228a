//! Shows how far a long task has come: as a bar on a terminal, and otherwise as a line in the log now and then.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tracing::{Level, info};

const LINE_INTERVAL: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub struct Progress {
    bar: ProgressBar,
    last_line: Instant,
}

impl Progress {
    /// The task has `count` steps, and `subject` says what they are, such as "layers quantized".
    pub fn new(subject: &'static str, count: usize) -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} {msg}, {eta} left");
        let bar = ProgressBar::new(count as u64).with_style(style.expect("the template is valid"));
        Self { bar: bar.with_message(subject).with_finish(ProgressFinish::AndClear), last_line: Instant::now() }
    }

    pub fn advance(&mut self) {
        self.advance_to(self.bar.position() + 1);
    }

    fn advance_to(&mut self, position: u64) {
        self.bar.set_position(position);
        if self.bar.is_hidden() && self.last_line.elapsed() >= LINE_INTERVAL {
            self.last_line = Instant::now();
            info!("{position}/{} {}", self.bar.length().unwrap_or(0), self.bar.message());
        }
    }

    /// Runs `work`, while another thread shows its `position`. Nothing is shown for work that ends at once. The bar
    /// goes once it is full, since what is left of the work may write to the log.
    pub(crate) fn watch<T>(
        subject: &'static str,
        count: usize,
        position: impl Fn() -> usize + Send,
        work: impl FnOnce() -> T,
    ) -> T {
        if !tracing::enabled!(Level::INFO) {
            return work();
        }
        let (is_working, ended) = mpsc::channel::<()>();
        let show = move || {
            let mut progress = None;
            while ended.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                match position() {
                    full if full >= count => return,
                    position => progress.get_or_insert_with(|| Self::new(subject, count)).advance_to(position as u64),
                }
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(show);
            let _is_working = is_working;
            work()
        })
    }
}
