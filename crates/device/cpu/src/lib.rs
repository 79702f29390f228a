//! The CPU as a [`flowrig_device::Device`]. Internal to flowrig: nothing here is a stable API.
//!
//! This crate maps a program's operations to the kernels, and knows nothing of scheduling or of model families.

mod attention;
mod backend;
mod caches;
mod compile;
mod encoder;
mod executable;
mod fp8;
pub mod machine;
mod mixture;
mod parameters;
mod rows;
mod sampling;
mod scan;
mod streams;

pub use backend::CpuBackend;
pub use compile::Cpu;
pub use executable::{CpuExecutable, kernel_store};
pub use flowrig_kernels::{CoreShare, Isa, Peaks, Playback};
pub use fp8::Fp8Cpu;
pub use sampling::HostMath;
