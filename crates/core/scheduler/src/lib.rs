//! Decides what runs next. Internal to flowrig: nothing here is a stable API.
//!
//! This crate knows nothing of tensors, text, threads, clocks or I/O, so the same calls always give the same steps.

mod bans;
mod blocks;
mod budget;
mod limits;
mod mask;
mod queue;
mod request;
mod scheduler;
mod sequence;
mod step;
mod tables;
mod times;
mod work;

pub use bans::BannedRuns;
pub use limits::{Limits, Refusal};
pub use mask::{Mask, Masks};
pub use request::{Claim, Event, Finish, Logprobs, Request, RequestId, Sampling, Token, Transfer};
pub use scheduler::{Config, GuessCounts, Known, Load, Pause, Scheduler};
pub use step::{
    AWAITED, BlockId, BlockTable, Capacity, Draw, Executor, ExecutorError, Export, History, Import, NotFinite, Outcome,
    Pick, Query, Span, Step, Want,
};
pub use times::StepTimes;
pub use work::Work;
