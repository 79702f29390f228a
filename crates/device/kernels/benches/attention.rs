//! The speed of one layer's attention: `cargo bench -p flowrig-kernels --bench attention [-- FILTER...]`.
//!
//! A case runs if its line has all the filters. `FLOWRIG_ISA` chooses the instruction set.

use std::io::Result;
use std::ops::Range;
use std::time::{Duration, Instant};

use flowrig_kernels::{
    AttentionInputs, AttentionPlan, HeadKind, HeadShape, Isa, Kernels, KeysAndValues, KvLayout, Scoring, SequenceRows,
};
use flowrig_quant::{CacheFormat, FloatFormat};

/// A name, the query heads, the KV heads, their size, and enough layers that no CPU's cache holds them.
const MODELS: [(&str, usize, usize, usize, usize); 3] =
    [("360M", 15, 5, 64, 32), ("1.7B", 32, 32, 64, 5), ("8B", 32, 8, 128, 10)];
const BLOCK_SIZE: usize = 16;
const BLOCKS: usize = 768;
const MAX_ROWS: usize = 512;
const TIME_PER_CASE: Duration = Duration::from_millis(80);

/// A name, how many sequences, how many blocks they share, and the new positions of each.
const CASES: [(&str, usize, usize, Range<usize>); 6] = [
    ("decode of one short stream", 1, 0, 150..151),
    ("decode of one long stream", 1, 0, 8200..8201),
    ("decode of a batch", 32, 0, 330..331),
    ("decode after a shared prefix", 32, 128, 2110..2111),
    ("short prefill", 2, 0, 0..256),
    ("long prefill", 1, 0, 2048..2560),
];

/// Multiplying by a large odd number scatters these values between -1 and 1.
fn noise(index: usize) -> f32 {
    ((index * index).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as f32 / 128.0 - 1.0
}

/// Returns the block tables of some sequences, whose blocks are as scattered as in a cache that has been in use.
fn tables(sequences: usize, shared: usize, own: usize) -> Vec<Vec<u32>> {
    let mut ids = Vec::from_iter(0..BLOCKS as u32);
    ids.sort_by(|&a, &b| noise(a as usize).total_cmp(&noise(b as usize)));
    Vec::from_iter(ids[shared..].chunks(own).take(sequences).map(|own| [&ids[..shared], own].concat()))
}

fn main() -> Result<()> {
    let filters = Vec::from_iter(std::env::args().skip(1).filter(|argument| !argument.starts_with("--")));
    let wanted = std::env::var("FLOWRIG_ISA").ok();
    let isa = Isa::available().into_iter().find(|isa| wanted.as_ref().is_none_or(|name| isa.name() == name));
    let threads = std::thread::available_parallelism()?.get();
    let kernels = &mut Kernels::new(isa.expect("this CPU has the instruction set"), threads)?;
    for (model, heads, kv_heads, head_size, layers) in MODELS {
        let is_wanted = |case: &str| filters.iter().all(|filter| format!("{model}, {case}").contains(filter));
        if !CASES.iter().any(|case| is_wanted(case.0)) {
            continue;
        }
        let shape = HeadShape { heads, kv_heads, head_size, value_head_size: head_size, kind: HeadKind::Dense };
        let layout = KvLayout::new(CacheFormat::Float(FloatFormat::Bf16), BLOCK_SIZE, vec![(shape, 0); layers]);
        let contents = (0..layout.block_bytes() / 2).flat_map(|index| half::bf16::from_f32(noise(index)).to_ne_bytes());
        let contents = Vec::from_iter(contents);
        let mut cache = kernels.kv_cache(layout, BLOCKS)?;
        (0..BLOCKS).for_each(|block| cache.write_block(block, &contents));
        let mut qkv = kernels.matrix(MAX_ROWS, (heads + 2 * kv_heads) * head_size)?;
        let mut rotations = kernels.matrix(MAX_ROWS, head_size)?;
        let mut output = kernels.matrix(MAX_ROWS, heads * head_size)?;
        let inputs = qkv.rows_mut().chain(rotations.rows_mut()).flatten();
        inputs.enumerate().for_each(|(index, value)| *value = noise(index));
        for (case, sequences, shared, positions) in CASES.into_iter().filter(|case| is_wanted(case.0)) {
            let own = positions.end.div_ceil(BLOCK_SIZE) - shared;
            let tables = tables(sequences, shared, own);
            let rows = |blocks| SequenceRows { positions: positions.clone(), blocks, first_block: 0 };
            let plan = AttentionPlan::new(BLOCK_SIZE, 0, threads, tables.iter().map(|blocks| rows(blocks)));
            let mut times = Vec::new();
            let first_start = Instant::now();
            while times.len() < 5 || first_start.elapsed() < TIME_PER_CASE {
                let layer = times.len() % layers;
                let scoring = Scoring {
                    layer,
                    query_norm: None,
                    scale: 1.0,
                    cap: None,
                    window: None,
                    selection: None,
                    sinks: None,
                };
                let new = KeysAndValues {
                    layer,
                    matrix: &qkv,
                    first_key: heads * head_size,
                    first_value: (heads + kv_heads) * head_size,
                    key_norm: None,
                    value_norm: None,
                    rotations: &rotations,
                };
                let inputs = AttentionInputs { queries: &qkv, rotations: &rotations, new: Some(new) };
                let start = Instant::now();
                kernels.attend(&plan, &mut cache, scoring, inputs, &mut output);
                times.push(start.elapsed());
            }
            times.sort();
            let median = times[times.len() / 2].as_secs_f64();
            let operations = 2 * heads * head_size * sequences * (positions.end.pow(2) - positions.start.pow(2));
            let bytes = 4 * kv_heads * head_size * (shared + sequences * own) * BLOCK_SIZE;
            let [operations, bytes] = [operations, bytes].map(|amount| amount as f64 / median / 1e9);
            println!("{model}, {case}: {:.1} us, {operations:.0} GOP/s, {bytes:.1} GB/s", median * 1e6);
        }
    }
    Ok(())
}
