//! Checks each operation of the CUDA device against the interpreter, on each of [`flowrig_emulation::gpus`].
//!
//! These tests choose sizes around the kernels' edges, and formats that no small checkpoint has. The interpreter's own
//! tests run whole models on the device.

mod attention;
mod attention_forms;
mod attention_speed;
mod encoders;
mod experts;
mod linear;
mod rows;
mod sampling;
mod scan;

use std::io;

use flowrig_cuda::{CudaExecutable, Gpu};
use flowrig_emulation::gpus;
use flowrig_interpreter::handmade::{Load, Model};

fn load(model: &Model, gpu: &Gpu) -> io::Result<CudaExecutable> {
    CudaExecutable::load(gpu, model.program.clone().into(), model.parameters(), &model.settings)
}

/// Runs a check of kernels that use nothing of Hopper's but its overlapping launches, for which one GPU is enough.
fn on_first_gpu(check: impl Fn(Load)) {
    if let Some(gpu) = gpus().first() {
        check(&|model| Box::new(load(model, gpu).unwrap()));
    }
}
