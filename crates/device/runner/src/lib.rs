//! The one decoder, and sampling, over a [`Device`]. Internal to flowrig: nothing here is a stable API.
//!
//! This crate knows nothing of family names or instruction sets.

mod alone;
mod cut;
mod decoder;
mod describe;
mod device;
mod executor;
mod find;
mod layer;
mod linear;
mod load;
mod pass;
mod peers;
mod rotary;
pub mod sampling;
mod scaled;
mod shard;
mod stacked;
mod stored;
mod tally;
mod walk;
mod weights;

pub use alone::Alone;
pub use decoder::Decoder;
pub use describe::{SpecError, read_spec};
pub use device::{Attention, CacheSettings, Device, FIRST_ANSWER, Mixed, Projection};
pub use linear::{LinearWeights, Rows};
pub use load::{LoadError, Settings};
pub use peers::{Mixture, Peers, Reach};
pub use tally::Tally;
pub use walk::{Readable, Walk};
pub use weights::{GatedWeights, LayerWeights, Weights};
