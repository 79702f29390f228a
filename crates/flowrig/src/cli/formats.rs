//! The names of number formats in flags, including those that vLLM takes.

use clap::ValueEnum;
use flowrig_quant::{CacheFormat, FloatFormat};
use flowrig_runtime::settings::Quantization;

#[derive(Clone, Copy, ValueEnum)]
pub enum QuantizationName {
    /// Eight-bit weights and activations
    Int8,
    /// Four-bit weights and eight-bit activations
    Int4,
    /// vLLM's name for eight bits, which selects int8
    Fp8,
    /// As the model's files have it. vLLM's names for such files select this
    #[value(aliases = ["awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "fbgemm_fp8", "gguf"])]
    #[value(aliases = ["mxfp4", "modelopt", "modelopt_fp4", "modelopt_mixed"])]
    Stored,
}

impl From<QuantizationName> for Quantization {
    fn from(name: QuantizationName) -> Self {
        match name {
            QuantizationName::Int8 => Self::Int8,
            QuantizationName::Int4 => Self::Int4,
            QuantizationName::Fp8 => Self::Fp8,
            QuantizationName::Stored => Self::Stored,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum LoadFormat {
    /// From the model's safetensors or GGUF files
    #[value(aliases = ["safetensors", "gguf", "hf", "fastsafetensors", "instanttensor", "runai_streamer"])]
    Auto,
    /// Random weights, to measure speed; MODEL needs only a config.json, or may be one
    Dummy,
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
