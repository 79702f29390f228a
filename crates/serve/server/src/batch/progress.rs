//! Shows how far a batch has got: as a bar on a terminal, and else as a line now and then.

use std::io::Write;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

const LINE_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Progress {
    bar: ProgressBar,
    started: Instant,
    last_line: Instant,
    last_result: Instant,
    /// This counts only the lines of this run, so that it measures the speed.
    finished: u64,
    /// This includes the errors of earlier runs.
    failed: u64,
}

impl Progress {
    pub fn new(requests: u64, done: u64, failed: u64) -> Self {
        let style =
            ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} {msg}").expect("the template is valid");
        let bar =
            ProgressBar::new(requests).with_style(style).with_position(done).with_finish(ProgressFinish::AndClear);
        let now = Instant::now();
        Self { bar, started: now, last_line: now, last_result: now, finished: 0, failed }
    }

    /// Counts a result from an earlier run.
    pub fn skip(&self) {
        self.bar.inc(1);
    }

    pub fn finish_line(&mut self, is_error: bool) {
        self.last_result = Instant::now();
        self.finished += 1;
        self.failed += u64::from(is_error);
        self.bar.inc(1);
    }

    pub fn show(&mut self) {
        let done = self.bar.position();
        let all = self.bar.length().unwrap_or(0);
        // Lines end in bursts, so the mean since the start predicts better than a recent rate.
        let rate = self.finished as f64 / self.started.elapsed().as_secs_f64();
        let left = Duration::try_from_secs_f64(all.saturating_sub(done) as f64 / rate).map(HumanDuration);
        let left = left.map_or("an unknown time".into(), |left| left.to_string());
        let mut message = format!("requests, {} failed, {rate:.1} a second, {left} left", self.failed);
        if self.last_result.elapsed() > 6 * LINE_INTERVAL {
            message += &format!(", no result for {}", HumanDuration(self.last_result.elapsed()));
        }
        if self.bar.is_hidden() && self.last_line.elapsed() >= LINE_INTERVAL {
            self.last_line = Instant::now();
            writeln!(std::io::stderr(), "{done}/{all} {message}").ok();
        }
        self.bar.set_message(message);
    }
}
