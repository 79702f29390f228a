//! Runs a scheduler's steps as a program on a device. Internal to flowrig: nothing here is a stable API.
//!
//! The [`Runner`] is what vLLM calls the model runner. It walks through the program, gives the device its operations
//! and the other ranks its exchanges, and knows nothing of what the operations compute or of which device runs them.

mod awaited;
mod drafter;
mod executor;
mod peers;
mod pooling;
mod runner;
mod sequence;
mod tower;
mod transfers;

pub use drafter::{DrafterPass, DrafterSection};
pub use executor::StepExecutor;
pub use peers::{Call, Peers};
pub use runner::{LoadError, Runner};
pub use sequence::SingleSequence;
pub use tower::{Tower, TowerSettings};
