//! What a model computes, read from its `config.json` or from the keys of a GGUF file. Internal to flowrig: nothing
//! here is a stable API.
//!
//! This crate knows nothing of weights. It is the only one that knows model families by name.

mod config;
mod crops;
mod drafter;
mod encoder;
mod families;
mod features;
mod gguf;
mod latent;
mod mamba;
mod mixture;
mod model;
mod names;
mod ngrams;
mod quantization;
mod qwen4;
mod read;
mod read_pooling;
mod rope;
mod rope_sections;
pub mod shard;
mod stack;
#[cfg(test)]
mod tests;
mod tower;

pub use config::{ConfigError, Fields, as_index};
pub use crops::CropSpec;
pub use drafter::{DrafterSpec, Joining, Taps};
pub use encoder::{Bidirectional, EncoderInput, HeadLayer, NormKind, PoolerSpec, PoolingMode};
pub use flowrig_quant::{Activation, Gate};
pub use gguf::GgufTensors;
pub use latent::{LatentSpec, LightningIndexer};
pub use mamba::MambaSpec;
pub use mixture::{FeedForwardSpec, MixtureSpec, Routing, SharedExpert, SigmoidScores};
pub use model::{
    AttentionSpec, Body, ConvolutionSpec, DeltaNetSpec, KvSource, LayerInputs, ModelSpec, OutputGate, Sublayer,
};
pub use names::{DeltaOrder, ExpertNames, Role, Root, STORED as STORED_NAMES, TensorNames};
pub use ngrams::{NgramHash, NgramSpec};
pub use quantization::{COMPRESSED_NVFP4, Method, NVFP4_GROUP, OWN_METHOD, Quantization, stored_config};
pub use qwen4::{BlockIndexer, Streams};
pub use read::MAX_LAYERS;
pub use read_pooling::Architecture;
pub use rope::{Rope, RopeScaling};
pub use rope_sections::RopeSections;
pub use shard::{ExpertCounts, Layout, Shard, Share};
pub use tower::{
    AxialRope, Bound, Merger, MergerNorm, Merging, Module, PatchLayout, Patches, PositionTable, STORED_TOWER,
    TowerSpec, Windows,
};
