//! Times a feed-forward layer in each weight layout. Run it with `cargo bench -p flowrig-kernels --bench dense`.

use std::io::Result;
use std::time::Instant;

use flowrig_kernels::{Isa, Kernels, Linear, LinearSource, Norm, Store};
use flowrig_quant::groups::{Codes, Layout, Part, Row, Scheme};
use flowrig_quant::{Activation, Gate, WeightFormat, int4};

// These are the sizes of SmolLM2-360M's layer, with enough copies of it that no cache holds them all.
const HIDDEN: usize = 960;
const INNER: usize = 2560;
const LAYERS: usize = 32;
const MAX_ROWS: usize = 288;
const ROUNDS: usize = 7;

/// The layouts to compare, by name. `None` stands for int8, which has no groups.
const LAYOUTS: [(&str, Option<Layout>); 5] = [
    ("int8", None),
    ("int4", Some(int4::LAYOUT)),
    ("Q4_0", Some(Layout { codes: Codes::linear(-8), group: 32, has_minima: false })),
    ("Q4_K", Some(Layout { codes: Codes::linear(0), group: 32, has_minima: true })),
    ("Q6_K", Some(Layout { codes: Codes::Six, group: 16, has_minima: false })),
];

fn linear(kernels: &mut Kernels, layout: Option<Layout>, activation: Activation) -> Result<Linear> {
    let (inputs, outputs) = if activation == Activation::None { (INNER, HIDDEN) } else { (HIDDEN, INNER) };
    let Some(layout) = layout else {
        let source = LinearSource { inputs, outputs, activation, read_rows: &|_, _| Ok(()), bias: None };
        return kernels.pack(&source, WeightFormat::Int8);
    };
    let read_rows = &|_, rows: &mut [Row]| {
        rows.iter_mut().for_each(|row| row.reset(inputs));
        Ok(())
    };
    let parts = vec![Part::uniform(outputs * activation.rows_per_output(), inputs, layout)];
    let scheme = Scheme { is_rotated: layout == int4::LAYOUT, order: None, parts };
    kernels.pack_groups(&LinearSource { inputs, outputs, activation, read_rows, bias: None }, &scheme)
}

fn main() -> Result<()> {
    let kernels = &mut Kernels::new(Isa::available()[0], std::thread::available_parallelism()?.get())?;
    let (mut hidden, mut inner) = (kernels.matrix(MAX_ROWS, HIDDEN)?, kernels.matrix(MAX_ROWS, INNER)?);
    hidden.rows_mut().for_each(|row| row.fill(1.0));
    let norm = Norm::new(vec![1.0; HIDDEN], 1e-6);
    let mut models = Vec::new();
    for (_, layout) in LAYOUTS {
        let layer = |_| {
            Ok((linear(kernels, layout, Activation::Gated(Gate::Silu))?, linear(kernels, layout, Activation::None)?))
        };
        models.push((0..LAYERS).map(layer).collect::<Result<Vec<_>>>()?);
    }
    for rows in [1, 4, 12, 32, MAX_ROWS] {
        // The layouts take turns, so that a busy host slows all alike.
        let mut seconds = vec![Vec::new(); models.len()];
        for (index, layers) in models.iter().enumerate().cycle().take(ROUNDS * models.len()) {
            for (gate_up, down) in layers {
                let start = Instant::now();
                kernels.project(&hidden, 0..rows, Some(&norm), gate_up, &mut inner, Store::Overwrite);
                kernels.project(&inner, 0..rows, None, down, &mut hidden, Store::Add);
                seconds[index].push(start.elapsed().as_secs_f64());
            }
        }
        for ((name, _), mut seconds) in LAYOUTS.into_iter().zip(seconds) {
            seconds.sort_by(f64::total_cmp);
            let median = seconds[seconds.len() / 2];
            println!(
                "{name}, {rows} rows: {:.0} us, {:.0} GOP/s",
                median * 1e6,
                (6 * HIDDEN * INNER * rows) as f64 / median / 1e9
            );
        }
    }
    Ok(())
}
