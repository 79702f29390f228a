//! Predicts how a deployment would serve some traffic, and finds the cheapest that meets a target. Internal to flowrig:
//! nothing here is a stable API.
//!
//! A [`Shape`] holds a model's counts, and a [`Setup`] says how it is run; together they make a [`Replica`] with a cost
//! model. A [`Simulation`] sends a [`Workload`] to a [`Deployment`] of replicas, and [`plan`] searches over
//! deployments. This crate knows nothing of kernels, files or real clocks, so the same question always gets the same
//! answer.

mod batch;
mod catalog;
mod choices;
mod confidence;
mod constants;
mod cost;
mod deployment;
pub mod fit;
mod fitted;
pub mod packing;
pub mod plan;
mod prediction;
pub mod present;
mod replica;
mod setup;
mod shape;
mod simulator;
mod statistics;
mod workload;

pub use catalog::{
    Calibration, Catalog, CatalogError, Device, Generation, Machine, with_calibration, with_machine, with_price,
};
pub use choices::{Engine, Precision};
pub use confidence::Confidence;
pub use constants::{Constant, Constants};
pub use deployment::{Deployment, Group, Pool};
pub use prediction::Prediction;
pub use replica::{Replica, Unfit};
pub use setup::Setup;
pub use shape::{Experts, Latent, Shape, ShapeError, Sizes};
pub use simulator::{Miss, Run, Simulation, Target, Timing, Usage};
pub use workload::{Synthetic, TrafficSummary, Workload};
