//! The one decoder, and sampling, over a [`Device`]. Internal to flowrig: nothing here is a stable API.
//!
//! This crate knows nothing of family names or instruction sets.

mod decoder;
mod device;
mod load;
pub mod sampling;
mod weights;

pub use decoder::Decoder;
pub use device::{CacheSettings, Device, Projection};
pub use load::{LoadError, Settings};
pub use weights::{LinearWeights, Weights};
