//! Counts the rows that go to each expert, for `--record-expert-counts`.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use flowrig_program::Program;

/// The number of rows routed to each expert that a device holds of one mixture-of-experts layer. Clones share their
/// counts, which any thread may read.
#[derive(Clone, Debug)]
pub struct ExpertCounter {
    pub layer: usize,
    /// The experts that are held, in rising order.
    pub experts: Arc<[usize]>,
    rows: Arc<[AtomicU64]>,
}

impl ExpertCounter {
    pub fn new(layer: usize, experts: Arc<[usize]>) -> Self {
        Self { layer, rows: experts.iter().map(|_| AtomicU64::new(0)).collect(), experts }
    }

    /// Makes a counter for each of the program's mixtures.
    pub fn for_mixtures(program: &Program) -> Vec<Self> {
        let held = |linear: usize| program.linears[linear].experts.as_deref().unwrap_or_default().into();
        program.mixtures.iter().map(|mixture| Self::new(mixture.layer, held(mixture.gate_up))).collect()
    }

    /// Adds a number of rows to each held expert's count, in the order of `experts`.
    pub fn add(&self, rows: impl Iterator<Item = usize>) {
        // In a small step most experts are idle, and an atomic addition is slow even if it adds nothing.
        let busy = self.rows.iter().zip(rows).filter(|&(_, rows)| rows > 0);
        busy.for_each(|(count, rows)| _ = count.fetch_add(rows as u64, Relaxed));
    }

    /// Adds what a device has counted, modulo 2^32, between the times that it had the counts `last` and `now`.
    pub fn catch_up(&self, last: &mut [u32], now: &[u32]) {
        self.add(last.iter().zip(now).map(|(last, now)| now.wrapping_sub(*last) as usize));
        last.copy_from_slice(now);
    }

    /// Returns, for each of so many `experts`, its index among those that are held, or `u32::MAX` if it is not held.
    pub fn held_indices(&self, experts: usize) -> Vec<u32> {
        let mut indices = vec![u32::MAX; experts];
        (0..).zip(&*self.experts).for_each(|(index, &expert)| indices[expert] = index);
        indices
    }

    /// Returns each expert with the number of its rows since the start.
    pub fn read(&self) -> impl Iterator<Item = (usize, u64)> {
        self.experts.iter().copied().zip(self.rows.iter().map(|count| count.load(Relaxed)))
    }
}
