//! The flags that say which model runs, and how.

use std::ffi::OsString;
use std::time::Duration;

use clap::{Args, Command, FromArgMatches, ValueEnum};
use flowrig_cpu::machine::ISA_VARIABLE;
use flowrig_quant::{CacheFormat, FloatFormat, WeightFormat};

use super::ignored::IgnoredOptions;
use super::{RankOptions, Speculation, TextOptions};
use crate::sizes::{count_up_to, parse_gibibytes, parse_milliseconds, parse_size};

/// Attention reads the cache in slabs of this many tokens.
const BLOCK_MULTIPLE: usize = 16;

/// Written so that clap takes it as one value.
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
    /// The hub's branch, tag or commit [default: main]
    #[arg(long)]
    pub revision: Option<String>,
    /// The names that requests may use; replies use the first [default: MODEL]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    pub served_model_name: Vec<String>,
    /// Quantize the weights at load [default: keep their precision]
    #[arg(long, short)]
    pub quantization: Option<Quantization>,
    /// The precision of weights that are not quantized
    #[arg(long, default_value = "auto")]
    pub dtype: Precision,
    /// The precision of the KV cache
    #[arg(long, default_value = "auto")]
    pub kv_cache_dtype: CachePrecision,
    /// Where the model runs: auto, cpu, gpu, or gpu:N for one that `flowrig devices` lists
    #[arg(long, default_value = "auto", value_parser = DeviceKind::parse)]
    pub device: DeviceKind,
    /// The share of a discrete GPU's free memory that the model and its cache take [default: 0.9]
    #[arg(long, value_name = "SHARE")]
    pub gpu_memory_utilization: Option<f64>,
    /// CPU threads [default: the physical cores within the CPU quota]
    #[arg(long, value_name = "N", value_parser = count_up_to(1024))]
    pub threads: Option<usize>,
    /// The most tokens in a prompt and its output together; auto is the model's own limit
    #[arg(long, value_name = "TOKENS", default_value = "auto", allow_negative_numbers = true)]
    #[arg(value_parser = parse_length)]
    pub max_model_len: Length,
    /// The most requests that run at once; the rest wait
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = count_up_to(1 << 20))]
    pub max_num_seqs: usize,
    /// The most tokens in one step; fewer keep streams smoother while prompts arrive [default: 512, or 2048 on a GPU]
    #[arg(long, value_name = "TOKENS", value_parser = count_up_to(1 << 20))]
    pub max_num_batched_tokens: Option<usize>,
    /// The longest gap between a stream's tokens; prompts, and requests with a `priority` above 0, get the time that is left
    #[arg(long, value_name = "MS", value_parser = parse_milliseconds)]
    pub target_tpot_ms: Option<Duration>,
    /// Guess tokens ahead, with the same output: {"method": "ngram"} or {"model": DRAFT}, and "num_speculative_tokens"
    #[arg(long, value_name = "JSON", alias = "sc", value_parser = Speculation::parse)]
    pub speculative_config: Option<Speculation>,
    /// The size of the KV cache, such as 500M or 4GiB [default: half the memory that the weights leave]
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    kv_cache_memory_bytes: Option<usize>,
    #[arg(long, hide = true, env = "VLLM_CPU_KVCACHE_SPACE", value_name = "VLLM_CPU_KVCACHE_SPACE")]
    #[arg(value_parser = parse_gibibytes)]
    cpu_kvcache_space: Option<usize>,
    /// Tokens in a block of the KV cache; rounded up to a multiple of 16
    #[arg(long, value_name = "TOKENS", default_value_t = 16, value_parser = count_up_to(4096))]
    pub block_size: usize,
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
    pub text: TextOptions,
    #[command(flatten)]
    pub generation: super::GenerationOptions,
    #[command(flatten)]
    pub ranks: RankOptions,
    #[command(flatten)]
    pub ignored: IgnoredOptions,
}

impl ModelOptions {
    pub fn from_flags(flags: Vec<OsString>) -> Result<Self, String> {
        let command = Self::augment_args(Command::new("flowrig").no_binary_name(true).args_override_self(true));
        let matches = command.try_get_matches_from(flags.into_iter().map(super::as_clap_spells_it));
        matches.and_then(|matches| Self::from_arg_matches(&matches)).map_err(|error| {
            error.to_string().split("\n\n").next().unwrap_or_default().trim_start_matches("error: ").into()
        })
    }

    /// `None` only where the requests go to a server.
    pub fn given_name(&self) -> Option<&str> {
        self.positional_model.as_deref().or(self.model.as_deref())
    }

