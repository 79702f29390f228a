//! `flowrig bench --catalog` fits the planner's constants to what the workloads have shown, and keeps them.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use flowrig_planner::fit::{Measured, calibrate};
use flowrig_planner::{
    Catalog, Constants, Engine, Machine, Precision, Replica, Setup, Shape, with_calibration, with_machine, with_price,
};
use flowrig_quant::{CacheFormat, FloatFormat, WeightFormat};
use flowrig_runtime::settings::DEFAULT_MAX_NUM_SEQS;
use flowrig_runtime::settings::Quantization;
use serde_json::Value;
use tracing::info;

use super::local::{self, Local};
use super::workloads::Workload;
use crate::cli::BenchOptions;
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

/// Returns the catalog's entry for this machine, from all the measurements, if the model has run on its CPU.
pub fn catalog_entry(Local { meter, memory_bytes, .. }: &Local) -> Option<Machine> {
    Some(Machine {
        threads: meter.cpu_threads()?,
        fp16_tflops: meter.arithmetic_rate(WeightFormat::Float(FloatFormat::Bf16), usize::MAX) / 1e12,
        int8_tops: meter.arithmetic_rate(WeightFormat::Int8, usize::MAX) / 1e12,
        memory_gib: *memory_bytes as f64 / f64::from(1 << 30),
        bandwidth_gb_s: meter.read_rate(usize::MAX) / 1e9,
    })
}

impl<'a> Calibrator<'a> {
    /// Checks everything that could otherwise fail only after the runs.
    pub fn new(options: &'a BenchOptions, path: &'a Path, served_name: &str) -> Result<Self> {
        let catalog = &options.calibration;
        let is_local = options.url.is_none();
        let is_this_cpu = is_local && !options.model.device.is_accelerator();
        let name = catalog.gpu.as_deref().or(is_this_cpu.then_some(THIS_MACHINE));
        let name = name.context("--gpu must name the device that the server runs on")?;
        let engine = catalog.engine.or(is_local.then_some(Engine::Flowrig));
        let engine = engine.context("--engine must say whether the server is vllm, sglang, trtllm or flowrig")?;
        ensure!(
            options.model.speculative_config.is_none(),
            "the planner knows no speculation; drop --speculative-config"
        );
        let model = catalog.model_config.as_deref().or(options.model.name()).unwrap_or(served_name);
        let shape = read_shape(&options.model.settings().hub, model, options.model.revision.as_deref())
            .context("--model-config can name the model's config")?;
        let file = Replacement::prepare(path)?;
        let calibrator = Self { options, path, file, model: model.into(), shape, name, engine, runs: Vec::new() };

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

    /// Describes the server to the planner, as the flags say that it was started.
    fn setup(&self, catalog: &str) -> Result<Setup> {
        let model = local::settings(self.options);
        let weights = match model.quantization {
            Some(Quantization::Int8) => Precision::Int8,
            Some(Quantization::Fp8) => Precision::Fp8,
            Some(Quantization::Int4) => Precision::Int4,
            Some(Quantization::Stored) | None => Precision::stored(&self.shape),
        };
        let plain = Setup::new(Catalog::new(catalog)?.device(self.name)?, self.engine, weights);
        Ok(Setup {
            tensor_parallel: model.ranks.layout(1).tensor,
            pipeline_parallel: model.ranks.pipeline_parallel_size,
            expert_parallel: model.ranks.expert_parallel,
            cache: match model.kv_cache_dtype {
                Some(CacheFormat::Int8) => Precision::Fp8.on(self.engine),
                Some(CacheFormat::Int4) => Precision::Int4,
                Some(CacheFormat::Float(_)) | None => Precision::Bf16,
            },
            max_running: model.max_num_seqs.unwrap_or(DEFAULT_MAX_NUM_SEQS),
            step_tokens: model.max_num_batched_tokens.unwrap_or(plain.step_tokens),
            prefix_caching: model.prefix_caching,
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

    /// Fits the constants and writes the catalog. The file is read again first, since the runs have taken minutes.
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
        let Self { engine, name, path, .. } = self;
        let residual = 100.0 * calibration.residual;
        info!(
            "{path:?} now has {engine} on {name}; simulations of these runs are within {residual:.1}% of their throughput"
        );
        Ok(())
    }
}
