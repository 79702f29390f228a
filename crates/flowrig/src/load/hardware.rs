//! The device that the flags ask for, and what fits on it.

use anyhow::{Result, bail};
use flowrig_cpu::{Cpu, Isa, machine};
use flowrig_engine::Engine;
use flowrig_gpu::{Adapter, Gpu};
use flowrig_model::{CacheSettings, Decoder, Device, Settings, Weights};
use flowrig_quant::{CacheFormat, FloatFormat, WeightFormat};
use flowrig_scheduler::{Config, Executor};
use tracing::{info, warn};

use crate::cli::{CachePrecision, DeviceKind, ModelOptions, Quantization};
use crate::sizes::show_bytes;

/// Attention reads the cache in slabs of this many tokens.
const BLOCK_MULTIPLE: usize = 16;
/// A step delays every stream in it, so it should be no larger than the device needs to be busy.
const CPU_STEP_TOKENS: usize = 512;
const GPU_STEP_TOKENS: usize = 2048;

pub enum Hardware {
    Cpu { isa: Isa, threads: usize },
    Gpu(Adapter),
}

pub(super) enum AnyDecoder {
    Cpu(Box<Decoder<Cpu>>),
    Gpu(Box<Decoder<Gpu>>),
}

impl Hardware {
    pub fn choose(options: &ModelOptions) -> Result<Self> {
        if let CachePrecision::Fp8 = options.kv_cache_dtype {
            info!("--kv-cache-dtype fp8 selects the eight-bit cache, which is int8");
        }
        Ok(match options.device {
            DeviceKind::Cpu => {
                Self::Cpu { isa: machine::isa()?, threads: options.threads.unwrap_or_else(machine::threads) }
            }
            DeviceKind::Gpu => match options.kv_cache_dtype.format() {
                None | Some(CacheFormat::Float(_)) => Self::Gpu(Adapter::best()?),
                Some(format) => bail!("a GPU has no {format} KV cache; drop --kv-cache-dtype, or use --device cpu"),
            },
        })
    }

    /// Of the weights, where `None` keeps each tensor's own, and of the cache.
    fn formats(&self, options: &ModelOptions, checkpoint: FloatFormat) -> (Option<WeightFormat>, CacheFormat) {
        let (mut float, mut cache) = (options.dtype.format(), options.kv_cache_dtype.format());
        if let Self::Gpu(_) = self {
            (float, cache) = (Some(FloatFormat::F16), Some(FloatFormat::F16.into()));
        }
        match options.quantization.and_then(Quantization::format) {
            None => (float.map(WeightFormat::Float), cache.unwrap_or(float.unwrap_or(checkpoint).into())),
            // Sixteen bits lose nothing that eight-bit activations have kept.
            format => (format, cache.unwrap_or(FloatFormat::Bf16.into())),
        }
    }

    pub fn start(
        &self,
        options: &ModelOptions,
        weights: &Weights,
        max_model_len: usize,
        tokenizer_len: usize,
    ) -> Result<Engine> {
        let config = Config {
            max_model_len,
            max_running: options.max_num_seqs,
            prefix_caching: !options.no_enable_prefix_caching,
        };
        let cache_format = self.formats(options, weights.format()).1;
        match self.load(options, weights, options.max_num_seqs, max_model_len, tokenizer_len)? {
            AnyDecoder::Cpu(decoder) => start_on(*decoder, cache_format, config),
            AnyDecoder::Gpu(decoder) => start_on(*decoder, cache_format, config),
        }
    }

    pub(super) fn load(
        &self,
        options: &ModelOptions,
        weights: &Weights,
        sequences: usize,
        max_model_len: usize,
        tokenizer_len: usize,
    ) -> Result<AnyDecoder> {
        let (weight_format, cache_format) = self.formats(options, weights.format());
        match options.quantization {
            Some(Quantization::Fp8) => info!("--quantization fp8 selects eight bits, which are int8"),
            Some(Quantization::Stored) if !weights.is_quantized() => {
                bail!("--quantization names a kind of file, but these weights are floats; use int8 or int4")
            }
            _ => {}
        }
        let block_size = options.block_size.next_multiple_of(BLOCK_MULTIPLE);
        let weight_bytes = weights.bytes(weight_format);
        let format = Vec::from_iter(weights.formats(weight_format).iter().map(ToString::to_string)).join(" and ");
        info!(
            "model: {:?}, {} of {format} weights, context of {max_model_len} tokens",
            options.name(),
            show_bytes(weight_bytes)
        );
        if weights.formats(weight_format).contains(&WeightFormat::Int4) {
            warn!(
                "int4 is not calibrated; from safetensors, `flowrig quantize MODEL -q int4 -o FOLDER` does far better"
            );
        }
        let cache = CacheSettings {
            format: cache_format,
            block_size,
            max_bytes: match self {
                Self::Gpu(adapter) if adapter.is_discrete() => options.cache_bytes().unwrap_or(usize::MAX),
                _ => host_cache_bytes(options, weights, weight_bytes)?,
            },
            max_blocks: match options.cache_bytes() {
                Some(_) => usize::MAX,
                None => sequences * (max_model_len.div_ceil(block_size) + 1),
            },
        };
        let settings = |step_tokens| Settings {
            weight_format,
            cache,
            max_step_tokens: options.max_num_batched_tokens.unwrap_or(step_tokens),
            tokenizer_len,
        };
        Ok(match self {
            &Self::Cpu { isa, threads } => {
                info!("kernels: {}, threads: {threads}", isa.name());
                AnyDecoder::Cpu(Decoder::load(Cpu::new(isa, threads)?, weights, settings(CPU_STEP_TOKENS))?.into())
            }
            Self::Gpu(adapter) => {
                info!("GPU: {adapter}");
                let asked = [options.dtype.format().map(CacheFormat::Float), options.kv_cache_dtype.format()];
                if asked.into_iter().flatten().any(|format| format != cache_format) {
                    warn!("--dtype and --kv-cache-dtype have no effect on a GPU, which uses f16");
                }
                AnyDecoder::Gpu(Decoder::load(Gpu::new(adapter)?, weights, settings(GPU_STEP_TOKENS))?.into())
            }
        })
    }
}

fn start_on<D: Device + 'static>(decoder: Decoder<D>, format: CacheFormat, config: Config) -> Result<Engine>
where
    Decoder<D>: Send,
{
    let capacity = decoder.capacity();
    let (tokens, longest) = (capacity.blocks / capacity.windows.len() * capacity.block_size, capacity.max_tokens());
    let beyond = if capacity.windows.iter().any(Option::is_some) { ", and more where windows slide" } else { "" };
    info!("KV cache: {tokens} tokens in {} of {format}{beyond}", show_bytes(decoder.cache_bytes()));
    if longest < config.max_model_len {
        warn!("requests above {longest} tokens will be refused, since they do not fit into the KV cache");
    }
    Ok(Engine::start(decoder, config)?)
}

/// The cache takes its pages only as it fills, so too large a one would get the process killed hours later.
fn host_cache_bytes(options: &ModelOptions, weights: &Weights, weight_bytes: usize) -> Result<usize> {
    let available = machine::available_memory();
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