    pub fn name(&self) -> &str {
        self.given_name().expect("clap requires it wherever a model is loaded")
    }

    pub fn seed(&self) -> Option<u64> {
        self.seed.map(i64::cast_unsigned)
    }

    pub fn block_tokens(&self) -> usize {
        self.block_size.next_multiple_of(BLOCK_MULTIPLE)
    }

    pub fn cache_bytes(&self) -> Option<usize> {
        // vLLM reads zero as its default.
        let on_cpu = self.cpu_kvcache_space.filter(|&bytes| bytes > 0 && !matches!(self.device, DeviceKind::Gpu(_)));
        self.kv_cache_memory_bytes.or(on_cpu)
    }

    /// Checked only where it has an effect.
    pub fn gpu_memory_share(&self) -> anyhow::Result<Option<f64>> {
        let share = self.gpu_memory_utilization;
        anyhow::ensure!(
            share.is_none_or(|share| (0.01..=1.0).contains(&share)),
            "--gpu-memory-utilization must be from 0.01 to 1"
        );
        Ok(share)
    }

    /// A setting that a GPU would not honour, if there is one.
    pub fn setting_for_cpu(&self) -> Option<&'static str> {
        let is_sixteen_bits = |format| matches!(format, CacheFormat::Float(FloatFormat::F16 | FloatFormat::Bf16));
        let settings = [
            ("--threads", self.threads.is_some()),
            ("--dtype", matches!(self.dtype, Precision::Float32)),
            ("--kv-cache-dtype", !self.kv_cache_dtype.format().is_none_or(is_sixteen_bits)),
            ("VLLM_CPU_KVCACHE_SPACE", self.cpu_kvcache_space.is_some_and(|bytes| bytes > 0)),
            (ISA_VARIABLE, std::env::var_os(ISA_VARIABLE).is_some_and(|name| !name.is_empty())),
        ];
        settings.into_iter().find_map(|(name, is_set)| is_set.then_some(name))
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Quantization {
    /// Eight-bit weights and activations
    Int8,
    /// Four-bit weights and eight-bit activations
    Int4,
    /// vLLM's name for eight bits, which selects int8
    Fp8,
    /// As the model's files have it. vLLM's names for such files select this
    #[value(aliases = ["awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "fbgemm_fp8", "gguf", "mxfp4"])]
    Stored,
}

impl Quantization {
    /// Of the weights that the model has in floats.
    pub fn format(self) -> Option<WeightFormat> {
        match self {
            Self::Int8 | Self::Fp8 => Some(WeightFormat::Int8),
            Self::Int4 => Some(WeightFormat::Int4),
            Self::Stored => None,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Precision {
    Auto,
    Bfloat16,
    #[value(alias = "half")]
    Float16,
    #[value(alias = "float")]
    Float32,
}

impl Precision {
    pub fn format(self) -> Option<FloatFormat> {
        match self {
            Self::Auto => None,
            Self::Bfloat16 => Some(FloatFormat::Bf16),
            Self::Float16 => Some(FloatFormat::F16),
            Self::Float32 => Some(FloatFormat::F32),
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum CachePrecision {
    Auto,
    Bfloat16,
    #[value(alias = "half")]
    Float16,
    #[value(alias = "float")]
    Float32,
    Int8,
    Int4,
    /// vLLM's name for eight bits, which selects int8
    #[value(aliases = ["fp8_e4m3", "fp8_e5m2"])]
    Fp8,
}

impl CachePrecision {
    pub fn format(self) -> Option<CacheFormat> {
        match self {
            Self::Auto => None,
            Self::Bfloat16 => Some(FloatFormat::Bf16.into()),
            Self::Float16 => Some(FloatFormat::F16.into()),
            Self::Float32 => Some(FloatFormat::F32.into()),
            Self::Int8 | Self::Fp8 => Some(CacheFormat::Int8),
            Self::Int4 => Some(CacheFormat::Int4),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DeviceKind {
    Auto,
    Cpu,
    /// With its place in the list of adapters, unless it is the best.
    Gpu(Option<usize>),
}

impl DeviceKind {
    fn parse(text: &str) -> Result<Self, String> {
        let kind = match text.split_once(':').map_or((text, None), |(name, index)| (name, Some(index))) {
            ("auto", None) => Some(Self::Auto),
            ("cpu", None) => Some(Self::Cpu),
            // vLLM's name.
            ("gpu" | "cuda", index) => index.map(str::parse).transpose().ok().map(Self::Gpu),
            _ => None,
        };
        kind.ok_or_else(|| "expected auto, cpu, gpu, or gpu:N with a number that `flowrig devices` lists".into())
    }
}
