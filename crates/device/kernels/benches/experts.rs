//! Times a mixture of experts under even and skewed routing: `cargo bench -p flowrig-kernels --bench experts`.

use std::io::Result;
use std::time::Instant;

use flowrig_kernels::{Choice, Expert, Isa, Kernels, Linear, LinearSource, Matrix, Norm, Routes};
use flowrig_quant::{Activation, FloatFormat, Gate, WeightFormat, mxfp4};
use rand::prelude::*;

// These are the sizes of Granite 3.1 1B's layer, with enough copies of it that no cache holds them all.
const HIDDEN: usize = 1024;
const INNER: usize = 512;
const EXPERTS: usize = 32;
const CHOICE: Choice = Choice::softmax(EXPERTS, 8);
const LAYERS: usize = 12;
const MAX_ROWS: usize = 512;

fn linear(
    kernels: &mut Kernels,
    format: WeightFormat,
    inputs: usize,
    outputs: usize,
    activation: Activation,
) -> Result<Linear> {
    if format == WeightFormat::Mxfp4 {
        let read_rows = &|_, bytes: &mut [u8]| {
            bytes.fill(0x31);
            bytes.chunks_mut(mxfp4::BLOCK_BYTES).for_each(|block| block[0] = 117);
            Ok(())
        };
        return kernels.pack_mxfp4(&LinearSource { inputs, outputs, activation, read_rows, bias: None });
    }
    let read_rows = &|_, values: &mut [f32]| {
        values.fill(1e-3);
        Ok(())
    };
    kernels.pack(&LinearSource { inputs, outputs, activation, read_rows, bias: None }, format)
}

fn random_matrix(kernels: &mut Kernels, columns: usize, offset: impl Fn(usize) -> f32) -> Result<Matrix> {
    let (mut matrix, mut random) = (kernels.matrix(MAX_ROWS, columns)?, StdRng::seed_from_u64(1));
    for (column, value) in matrix.rows_mut().flat_map(|row| row.iter_mut().enumerate()) {
        *value = random.random::<f32>() + offset(column);
    }
    Ok(matrix)
}

fn main() -> Result<()> {
    let mut kernels = Kernels::new(Isa::available()[0], std::thread::available_parallelism()?.get())?;
    let norm = Norm::new(vec![1.0; HIDDEN], 1e-6);
    let mut hidden = random_matrix(&mut kernels, HIDDEN, |_| 0.0)?;
    let mut inner = kernels.matrix(MAX_ROWS * CHOICE.count, INNER)?;
    // With skewed routing every row goes to the first four experts, which all lie in the first thread's share.
    let skewed = random_matrix(&mut kernels, EXPERTS, |expert| f32::from(expert < 4))?;
    let routings = [("even", random_matrix(&mut kernels, EXPERTS, |_| 0.0)?), ("skewed", skewed)];
    for format in [WeightFormat::Int4, WeightFormat::Int8, WeightFormat::Float(FloatFormat::Bf16), WeightFormat::Mxfp4]
    {
        let expert = |_| {
            let gate_up = linear(&mut kernels, format, HIDDEN, INNER, Activation::Gated(Gate::Silu))?;
            Ok(Expert { gate_up, down: linear(&mut kernels, format, INNER, HIDDEN, Activation::None)? })
        };
        let experts = (0..LAYERS * EXPERTS).map(expert).collect::<Result<Vec<_>>>()?;
        for (rows, (routing, scores)) in
            [1, 32, 128, MAX_ROWS].into_iter().flat_map(|rows| [rows; 2].into_iter().zip(&routings))
        {
            let time = |layer: &[Expert]| {
                let start = Instant::now();
                let routes = Routes::new(0..rows, &kernels.pick(scores, 0..rows, CHOICE), &Vec::from_iter(0..EXPERTS));
                kernels.gate_experts(&routes, Some(&norm), layer, &hidden, &mut inner);
                kernels.add_experts(&routes, layer, &inner, &mut hidden);
                start.elapsed().as_secs_f64()
            };
            let mut seconds: Vec<_> = experts.chunks(EXPERTS).cycle().take(10 * LAYERS).map(time).collect();
            seconds.sort_by(f64::total_cmp);
            let (median, weights) = (seconds[seconds.len() / 2], 3 * HIDDEN * INNER);
            let bytes = format.bytes(weights).unwrap_or_default() * EXPERTS.min(rows * CHOICE.count);
            let rates = [bytes, 2 * weights * rows * CHOICE.count].map(|amount| amount as f64 / median / 1e9);
            println!(
                "{format}, {rows} rows, {routing}: {:.0} us, {:.0} GB/s, {:.0} GOP/s",
                median * 1e6,
                rates[0],
                rates[1]
            );
        }
    }
    Ok(())
}
