//! From a model's name to a running engine, sized for this machine.

use anyhow::{Result, bail};
use flowrig_checkpoint::{Folder, files};
use flowrig_cpu::{Cpu, machine};
use flowrig_engine::Engine;
use flowrig_model::{CacheSettings, Decoder, Settings, Weights};
use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_scheduler::{Config, Executor};
use flowrig_server::ServedModel;
use flowrig_spec::ModelSpec;
use tracing::{info, warn};

use crate::cli::{ModelOptions, Quantization};
use crate::sizes::show_bytes;
use crate::text::TextFiles;

const BLOCK_SIZE: usize = 16;

pub fn load(options: &ModelOptions) -> Result<ServedModel> {
    let (isa, threads) = (machine::isa()?, options.threads.unwrap_or_else(machine::threads));
    let folder = Folder::locate(options.name())?;
    let config = folder.json(files::CONFIG)?;
    let spec = match ModelSpec::from_config(&config) {
        Ok(spec) => spec,
        Err(error) => bail!("{}: {error}", folder.path(files::CONFIG).display()),
    };
    let max_model_len = options.max_model_len.unwrap_or(spec.max_positions);
    if max_model_len > spec.max_positions {
        bail!(
            "--max-model-len is {max_model_len}, but `max_position_embeddings` is {}; use at most that",
            spec.max_positions
        );
    }
    let TextFiles { tokenizer, template, defaults } = TextFiles::read(&folder, &config)?;

    let tensors = folder.tensors()?;
    let weights = Weights::find(&spec, &tensors)?;
    if let [first, ..] = weights.unused() {
        warn!("{} has no use for {} tensors, such as {first:?}", files::CONFIG, weights.unused().len());
    }
    let weight_format = options.quantization.map(|Quantization::Int8| WeightFormat::Int8);
    let weight_bytes = weights.bytes(weight_format);
    let cache = CacheSettings {
        // Sixteen bits lose nothing that eight-bit activations have kept.
        format: if weight_format.is_some() { FloatFormat::Bf16 } else { weights.format() },
        block_size: BLOCK_SIZE,
        max_bytes: cache_bytes(options, weight_bytes, machine::available_memory())?,
        max_blocks: match options.kv_cache_memory_bytes {
            Some(_) => usize::MAX,
            None => options.max_num_seqs * (max_model_len.div_ceil(BLOCK_SIZE) + 1),
        },
    };
    let max_step_tokens = options.max_num_batched_tokens;
    let settings = Settings { weight_format, cache, max_step_tokens, tokenizer_len: tokenizer.id_count() };
    let decoder = Decoder::load(Cpu::new(isa, threads)?, &weights, settings)?;

    let served_format = weight_format.unwrap_or(WeightFormat::Float(weights.format()));
    let cache_tokens = decoder.capacity().blocks * BLOCK_SIZE;
    info!(
        "model: {:?}, {} of {served_format} weights, context of {max_model_len} tokens",
        options.name(),
        show_bytes(weight_bytes)
    );
    info!("kernels: {}, threads: {threads}", isa.name());
    info!("KV cache: {cache_tokens} tokens in {} of {}", show_bytes(decoder.cache_bytes()), cache.format);
    if cache_tokens < max_model_len {
        warn!("requests above {cache_tokens} tokens will be refused; raise --kv-cache-memory-bytes to serve them");
    }
    let engine = Engine::start(decoder, Config { max_model_len, max_running: options.max_num_seqs })?;
    Ok(ServedModel { name: options.name().into(), tokenizer, template, defaults, engine })
}

/// The cache takes its pages only as it fills, so too large a one would get the process killed hours later.
fn cache_bytes(options: &ModelOptions, weight_bytes: usize, available: usize) -> Result<usize> {
    let Some(left) = available.checked_sub(weight_bytes) else {
        let remedy =
            if options.quantization.is_none() { "--quantization int8 or a smaller model" } else { "a smaller model" };
        bail!(
            "the weights need {}, but only {} of memory is available; use {remedy}",
            show_bytes(weight_bytes),
            show_bytes(available)
        );
    };
    match options.kv_cache_memory_bytes {
        Some(bytes) if bytes > left => {
            bail!(
                "--kv-cache-memory-bytes is {}, but the weights leave only {}; lower it",
                show_bytes(bytes),
                show_bytes(left)
            )
        }
        bytes => Ok(bytes.unwrap_or(left / 2)),
    }
}
