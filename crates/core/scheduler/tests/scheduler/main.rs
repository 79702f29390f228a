//! The scheduler against a fake executor that checks every read of its caches.

mod crops;
mod drafts;
mod executor;
mod harness;
mod image_encoder;
mod order;
mod policy;
mod pooling;
mod random_runs;
mod states;
mod target;
mod transfers;
mod windows;
