//! The device for NVIDIA's GPUs since Ampere. Internal to flowrig: nothing here is a stable API.
//!
//! Its kernels are CUDA C++ in `src/kernels`, which NVRTC compiles for a model's shapes. `docs/cuda.md` has the design.

mod attention;
pub mod backend;
mod cache;
mod convolution;
mod device;
mod disk_cache;
mod driver;
mod exchanges;
mod executable;
mod experts;
mod fusion;
mod gpu;
mod kernel;
mod layer_norm;
mod linear;
mod matrix;
mod model;
mod nano_batches;
mod norms;
mod operand;
mod peaks;
mod pooling;
mod requirements;
mod residual_streams;
mod rows;
mod sampler;
mod scan;
mod stream;

pub use disk_cache::DiskCache;
pub use driver::{Compiler, Properties};
pub use executable::CudaExecutable;
pub use gpu::Gpu;
pub use kernel::KernelText;
pub use linear::Tile;
pub use nano_batches::NanoBatches;
