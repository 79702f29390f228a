//! Times each kernel by the GPU's own clock, for all GPUs of the process. Meanwhile nothing overlaps, so steps are slower.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use wgpu::BufferUsages;

use super::memory::create_buffer;
use super::{Dispatch, Stream};
use crate::{Peaks, Unit};

const MAX_STAMPS: u32 = wgpu::QUERY_SET_MAX_QUERIES;

static IS_ON: AtomicBool = AtomicBool::new(false);
static RECORD: Mutex<Option<(Peaks, BTreeMap<String, KernelTime>)>> = Mutex::new(None);

/// What one launch of a kernel cannot avoid.
#[derive(Clone, Copy)]
pub(crate) struct Cost {
    pub bytes: usize,
    pub operations: usize,
    /// Of a product: its inputs and outputs.
    pub shape: Option<[usize; 2]>,
}

impl Cost {
    pub fn moving(bytes: usize) -> Self {
        Self { bytes, operations: 0, shape: None }
    }
}

/// Of all launches together.
#[derive(Clone, Copy, Debug, Default)]
pub struct KernelTime {
    pub calls: usize,
    pub seconds: f64,
    /// The least that they could take, by the memory or the arithmetic of each.
    pub limit_seconds: f64,
    pub bytes: usize,
    pub operations: usize,
}

fn record() -> MutexGuard<'static, Option<(Peaks, BTreeMap<String, KernelTime>)>> {
    RECORD.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn start(peaks: Peaks) {
    *record() = Some((peaks, BTreeMap::new()));
    IS_ON.store(true, Relaxed);
}

/// By the kernels' names. It is empty if the GPU has no clock.
pub fn stop() -> BTreeMap<String, KernelTime> {
    IS_ON.store(false, Relaxed);
    record().take().map(|(_, times)| times).unwrap_or_default()
}

pub(super) fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

#[derive(Clone)]
pub(super) struct Clock {
    queries: wgpu::QuerySet,
    resolved: wgpu::Buffer,
}

/// Those of one submission.
pub(super) struct Stamps {
    clock: Clock,
    len: u32,
}

impl Stamps {
    pub fn next_pass(&mut self) -> wgpu::ComputePassTimestampWrites<'_> {
        self.len += 2;
        wgpu::ComputePassTimestampWrites {
            query_set: &self.clock.queries,
            beginning_of_pass_write_index: Some(self.len - 2),
            end_of_pass_write_index: Some(self.len - 1),
        }
    }

    pub fn resolve(&self, encoder: &mut wgpu::CommandEncoder) {
        encoder.resolve_query_set(&self.clock.queries, 0..self.len, &self.clock.resolved, 0);
    }
}

impl Stream {
    pub(super) fn stamps_for(&mut self, dispatches: usize) -> Option<Stamps> {
        let fits = (1..=MAX_STAMPS as usize / 2).contains(&dispatches);
        if !(is_on() && fits && self.device.features().contains(wgpu::Features::TIMESTAMP_QUERY)) {
            return None;
        }
        let clock = self.clock.get_or_insert_with(|| {
            let queries = wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: MAX_STAMPS };
            let usage = BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC;
            Clock {
                queries: self.device.create_query_set(&queries),
                resolved: create_buffer(&self.device, 8 * MAX_STAMPS as usize, usage),
            }
        });
        Some(Stamps { clock: clock.clone(), len: 0 })
    }

    pub(super) fn note_times(&mut self, stamps: &Stamps, dispatches: &[&Dispatch]) {
        // The step's end reports a failure.
        let Ok(words) = self.read(&[(&stamps.clock.resolved, 0..2 * stamps.len as usize)]) else { return };
        let (ticks, tick) =
            (bytemuck::pod_collect_to_vec::<_, [u64; 2]>(&words), f64::from(self.queue.get_timestamp_period()) / 1e9);
        let Some((peaks, times)) = &mut *record() else { return };
        for (Dispatch { kernel, cost: Cost { bytes, operations, shape }, .. }, [start, end]) in
            dispatches.iter().zip(ticks)
        {
            let shape = shape.map(|[inputs, outputs]| format!(", {inputs} to {outputs}")).unwrap_or_default();
            let time = times.entry(kernel.name() + &shape).or_default();
            let least = |amount: &usize, unit| *amount as f64 / peaks.rate(unit);
            time.calls += 1;
            time.seconds += end.saturating_sub(start) as f64 * tick;
            time.limit_seconds += least(bytes, Unit::Memory).max(least(operations, kernel.unit(self.features)));
            (time.bytes, time.operations) = (time.bytes + bytes, time.operations + operations);
        }
    }
}
