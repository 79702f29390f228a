//! The settings of one replica: its engine, its devices, its number formats and its batch limits.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::shape::{Format, Stored};
use crate::{Device, Shape};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    Vllm,
    Sglang,
    Trtllm,
    Flowrig,
}

impl fmt::Display for Engine {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(["vllm", "sglang", "trtllm", "flowrig"][*self as usize])
    }
}

impl FromStr for Engine {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match &*text.to_lowercase() {
            "vllm" => Ok(Self::Vllm),
            "sglang" => Ok(Self::Sglang),
            "trtllm" | "tensorrt-llm" | "trt-llm" => Ok(Self::Trtllm),
            "flowrig" => Ok(Self::Flowrig),
            _ => Err("expected vllm, sglang, trtllm or flowrig"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    Bf16,
    Fp8,
    Int8,
    Fp4,
    Int4,
}

impl Precision {
    /// Returns the precision that most of a checkpoint's quantized weights have.
    pub fn stored(shape: &Shape) -> Self {
        shape.stored.as_ref().map_or(Self::Bf16, |stored| Self::of(stored.main))
    }

    pub(crate) fn of(format: Format) -> Self {
        match format.bits {
            ..=4 => [Self::Int4, Self::Fp4][usize::from(format.is_float)],
            5..=8 => [Self::Int8, Self::Fp8][usize::from(format.is_float)],
            _ => Self::Bf16,
        }
    }

    /// Returns the format that published checkpoints of this precision usually have.
    pub(crate) fn usual_format(self) -> Format {
        match self {
            Self::Bf16 => Format::UNQUANTIZED,
            Self::Fp8 => Format::new(8, true, 8),
            Self::Int8 => Format::new(8, false, 8),
            Self::Fp4 => Format::new(4, true, 4),
            Self::Int4 => Format::new(4, false, 16),
        }
    }

    /// Returns the size of one number, with its share of the scales.
    pub fn bytes(self) -> f64 {
        self.usual_format().bytes()
    }

    /// Returns what this precision means to an engine. flowrig accepts vLLM's `fp8`, and uses int8 for it.
    pub fn on(self, engine: Engine) -> Self {
        if (self, engine) == (Self::Fp8, Engine::Flowrig) { Self::Int8 } else { self }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(["bf16", "fp8", "int8", "fp4", "int4"][*self as usize])
    }
}

impl FromStr for Precision {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match &*text.to_lowercase() {
            "bf16" | "bfloat16" | "fp16" | "f16" | "float16" | "half" => Ok(Self::Bf16),
            "fp8" | "fp8_e4m3" | "fp8_e5m2" | "fbgemm_fp8" | "modelopt" => Ok(Self::Fp8),
            "int8" => Ok(Self::Int8),
            "fp4" | "nvfp4" | "mxfp4" | "modelopt_fp4" => Ok(Self::Fp4),
            "int4" | "awq" | "awq_marlin" | "gptq" | "gptq_marlin" => Ok(Self::Int4),
            _ => Err("expected bf16, fp8, int8, fp4 or int4"),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Setup {
    pub device: Arc<Device>,
    pub engine: Engine,
    pub tensor_parallel: usize,
    pub pipeline_parallel: usize,
    /// Whether each rank of a stage holds some experts whole, and not a part of every expert.
    pub expert_parallel: bool,
    pub weights: Precision,
    pub cache: Precision,
    /// These two are `--max-num-seqs` and `--max-num-batched-tokens`.
    pub max_running: usize,
    pub step_tokens: usize,
    pub prefix_caching: bool,
    /// This is `--gpu-memory-utilization`, which CPUs ignore.
    pub memory_share: f64,
}

impl Setup {
    /// Returns a setup on one device, with about the engine's own defaults.
    pub fn new(device: &Arc<Device>, engine: Engine, weights: Precision) -> Self {
        let weights = weights.on(engine);
        let is_large = device.memory_gib >= 70.0 && device.fp8_tflops.is_some();
        let (max_running, step_tokens) = match engine {
            Engine::Flowrig if device.is_cpu() => (256, 512),
            Engine::Trtllm => (2048, 8192),
            Engine::Vllm | Engine::Sglang if is_large => (1024, 8192),
            _ => (256, 2048),
        };
        // Such weights are usually served with an fp8 cache, and the constants were fitted on that assumption.
        let has_small_cache = matches!(weights, Precision::Fp8 | Precision::Fp4) && device.fp8_tflops.is_some();
        Self {
            device: Arc::clone(device),
            engine,
            tensor_parallel: 1,
            pipeline_parallel: 1,
            expert_parallel: false,
            weights,
            cache: if has_small_cache && engine != Engine::Flowrig { Precision::Fp8 } else { Precision::Bf16 },
            max_running,
            step_tokens,
            prefix_caching: true,
            memory_share: 0.9,
        }
    }

    /// This is like [`Self::new`], but if the model's own checkpoint is served, the KV cache has the format that suits
    /// it.
    pub fn for_model(shape: &Shape, device: &Arc<Device>, engine: Engine, weights: Precision) -> Self {
        let plain = Self::new(device, engine, weights);
        let cache = match plain.checkpoint(shape) {
            Some(stored) if stored.has_8_bit_cache && engine != Engine::Flowrig && device.fp8_tflops.is_some() => {
                Precision::Fp8
            }
            Some(stored) if stored.main.is_weight_only() => Precision::Bf16,
            _ => plain.cache,
        };
        Self { cache, ..plain }
    }

    /// Returns the formats of the model's own checkpoint, unless `weights` asks for another precision.
    pub(crate) fn checkpoint<'a>(&self, shape: &'a Shape) -> Option<&'a Stored> {
        shape.stored.as_ref().filter(|stored| Precision::of(stored.main).on(self.engine) == self.weights)
    }

    pub(crate) fn with_default_limits(&self) -> Self {
        let Self { max_running, step_tokens, .. } = Self::new(&self.device, self.engine, self.weights);
        Self { max_running, step_tokens, ..self.clone() }
    }

    /// flowrig balances the steps in a pipeline, so each is simulated. Other engines do not, so one step of the
    /// scheduler stands for a whole round of theirs, with a step for each stage.
    pub(crate) fn steps_in_flight(&self) -> usize {
        if self.engine == Engine::Flowrig { self.pipeline_parallel } else { 1 }
    }

    pub(crate) fn steps_in_round(&self) -> usize {
        self.pipeline_parallel / self.steps_in_flight()
    }

    pub(crate) fn scheduled_tokens(&self) -> usize {
        self.step_tokens * self.steps_in_round()
    }

    pub fn devices(&self) -> usize {
        self.tensor_parallel * self.pipeline_parallel
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}", self.device.name)?;
        for (name, size) in [("tp", self.tensor_parallel), ("pp", self.pipeline_parallel)] {
            if size > 1 {
                write!(formatter, " {name}{size}")?;
            }
        }
        write!(formatter, "{} {}", if self.expert_parallel { " ep" } else { "" }, self.weights)
    }
}
