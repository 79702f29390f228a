//! Finds the cheapest instances that serve a workload. This module knows nothing of models or latencies.
//!
//! The problem is the integer program of Mélange: each bucket of requests is cut into equal slices, each slice goes to
//! one kind of instance, and a kind needs its summed load, rounded up. It has a branch and bound of its own, since
//! `microlp` leaves some such problems far from their optimum. Effort is counted and not timed, so the same problem
//! gives the same solution on every machine.

mod assignment;
mod basis;
mod best;
mod branching;
mod descent;
mod linear_program;
pub mod melange;
mod problem;
mod relaxation;
mod search;

pub use problem::{Kind, Problem, QUICK, Solution, THOROUGH};
