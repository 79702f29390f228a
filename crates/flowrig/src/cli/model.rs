//! The flags that say which model runs, and how.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::builder::Resettable;
use clap::{Args, Command, FromArgMatches, Id};
use flowrig_runtime::ModelSettings;
use flowrig_runtime::backends::DeviceChoice;
use flowrig_runtime::settings::{BLOCK_MULTIPLE, Quantization, Speculation};
use serde_json::{Map, Value};
use tracing::info;

use super::formats::{CachePrecision, LoadFormat, Precision, QuantizationName};
use super::generation::GenerationOptions;
use super::line::{self, WITHOUT_EFFECT};
use super::media::MediaOptions;
use super::pooling::PoolingOptions;
use super::ranks::RankOptions;
use super::sources::SourceOptions;
use super::speculation::parse_speculation;
use super::text::TextOptions;
use super::values::{count_up_to, parse_gibibytes, parse_milliseconds, parse_object, parse_size};

/// clap would treat a field of type `Option` as an optional flag, but here `None` is the value `auto`.
type Length = std::option::Option<usize>;

fn parse_length(text: &str) -> Result<Length, String> {
    (!["auto", "-1"].contains(&text)).then(|| count_up_to(1 << 30)(text)).transpose()
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct ModelOptions {
    /// A Hugging Face hub id, a folder with safetensors files, a .gguf file, or OWNER/NAME:QUANT for one on the hub
    #[arg(value_name = "MODEL", required_unless_present = "model")]
    positional_model: Option<String>,
    /// The same as MODEL
    #[arg(long, conflicts_with = "positional_model")]
    model: Option<String>,
    /// A YAML file that maps the names of flags to their values; the command line overrides it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The hub's branch, tag or commit [default: main]
    #[arg(long)]
    pub revision: Option<String>,
    /// The names that requests may use; replies use the first [default: MODEL]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    served_model_name: Vec<String>,
    /// Where the weights come from
    #[arg(long, value_name = "FORMAT", default_value = "auto")]
    load_format: LoadFormat,
    /// Fields that replace those of config.json, such as {"rope_scaling": {"rope_type": "yarn", "factor": 4}}
    #[arg(long, value_name = "JSON", value_parser = parse_object)]
    hf_overrides: Option<Map<String, Value>>,
    /// Quantize the weights at load [default: keep their precision]
    #[arg(long, short)]
    pub quantization: Option<QuantizationName>,
    /// The precision of weights that are not quantized
    #[arg(long, default_value = "auto")]
    pub dtype: Precision,
    /// The precision of the KV cache
    #[arg(long, default_value = "auto")]
    pub kv_cache_dtype: CachePrecision,
    #[arg(long, default_value = "auto")]
    #[arg(help = format!("Where the model runs: {} for one that `flowrig devices` lists", DeviceChoice::syntax()))]
    pub device: DeviceChoice,
    /// The share of a discrete GPU's free memory that the model and its cache take [default: 0.9]
    #[arg(long, value_name = "SHARE")]
    gpu_memory_utilization: Option<f64>,
    /// CPU threads [default: the physical cores within the CPU quota]
    #[arg(long, value_name = "N", value_parser = count_up_to(1024))]
    pub threads: Option<usize>,
    /// The most tokens in a prompt and its output together; auto is the model's own limit
    #[arg(long, value_name = "TOKENS", default_value = "auto", allow_negative_numbers = true)]
    #[arg(value_parser = parse_length)]
    pub max_model_len: Length,
    /// The most requests that run at once; the rest wait [default: 256, or 1024 on a large GPU]
    #[arg(long, value_name = "N", value_parser = count_up_to(1 << 20))]
    pub max_num_seqs: Option<usize>,
    /// The most tokens in one step; fewer keep streams smoother while prompts arrive [default: 512, or 2048 to 4096 on
    /// a GPU]
    #[arg(long, value_name = "TOKENS", value_parser = count_up_to(1 << 20))]
    pub max_num_batched_tokens: Option<usize>,
    /// The longest gap between a stream's tokens; prompts, and requests with a `priority` above 0, get the time that is
    /// left
    #[arg(long, value_name = "MS", value_parser = parse_milliseconds)]
    target_tpot_ms: Option<Duration>,
    /// Guess tokens ahead, with the same output: {"method": "mtp"}, {"method": "eagle3", "model": HEAD}, {"method":
    /// "ngram"} or {"model": DRAFT}, and "num_speculative_tokens"
    #[arg(long, value_name = "JSON", alias = "sc", value_parser = parse_speculation)]
    pub speculative_config: Option<Speculation>,
    /// The size of the KV cache, such as 500M or 4GiB [default: half the memory that the weights leave]
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    kv_cache_memory_bytes: Option<usize>,
    #[arg(long, hide = true, env = "VLLM_CPU_KVCACHE_SPACE", value_name = "VLLM_CPU_KVCACHE_SPACE")]
    #[arg(value_parser = parse_gibibytes)]
    cpu_kvcache_space: Option<usize>,
    /// Tokens in a block of the KV cache; rounded up to a multiple of 16
    #[arg(long, value_name = "TOKENS", default_value_t = BLOCK_MULTIPLE, value_parser = count_up_to(4096))]
    block_size: usize,
    /// Reuse the KV of prompts that begin alike [default]
    #[arg(long, overrides_with = "no_enable_prefix_caching")]
    enable_prefix_caching: bool,
    /// Compute every prompt in full
    #[arg(long, overrides_with = "enable_prefix_caching")]
    pub no_enable_prefix_caching: bool,
    /// Makes requests without a seed repeatable from one start to the next
    #[arg(long, allow_negative_numbers = true)]
    seed: Option<i64>,
    #[command(flatten)]
    sources: SourceOptions,
    #[command(flatten)]
    pub text: TextOptions,
    #[command(flatten)]
    pub generation: GenerationOptions,
    #[command(flatten)]
    pub pooling: PoolingOptions,
    #[command(flatten)]
    media: MediaOptions,
    #[command(flatten)]
    pub ranks: RankOptions,
    #[arg(long = WITHOUT_EFFECT, hide = true)]
    without_effect: Vec<String>,
}

impl ModelOptions {
    /// Parses flags that come without a command or a model, as those of the library's loader do.
    pub fn from_flags(flags: Vec<OsString>) -> Result<Self> {
        let mut command = Self::augment_args(Command::new("flowrig").no_binary_name(true).args_override_self(true))
            .mut_arg("positional_model", |model| model.required_unless_present(Resettable::<Id>::Reset));
        command.build();
        let words = line::rewrite(&command, flags).map_err(anyhow::Error::msg)?;
        let options = command.try_get_matches_from(words).and_then(|matches| Self::from_arg_matches(&matches));
        options.map_err(|error| anyhow!(line::cause(&error)))
    }

    /// Returns the model's name. clap lets it be missing only if the requests go to a server.
    pub fn name(&self) -> Option<&str> {
        self.positional_model.as_deref().or(self.model.as_deref())
    }

    pub fn seed(&self) -> Option<u64> {
        self.seed.map(i64::cast_unsigned)
    }

    /// Logs the flags that the settings have no place for.
    pub fn check(&self) -> Result<()> {
        self.without_effect.iter().for_each(|name| info!("--{name} has no effect"));
        if let CachePrecision::Fp8 = self.kv_cache_dtype {
            info!("--kv-cache-dtype fp8 selects the eight-bit cache, which is int8");
        }
        Ok(())
    }

    pub fn settings(&self) -> ModelSettings {
        ModelSettings {
            model: self.name().unwrap_or_default().into(),
            revision: self.revision.clone(),
            tokenizer: self.sources.tokenizer.clone(),
            tokenizer_revision: self.sources.tokenizer_revision.clone(),
            hub: self.sources.hub(),
            served_names: self.served_model_name.clone(),
            has_dummy_weights: self.load_format == LoadFormat::Dummy,
            config_overrides: self.hf_overrides.clone().unwrap_or_default(),
            quantization: self.quantization.map(Quantization::from),
            dtype: self.dtype.format(),
            kv_cache_dtype: self.kv_cache_dtype.format(),
            device: self.device,
            gpu_memory_utilization: self.gpu_memory_utilization,
            threads: self.threads,
            max_model_len: self.max_model_len,
            max_num_seqs: self.max_num_seqs,
            max_num_batched_tokens: self.max_num_batched_tokens,
            target_tpot: self.target_tpot_ms,
            speculation: self.speculative_config.clone(),
            kv_cache_memory_bytes: self.kv_cache_memory_bytes,
            // vLLM reads zero as its default.
            cpu_kv_cache_bytes: self.cpu_kvcache_space.filter(|&bytes| bytes > 0),
            block_size: self.block_size,
            prefix_caching: !self.no_enable_prefix_caching,
            seed: self.seed(),
            chat: self.text.settings(),
            generation: self.generation.settings(),
            pooling: self.pooling.settings(),
            media: self.media.settings(),
            ranks: self.ranks.settings(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_have_the_defaults_of_the_settings() {
        // The environment may set the size of the cache.
        let parsed = ModelSettings { cpu_kv_cache_bytes: None, ..ModelOptions::from_flags(vec![]).unwrap().settings() };
        assert_eq!(format!("{parsed:?}"), format!("{:?}", ModelSettings::new("")));
    }
}
