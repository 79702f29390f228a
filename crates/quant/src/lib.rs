//! Number formats and their plain reference codecs. Internal to flowrig: nothing here is a stable API.
//!
//! This crate knows nothing of SIMD or files. The kernels are tested against it.

mod float;
pub mod int8;

pub use float::FloatFormat;

/// How the weights of a linear layer are held in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightFormat {
    Float(FloatFormat),
    /// See [`int8`].
    Int8,
}

impl WeightFormat {
    pub fn bytes_per_weight(self) -> usize {
        match self {
            Self::Float(format) => format.bytes(),
            Self::Int8 => 1,
        }
    }
}

impl std::fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Float(format) => format.fmt(f),
            Self::Int8 => f.write_str("int8"),
        }
    }
}
