//! NVIDIA's GPUs as the runtime and the commands see them: which one is taken, what fits on it, and its limits.

use std::cell::RefCell;
use std::sync::Arc;
use std::{fmt, io};

use anyhow::{Context as _, Result, bail};
use flowrig_device::Device;
use flowrig_device::backend::{Backend, Candidates, DeviceOptions, Hardware, Listing, Memory, Meter, show_bytes};
use flowrig_device::meter::{GpuMeter, Unit};
use flowrig_program::Program;
use flowrig_quant::{CacheFormat, FloatFormat, WeightFormat};
use flowrig_weights::{Fp8Scaling, LinearWeights, Weights};
use serde_json::{Value, json};
use tracing::{info, warn};

use crate::driver::Context;
use crate::gpu::Gpu;
use crate::requirements;

/// A GPU with this much memory is one for data centres, which needs larger steps to be busy. vLLM draws the same line.
const LARGE_BYTES: usize = 70 << 30;

fn describe(gpu: &Gpu) -> Value {
    let properties = &gpu.properties;
    json!({
        "name": properties.name, "api": "CUDA", "driver": format!("a driver for {}", properties.driver()),
        "architecture": gpu.architecture(), "multiprocessors": properties.multiprocessors,
        "memory_bytes": properties.memory_bytes, "compiler": gpu.compiler().ok().map(ToString::to_string),
        "unusable": gpu.compiler().err().map(|reason| reason.to_string()),
    })
}

/// Returns the GPUs that flowrig can use, or else the reason why it cannot use the first.
fn usable() -> io::Result<Vec<Gpu>> {
    let (usable, others): (Vec<_>, Vec<_>) = Gpu::all()?.into_iter().partition(|gpu| gpu.compiler().is_ok());
    if usable.is_empty() {
        others.first().ok_or_else(|| io::Error::other("NVIDIA's driver sees no GPU"))?.compiler()?;
    }
    Ok(usable)
}

/// Returns the GPU with this index, or else all that are like the first. CUDA lists the fastest first.
fn gpus(index: Option<usize>) -> Result<Vec<Gpu>> {
    let Some(index) = index else {
        let mut all = usable()?;
        let first = all[0].properties.name.clone();
        all.retain(|gpu| gpu.properties.name == first);
        return Ok(all);
    };
    let all = Gpu::all()?;
    let listed = || format!("there is no cuda:{index}; `flowrig devices` lists {} for CUDA", all.len());
    let gpu = all.get(index).with_context(listed)?;
    Ok(gpu.compiler().map(|_| vec![gpu.clone()])?)
}

/// Returns the flag that asks for f32, if one does. Tensor cores have no such product.
fn flag_for_f32(options: &DeviceOptions) -> Option<&'static str> {
    let weights = (options.float_format == Some(FloatFormat::F32)).then_some("--dtype float32");
    weights.or((options.cache_format == Some(FloatFormat::F32.into())).then_some("--kv-cache-dtype float32"))
}

#[derive(Debug)]
pub struct CudaBackend;

impl Backend for CudaBackend {
    fn names(&self) -> &'static [&'static str] {
        &["cuda"]
    }

    fn check_installed(&self) -> Result<()> {
        Ok(usable().map(drop)?)
    }

    fn list(&self) -> Result<Listing> {
        let (all, mut lines) = match Gpu::all() {
            Ok(all) => (all, Vec::new()),
            Err(reason) => (Vec::new(), vec![format!("cuda   {reason}")]),
        };
        for (index, gpu) in all.iter().enumerate() {
            let properties = &gpu.properties;
            lines.push(format!("cuda:{index} {gpu}, {}", show_bytes(properties.memory_bytes)));
            lines.push(match gpu.compiler() {
                Ok(compiler) => {
                    format!("       --device auto may take it; driver for {}; {compiler}", properties.driver())
                }
                Err(reason) => format!("       it cannot be used: {reason}"),
            });
        }
        Ok(Listing { field: "cuda", value: all.iter().map(describe).collect(), lines })
    }

    fn choose(&self, index: Option<usize>, options: &DeviceOptions) -> Result<Box<dyn Hardware>> {
        if let Some(flag) = flag_for_f32(options) {
            bail!("CUDA computes in 16 bits or fewer, and has no {flag}; drop that, or use --device cpu");
        }
        let mut alike = gpus(index)?;
        let turn = if index.is_some() { 0 } else { options.turn_among(alike.len(), true)? };
        Ok(Box::new(CudaHardware::new(alike.swap_remove(turn), options)?))
    }

    fn rank_term(&self, index: Option<usize>, _: &DeviceOptions) -> Result<(&'static str, String)> {
        Ok(("the GPU", gpus(index)?[0].identity()?))
    }

    fn candidates(&self, options: &DeviceOptions) -> Result<Candidates> {
        let none = |reason: String| Ok(Candidates { hardware: Vec::new(), reason });
        if Gpu::all().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
            return Ok(Candidates::default());
        }
        if options.placement.is_some() {
            return none("ranks take GPUs only if --device names them".into());
        }
        if let Some(setting) = options.threads.map(|_| "--threads").or(flag_for_f32(options)).or(options.cpu_variable) {
            return none(format!("a GPU would not honour {setting}"));
        }
        let Ok(gpus) = usable().inspect_err(|reason| warn!("--device auto leaves out CUDA: {reason}")) else {
            return none("CUDA cannot be used".into());
        };
        let boxed = |gpu| Ok(Box::new(CudaHardware::new(gpu, options)?) as Box<dyn Hardware>);
        let hardware = gpus.into_iter().map(boxed).collect::<Result<_>>()?;
        Ok(Candidates { hardware, reason: "no GPU can run this model through CUDA".into() })
    }
}

