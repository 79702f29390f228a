//! The scheduler, the decoder and the kernels together, on tiny checkpoints.

mod calibration;
mod gpu_steps;
mod run;
mod same_bits;
mod shards;
mod truth;
