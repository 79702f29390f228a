//! Every operation equals the interpreter's, on every device and instruction set at hand.

use std::io;

use flowrig_interpreter::{Call, Formats, Intercepted, Interpreter, conformance};
use flowrig_program::{Operation, Store};
use flowrig_quant::FloatFormat::{Bf16, F16, F32};
use flowrig_quant::{CacheFormat, WeightFormat};
use flowrig_spec::Layout;
use flowrig_weights::Weights;

use crate::fixtures::{LLAMAS, Model, STORED, families, quantized_checkpoints};
use crate::generated::uneven_model;
use crate::hardware::Hardware;

/// Linear layers and attention do not meet within an operation, so each format of weights takes one of the caches'.
const CPU_FORMATS: [Formats; 5] = [
    Formats::F32,
    Formats::floats(Bf16),
    Formats::floats(F16),
    Formats { weights: Some(WeightFormat::Int8), cache: CacheFormat::Int8 },
    Formats { weights: Some(WeightFormat::Int4), cache: CacheFormat::Int4 },
];
const GPU_WEIGHTS: [Option<WeightFormat>; 3] = [None, Some(WeightFormat::Int8), Some(WeightFormat::Int4)];

pub fn check(hardware: &Hardware, name: &str, weights: &Weights, formats: Formats) {
    if let Err(failure) = conformance::check(hardware.open(1).as_ref(), hardware.operands(), weights, formats) {
        let shard = weights.shard.map_or(String::new(), |shard| format!(" ({:?}, {shard})", shard.layout));
        panic!("{name}{shard} in {formats:?} on {hardware:?}: {failure}");
    }
}

/// Checks the program of each rank, in each layout that the model has enough heads and experts for.
pub fn check_shards(hardware: &Hardware, model: &Model, layouts: &[Layout], wanted: Option<WeightFormat>) {
    for &layout in layouts.iter().filter(|layout| model.spec.has_experts() || !layout.spreads_experts) {
        for shard in (0..layout.ranks()).filter_map(|rank| model.spec.shard(layout, rank, None).ok()) {
            let weights = model.weights().cut(&shard);
            check(hardware, &model.name, &weights, hardware.formats(&weights, wanted, None));
        }
    }
}

const THIRDS: Layout = Layout { tensor: 3, ..Layout::SINGLE };
const STAGES: Layout = Layout { pipeline: 2, ..Layout::SINGLE };
pub const SPREAD: Layout = Layout { tensor: 2, pipeline: 1, spreads_experts: true };

/// The instruction sets take turns, so that each meets every format, and every family in some format.
#[test]
fn every_family_in_every_format_on_cpus() {
    let cpus = Hardware::cpus();
    for (index, model) in families(5).iter().map(String::as_str).chain([LLAMAS[0]]).map(Model::open).enumerate() {
        for (formats, cpu) in CPU_FORMATS.into_iter().zip(cpus.iter().cycle().skip(index)) {
            check(cpu, &model.name, &model.weights(), formats);
        }
    }
}

#[test]
fn quantized_checkpoints_on_cpus() {
    for model in quantized_checkpoints().iter().map(String::as_str).chain(STORED).map(Model::open) {
        let weights = model.weights();
        Hardware::cpus().iter().for_each(|cpu| check(cpu, &model.name, &weights, cpu.formats(&weights, None, None)));
    }
}

#[test]
fn shards_on_a_cpu() {
    let formats = [WeightFormat::Float(F32), WeightFormat::Int8, WeightFormat::Int4].into_iter().cycle();
    for (model, format) in families(5).iter().map(Model::open).zip(formats) {
        check_shards(&Hardware::fastest_cpu(), &model, &[THIRDS, STAGES, SPREAD], Some(format));
    }
}

#[test]
fn uneven_heads_on_cpus() {
    let (_folder, model) = uneven_model();
    for cpu in &Hardware::cpus() {
        CPU_FORMATS.into_iter().for_each(|formats| check(cpu, &model.name, &model.weights(), formats));
    }
    check_shards(&Hardware::fastest_cpu(), &model, &[Layout { tensor: 2, ..STAGES }], None);
}

/// A software GPU takes long to compile kernels, so the models take the formats and the sets of features in turn.
#[test]
fn every_family_on_gpus() {
    let cases = Hardware::gpus().into_iter().cycle().zip(GPU_WEIGHTS.into_iter().cycle());
    for (model, (gpu, wanted)) in families(5).iter().map(Model::open).zip(cases) {
        let weights = model.weights();
        check(&gpu, &model.name, &weights, gpu.formats(&weights, wanted, None));
    }
}

