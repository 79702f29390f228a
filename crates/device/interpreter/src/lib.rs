//! A plain interpreter of programs, which every device is tested against. It is no stable API.
//!
//! The [`Interpreter`] is a device whose scalar code reads like the definition of each operation. It holds weights,
//! keys and values as their formats round them, and it sums in `f64`. It rounds no activation, except beside a device
//! that rounds them to FP8, which is too coarse for a tolerance to cover. It uses no kernel, so it shares no fault with
//! any device.
//!
//! [`conformance`] compares a device with the interpreter, one operation at a time. [`agreement`] compares the logprobs
//! of a whole model with those of Transformers.

pub mod agreement;
mod attention;
mod caches;
pub mod conformance;
mod encoder;
mod executable;
mod formats;
pub mod fp8;
pub mod handmade;
mod intercept;
mod matrix;
mod operations;
mod parameters;
mod recurrent;
mod rows;
mod selection;
mod streams;

pub use executable::{Fp8Interpreter, Interpreter};
pub use formats::Formats;
pub use intercept::{Call, Intercepted};
pub use parameters::{Linear, Norm, Parameters};

/// Says where a check has found a difference, or why it could not run.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;
