//! `--catalog`: fits the planner's constants to what the workloads have shown, and keeps them.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use flowrig_cpu::Peaks;
use flowrig_planner::fit::{Measured, calibrate};
use flowrig_planner::{
    Catalog, Constants, Engine, Machine, Precision, Replica, Setup, with_calibration, with_machine, with_price,
};
use flowrig_quant::{CacheFormat, WeightFormat};
use flowrig_planner::Shape;
use serde_json::Value;
use tracing::info;

use super::limit::rate;
use super::workloads::Workload;
use crate::cli::{BenchOptions, DeviceKind, Quantization};
use crate::commands::planner::{read_catalog_text, read_shape, standard_workload};
use crate::commands::replace::Replacement;

const THIS_MACHINE: &str = "this-machine";

pub struct Calibrator<'a> {
    options: &'a BenchOptions,
    path: &'a Path,
    file: Replacement,
    model: String,
    shape: Shape,
    name: &'a str,
    engine: Engine,
    runs: Vec<Measured>,
}

fn read(path: &Path) -> Result<String> {
    if path.exists() { read_catalog_text(path) } else { Ok(String::new()) }
}

pub fn machine_with(memory_bytes: usize, threads: usize, peaks: &Peaks) -> Machine {
    Machine {
        fp16_tflops: peaks.bf16_operations.unwrap_or(peaks.f32_operations) / 1e12,
        int8_tops: rate(peaks, WeightFormat::Int8) / 1e12,
        memory_gib: memory_bytes as f64 / f64::from(1 << 30),
        bandwidth_gb_s: peaks.read_bytes / 1e9,
        threads,
    }
}

impl<'a> Calibrator<'a> {
    /// Finds now what would otherwise waste the runs.
    pub fn new(options: &'a BenchOptions, path: &'a Path, served_name: &str) -> Result<Self> {
        let (catalog, is_local) = (&options.calibration, options.url.is_none());
        let is_this_cpu = is_local && !matches!(options.model.device, DeviceKind::Gpu(_));
        let name = catalog.gpu.as_deref().or(is_this_cpu.then_some(THIS_MACHINE));
        let name = name.context("--gpu must name the device that the server runs on")?;
        let engine = catalog.engine.or(is_local.then_some(Engine::Flowrig));
        let engine = engine.context("--engine must say whether the server is vllm, sglang, trtllm or flowrig")?;
        ensure!(
            options.model.speculative_config.is_none(),
            "the planner knows no speculation; drop --speculative-config"
        );
        let model = catalog.model_config.as_deref().or(options.model.given_name()).unwrap_or(served_name);
        let shape = read_shape(model, options.model.revision.as_deref())
            .context("--model-config can name the model's config")?;
        let (file, model) = (Replacement::prepare(path)?, model.into());
        let calibrator = Self { options, path, file, model, shape, name, engine, runs: Vec::new() };

        let mut text = read(path)?;
        if is_this_cpu {
            let is_gpu = Catalog::new(&text)?.device(name).is_ok_and(|device| !device.is_cpu());
            ensure!(
                !is_gpu,
                "{name} is a GPU, and the model runs on the CPU; add --device gpu, or choose another name"
            );
            let unmeasured =
                Machine { fp16_tflops: 1.0, int8_tops: 1.0, memory_gib: 1e6, bandwidth_gb_s: 1.0, threads: 1 };
            text = with_machine(&text, name, &unmeasured)?;
        }
        Replica::with_constants(&calibrator.shape, calibrator.setup(&text)?, Constants::GPU_GUESS)?;
        Ok(calibrator)
    }

    fn setup(&self, catalog: &str) -> Result<Setup> {
        let (model, ranks) = (&self.options.model, &self.options.model.ranks);
        let weights = match model.quantization {
            Some(Quantization::Int8) => Precision::Int8,
            Some(Quantization::Fp8) => Precision::Fp8,
            Some(Quantization::Int4) => Precision::Int4,
            Some(Quantization::Stored) | None => Precision::stored(&self.shape),
        };
        let plain = Setup::new(Catalog::new(catalog)?.device(self.name)?, self.engine, weights);
        Ok(Setup {
            tensor_parallel: ranks.tensor_size(1),
            pipeline_parallel: ranks.pipeline_parallel_size,
            expert_parallel: ranks.enable_expert_parallel,
            cache: match model.kv_cache_dtype.format() {
                Some(CacheFormat::Int8) => Precision::Fp8.on(self.engine),
                Some(CacheFormat::Int4) => Precision::Int4,
                Some(CacheFormat::Float(_)) | None => Precision::Bf16,
            },
            max_running: model.max_num_seqs,
            step_tokens: model.max_num_batched_tokens.unwrap_or(plain.step_tokens),
            prefix_caching: !model.no_enable_prefix_caching,
            ..plain
        })
    }

    pub fn add(&mut self, workload: &Workload, figures: &Value) {
        let number = |key: &str| figures[key].as_f64().unwrap_or_default();
        let [mean_ttft, mean_tpot] = ["mean_ttft_ms", "mean_tpot_ms"].map(|key| number(key) / 1e3);
        self.runs.push(Measured {
            workload: standard_workload(workload),
            duration: number("duration"),
            mean_ttft,
            mean_tpot,
        });
    }

    /// The file is read again, since the runs have taken minutes.
    pub fn finish(self, machine: Option<Machine>) -> Result<()> {
        let mut text = read(self.path)?;
        if let Some(machine) = machine {
            text = with_machine(&text, self.name, &machine)?;
        }
        if let Some(usd_per_hour) = self.options.calibration.usd_per_hour {
            text = with_price(&text, self.name, usd_per_hour)?;
        }
        let calibration = calibrate(&self.model, &self.shape, &self.setup(&text)?, &self.runs)?;
        self.file.write(&with_calibration(&text, self.name, self.engine, &calibration)?)?;
        let (engine, name, path, residual) = (self.engine, self.name, self.path, 100.0 * calibration.residual);
        info!(
            "{path:?} now has {engine} on {name}; simulations of these runs are within {residual:.1}% of their throughput"
        );
        Ok(())
    }
}
