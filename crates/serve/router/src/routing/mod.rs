//! The policies that choose a worker for each request.
//!
//! They know nothing of HTTP, threads or clocks. So the same calls always give the same choices, and the planner's
//! simulator can run them.

mod balancer;
mod load;
mod prefixes;
mod prompt;
mod sizes;

pub use balancer::{Balancer, Policy, Ticket, WorkerId};
pub use prompt::{Prompt, PromptHasher};
pub use sizes::{SizeRoute, SizeRouter, is_pool_name};
