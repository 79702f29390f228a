//! Checks that a device computes what the interpreter does, one operation at a time.
//!
//! After each operation the device's output is replaced with the interpreter's, so both start every operation from the
//! same inputs. Errors therefore cannot add up or hide each other, both route a row to the same experts, and a failure
//! names the operation at fault. Only the caches are each side's own, since their layout is a device's choice.

mod bits;
mod findings;
mod pair;
mod steps;
mod tolerance;

use flowrig_device::{Device, Settings};
use flowrig_quant::FloatFormat;
use flowrig_weights::Weights;
use pair::Pair;
pub use steps::Plan;

use crate::{Failure, Formats};

/// The caches are first filled with this byte, which makes a huge value in every float format. NaN would not do,
/// because the GPU's attention relies on the cache holding only finite values.
const STALE_BYTE: u8 = 0x7B;

/// Runs the program of `weights` on `device` and on the interpreter, through several steps of several sequences.
///
/// The program may be a shard's. Its exchanges are skipped, and the buffers that they would fill keep random values.
/// `operands` is the format that the device rounds the operands of any product to: `F32` on a CPU, and `F16` on wgpu.
/// The error has a line for each failure.
pub fn check(device: &dyn Device, operands: FloatFormat, weights: &Weights, formats: Formats) -> Result<(), Failure> {
    let plan = &Plan::SMALL;
    let settings = formats.settings(&weights.program, plan.buffer_rows(), plan.blocks_per_table());
    let failures = Pair::compile(device, weights, plan, &settings)?.compare(operands, formats);
    if failures.is_empty() { Ok(()) } else { Err(failures.join("\n").into()) }
}

/// Does what [`check`] does with the steps of `plan`, and returns all failures. For a whole model with logits, it also checks that
/// a row has the same bits in steps of other sizes, and whether or not the device may fuse operations.
pub fn check_all(
    device: &dyn Device,
    operands: FloatFormat,
    weights: &Weights,
    formats: Formats,
    plan: &Plan,
    tunes: bool,
) -> Vec<String> {
    let blocks = plan.blocks_per_table().max(bits::blocks_per_table(plan));
    let settings = Settings { tunes, ..formats.settings(&weights.program, plan.buffer_rows(), blocks) };
    let mut pair = match Pair::compile(device, weights, plan, &settings) {
        Ok(pair) => pair,
        Err(error) => return vec![format!("it does not load: {error}")],
    };
    let mut failures = pair.compare(operands, formats);
    if weights.shard.is_none()
        && weights.program.logits.is_some()
        && let Err(error) = bits::check(pair.sides[0].as_mut(), weights, plan, &mut failures)
    {
        failures.push(format!("the check of the bits has stopped: {error}"));
    }
    failures
}
