//! The engines and the precisions that a setup can choose from, under the names that flags and catalogs give them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::shape::{Format, Shape};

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
