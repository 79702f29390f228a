//! Whole models on the CUDA device. A real GPU runs every fixture. On the emulation, each kernel takes a run of g++, so
//! it gets a sample that has every operation and every format.

use flowrig_emulation::{counts, is_emulated, is_exhaustive};
use flowrig_interpreter::agreement::Bound;
use flowrig_interpreter::conformance::{Plan, check_all};
use flowrig_quant::{CacheFormat, WeightFormat};
use rand::prelude::*;

use crate::fixtures::{LLAMAS, Model, families, quantized_checkpoints};
use crate::generated::uneven_model;
use crate::hardware::Hardware;
use crate::run::Arithmetic;
use crate::{conformance, gpu_steps, same_bits, transformers};

const INT8: Option<WeightFormat> = Some(WeightFormat::Int8);
const INT4: Option<WeightFormat> = Some(WeightFormat::Int4);

/// This model has a window, sinks, biases and experts.
pub const MIXTURE: &str = "families/transformers-5/gpt_oss";
/// This one has convolutions, and norms of its heads.
pub const HYBRID: &str = "families/transformers-5/lfm2";
/// This one has norms after its bodies, and caps its scores and logits.
const CAPPED: &str = "families/transformers-5/gemma2";
/// This one has a Gated DeltaNet, gated attention and a shared expert.
pub const DELTA: &str = "families/transformers-5/qwen3_5_moe";
/// This one has latent attention and an indexer.
pub const SPARSE: &str = "families/transformers-5/deepseek_v32";

/// Returns the fixtures to run, each with a GPU. The GPUs take turns, starting with the Hopper.
pub fn cases(all: Vec<String>, sample: &[&str]) -> Vec<(String, Hardware)> {
    let takes_all = !is_emulated() || is_exhaustive();
    let names = if takes_all { all } else { sample.iter().map(|&name| name.into()).collect() };
    names.into_iter().zip(Hardware::cuda().into_iter().cycle()).collect()
}

/// Checks each operation against the interpreter, and that rows have the same bits in other steps and when fused.
fn failures_of(Arithmetic { model, hardware, weights: wanted, cache }: Arithmetic) -> Vec<String> {
    let weights = model.weights();
    let formats = hardware.formats(&weights, wanted, cache);
    let failures = check_all(hardware.open(1).as_ref(), hardware.operands(), &weights, formats, &Plan::SMALL, false);
    failures.iter().map(|failure| format!("{} in {formats:?} on {hardware:?}: {failure}", model.name)).collect()
}

fn conform(all: Vec<String>, sample: &[&str], weights: Option<WeightFormat>, cache: Option<CacheFormat>) {
    let failures_in = |(name, hardware): &(String, Hardware)| {
        failures_of(Arithmetic { model: &Model::open(name), hardware, weights, cache })
    };
    let failures = Vec::from_iter(cases(all, sample).iter().flat_map(failures_in));
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn families_conform_in_floats() {
    conform([LLAMAS.map(String::from).into(), families(5)].concat(), &[HYBRID, MIXTURE, DELTA, SPARSE], None, None);
}

#[test]
fn families_conform_in_int8() {
    conform(families(5), &[CAPPED], INT8, Some(CacheFormat::Int8));
}

#[test]
fn families_conform_in_int4() {
    conform(families(5), &[MIXTURE], INT4, Some(CacheFormat::Int4));
}

#[test]
fn quantized_checkpoints_conform() {
    conform(quantized_checkpoints(), &["quantized/gemma2-gptq8", "quantized/mixtral-gptq4-reordered"], None, None);
}

#[test]
fn uneven_heads_conform() {
    let (_folder, model) = &uneven_model();
    let Some(hardware) = &Hardware::cuda().pop() else { return };
    assert_eq!(failures_of(Arithmetic { model, hardware, weights: None, cache: None }), [""; 0]);
}

#[test]
fn shards_conform() {
    let Some(hardware) = Hardware::cuda().pop() else { return };
    conformance::check_shards(&hardware, &Model::open(MIXTURE), &[conformance::SPREAD], None);
}

#[test]
fn families_agree_with_transformers() {
    for (name, hardware) in cases(families(5), &[HYBRID, MIXTURE, DELTA]) {
        transformers::check(&[hardware], &[name], None, None, |_| Bound::BF16);
    }
    for (name, hardware) in cases(families(5), &[CAPPED]) {
        transformers::check(&[hardware], &[name], INT8, None, |_| Bound::INT8);
    }
}

#[test]
fn quantized_checkpoints_agree_with_transformers() {
    let all = Vec::from_iter(quantized_checkpoints().into_iter().filter(|name| !name.ends_with("fp8")));
    for (name, hardware) in cases(all, &["quantized/gemma2-gptq8"]) {
        transformers::check(&[hardware], &[name], None, None, transformers::bound_of_quantized);
    }
}

/// The sample has scales for blocks, also in experts, and scales for tensors that differ within a fused layer.
#[test]
fn fp8_checkpoints_conform_and_agree_with_transformers() {
    let all = Vec::from_iter(quantized_checkpoints().into_iter().filter(|name| name.ends_with("fp8")));
    for (name, hardware) in cases(all, &["quantized/minimax_m2-fp8", "quantized/mistral3-fp8"]) {
        let arithmetic = Arithmetic { model: &Model::open(&name), hardware: &hardware, weights: None, cache: None };
        assert_eq!(failures_of(arithmetic), [""; 0]);
        let bound = if hardware.open(1).multiplies_fp8() {
            transformers::bound_of_fp8
        } else {
            transformers::bound_of_quantized
        };
        transformers::check(&[hardware], &[name], None, None, bound);
    }
}

#[test]
fn the_bits_are_the_same_under_random_schedules() {
    for (name, hardware) in &cases(families(5), &[HYBRID]) {
        let arithmetic = Arithmetic { model: &Model::open(name), hardware, weights: None, cache: None };
        same_bits::check_schedules(arithmetic, 3..4, &mut StdRng::seed_from_u64(7));
    }
}

#[test]
fn the_bits_are_the_same_when_running_ahead_and_after_a_transfer() {
    let Some(hardware) = &Hardware::cuda().into_iter().next() else { return };
    let model = &Model::open(HYBRID);
    same_bits::check_running_ahead(model, hardware);
    same_bits::check_transfer(Arithmetic { model, hardware, weights: None, cache: None });
}

/// Only the emulation counts the calls to the driver.
#[test]
fn a_steady_step_is_one_graph_and_allocates_nothing() {
    for (hardware, name) in
        Hardware::cuda().iter().cycle().zip([HYBRID, MIXTURE, DELTA, SPARSE]).filter(|_| is_emulated())
    {
        let mut seen = Vec::new();
        gpu_steps::decoding(name, hardware).run_ahead(|_| {
            let counts = counts();
            seen.push([counts.graph_launches, counts.kernel_launches, counts.allocations]);
        });
        for (step, pair) in seen[..38].windows(2).enumerate().skip(4) {
            assert_eq!([0, 1, 2].map(|index| pair[1][index] - pair[0][index]), [1, 0, 0], "{name}, step {step}");
        }
    }
}
