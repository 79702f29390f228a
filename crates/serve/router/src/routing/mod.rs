//! Chooses a worker for each request. Internal to flowrig: nothing here is a stable API.
//!
//! This crate knows nothing of HTTP, threads or clocks, so the same calls always give the same choices.

mod balancer;
mod load;
mod prefixes;
mod prompt;
mod sizes;

pub use balancer::{Balancer, Policy, Ticket, WorkerId};
pub use prompt::{Prompt, PromptHasher};
pub use sizes::{SizeRoute, SizeRouter, is_pool_name};
