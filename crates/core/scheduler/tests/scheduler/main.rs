//! The scheduler against an executor that stores token ids as its keys and values.

mod harness;
mod order;
mod policy;
mod random_runs;
mod target;
mod transfers;
mod windows;
