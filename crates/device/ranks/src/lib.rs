//! One model on the ranks of an MPI job. Internal to flowrig: nothing here is a stable API.
//!
//! This crate knows nothing of HTTP or text. Every rank runs the same decoder on its shard. Rank 0's is the engine's
//! executor, and tells the others what it is about to do.

mod group;
mod launcher;
mod mediated;
mod message;
mod mpi;
mod shuffle;
mod stage;
mod sums;
mod team;
mod watch;

pub use group::{Group, Terms};
pub use launcher::launched_ranks;
pub use mediated::Mediated;
pub use message::{Count, Load};
pub use mpi::World;
pub use shuffle::{Mix, Shuffle};
pub use stage::Stage;
pub use team::Team;
