//! The number formats of weights and of the KV cache, with a plain scalar encoder or decoder for each.
//!
//! The kernels are tested against this crate, which knows nothing of SIMD or files. It is no stable API.

mod activation;
pub mod cache;
mod float;
pub mod ggml;
pub mod groups;
pub mod int4;
pub mod int8;
pub mod mxfp4;
pub mod packed;
pub mod stored;

pub use activation::{Activation, Gate};
pub use cache::CacheFormat;
pub use float::{FloatFormat, power_for};

/// How the weights of a linear layer are held in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightFormat {
    Float(FloatFormat),
    Int8,
    /// Floats that are rounded by [`int4`] as they are read, and then held in the layouts of [`groups`].
    Int4,
    /// Used only for weights that the checkpoint already stores as [`mxfp4`]. They are multiplied with floats.
    Mxfp4,
    /// Weights that the checkpoint has quantized, held in the layouts of [`groups`]. The string names its format.
    Groups(&'static str),
}

impl WeightFormat {
    /// Returns the memory that this many weights take, or `None` if that depends on the layer's [`groups::Scheme`].
    /// For int4, this leaves out the further bits of any wide groups.
    pub fn bytes(self, weights: usize) -> Option<usize> {
        Some(match self {
            Self::Float(format) => weights * format.bytes(),
            Self::Int8 => weights,
            Self::Mxfp4 => weights.div_ceil(mxfp4::BLOCK_LEN) * mxfp4::BLOCK_BYTES,
            Self::Int4 => weights.div_ceil(groups::BLOCK) * int4::LAYOUT.group_bytes(),
            Self::Groups(_) => return None,
        })
    }
}

impl std::fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Float(format) => format.fmt(f),
            Self::Int8 => f.write_str("int8"),
            Self::Int4 => f.write_str("int4"),
            Self::Mxfp4 => f.write_str("mxfp4"),
            Self::Groups(name) => f.write_str(name),
        }
    }
}
