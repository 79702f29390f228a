//! Decides what runs next. Internal to flowrig: nothing here is a stable API.
//!
//! A sequence has a count of tokens known and a count computed, and each step spends a token budget on closing those
//! gaps. Start with `scheduler` for the policy, and with `status` for the life of a sequence.
//!
//! This crate knows nothing of tensors, text, threads, clocks or I/O, so the same calls always give the same steps.

mod bans;
mod budget;
mod limits;
mod pool;
mod queue;
mod request;
mod rows;
mod scheduler;
mod sequence;
mod states;
mod status;
mod tables;
mod times;
mod transfer;

pub use bans::BannedRuns;
pub use flowrig_step::*;
pub use limits::{Limits, Refusal};
pub use request::{Claim, Event, Finish, Pooling, Request, Transfer};
pub use scheduler::{Config, DraftCounts, Load, Scheduler};
pub use sequence::SequenceView;
pub use status::Pause;
pub use times::StepTimes;
pub use transfer::TransferMeter;
