//! Finds the cheapest instances that serve a workload. Internal to flowrig: nothing here is a stable API.
//!
//! The problem is the integer program of Mélange: each bucket of requests is cut into equal slices, each slice goes to
//! one kind of instance, and a kind needs its summed load, rounded up. It is solved by branch and bound. This crate
//! knows nothing of threads or clocks, so the same problem and effort always give the same solution.

mod assignment;
mod basis;
mod best;
mod branching;
mod descent;
pub mod melange;
mod problem;
mod program;
mod relaxation;
mod search;

pub use problem::{Kind, Problem, QUICK, Solution, THOROUGH};
