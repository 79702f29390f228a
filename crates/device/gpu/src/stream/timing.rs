//! Times each kernel by the GPU's own clock, for all GPUs of the process. Nothing overlaps meanwhile, so steps are
//! slower.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use wgpu::BufferUsages;

use super::connection::Connection;
use crate::features::Unit;
use crate::kernel::Kernel;

const MAX_TIMESTAMPS: u32 = wgpu::QUERY_SET_MAX_QUERIES;

static IS_ON: AtomicBool = AtomicBool::new(false);
static RECORD: Mutex<Option<(Peaks, BTreeMap<String, KernelTime>)>> = Mutex::new(None);

/// The most that a GPU does in a second. An operation is one multiplication or one addition.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Peaks {
    pub read_bytes: f64,
    pub f32_operations: f64,
    /// These two are `None` if their feature is not in use.
    pub int8_operations: Option<f64>,
    pub f16_matrix_operations: Option<f64>,
}

impl Peaks {
    pub fn rate(&self, unit: Unit) -> f64 {
        match unit {
            Unit::Memory => self.read_bytes,
            Unit::Floats => self.f32_operations,
            Unit::Integers => self.int8_operations.unwrap_or(self.f32_operations),
            Unit::Matrices => self.f16_matrix_operations.unwrap_or(self.f32_operations),
        }
    }
}

/// The memory traffic and the arithmetic that one launch of a kernel cannot avoid.
#[derive(Clone, Copy)]
pub(crate) struct Cost {
    pub bytes: usize,
    pub operations: usize,
    /// A product gives its numbers of inputs and outputs, so that each shape is timed by itself.
    pub shape: Option<[usize; 2]>,
}

impl Cost {
    pub fn moving(bytes: usize) -> Self {
        Self { bytes, operations: 0, shape: None }
    }
}

/// The totals over all launches of one kernel.
#[derive(Clone, Copy, Debug, Default)]
pub struct KernelTime {
    pub calls: usize,
    pub seconds: f64,
    /// The least time that the launches could take, each bound by either its memory traffic or its arithmetic.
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

/// Returns the times since [`start`] by the kernels' names. There are none if the GPU has no clock.
pub fn stop() -> BTreeMap<String, KernelTime> {
    IS_ON.store(false, Relaxed);
    record().take().map(|(_, times)| times).unwrap_or_default()
}

pub(super) fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

/// Takes a timestamp before and after each compute pass of a submission.
#[derive(Clone)]
pub(super) struct Clock {
    queries: wgpu::QuerySet,
    resolved: wgpu::Buffer,
}

impl Clock {
    /// Returns the clock if a submission of `count` kernels is to be timed. It is made on first use, and then `kept`.
    pub fn for_kernels(kept: &mut Option<Self>, connection: &Connection, count: usize) -> Option<Self> {
        let device = &connection.device;
        let fits = (1..=MAX_TIMESTAMPS as usize / 2).contains(&count);
        let queries = wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: MAX_TIMESTAMPS };
        let usage = BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC;
        let make = || Self {
            queries: device.create_query_set(&queries),
            resolved: connection.essential_buffer(8 * MAX_TIMESTAMPS as usize, usage),
        };
        let is_timed = is_on() && fits && device.features().contains(wgpu::Features::TIMESTAMP_QUERY);
        is_timed.then(|| kept.get_or_insert_with(make).clone())
    }

    /// Returns the setting that makes the pass with this index write its two timestamps.
    pub fn around(&self, pass: u32) -> wgpu::ComputePassTimestampWrites<'_> {
        wgpu::ComputePassTimestampWrites {
            query_set: &self.queries,
            beginning_of_pass_write_index: Some(2 * pass),
            end_of_pass_write_index: Some(2 * pass + 1),
        }
    }

    /// Records a copy of the timestamps of the first `passes` passes to a buffer. Returns that buffer, and the range of
    /// words that they take in it.
    pub fn resolve(&self, encoder: &mut wgpu::CommandEncoder, passes: usize) -> (&wgpu::Buffer, Range<usize>) {
        encoder.resolve_query_set(&self.queries, 0..2 * passes as u32, &self.resolved, 0);
        (&self.resolved, 0..4 * passes)
    }
}

/// Adds the launches of one submission to the totals.
pub(super) fn note(connection: &Connection, launches: impl Iterator<Item = (Kernel, Cost)>, timestamps: &[u32]) {
    let ticks: Vec<[u64; 2]> = bytemuck::pod_collect_to_vec(timestamps);
    let tick_seconds = f64::from(connection.queue.get_timestamp_period()) / 1e9;
    let Some((peaks, times)) = &mut *record() else { return };
    for ((kernel, Cost { bytes, operations, shape }), [start, end]) in launches.zip(ticks) {
        let shape = shape.map(|[inputs, outputs]| format!(", {inputs} to {outputs}")).unwrap_or_default();
        let time = times.entry(kernel.name() + &shape).or_default();
        let least = |amount: usize, unit| amount as f64 / peaks.rate(unit);
        time.calls += 1;
        time.seconds += end.saturating_sub(start) as f64 * tick_seconds;
        time.limit_seconds += least(bytes, Unit::Memory).max(least(operations, kernel.unit(connection.features)));
        time.bytes += bytes;
        time.operations += operations;
    }
}
