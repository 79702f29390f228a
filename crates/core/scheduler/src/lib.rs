//! Decides what runs next. Internal to flowrig: nothing here is a stable API.
//!
//! This crate knows nothing of tensors, text, threads, clocks or I/O, so the same calls always give the same steps.

mod bans;
mod blocks;
mod budget;
mod limits;
mod queue;
mod request;
mod scheduler;
mod sequence;
mod tables;
mod times;

pub use bans::BannedRuns;
pub use flowrig_step::*;
pub use limits::{Limits, Refusal};
pub use request::{Claim, Event, Finish, Request, Transfer};
pub use scheduler::{Config, GuessCounts, Known, Load, Pause, Scheduler};
pub use times::StepTimes;
