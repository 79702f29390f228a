//! One model on the ranks of an MPI job. Internal to flowrig: nothing here is a stable API.
//!
//! Every rank runs the program of its own shard, and this crate carries out the exchanges in it. Rank 0's runner is the
//! engine's executor. It announces each call to the others, and is the only one that sees sampling settings and masks.
//! This crate knows nothing of HTTP or text.

mod exchanges;
mod group;
mod hosts;
mod launcher;
mod message;
mod mpi;
mod peers;
mod shuffle;
mod stage;
mod staged;
mod sums;
mod watch;

pub use group::{Group, GroupSettings};
pub use launcher::{find_mpiexec, launched_ranks};
pub use message::{ExpertCount, Load};
pub use mpi::World;
pub use shuffle::{Mix, Shuffle};
pub use stage::Stage;
