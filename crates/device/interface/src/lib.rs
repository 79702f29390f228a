//! The interface that every device implements. Internal to flowrig: nothing here is a stable API.
//!
//! A [`Device`] compiles a program and its weights into an [`Executable`], which runs operations on batches of rows,
//! samples tokens and copies cache contents. Devices know nothing of the scheduler or of model families.

mod answer_slots;
pub mod backend;
mod batch;
mod crop_rows;
mod disk_rows;
mod executable;
mod expert_counter;
mod host_inputs;
mod link;
pub mod meter;
pub mod microbatch;
pub mod parameters;
mod phase;
mod rotations;
pub mod sampling;
mod selected_spans;
mod settings;
mod single_span;
mod state_writes;

pub use answer_slots::{AnswerSlots, FIRST_ANSWER};
pub use batch::Batch;
pub use crop_rows::write_crops;
pub use executable::{Answer, BatchId, Device, Executable, Limits, Submission};
pub use expert_counter::ExpertCounter;
pub use host_inputs::HostInputs;
pub use link::{Hosts, Link};
pub use phase::{phase_of, phase_of_role};
pub use rotations::Rotations;
pub use selected_spans::selected_spans;
pub use settings::{CacheBudget, CacheSettings, CacheSize, Settings};
pub use single_span::single_span;
pub use state_writes::{check_states, state_writes};
