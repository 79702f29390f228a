//! Records one request in the metrics, under the worker that it was last sent to.

use std::sync::Arc;
use std::time::Instant;

use prometheus_client::metrics::gauge::Gauge;

use crate::metrics::{Metrics, Outcome, Series};

pub(crate) struct Timeline {
    series: Arc<Series>,
    /// This is when the latest token came, or when the request arrived if it has no token yet.
    last: Instant,
    has_token: bool,
}

impl Timeline {
    pub fn new(metrics: &Metrics, arrived: Instant) -> Self {
        metrics.unrouted.waiting.inc();
        Self { series: Arc::clone(&metrics.unrouted), last: arrived, has_token: false }
    }

    pub fn series(&self) -> &Series {
        &self.series
    }

    /// Returns the gauge that the request now counts in.
    fn gauge(&self) -> &Gauge {
        if self.has_token { &self.series.running } else { &self.series.waiting }
    }

    pub fn move_to(&mut self, series: &Arc<Series>) {
        self.gauge().dec();
        self.series = Arc::clone(series);
        self.gauge().inc();
    }

    pub fn add_token(&mut self) {
        let last = std::mem::replace(&mut self.last, Instant::now());
        let histogram = if self.has_token { &self.series.token_gap } else { &self.series.first_token_time };
        histogram.observe((self.last - last).as_secs_f64());
        self.series.tokens.inc();
        if !std::mem::replace(&mut self.has_token, true) {
            self.series.waiting.dec();
            self.series.running.inc();
        }
    }

    pub fn end(&self, outcome: Outcome) {
        self.gauge().dec();
        self.series.ended[outcome as usize].inc();
    }
}
