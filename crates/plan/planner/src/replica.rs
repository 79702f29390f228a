//! A replica is one copy of a model on some devices. This module checks that it fits, and sizes its scheduler's caches.

use flowrig_device::{CacheBudget, CacheSize};
use flowrig_scheduler::{Capacity, Config, Scheduler};

use crate::batch::Batch;
use crate::cost::{CostModel, cached_values};
use crate::{Constant, Constants, Engine, Setup, Shape, fitted};

pub(crate) const GIB: f64 = (1u64 << 30) as f64;
/// A GPU needs about this much for its context, graphs and activations.
const WORKSPACE_BYTES: f64 = 2.0 * GIB;
/// A model counts as not fitting if its KV cache would hold fewer tokens than this.
const LEAST_CACHE_TOKENS: f64 = 256.0;
pub(crate) const LEAST_BLOCK_TOKENS: usize = 16;

/// The reasons why a model cannot run with a setup.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Unfit {
    #[error(
        "flowrig has not been measured on {device}; calibrate it with `flowrig bench MODEL --gpu {device} --catalog FILE` \
         and `--device cuda`, `--device gpu` or `--url URL`, or choose another --engine"
    )]
    NotCalibrated { device: String },
    #[error(
        "{engine} has not been measured on {device}; use --engine flowrig, or calibrate it with `flowrig bench --url`"
    )]
    NotOnCpus { engine: Engine, device: String },
    #[error("flowrig cannot run this model yet")]
    Unsupported,
    #[error("--tensor-parallel-size {ranks} does not divide the model's {heads} attention heads")]
    Heads { ranks: usize, heads: usize },
    #[error("--pipeline-parallel-size {stages} is more than the model's {layers} layers")]
    Stages { stages: usize, layers: usize },
    #[error("--enable-expert-parallel needs a model with an expert for each rank")]
    Experts,
    #[error(
        "the model does not fit into the memory of {setup}: its weights take {:.1} GiB on each device, and {:.1} GiB are \
         there for them and the KV cache; raise --tensor-parallel-size, or use --quantization",
        weights / GIB, usable / GIB
    )]
    Memory { setup: String, weights: f64, usable: f64 },
}

#[derive(Clone, Debug)]
pub struct Replica {
    pub setup: Setup,
    pub constants: Constants,
    pub(crate) cost: CostModel,
    /// The size of the KV cache, on one rank of each stage together.
    pub(crate) cache_bytes: f64,
    /// The size of the weights on the device that holds the most.
    pub weight_bytes: f64,
    /// The bytes that split serving sends for one token, over all layers and ranks.
    pub(crate) transfer_bytes: f64,
    pub max_model_len: usize,
    windows: Vec<Option<usize>>,
    /// The size of one position in a block, which is that of the largest block table.
    position_bytes: f64,
    state_slots: usize,
}

impl Replica {
    /// Takes the constants from the catalog's calibration, or else those that were fitted for the device's generation.
    pub fn new(shape: &Shape, setup: Setup) -> Result<Self, Unfit> {
        let device = &setup.device;
        let engine = setup.engine;
        let calibrated = device.calibrated.get(&engine).map(|calibration| calibration.constants);
        let constants = calibrated.or_else(|| fitted::constants(engine, device.generation));
        let constants = constants.ok_or_else(|| match engine {
            Engine::Flowrig => Unfit::NotCalibrated { device: device.name.clone() },
            _ => Unfit::NotOnCpus { engine, device: device.name.clone() },
        })?;
        Self::with_constants(shape, setup, constants)
    }

