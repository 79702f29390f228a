//! The CPU as the runtime and the commands see it: its threads, its instruction set and its measured limits.

use std::{fmt, io};

use anyhow::Result;
use flowrig_device::Device;
use flowrig_device::backend::{Backend, DeviceOptions, Hardware, Listing, Memory, Meter, show_bytes};
use flowrig_kernels::{CoreShare, Isa, Peaks};
use flowrig_quant::{CacheFormat, FloatFormat, WeightFormat};
use flowrig_weights::Weights;
use serde_json::{Value, json};
use tracing::{info, warn};

use crate::compile::Cpu;
use crate::machine;

const STEP_TOKENS: usize = 512;
/// Bandwidth is measured on at least so many bytes, which is far more than the caches that the threads can use.
const READ_BYTES: usize = 1 << 30;
const READ_BYTES_PER_THREAD: usize = 64 << 20;
/// Without an instruction for int8 products, the best that a CPU does is about this many times its f32 rate.
const EMULATED_INT8_SPEEDUP: f64 = 2.0;

#[derive(Debug)]
pub struct CpuBackend;

impl Backend for CpuBackend {
    fn names(&self) -> &'static [&'static str] {
        &["cpu"]
    }

    fn list(&self) -> Result<Listing> {
        let kernels = machine::isa()?.name();
        let threads = machine::threads();
        let memory = machine::available_memory();
        let line = format!("cpu    {kernels} kernels, {threads} threads, {} of memory available", show_bytes(memory));
        let mut value = json!({"kernels": kernels, "threads": threads, "available_memory_bytes": memory});
        let mut lines = vec![line];
        if let Some(reason) = machine::unused_unit() {
            value["unused_matrix_unit"] = reason.into();
            lines.push(format!("       {reason}"));
        }
        Ok(Listing { field: "cpu", value, lines })
    }

    fn choose(&self, _: Option<usize>, options: &DeviceOptions) -> Result<Box<dyn Hardware>> {
        let (index, count) = options.placement.map_or((0, 1), |placement| placement.on_cores);
        let threads = options.threads.unwrap_or_else(|| (machine::threads() / count).max(1));
        Ok(Box::new(Cores { isa: machine::isa()?, threads, share: CoreShare { index, count }, options: *options }))
    }

    fn rank_term(&self, _: Option<usize>, _: &DeviceOptions) -> Result<(&'static str, String)> {
        Ok(("the instruction set (FLOWRIG_ISA)", machine::isa()?.name().into()))
    }
}

/// The cores that this process may use.
struct Cores {
    isa: Isa,
    threads: usize,
    share: CoreShare,
    options: DeviceOptions,
}

impl fmt::Display for Cores {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "kernels: {}, threads: {}", self.isa.name(), self.threads)
    }
}

impl Hardware for Cores {
    fn name(&self) -> String {
        "the CPU".into()
    }

    fn identity(&self) -> String {
        self.isa.name().into()
    }

    fn announce(&self) {
        if self.options.memory_share.is_some() && self.options.placement.is_none_or(|placement| placement.rank == 0) {
            info!("--gpu-memory-utilization has no effect on a CPU");
        }
        if let Some(reason) = machine::unused_unit() {
            warn!("{}{reason}", self.options.log_prefix());
        }
        info!("{}{self}", self.options.log_prefix());
    }

    fn open(&self) -> io::Result<Box<dyn Device>> {
        Ok(Box::new(Cpu::on_share(self.isa, self.threads, self.share)?))
    }

    fn thread_setup(&self) -> Box<dyn FnOnce() + Send> {
        let Self { share, threads, .. } = *self;
        Box::new(move || share.enter(threads))
    }

    fn formats(&self, _: &Weights) -> (Option<FloatFormat>, Option<CacheFormat>) {
        (self.options.float_format, self.options.cache_format)
    }

    fn default_step_tokens(&self) -> usize {
        STEP_TOKENS
    }

    fn memory(&self) -> Memory {
        Memory::Host
    }

    fn meter(&self) -> io::Result<Box<dyn Meter>> {
        let cpu = Cpu::new(self.isa, self.threads)?;
        Ok(Box::new(CpuMeter { cpu, isa: self.isa, threads: self.threads, measurements: Vec::new() }))
    }
}

/// Measures the CPU's peak rates for `flowrig bench`. It keeps every measurement and reports means, since a machine's
/// speed drifts with its other load and its temperature.
struct CpuMeter {
    cpu: Cpu,
    isa: Isa,
    threads: usize,
    measurements: Vec<Peaks>,
}

impl CpuMeter {
    /// Returns the mean of a rate over the `last` measurements, or `None` if the CPU lacks its instruction.
    fn mean(&self, last: usize, rate: impl Fn(&Peaks) -> Option<f64>) -> Option<f64> {
        let recent = &self.measurements[self.measurements.len().saturating_sub(last)..];
        Some(recent.iter().map(rate).sum::<Option<f64>>()? / recent.len() as f64)
    }
}

impl Meter for CpuMeter {
    fn measure(&mut self) -> io::Result<()> {
        let bytes = READ_BYTES.max(self.threads * READ_BYTES_PER_THREAD).min(machine::available_memory() / 2);
        self.measurements.push(self.cpu.measure_peaks(bytes)?);
        Ok(())
    }

    fn read_rate(&self, last: usize) -> f64 {
        self.mean(last, |peaks| Some(peaks.read_bytes)).unwrap_or_default()
    }

    fn arithmetic_rate(&self, format: WeightFormat, last: usize) -> f64 {
        let f32_rate = self.mean(last, |peaks| Some(peaks.f32_operations)).unwrap_or_default();
        match format {
            WeightFormat::Float(FloatFormat::F16 | FloatFormat::F32) => f32_rate,
            WeightFormat::Float(FloatFormat::Bf16) | WeightFormat::Mxfp4 => {
                self.mean(last, |peaks| peaks.bf16_operations).unwrap_or(f32_rate)
            }
            WeightFormat::Int8 | WeightFormat::Int4 | WeightFormat::Groups(_) => {
                self.mean(last, |peaks| peaks.int8_operations).unwrap_or(EMULATED_INT8_SPEEDUP * f32_rate)
            }
        }
    }

    fn figures(&self) -> Value {
        let billions = |rate: fn(&Peaks) -> Option<f64>| self.mean(usize::MAX, rate).map(|rate| rate / 1e9);
        json!({
            "int8_gops": billions(|peaks| peaks.int8_operations),
            "bf16_gops": billions(|peaks| peaks.bf16_operations),
            "f32_gops": billions(|peaks| Some(peaks.f32_operations)),
            "read_gb_s": billions(|peaks| Some(peaks.read_bytes)),
            "kernels": self.isa.name(),
            "threads": self.threads,
        })
    }

    fn cpu_threads(&self) -> Option<usize> {
        Some(self.threads)
    }
}
