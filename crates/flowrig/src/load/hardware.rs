//! The device that the flags ask for, and what fits on it.

use std::sync::Arc;

use anyhow::{Result, bail};
use flowrig_cpu::{Cpu, machine};
use flowrig_gpu::{Adapter, Gpu};
use flowrig_model::{Alone, CacheSettings, Decoder, Device, Settings, Tally, Weights};
use flowrig_quant::{CacheFormat, FloatFormat, WeightFormat};
use flowrig_ranks::Group;
use flowrig_scheduler::Executor;
use flowrig_server::ServedModel;
use tracing::{info, warn};

use super::cores::Cores;
use crate::cli::{DeviceKind, ModelOptions, Quantization};
use crate::sizes::show_bytes;

/// A step delays every stream in it, so it should be no larger than the device needs to be busy.
const CPU_STEP_TOKENS: usize = 512;
const GPU_STEP_TOKENS: usize = 2048;
/// A GPU tells how much memory it has only by refusing more, and the served model takes all that is left.
const DRAFT_GPU_CACHE_BYTES: usize = 2 << 30;

pub enum Hardware {
    Cpu(Cores),
    Gpu(Adapter),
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
    pub fn choose(options: &ModelOptions, group: Option<&Arc<Group>>) -> Result<Self> {
        Ok(match options.device {
            DeviceKind::Cpu => Self::Cpu(Cores::choose(options.threads, group)?),
            DeviceKind::Gpu => match options.kv_cache_dtype.format() {
                None | Some(CacheFormat::Float(_)) => Self::Gpu(Adapter::best()?),
                Some(format) => bail!("a GPU has no {format} KV cache; drop --kv-cache-dtype, or use --device cpu"),
            },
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
                let cpu = cores.start()?;
                parts
                    .map(|(part, settings)| Ok(Box::new(cores.load(cpu.sibling(), part.weights, settings)?) as _))
                    .collect()
            }
            Self::Gpu(adapter) => {
                info!("GPU: {adapter}");
                let asked = [options.dtype.format().map(CacheFormat::Float), options.kv_cache_dtype.format()];
                if asked.into_iter().flatten().any(|format| format != FloatFormat::F16.into()) {
                    warn!("--dtype and --kv-cache-dtype have no effect on a GPU, which uses f16");
                }
                parts
                    .map(|(part, settings)| {
                        Ok(Box::new(Decoder::load(Gpu::new(adapter)?, part.weights, settings)?) as _)
                    })
                    .collect()
            }
        }
    }

    pub(super) fn load_follower(&self, options: &ModelOptions, part: Part) -> Result<Decoder<Cpu>> {
        let Self::Cpu(cores) = self else { bail!("ranks run only on CPUs") };
        let (weights, settings) = (part.weights, self.plan(options, &[part], options.max_num_seqs)?[0]);
        cores.load(cores.start()?, weights, settings)
    }

    /// Shares out the memory.
    fn plan(&self, options: &ModelOptions, parts: &[Part], sequences: usize) -> Result<Vec<Settings>> {
        let weight_bytes = parts.iter().map(|part| self.describe(options, part)).sum::<Result<usize>>()?;
        let (available, step_tokens) = match self {
            Self::Cpu(Cores { group: Some(group), .. }) => (group.memory, CPU_STEP_TOKENS),
            Self::Cpu(_) => (machine::available_memory(), CPU_STEP_TOKENS),
            Self::Gpu(_) => (machine::available_memory(), GPU_STEP_TOKENS),
        };
        let cache_bytes = match (self, parts) {
            (Self::Gpu(adapter), _) if adapter.is_discrete() => options.cache_bytes(),
            (_, [.., served]) => Some(host_cache_bytes(options, served.weights, weight_bytes, available)?),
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
                max_step_tokens: options.max_num_batched_tokens.unwrap_or(step_tokens),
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
        let (bytes, formats) = (weights.bytes(format), weights.formats(format));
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
        let remedy = match options.quantization.and_then(Quantization::format) {
            _ if weights.is_quantized() => "a smaller model",
            None => "--quantization int8 or a smaller model",
            Some(WeightFormat::Int8) => "--quantization int4 or a smaller model",
            Some(_) => "a smaller model",
        };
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