    pub fn with_constants(shape: &Shape, setup: Setup, constants: Constants) -> Result<Self, Unfit> {
        let Setup { tensor_parallel: ranks, pipeline_parallel: stages, .. } = setup;
        let layers = shape.layers;
        // Only flowrig's ranks may have unequal numbers of heads.
        let cannot_cut =
            |heads: &usize| ranks > *heads || setup.engine != Engine::Flowrig && !heads.is_multiple_of(ranks);
        if let Some(heads) = shape.attention_layers().map(|layer| layer.heads).find(cannot_cut) {
            return Err(Unfit::Heads { ranks, heads });
        }
        if stages > layers {
            return Err(Unfit::Stages { stages, layers });
        }
        let fewest_experts = shape.mixtures.iter().map(|mixture| mixture.count).min();
        if setup.expert_parallel && fewest_experts.is_none_or(|count| count < ranks) {
            return Err(Unfit::Experts);
        }
        let cost = CostModel::new(shape, &setup);
        // The stage with the most layers sets the limit, unless another has more of the layers that are not quantized.
        let part = layers.div_ceil(stages) as f64 / layers as f64;
        let heaviest = setup.checkpoint(shape).map_or(0.0, |stored| heaviest_share(&stored.layer_bytes, stages));
        let weights = cost.weight_bytes() * part.max(heaviest);
        let memory = setup.device.memory_gib * GIB;
        let (usable, cache_share) =
            if setup.device.is_cpu() { (memory, 0.5) } else { (memory * setup.memory_share - WORKSPACE_BYTES, 1.0) };
        let mut table_bytes = vec![0.0; shape.windows.len()];
        let mut transfer_bytes = 0.0;
        for layer in &shape.attention {
            let bytes = cached_values(layer, ranks) * setup.cache.bytes();
            table_bytes[layer.table] += bytes;
            transfer_bytes += bytes * ranks.min(layer.kv_heads) as f64;
        }
        let position_bytes = table_bytes.into_iter().fold(0.0, f64::max);
        let free_bytes = (usable - weights) * cache_share / part;
        let budget =
            CacheBudget { max_bytes: free_bytes as usize, max_blocks: usize::MAX, max_sequences: setup.max_running };
        let state_slots = budget.divide(position_bytes as usize * LEAST_BLOCK_TOKENS, cost.state_bytes as usize).states;
        let lacks_states = shape.state_bytes > 0 && state_slots < CacheSize::MIN_STATES;
        let cache_bytes = free_bytes - state_slots as f64 * cost.state_bytes;
        if lacks_states || cache_bytes < cost.sequence_bytes(LEAST_CACHE_TOKENS) {
            return Err(Unfit::Memory { setup: setup.to_string(), weights, usable: usable.max(0.0) });
        }
        Ok(Self {
            max_model_len: shape.max_positions.unwrap_or(usize::MAX),
            transfer_bytes,
            weight_bytes: weights,
            position_bytes,
            windows: shape.windows.clone(),
            state_slots,
            setup,
            constants,
            cost,
            cache_bytes,
        })
    }

    pub(crate) fn seconds(&self, batch: &Batch) -> f64 {
        self.cost.seconds(&self.constants, batch)
    }

    /// Returns how long a request takes to reach the scheduler. `decode_seconds` is zero if the replica is idle.
    pub(crate) fn delay(constants: &Constants, prompt_tokens: f64, decode_seconds: f64) -> f64 {
        let own = constants.seconds(Constant::RequestUs) + prompt_tokens * constants.seconds(Constant::PromptTokenUs);
        own + decode_seconds * constants[Constant::RequestSteps]
    }

    /// Simulated blocks and states hold nothing, so each is given one byte, by which exports are counted.
    pub(crate) fn capacity(&self, block_size: usize) -> Capacity {
        let block_bytes = self.position_bytes * block_size as f64;
        Capacity {
            blocks: ((self.cache_bytes / block_bytes) as usize).min(1 << 31),
            block_size,
            block_bytes: 1,
            windows: self.windows.clone(),
            states: self.state_slots,
            state_bytes: usize::from(self.state_slots > 0),
            vocab_size: usize::MAX,
            max_step_tokens: self.setup.scheduled_tokens(),
            steps_in_flight: self.setup.steps_in_flight(),
            ..Capacity::default()
        }
    }

    /// Returns the most tokens that a request's prompt and output may have.
    pub fn max_sequence_len(&self) -> usize {
        self.max_model_len.min(self.capacity(LEAST_BLOCK_TOKENS).max_tokens())
    }

    /// Returns how many tokens the KV cache holds if every layer keeps all of them.
    pub fn cache_tokens(&self) -> usize {
        self.capacity(1).blocks / self.windows.len().max(1)
    }

    pub(crate) fn scheduler(&self, block_size: usize, has_shared_prefixes: bool) -> Scheduler {
        let config = Config {
            max_model_len: self.max_model_len,
            max_running: self.setup.max_running,
            prefix_caching: has_shared_prefixes && self.setup.prefix_caching,
            target_gap: None,
        };
        Scheduler::new(config, self.capacity(block_size))
    }

    pub fn usd_per_hour(&self) -> Option<f64> {
        Some(self.setup.device.usd_per_hour? * self.setup.devices() as f64)
    }
}

/// Returns the share of all layers' bytes that the heaviest stage holds.
fn heaviest_share(layer_bytes: &[f64], stages: usize) -> f64 {
    let stages = layer_bytes.chunks(layer_bytes.len().div_ceil(stages));
    stages.map(|stage| stage.iter().sum()).fold(0.0, f64::max) / layer_bytes.iter().sum::<f64>()
}
