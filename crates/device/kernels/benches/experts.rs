//! Times one layer of a mixture of experts: `cargo bench -p flowrig-kernels --bench experts [SHAPE [FORMATS [ROWS]]]`.
//!
//! For example, `gpt-oss int8,mxfp4 1,32` times two formats. They take turns, so that a busy host slows all alike.
//! `FLOWRIG_ISA` chooses the instruction set.

use std::io::{Error, Result};
use std::time::{Duration, Instant};

use flowrig_kernels::{Choice, Expert, Isa, Kernels, Linear, LinearSource, Matrix, Norm, Routes};
use flowrig_quant::groups::{Part, Row, Scheme};
use flowrig_quant::{Activation, FloatFormat, Gate, WeightFormat, int4, mxfp4};
use rand::prelude::*;

#[derive(Clone, Copy)]
struct Shape {
    name: &'static str,
    hidden: usize,
    inner: usize,
    choice: Choice<'static>,
    /// There are enough copies of the layer that no cache holds them all.
    copies: usize,
}

const SHAPES: [Shape; 3] = [
    Shape { name: "granite", hidden: 1024, inner: 512, choice: Choice::softmax(32, 8), copies: 6 },
    Shape { name: "gpt-oss", hidden: 2880, inner: 2880, choice: Choice::softmax(32, 4), copies: 1 },
    Shape { name: "qwen3", hidden: 2048, inner: 768, choice: Choice::softmax(128, 8), copies: 1 },
];
const FORMATS: [WeightFormat; 4] =
    [WeightFormat::Int8, WeightFormat::Mxfp4, WeightFormat::Int4, WeightFormat::Float(FloatFormat::Bf16)];
const MAX_ROWS: usize = 512;
const CASE_TIME: Duration = Duration::from_millis(300);
const MIN_ROUNDS: usize = 5;

/// Packs a layer whose weight rows are all alike, since no kernel's time depends on the weights.
fn linear(
    kernels: &mut Kernels,
    format: WeightFormat,
    (inputs, outputs): (usize, usize),
    activation: Activation,
) -> Result<Linear> {
    if let WeightFormat::Mxfp4 | WeightFormat::Int4 = format {
        let is_rotated = format == WeightFormat::Int4;
        let layout = if is_rotated { int4::LAYOUT } else { mxfp4::LAYOUT };
        let parts = vec![Part::uniform(outputs * activation.rows_per_output(), inputs, layout)];
        let mut row = Row::default();
        row.reset(inputs);
        row.levels.fill(layout.codes.levels()[1]);
        row.scales.fill(1.0 / 1024.0);
        let read_rows = &|_, rows: &mut [Row]| {
            rows.fill(row.clone());
            Ok(())
        };
        let source = LinearSource { inputs, outputs, activation, read_rows, bias: None };
        return kernels.pack_groups(&source, &Scheme { is_rotated, order: None, parts });
    }
    let read_rows = &|_, values: &mut [f32]| {
        values.fill(1e-3);
        Ok(())
    };
    kernels.pack(&LinearSource { inputs, outputs, activation, read_rows, bias: None }, format)
}

fn experts(kernels: &mut Kernels, shape: Shape, format: WeightFormat) -> Result<Vec<Expert>> {
    let expert = |_| {
        let gate_up = linear(kernels, format, (shape.hidden, shape.inner), Activation::Gated(Gate::Silu))?;
        Ok(Expert { gate_up, down: linear(kernels, format, (shape.inner, shape.hidden), Activation::None)? })
    };
    (0..shape.copies * shape.choice.experts).map(expert).collect()
}

fn random_matrix(kernels: &mut Kernels, columns: usize) -> Result<Matrix> {
    let mut matrix = kernels.matrix(MAX_ROWS, columns)?;
    let mut random = StdRng::seed_from_u64(1);
    matrix.rows_mut().flatten().for_each(|value| *value = random.random_range(-1.0..1.0));
    Ok(matrix)
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|argument| !argument.starts_with('-')));
    let argument = |index: usize, default| arguments.get(index).map_or(default, String::as_str).split(',');
    let shape = SHAPES.into_iter().find(|shape| argument(0, "granite").eq([shape.name]));
    let shape @ Shape { choice, .. } = shape.ok_or(Error::other("the shapes are granite, gpt-oss and qwen3"))?;
    let is_wanted = |format: &WeightFormat| argument(1, "int8,mxfp4,int4,bf16").any(|name| name == format.to_string());
    let formats = Vec::from_iter(FORMATS.into_iter().filter(is_wanted));
    let isa = Isa::available().into_iter().find(|isa| std::env::var("FLOWRIG_ISA").is_ok_and(|own| own == isa.name()));
    let mut kernels = Kernels::new(isa.unwrap_or(Isa::available()[0]), std::thread::available_parallelism()?.get())?;

    let layers = formats.iter().map(|&format| experts(&mut kernels, shape, format)).collect::<Result<Vec<_>>>()?;
    let norm = Norm::new(vec![1.0; shape.hidden], 1e-6);
    let scores = random_matrix(&mut kernels, choice.experts)?;
    let mut hidden = random_matrix(&mut kernels, shape.hidden)?;
    let mut inner = kernels.matrix(MAX_ROWS * choice.count, shape.inner)?;
    let held = Vec::from_iter(0..choice.experts);
    println!("{} on {}", shape.name, kernels.isa().name());

    for rows in argument(2, "1,32,128,512") {
        let rows = rows.parse::<usize>().map_err(Error::other)?.clamp(1, MAX_ROWS);
        let mut seconds = vec![Vec::new(); formats.len()];
        let end = Instant::now() + CASE_TIME * formats.len() as u32;
        for round in (0..).take_while(|&round| round < MIN_ROUNDS || Instant::now() < end) {
            // Each round takes other rows, and so other experts.
            let first = round % (MAX_ROWS / rows) * rows;
            for (layers, seconds) in layers.iter().zip(&mut seconds) {
                let layer = &layers[round % shape.copies * choice.experts..][..choice.experts];
                let start = Instant::now();
                let picks = kernels.pick(&scores, first..first + rows, choice);
                let routes = Routes::new(first..first + rows, &picks, &held);
                kernels.gate_experts(&routes, Some(&norm), layer, &hidden, &mut inner);
                kernels.add_experts(&routes, layer, &inner, &mut hidden);
                seconds.push((start.elapsed().as_secs_f64(), routes.row_counts().filter(|&rows| rows > 0).count()));
            }
        }
        for (format, seconds) in formats.iter().zip(&mut seconds) {
            seconds.sort_by(|a, b| a.0.total_cmp(&b.0));
            let (median, busy) = seconds[seconds.len() / 2];
            let weights = 3 * shape.hidden * shape.inner;
            let amounts = [format.bytes(weights).unwrap_or_default() * busy, 2 * weights * rows * choice.count];
            let [gigabytes, gops] = amounts.map(|amount| amount as f64 / median / 1e9);
            println!("{format}, {rows} rows: {:.0} us, {gigabytes:.0} GB/s, {gops:.0} GOP/s", median * 1e6);
        }
    }
    Ok(())
}
