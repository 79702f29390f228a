//! Measures the machine's limits: how fast it multiplies, and how fast it reads memory.

use std::hint::black_box;
use std::time::Instant;

use crate::Kernels;
use crate::format::{F32, Operand};
use crate::isa::with_whole_simd;
use crate::memory::Arena;
use crate::pool::Pool;
use crate::simd::{MAX_LANES, Simd, vectorized};
use crate::unit::UnitFormat;

/// The number of independent accumulators, which hide the instruction's latency.
const CHAINS: usize = 12;
/// Each thread reads this many sequential streams, because one does not keep enough reads in flight.
const STREAMS: usize = 4;
const TASKS_PER_THREAD: usize = 32;
const TURNS_PER_TASK: usize = 300_000;
const UNIT_CYCLES_PER_TASK: usize = 2_000_000;
const RUNS: usize = 7;

/// The peak rates per second of all threads together. An operation is one multiplication or one addition.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Peaks {
    pub f32_operations: f64,
    /// This and the next are `None` if the CPU has no instruction for such products. They are the matrix unit's rates
    /// where one is in use.
    pub bf16_operations: Option<f64>,
    pub int8_operations: Option<f64>,
    pub read_bytes: f64,
}

impl Kernels {
    /// Measures the peaks. Bandwidth is measured on a buffer of `bytes`, which should be far larger than the caches.
    pub fn measure_peaks(&mut self, bytes: usize) -> std::io::Result<Peaks> {
        let mut memory = Arena::default().allocate(bytes.next_multiple_of(size_of::<f32>()))?;
        let task_len = (bytes / size_of::<f32>() / self.pool.threads() / TASKS_PER_THREAD).max(1);
        let mut parts = Vec::from_iter(memory.as_mut_slice().chunks_exact_mut(task_len));
        self.pool.for_each(&mut parts, |_, part| part.fill(1.0));
        let vectors = with_whole_simd!(self.isa, |simd| measure(simd, &mut self.pool, &parts));
        Ok(Peaks {
            bf16_operations: self.measure_unit(UnitFormat::Bf16).or(vectors.bf16_operations),
            int8_operations: self.measure_unit(UnitFormat::Int8).or(vectors.int8_operations),
            ..vectors
        })
    }

    fn measure_unit(&mut self, format: UnitFormat) -> Option<f64> {
        let unit = self.isa.unit().filter(|unit| unit.multiplies(format))?;
        let spin = || unit.spin(format, UNIT_CYCLES_PER_TASK);
        let tasks = self.pool.threads() * TASKS_PER_THREAD;
        Some(sorted_rates(&mut self.pool, tasks, spin(), &|_| _ = spin())[RUNS - 1])
    }
}

fn measure<S: Simd>(simd: S, pool: &mut Pool, parts: &[&mut [f32]]) -> Peaks {
    let reads = sorted_rates(pool, parts.len(), size_of_val(parts[0]), &|task| {
        vectorized!(simd, {
            let (mut sum, len) = (simd.zero(), parts[task].len() / STREAMS / MAX_LANES * MAX_LANES);
            for start in (0..len).step_by(S::LANES) {
                for stream in 0..STREAMS {
                    sum = simd.add_int(sum, simd.load(&parts[task][stream * len + start..]));
                }
            }
            black_box(sum);
        })
    });
    Peaks {
        f32_operations: multiply::<S, F32>(simd, pool),
        bf16_operations: (S::Bf16::PARTS == 1).then(|| multiply::<S, S::Bf16>(simd, pool)),
        int8_operations: S::HAS_INT8_DOT.then(|| multiply::<S, S::Int8>(simd, pool)),
        // The median is used, because on a shared host the best run can be twice what the memory sustains.
        read_bytes: reads[RUNS / 2],
    }
}

fn multiply<S: Simd, F: Operand>(simd: S, pool: &mut Pool) -> f64 {
    let operations = 2 * TURNS_PER_TASK * CHAINS * S::LANES * F::GROUP;
    let rates = sorted_rates(pool, pool.threads() * TASKS_PER_THREAD, operations, &|_| {
        vectorized!(simd, {
            let (start, weights, input) = black_box(([simd.zero(); CHAINS], simd.zero(), [0.0; 2]));
            let mut sums = start;
            for _ in 0..TURNS_PER_TASK {
                for chain in 0..CHAINS {
                    sums[chain] = F::multiply_add(simd, sums[chain], weights, &input);
                }
            }
            for chain in 0..CHAINS {
                black_box(sums[chain]);
            }
        })
    });
    // The best run is used, because other work on the machine can only slow one down.
    rates[RUNS - 1]
}

fn sorted_rates(pool: &mut Pool, tasks: usize, amount_per_task: usize, task: &(dyn Fn(usize) + Sync)) -> [f64; RUNS] {
    let mut rates = [(); RUNS].map(|()| {
        let start = Instant::now();
        pool.run(tasks, task);
        (tasks * amount_per_task) as f64 / start.elapsed().as_secs_f64()
    });
    rates.sort_by(f64::total_cmp);
    rates
}
