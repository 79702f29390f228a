//! How many rows have gone to each expert.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The experts that a device holds of one layer. Clones share their counts, which any thread may read.
#[derive(Clone, Debug)]
pub struct Tally {
    /// In the whole model.
    pub layer: usize,
    /// In rising order.
    pub experts: Arc<[usize]>,
    rows: Arc<[AtomicU64]>,
}

impl Tally {
    pub fn new(layer: usize, experts: Arc<[usize]>) -> Self {
        Self { layer, rows: experts.iter().map(|_| AtomicU64::new(0)).collect(), experts }
    }

    /// One number for each of the experts.
    pub fn add(&self, rows: impl Iterator<Item = usize>) {
        self.rows.iter().zip(rows).for_each(|(count, rows)| _ = count.fetch_add(rows as u64, Relaxed));
    }

    /// Each expert, with its rows since the start.
    pub fn read(&self) -> impl Iterator<Item = (usize, u64)> {
        self.experts.iter().copied().zip(self.rows.iter().map(|count| count.load(Relaxed)))
    }
}
