//! Shows how far a long task has come: as a bar on a terminal, and otherwise as a line in the log now and then.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tracing::info;

pub struct Progress {
    bar: ProgressBar,
    last_line: Instant,
}

impl Progress {
    const LINE_INTERVAL: Duration = Duration::from_secs(10);

    pub fn new(subject: &'static str, count: usize) -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} {msg}, {eta} left");
        let bar = ProgressBar::new(count as u64).with_style(style.expect("the template is valid"));
        Self { bar: bar.with_message(subject).with_finish(ProgressFinish::AndClear), last_line: Instant::now() }
    }

    pub fn advance(&mut self) {
        self.bar.inc(1);
        if self.bar.is_hidden() && self.last_line.elapsed() >= Self::LINE_INTERVAL {
            self.last_line = Instant::now();
            info!("{}/{} {}", self.bar.position(), self.bar.length().unwrap_or(0), self.bar.message());
        }
    }
}
