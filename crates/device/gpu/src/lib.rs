//! A GPU as a [`flowrig_device::Device`], through wgpu. Internal to flowrig: nothing here is a stable API.
//!
//! This crate knows nothing of scheduling or of model families. It records the kernels of a program's operations as
//! they come, and submits them at the end of the step. Its modules form layers, and each imports only from those before
//! it:
//!
//! 1. `features`, `visible` and `adapter` find GPUs, and say what they can do.
//! 2. `geometry`, `tiles` and `kernel` turn the templates in `shaders/` into WGSL.
//! 3. `stream` talks to the driver, and `workspace` adds the memory in which kernels pass results to each other.
//! 4. `matrix`, `pack`, `weights`, `model`, `block_layout` and `cache` hold activations, parameters and caches.
//! 5. `linear`, `attention`, `self_attention`, `index`, `project_heads`, `convolution`, `experts` and `sampler` record
//!    the kernels of each operation.
//! 6. `requirements`, `executable` and `device` load whole programs and run them, and `peaks` measures the hardware.
//! 7. `backend` offers all this to the runtime.

mod adapter;
mod attention;
mod attention_plan;
pub mod backend;
mod block_layout;
mod cache;
mod convolution;
mod device;
mod executable;
mod experts;
mod features;
mod geometry;
mod index;
mod kernel;
mod linear;
mod matrix;
mod model;
mod pack;
mod peaks;
mod project_heads;
mod requirements;
mod residual_streams;
mod rows;
mod sampler;
mod scan;
mod self_attention;
mod states;
mod stream;
mod tiles;
mod visible;
mod weights;
mod workspace;

pub use adapter::{Adapter, Kind, NoAdapter};
pub use executable::GpuExecutable;
pub use features::{Cooperative, Features, Unit};
pub use stream::Counts;
pub use tiles::Tile;
pub use weights::weight_bytes;
