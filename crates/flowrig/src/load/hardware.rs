//! The device that the flags ask for, and what fits on it.

use std::sync::Arc;

use anyhow::{Result, bail};
use flowrig_cpu::machine;
use flowrig_gpu::{Kind, weight_bytes};
use flowrig_model::{Alone, CacheSettings, Decoder, Device, Settings, Tally, Weights};
use flowrig_quant::{CacheFormat, FloatFormat, WeightFormat};
use flowrig_ranks::{Group, Load};
use flowrig_scheduler::Executor;
use flowrig_server::ServedModel;
use flowrig_spec::ModelSpec;
use tracing::{info, warn};

use super::card::Card;
use super::cores::Cores;
use super::is_automatic;
use crate::cli::{DeviceKind, ModelOptions, Quantization};
use crate::sizes::show_bytes;

/// A step delays every stream in it, so it should be no larger than the device needs to be busy.
const CPU_STEP_TOKENS: usize = 512;
const GPU_STEP_TOKENS: usize = 2048;
/// A GPU tells how much memory it has only by refusing more, and the served model takes all that is left.
pub(super) const DRAFT_GPU_CACHE_BYTES: usize = 2 << 30;
/// A GPU takes all its cache at once, and one in software is too slow to fill much.
const SOFTWARE_CACHE_BYTES: usize = 1 << 30;

pub enum Hardware {
    Cpu(Cores),
    Gpu(Card),
}

/// A model to load.
pub struct Part<'a> {
    /// What the log calls it.
    pub role: &'static str,
    pub name: &'a str,
    pub weights: &'a Weights<'a>,
    pub quantization: Option<Quantization>,
    pub max_len: usize,
    pub tokenizer_len: usize,
}

impl<'a> Part<'a> {
    pub fn served(options: &'a ModelOptions, weights: &'a Weights<'a>, model: &ServedModel) -> Self {
        Self {
            role: "model",
            name: options.name(),
            weights,
            quantization: options.quantization,
            max_len: model.limits.max_model_len,
            tokenizer_len: model.tokenizer.id_count(),
        }
    }
}

/// A model on any device.
pub(super) trait Loaded: Executor + Alone + Send {
    fn cache_bytes(&self) -> usize;
    fn tallies(&self) -> &[Tally];
}

impl<D: Device> Loaded for Decoder<D>
where
    Self: Send,
{
    fn cache_bytes(&self) -> usize {
        Decoder::cache_bytes(self)
    }

    fn tallies(&self) -> &[Tally] {
        Decoder::tallies(self)
    }
}

impl Hardware {
    /// An automatic choice starts with the CPU.
    pub fn choose(options: &ModelOptions, group: Option<&Arc<Group>>) -> Result<Self> {
        Ok(match options.device {
            DeviceKind::Auto | DeviceKind::Cpu => Self::Cpu(Cores::choose(options.threads, group)?),
            DeviceKind::Gpu(index) => Self::Gpu(Card::choose(options, index, group)?),
        })
    }

    /// Of the weights, where `None` keeps each tensor's own, and of the cache.
    pub fn formats(&self, options: &ModelOptions, part: &Part) -> (Option<WeightFormat>, CacheFormat) {
        let (mut float, mut cache) = (options.dtype.format(), options.kv_cache_dtype.format());
        if let Self::Gpu(_) = self {
            (float, cache) = (Some(FloatFormat::F16), Some(FloatFormat::F16.into()));
        }
        match part.quantization.and_then(Quantization::format) {
            None => (float.map(WeightFormat::Float), cache.unwrap_or(float.unwrap_or(part.weights.format()).into())),
            // Sixteen bits lose nothing that eight-bit activations have kept.
            format => (format, cache.unwrap_or(FloatFormat::Bf16.into())),
        }
    }

    /// Loads models that take turns on the device. The last is the one that is served.
    pub(super) fn load(
        &self,
        options: &ModelOptions,
        parts: &[Part],
        sequences: usize,
    ) -> Result<Vec<Box<dyn Loaded>>> {
        let parts = parts.iter().zip(self.plan(options, parts, sequences)?);
        match self {
            Self::Cpu(cores) => {
                if options.gpu_memory_utilization.is_some() {
                    info!("--gpu-memory-utilization has no effect on a CPU");
                }
                let cpu = cores.start()?;
                parts
                    .map(|(part, settings)| Ok(Box::new(cores.load(cpu.sibling(), part.weights, settings)?) as _))
                    .collect()
            }
            Self::Gpu(card) => {
                card.announce(options);
                let keeps_tallies = options.ranks.record_expert_counts.is_some();
                parts
                    .map(|(part, settings)| {
                        Ok(Box::new(card.load(options, part.weights, settings, keeps_tallies)?) as _)
                    })
                    .collect()
            }
        }
    }

    /// Loads a rank's shard, and does as rank 0 does until that stops.
    pub(super) fn follow(&self, options: &ModelOptions, part: Part, group: &Group, load: &Load) -> Result<()> {
        let (weights, settings) = (part.weights, self.plan(options, &[part], options.max_num_seqs)?[0]);
        Ok(match self {
            Self::Cpu(cores) => group.follow(cores.load(cores.start()?, weights, settings)?, load),
            Self::Gpu(card) => {
                card.announce(options);
                group.follow(card.load(options, weights, settings, load.wants_counts)?, load)
            }
        }?)
    }

