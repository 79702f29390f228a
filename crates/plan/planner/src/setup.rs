//! The settings of one replica: its engine, its devices, its number formats and its batch limits.

use std::fmt;
use std::sync::Arc;

use crate::shape::Stored;
use crate::{Device, Engine, Precision, Shape};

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

    /// Returns how many steps the simulated scheduler has in flight. flowrig balances the steps in a pipeline, so each
    /// is simulated. Other engines do not, so one simulated step stands for a *round* of theirs: a step for each stage.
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
