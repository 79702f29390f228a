//! Runs the tiny checkpoints of `fixtures/` on every device at hand, without the server around them.

mod calibration;
mod conformance;
mod cpu_edges;
mod crops;
mod cuda;
mod drafters;
mod drafting;
mod fixtures;
mod generated;
mod gpu_steps;
mod hardware;
mod int4;
mod nano_batches;
mod nvrtc;
mod pictures;
mod pooling;
mod published_encoders;
mod published_heads;
mod run;
mod same_bits;
mod shards;
mod speculative_run;
mod transformers;
