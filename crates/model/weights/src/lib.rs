//! Finds a program's parameters in a checkpoint, and cuts them for a rank. Internal to flowrig: nothing here is a
//! stable API.
//!
//! Everything is found and checked before any weight is read. Devices then read a few weight rows at a time, in the
//! form that they ask for. This crate knows nothing of devices or of family names.

mod converted;
mod describe;
mod disk_table;
mod drafter;
pub mod dummy;
mod excerpt;
mod experts;
mod find;
mod fp8;
mod grouped;
mod latent;
mod linear;
mod lookup;
mod mamba;
mod ngrams;
mod ordering;
mod parameters;
mod pooling;
mod rows;
mod scaled;
mod stacked;
mod stored;
mod tower;
mod weights;

pub use describe::{SpecError, read_fields, read_spec};
pub use disk_table::TableFiles;
pub use flowrig_checkpoint::RowScratch;
pub use fp8::{FP8_BLOCK, Fp8Row, Fp8Rows, Fp8Scaling};
pub use linear::LinearWeights;
pub use pooling::{PooledOutput, PoolingOptions, pools, read_pooling_spec, torch_class};
pub use rows::Rows;
pub use tower::TowerWeights;
pub use weights::Weights;