    pub(super) fn step_tokens(&self, options: &ModelOptions, spec: &ModelSpec) -> usize {
        let Self::Gpu(Card { adapter, group }) = self else {
            return options.max_num_batched_tokens.unwrap_or(CPU_STEP_TOKENS);
        };
        let wanted = options.max_num_batched_tokens.unwrap_or(if is_automatic(adapter) {
            GPU_STEP_TOKENS
        } else {
            CPU_STEP_TOKENS
        });
        // Ranks must agree on it, and their shards differ.
        if group.is_some() { wanted } else { adapter.step_rows(spec, wanted) }
    }

    /// Shares out the memory.
    fn plan(&self, options: &ModelOptions, parts: &[Part], sequences: usize) -> Result<Vec<Settings>> {
        let all_weights = parts.iter().map(|part| self.describe(options, part)).sum::<Result<usize>>()?;
        let (Self::Cpu(Cores { group, .. }) | Self::Gpu(Card { group, .. })) = self;
        let available = group.as_ref().map_or_else(machine::available_memory, |group| group.memory);
        let kind = if let Self::Gpu(card) = self { Some(card.adapter.kind()) } else { None };
        let cache_bytes = match (kind, parts) {
            (Some(Kind::Discrete), _) => options.cache_bytes(),
            (_, [.., served]) => {
                let is_limited = kind == Some(Kind::Software) && options.cache_bytes().is_none();
                let bytes = host_cache_bytes(options, served.weights, all_weights, available)?;
                Some(if is_limited { bytes.min(SOFTWARE_CACHE_BYTES) } else { bytes })
            }
            (_, []) => None,
        };
        let block_size = options.block_tokens();
        let settings = |index: usize| {
            let (part, token_size) = (&parts[index], |part: &Part| part.weights.spec.kv_size() as u128);
            let (weight_format, format) = self.formats(options, part);
            let max_bytes = match cache_bytes {
                // Each model's cache holds about as many tokens.
                Some(all) => (all as u128 * token_size(part) / parts.iter().map(token_size).sum::<u128>()) as usize,
                None if index + 1 < parts.len() => DRAFT_GPU_CACHE_BYTES,
                None => usize::MAX,
            };
            let max_blocks = match options.cache_bytes() {
                Some(_) => usize::MAX,
                None => sequences * (part.max_len.div_ceil(block_size) + 1),
            };
            Settings {
                weight_format,
                cache: CacheSettings { format, block_size, max_bytes, max_blocks },
                max_step_tokens: self.step_tokens(options, part.weights.spec),
                tokenizer_len: part.tokenizer_len,
            }
        };
        Ok((0..parts.len()).map(settings).collect())
    }

    /// Logs what is about to be loaded, and returns its size.
    fn describe(&self, options: &ModelOptions, part: &Part) -> Result<usize> {
        let (Part { role, name, weights, max_len, .. }, format) = (part, self.formats(options, part).0);
        match part.quantization {
            Some(Quantization::Fp8) => info!("--quantization fp8 selects eight bits, which are int8"),
            Some(Quantization::Stored) if !weights.is_quantized() => {
                bail!("the {role} {name:?} is in floats, but its quantization names a kind of file; use int8 or int4")
            }
            _ => {}
        }
        let bytes = if let Self::Gpu(_) = self { weight_bytes(weights, format) } else { weights.bytes(format) };
        let (formats, step_tokens) = (weights.formats(format), self.step_tokens(options, weights.spec));
        if options.max_num_batched_tokens.is_some_and(|asked| asked > step_tokens) {
            info!(
                "--max-num-batched-tokens is lowered to {step_tokens} for the {role}, which is the most that this GPU takes"
            );
        }
        let names = Vec::from_iter(formats.iter().map(ToString::to_string)).join(" and ");
        match weights.shard {
            Some(shard) => info!("{shard}, {} of {names} weights", show_bytes(bytes)),
            None => info!("{role}: {name:?}, {} of {names} weights, context of {max_len} tokens", show_bytes(bytes)),
        }
        if formats.contains(&WeightFormat::Int4) && weights.shard.is_none_or(|shard| shard.rank() == 0) {
            warn!(
                "int4 is not calibrated; from safetensors, `flowrig quantize MODEL -q int4 -o FOLDER` does far better"
            );
        }
        Ok(bytes)
    }
}

/// The cache takes its pages only as it fills, so too large a one would get the process killed hours later.
fn host_cache_bytes(options: &ModelOptions, weights: &Weights, weight_bytes: usize, available: usize) -> Result<usize> {
    let Some(left) = available.checked_sub(weight_bytes) else {
        let remedy = smaller_weights(options, weights);
        bail!(
            "the weights need {}, but only {} of memory is available; use {remedy}",
            show_bytes(weight_bytes),
            show_bytes(available)
        );
    };
    match options.cache_bytes() {
        Some(bytes) if bytes > left => {
            bail!(
                "--kv-cache-memory-bytes (or VLLM_CPU_KVCACHE_SPACE) is {}, but the weights leave only {}; lower it",
                show_bytes(bytes),
                show_bytes(left)
            )
        }
        bytes => Ok(bytes.unwrap_or(left / 2)),
    }
}

pub(super) fn smaller_weights(options: &ModelOptions, weights: &Weights) -> &'static str {
    match options.quantization.and_then(Quantization::format) {
        _ if weights.is_quantized() => "a smaller model",
        None => "--quantization int8 or a smaller model",
        Some(WeightFormat::Int8) => "--quantization int4 or a smaller model",
        Some(_) => "a smaller model",
    }
}