/// The GPU that a model runs on.
struct CudaHardware {
    gpu: Gpu,
    options: DeviceOptions,
    /// Making a context takes long, so the first is kept for the trial, the meter and the model.
    context: RefCell<Option<Arc<Context>>>,
}

impl CudaHardware {
    fn new(gpu: Gpu, options: &DeviceOptions) -> Result<Self> {
        let gpu = Gpu { memory_share: options.checked_memory_share()?.unwrap_or(gpu.memory_share), ..gpu };
        Ok(Self { gpu, options: *options, context: RefCell::default() })
    }

    fn context(&self) -> io::Result<Arc<Context>> {
        let context = self.context.take().map_or_else(|| Context::open(&self.gpu.properties), Ok)?;
        self.context.replace(Some(Arc::clone(&context)));
        Ok(context)
    }

    /// Ranks never count as large, since they must agree on their limits, and stages may have different GPUs.
    fn is_large(&self) -> bool {
        self.gpu.properties.memory_bytes >= LARGE_BYTES && self.options.placement.is_none()
    }
}

impl fmt::Display for CudaHardware {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.gpu.fmt(formatter)
    }
}

impl Hardware for CudaHardware {
    fn name(&self) -> String {
        self.gpu.properties.name.clone()
    }

    fn identity(&self) -> String {
        self.gpu.identity().expect("the compiler was found when the GPU was chosen")
    }

    fn announce(&self) {
        info!("{}GPU: cuda:{}, {}", self.options.log_prefix(), self.gpu.properties.ordinal, self.identity());
    }

    fn open(&self) -> io::Result<Box<dyn Device>> {
        self.context()?;
        Ok(Box::new(self.gpu.clone()))
    }

    fn formats(&self, weights: &Weights) -> (Option<FloatFormat>, Option<CacheFormat>) {
        let has_f32 = || weights.formats(None).contains(&WeightFormat::Float(FloatFormat::F32));
        (self.options.float_format.or_else(|| has_f32().then_some(FloatFormat::F16)), self.options.cache_format)
    }

    fn operand_format(&self) -> FloatFormat {
        FloatFormat::F16
    }

    fn default_step_tokens(&self) -> usize {
        if self.is_large() { 4096 } else { 2048 }
    }

    fn default_sequences(&self) -> Option<usize> {
        self.is_large().then_some(1024)
    }

    fn memory(&self) -> Memory {
        Memory::Own
    }

    fn layer_format(&self, linear: &LinearWeights, wanted: Option<WeightFormat>) -> WeightFormat {
        match linear.fp8_scaling() {
            Some(_) if self.gpu.multiplies_fp8() => Fp8Scaling::FORMAT,
            _ => linear.format(wanted),
        }
    }

    fn weight_bytes(&self, weights: &Weights, wanted: Option<WeightFormat>) -> usize {
        requirements::weight_bytes(&self.gpu, weights, wanted)
    }

    fn working_bytes(&self, program: &Program, step_tokens: usize) -> usize {
        requirements::working_bytes(program, step_tokens)
    }

    fn has_room_for(&self, bytes: usize, _: usize) -> io::Result<bool> {
        Ok(bytes as f64 <= self.gpu.memory_share * self.context()?.free_bytes()? as f64)
    }

    fn needs_trial(&self) -> bool {
        true
    }

    fn must_pass_trial(&self) -> bool {
        true
    }

    /// Returns this GPU with Hopper's features, if it has them, and then without those and FP8. Only the first gets the
    /// context, since a fault spoils a context until all have let go of it.
    fn configurations(&self) -> Vec<Box<dyn Hardware>> {
        let configure = |is_hopper| {
            let context = RefCell::new(self.context.take());
            let has_fp8 = self.gpu.has_fp8 && is_hopper == self.gpu.is_hopper;
            Box::new(Self { gpu: Gpu { is_hopper, has_fp8, ..self.gpu.clone() }, context, options: self.options }) as _
        };
        self.gpu.is_hopper.then_some(true).into_iter().chain([false]).map(configure).collect()
    }

    fn meter(&self) -> io::Result<Box<dyn Meter>> {
        self.context()?;
        Ok(Box::new(GpuMeter {
            gpu: describe(&self.gpu),
            peaks: self.gpu.measure_peaks()?,
            matrix_format: FloatFormat::Bf16,
            unit_of: Box::new(|format| match format {
                // FP8 has the peak of int8.
                WeightFormat::Int8 | Fp8Scaling::FORMAT => Unit::Integers,
                _ => Unit::Matrices,
            }),
        }))
    }
}
