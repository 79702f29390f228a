//! The boundary between a scheduler and whatever computes: steps go in, and outcomes come out. Internal to flowrig:
//! nothing here is a stable API.
//!
//! This crate knows nothing of scheduling policy or of tensors, so both sides can depend on it.

mod drafts;
mod executor;
mod mask;
mod picture;
mod preceding;
mod sampling;
mod step;
mod work;

pub use drafts::{Draft, DraftRound, DraftRow};
pub use executor::{Capacity, Executor, ExecutorError};
pub use mask::Mask;
pub use picture::{Crop, CropHash, EncodedCrop, Encoding, Grid, ImageEncoder, PlacedCrop};
pub use preceding::Preceding;
pub use sampling::{Logprobs, Sampling, Token};
pub use step::{
    AWAITED, BlockId, BlockTable, CacheEntry, Draw, Export, History, Import, Masks, NotFinite, Outcome, Pick, Query,
    RequestId, Span, StateId, StateView, StateWrite, Step, Want,
};
pub use work::Work;
