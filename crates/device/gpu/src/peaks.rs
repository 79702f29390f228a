//! Measures a GPU's limits: how fast it reads its memory, and how fast each of its units multiplies.

use std::io;
use std::time::{Duration, Instant};

use crate::kernel::Kernel;
use crate::stream::Cost;
use crate::{Gpu, Unit};

pub(crate) const THREADS: usize = 256;
/// Independent sums or loads, which hide their latency.
pub(crate) const CHAINS: usize = 8;
/// Far more than any GPU's caches hold.
const READ_BYTES: usize = 1 << 30;
const READ_WORKGROUPS: usize = 4096;
const MAX_WORKGROUPS: usize = 1 << 14;
const TURNS: usize = 512;
/// Long enough to hide the submission, and far shorter than a display driver's patience.
const RUN_TIME: Duration = Duration::from_millis(50);
const RUNS: usize = 3;
/// A kernel that is still too quick after so many launches has been optimised away.
const MAX_WORK: usize = 1 << 26;

/// For each second. An operation is one multiplication or one addition.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Peaks {
    pub read_bytes: f64,
    pub f32_operations: f64,
    /// `None` if the feature is not in use.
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

impl Gpu {
    /// Takes about a second, and up to a GiB of memory.
    pub fn measure_peaks(&mut self) -> io::Result<Peaks> {
        let features = self.stream.features;
        let per_workgroup = |each: usize| TURNS * CHAINS * each;
        // A subgroup that is narrower than the widest makes this too low.
        let of_matrices =
            |matrices: crate::Cooperative| per_workgroup(THREADS / matrices.subgroup_size * 2 * matrices.side.pow(3));
        Ok(Peaks {
            read_bytes: self.read_rate()?,
            f32_operations: self.arithmetic_rate(Unit::Floats, per_workgroup(THREADS * 8))?,
            int8_operations: features
                .integer_dot
                .then(|| self.arithmetic_rate(Unit::Integers, per_workgroup(THREADS * 32)))
                .transpose()?,
            f16_matrix_operations: features
                .cooperative
                .map(|matrices| self.arithmetic_rate(Unit::Matrices, of_matrices(matrices)))
                .transpose()?,
        })
    }

    fn read_rate(&mut self) -> io::Result<f64> {
        let round = 16 * CHAINS * THREADS * READ_WORKGROUPS;
        let bytes = READ_BYTES.min(self.stream.max_buffer_bytes) / round * round;
        let (memory, results) = (self.stream.buffer(bytes)?, self.stream.buffer(4 * THREADS * READ_WORKGROUPS)?);
        let passes = self.work_per_second(|gpu, passes| {
            for _ in 0..passes {
                gpu.stream.dispatch(
                    Kernel::Peak(Unit::Memory),
                    &[&memory, &results],
                    &[0, bytes / 16],
                    [READ_WORKGROUPS, 1, 1],
                    Cost::moving(0),
                );
            }
        })?;
        // The bind group would keep it.
        memory.destroy();
        Ok(passes * bytes as f64)
    }

    fn arithmetic_rate(&mut self, unit: Unit, per_workgroup: usize) -> io::Result<f64> {
        let (nothing, results) = (self.stream.nothing(), self.stream.buffer(4 * THREADS * MAX_WORKGROUPS)?);
        let workgroups = self.work_per_second(|gpu, workgroups| {
            for _ in 0..workgroups.div_ceil(MAX_WORKGROUPS) {
                let grid = [workgroups.min(MAX_WORKGROUPS), 1, 1];
                gpu.stream.dispatch(Kernel::Peak(unit), &[&nothing, &results], &[TURNS, 0, 255], grid, Cost::moving(0));
            }
        })?;
        Ok(workgroups * per_workgroup as f64)
    }

    /// Doubles the work until it takes long enough, and then takes the best of some runs.
    fn work_per_second(&mut self, record: impl Fn(&mut Self, usize)) -> io::Result<f64> {
        let mut time = |work: usize| {
            let start = Instant::now();
            record(self, work);
            self.stream.read(&[]).map(|_| start.elapsed())
        };
        // The first run compiles the kernel.
        let mut work = time(1).map(|_| 1)?;
        while time(work)? < RUN_TIME && work < MAX_WORK {
            work *= 2;
        }
        (0..RUNS).try_fold(0.0, |best, _| Ok(f64::max(best, work as f64 / time(work)?.as_secs_f64())))
    }
}
