//! The speed of a Gated DeltaNet layer and of a Mamba-2 layer: `cargo bench -p flowrig-kernels --bench scan`.

use std::io::Result;
use std::time::Instant;

use flowrig_kernels::{Convolution, Isa, Kernels, Norm, Recurrence, Rule, StateRows};

const KEY_SIZE: usize = 128;
const WIDTH: usize = 4;
const LAYERS: usize = 18;
const SEQUENCES: usize = 16;
const MAX_ROWS: usize = 512;
const ROUNDS: usize = 3;

/// A name, how many sequences, and how many rows each has.
const CASES: [(&str, usize, usize); 4] =
    [("one stream", 1, 1), ("decode", SEQUENCES, 1), ("verification", SEQUENCES, 4), ("prefill", 1, MAX_ROWS)];

fn main() -> Result<()> {
    let threads = std::thread::available_parallelism()?.get();
    let kernels = &mut Kernels::new(Isa::available()[0], threads)?;
    println!("Gated DeltaNet, as in Qwen3.5-0.8B");
    let norm = Norm::new(vec![1.0; 128], 1e-6);
    measure(kernels, Rule::Delta { epsilon: 1e-6, norm: &norm, has_silu: true }, [16, 16, 128], 7)?;
    println!("Mamba-2, as in Nemotron 3 Nano");
    measure(kernels, Rule::Mamba { skips: &[1.0; 64] }, [8, 64, 64], 5)
}

fn measure(kernels: &mut Kernels, rule: Rule, heads: [usize; 3], operations_per_value: usize) -> Result<()> {
    let [key_heads, value_heads, value_head_size] = heads;
    let outputs = value_heads * value_head_size;
    let channels = 2 * key_heads * KEY_SIZE + outputs;
    let history_len = (WIDTH - 1) * channels;
    let state_len = history_len + KEY_SIZE * outputs;
    let mut input = kernels.matrix(MAX_ROWS, channels + outputs + 2 * value_heads)?;
    let mut filtered = kernels.matrix(MAX_ROWS, channels)?;
    let mut output = kernels.matrix(MAX_ROWS, outputs)?;
    let mut states = kernels.matrix(SEQUENCES, LAYERS * state_len)?;
    // Pages that were never written would all be the same one.
    states.rows_mut().for_each(|state| state.fill(0.5));
    input.rows_mut().flatten().zip(0..).for_each(|(value, index)| *value = (index % 101) as f32 / 50.0 - 1.0);
    let filters = vec![0.5; WIDTH * channels];
    let zeros = vec![0.0; value_heads];
    let mut scan = |sequences: &[StateRows], layer: usize| {
        let layer = Recurrence {
            rule,
            key_heads,
            value_heads,
            key_head_size: KEY_SIZE,
            value_head_size,
            convolution: Convolution { width: WIDTH, filters: &filters, bias: None, state_offset: layer * state_len },
            a_log: &zeros,
            dt_bias: &zeros,
            state_offset: layer * state_len + history_len,
        };
        let start = Instant::now();
        kernels.scan(sequences, &mut states, layer, &input, &mut filtered, &mut output);
        start.elapsed().as_secs_f64()
    };
    for (name, count, len) in CASES {
        let sequence = |slot: usize| StateRows {
            rows: slot * len..(slot + 1) * len,
            read: Some(slot),
            writes: vec![((slot + 1) * len - 1, slot)],
        };
        let sequences = Vec::from_iter((0..count).map(sequence));
        let mut seconds = Vec::from_iter((0..ROUNDS * LAYERS).map(|turn| scan(&sequences, turn % LAYERS)));
        seconds.sort_by(f64::total_cmp);
        let median = seconds[seconds.len() / 2];
        let operations = operations_per_value * count * len * KEY_SIZE * outputs;
        let bytes = 2 * count * state_len * size_of::<f32>();
        let [operations, bytes] = [operations, bytes].map(|amount| amount as f64 / median / 1e9);
        println!("  {name}: {:.0} us, {operations:.0} GOP/s, {bytes:.1} GB/s", median * 1e6);
    }
    Ok(())
}
