//! The devices that these tests run on. A new kind of device joins all of them by being added here.

use std::fmt;

use flowrig_cpu::{Cpu, Isa};
use flowrig_device::Device;
use flowrig_gpu::Adapter;
use flowrig_interpreter::Formats;
use flowrig_quant::{CacheFormat, FloatFormat, WeightFormat};
use flowrig_weights::Weights;

#[derive(Clone)]
pub enum Hardware {
    Cpu(Isa),
    Gpu(Adapter),
    Cuda(flowrig_cuda::Gpu),
}

impl fmt::Debug for Hardware {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cpu(isa) => write!(formatter, "a CPU with {isa:?}"),
            Self::Gpu(adapter) => write!(formatter, "{adapter:?}"),
            Self::Cuda(gpu) => write!(formatter, "{gpu}"),
        }
    }
}

impl Hardware {
    /// Returns this CPU with each of its instruction sets, the fastest first, and last with any model of AMX.
    pub fn cpus() -> Vec<Self> {
        Isa::for_tests().into_iter().map(Self::Cpu).collect()
    }

    pub fn fastest_cpu() -> Self {
        Self::cpus().remove(0)
    }

    /// Returns the best GPU with several sets of its features, or nothing if there is no GPU.
    pub fn gpus() -> Vec<Self> {
        Adapter::for_tests().into_iter().map(Self::Gpu).collect()
    }

    /// Returns a Hopper and a GPU without its instructions, which are emulated unless this machine has one of NVIDIA's.
    pub fn cuda() -> Vec<Self> {
        flowrig_emulation::gpus().into_iter().map(Self::Cuda).collect()
    }

    pub fn open(&self, threads: usize) -> Box<dyn Device> {
        match self {
            Self::Cpu(isa) => Box::new(Cpu::new(*isa, threads).unwrap()),
            Self::Gpu(adapter) => Box::new(adapter.clone()),
            Self::Cuda(gpu) => Box::new(gpu.clone()),
        }
    }

    /// Returns the format that the device rounds the operands of any product to.
    pub fn operands(&self) -> FloatFormat {
        match self {
            Self::Cpu(_) => FloatFormat::F32,
            Self::Gpu(_) | Self::Cuda(_) => FloatFormat::F16,
        }
    }

    /// Completes the formats that a test asks for with those that the server takes by default on this device.
    pub fn formats(&self, model: &Weights, weights: Option<WeightFormat>, cache: Option<CacheFormat>) -> Formats {
        let default = match self {
            Self::Cpu(_) => model.format(),
            Self::Cuda(_) if model.format() == FloatFormat::Bf16 => FloatFormat::Bf16,
            Self::Gpu(_) | Self::Cuda(_) => FloatFormat::F16,
        };
        Formats { weights, cache: cache.unwrap_or(default.into()) }
    }
}
