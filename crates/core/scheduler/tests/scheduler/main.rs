//! The scheduler against a fake executor that checks every read of its caches.

mod executor;
mod harness;
mod order;
mod policy;
mod random_runs;
mod states;
mod target;
mod transfers;
mod windows;
