//! A GPU's limits, and each kernel's share of them.

use anyhow::Result;
use flowrig_gpu::timing::{self, KernelTime};
use flowrig_gpu::{Adapter, Gpu, Peaks};
use flowrig_quant::WeightFormat;
use serde_json::{Value, json};

use super::limit::{Costs, Limit};
use super::workloads::Workload;
use crate::commands::devices::describe;

pub struct MeasuredGpu {
    adapter: Adapter,
    peaks: Peaks,
    costs: Costs,
}

impl MeasuredGpu {
    /// Comes before the model, whose cache takes all the memory that is left.
    pub fn new(adapter: &Adapter, costs: Costs) -> Result<Self> {
        Ok(Self { adapter: adapter.clone(), peaks: Gpu::new(adapter)?.measure_peaks()?, costs })
    }

    pub fn figures(&self) -> Value {
        let Peaks { read_bytes, f32_operations, int8_operations, f16_matrix_operations } = self.peaks;
        json!({
            "gpu": describe(&self.adapter),
            "int8_gops": int8_operations.map(|rate| rate / 1e9),
            "f16_gops": f16_matrix_operations.map(|rate| rate / 1e9),
            "f32_gops": f32_operations / 1e9,
            "read_gb_s": read_bytes / 1e9,
        })
    }

    pub fn limit(&self, workload: &Workload) -> Limit {
        let rate = |format| self.peaks.rate(self.adapter.features.unit(!matches!(format, WeightFormat::Float(_))));
        self.costs.limit(workload, self.peaks.read_bytes, rate)
    }

    /// In a run of their own, since timing slows the steps. The greatest loss comes first.
    pub fn time_kernels<T>(&self, run: impl FnOnce() -> Result<T>) -> Result<Value> {
        timing::start(self.peaks);
        let (result, mut times) = (run(), Vec::from_iter(timing::stop()));
        let lost = |time: &KernelTime| time.seconds - time.limit_seconds;
        times.sort_by(|a, b| lost(&b.1).total_cmp(&lost(&a.1)));
        let row = |(name, KernelTime { calls, seconds, limit_seconds, bytes, operations })| {
            json!({
                "name": name, "calls": calls, "seconds": seconds, "limit_seconds": limit_seconds,
                "share_of_limit": limit_seconds / seconds, "gb_s": bytes as f64 / seconds / 1e9,
                "gops": operations as f64 / seconds / 1e9,
            })
        };
        result.map(|_| times.into_iter().map(row).collect())
    }
}