#[test]
fn shards_on_a_gpu() {
    let Some(gpu) = Hardware::gpus().pop() else { return };
    check_shards(&gpu, &Model::open("families/transformers-5/gpt_oss"), &[Layout { pipeline: 2, ..SPREAD }], None);
}

#[test]
fn uneven_heads_on_gpus() {
    let (_folder, model) = uneven_model();
    let weights = model.weights();
    let gpus = Hardware::gpus();
    // The first has matrix units if the GPU has any, and the last has no optional feature.
    for gpu in gpus.first().into_iter().chain(gpus.last()) {
        check(gpu, &model.name, &weights, gpu.formats(&weights, None, None));
    }
}

/// Returns what the check says of an interpreter that has this fault. The model has a window, sinks and experts.
fn failure_with(formats: Formats, fault: fn(&mut Call) -> io::Result<()>) -> String {
    let faulty = Intercepted::new(&Interpreter, move |mut call| fault(&mut call));
    let model = Model::open("families/transformers-5/gpt_oss");
    conformance::check(&faulty, F32, &model.weights(), formats).expect_err("the fault is missed").to_string()
}

#[test]
fn a_wrong_result_names_its_operation_even_in_the_coarsest_formats() {
    let coarsest = CPU_FORMATS[4];
    let narrower_window = failure_with(coarsest, |call| {
        if let Operation::Attend(attend) = &mut call.operation {
            attend.window = attend.window.map(|window| window - 1);
        }
        call.run()
    });
    assert!(narrower_window.starts_with("Attend") && narrower_window.contains("window: Some"), "{narrower_window}");

    let larger_sums = failure_with(coarsest, |call| {
        call.run()?;
        let Operation::Project(project) = call.operation else { return Ok(()) };
        call.edit(project.output, |values| values.iter_mut().for_each(|value| *value *= 1.03))
    });
    assert!(larger_sums.contains("Qkv") && larger_sums.contains("root mean square"), "{larger_sums}");

    let one_wrong_value = failure_with(coarsest, |call| {
        call.run()?;
        let Operation::Attend(attend) = call.operation else { return Ok(()) };
        let is_hit = call.rows.len() == 17;
        call.edit(attend.output, |values| values[5] += f32::from(is_hit))
    });
    assert!(one_wrong_value.contains("step 7, row 1, column 5"), "{one_wrong_value}");
}

#[test]
fn an_output_that_is_added_to_and_a_stray_row_are_noticed() {
    let added = failure_with(Formats::F32, |call| {
        if let Operation::Project(project) = &mut call.operation {
            project.store = Store::Add;
        }
        call.run()
    });
    assert!(added.starts_with("Project") && added.contains("has NaN"), "{added}");

    let stray = failure_with(Formats::F32, |call| {
        if let Operation::Embed(embed) = call.operation {
            let first = call.executable.read_rows(embed.output, 0..1)?;
            call.executable.write_rows(embed.output, call.rows.end..call.rows.end + 1, &first);
        }
        call.run()
    });
    assert!(stray.starts_with("Embed") && stray.contains("has changed row 65"), "{stray}");
}

#[test]
fn all_failures_are_reported_with_bits_that_depend_on_the_step() {
    let faulty = Intercepted::new(&Interpreter, |mut call| {
        call.run()?;
        let is_alone = f32::from(call.rows.len() == 1);
        match call.operation {
            Operation::Attend(attend) if attend.window.is_some() => call.edit(attend.output, |values| values[0] += 1.0),
            Operation::Experts(experts) => call.edit(experts.output, |values| values[0] += is_alone),
            _ => Ok(()),
        }
    });
    let model = Model::open("families/transformers-5/gpt_oss");
    let check =
        |device| conformance::check_all(device, F32, &model.weights(), Formats::F32, &conformance::Plan::BRIEF, false);
    let failures = check(&faulty);
    let count = |start| failures.iter().filter(|failure| failure.starts_with(start)).count();
    assert_eq!(["Attend", "Experts", "Project", "the bits differ in smaller steps"].map(count), [1, 2, 0, 1]);
    assert_eq!(check(&Interpreter), [""; 0]);
}
