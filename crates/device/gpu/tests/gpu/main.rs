//! Checks each operation on the GPU against the interpreter, with and without each optional feature.
//!
//! These tests choose sizes around the kernels' edges, and formats that no small checkpoint has. The interpreter's own
//! tests run whole models on the GPU.

mod attention;
mod attention_forms;
mod common_checks;
mod encoders;
mod experts;
mod linear;
mod loading;

use std::io;

use flowrig_gpu::{Adapter, Features, GpuExecutable, Unit};
use flowrig_interpreter::handmade::{Kind, Model};

fn load(model: &Model, adapter: &Adapter) -> io::Result<GpuExecutable> {
    GpuExecutable::load(adapter, model.program.clone().into(), model.parameters(), &model.settings)
}

/// The error of a product comes from rounding its activations, to f16 or to int8.
fn product_tolerance(kind: Kind, features: Features) -> f32 {
    if features.unit(kind != Kind::F16) == Unit::Integers { 3e-2 } else { 3e-3 }
}

/// Returns one adapter for each value of `key`, for kernels that depend on only some of the features.
fn adapters_by<K: PartialEq>(key: impl Fn(Features) -> K) -> Vec<Adapter> {
    let mut distinct = Vec::<Adapter>::new();
    for adapter in Adapter::for_tests() {
        if distinct.iter().all(|other| key(other.features) != key(adapter.features)) {
            distinct.push(adapter);
        }
    }
    distinct
}
