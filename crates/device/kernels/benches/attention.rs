//! The speed of one layer's attention: `cargo bench -p flowrig-kernels --bench attention`.

use std::io::Result;
use std::ops::Range;
use std::time::Instant;

use flowrig_kernels::{
    AttentionPlan, HeadKind, HeadShape, Isa, Kernels, KeysAndValues, KvLayout, Scoring, SequenceRows,
};
use flowrig_quant::{CacheFormat, FloatFormat};

// SmolLM2-360M's.
const SHAPE: HeadShape =
    HeadShape { heads: 15, kv_heads: 5, head_size: 64, value_head_size: 64, kind: HeadKind::Dense };
const LAYERS: usize = 32;
const BLOCK_SIZE: usize = 16;
const BLOCKS: usize = 768;
const MAX_ROWS: usize = 512;
const ROUNDS: usize = 15;

/// A name, how many sequences, how many blocks they share, and the new positions of each.
const CASES: [(&str, usize, usize, Range<usize>); 4] = [
    ("decode", 32, 0, 330..331),
    ("decode after a shared prefix", 32, 128, 2110..2111),
    ("short prefill", 2, 0, 0..256),
    ("long prefill", 1, 0, 2048..2560),
];

fn main() -> Result<()> {
    let threads = std::thread::available_parallelism()?.get();
    let kernels = &mut Kernels::new(Isa::available()[0], threads)?;
    let layout = KvLayout::new(CacheFormat::Float(FloatFormat::Bf16), BLOCK_SIZE, [(SHAPE, 0); LAYERS]);
    let (mut cache, HeadShape { heads, kv_heads, head_size, .. }) = (kernels.kv_cache(layout, BLOCKS)?, SHAPE);
    let qkv = kernels.matrix(MAX_ROWS, (heads + 2 * kv_heads) * head_size)?;
    let (rotations, mut output) = (kernels.matrix(MAX_ROWS, head_size)?, kernels.matrix(MAX_ROWS, heads * head_size)?);
    let mut attend = |tables: &[Vec<u32>], positions: &Range<usize>, layer| {
        let rows = tables.iter().map(|blocks| SequenceRows { positions: positions.clone(), blocks, first_block: 0 });
        let scoring =
            Scoring { layer, query_norm: None, scale: 1.0, cap: None, window: None, selection: None, sinks: None };
        let (plan, start) = (AttentionPlan::new(BLOCK_SIZE, 0, threads, rows), Instant::now());
        let (first_key, first_value) = (heads * head_size, (heads + kv_heads) * head_size);
        let new = KeysAndValues {
            layer,
            matrix: &qkv,
            first_key,
            first_value,
            key_norm: None,
            value_norm: None,
            rotations: &rotations,
        };
        kernels.store_kv(&plan, &mut cache, &new);
        kernels.attend(&plan, &cache, scoring, &qkv, &rotations, &mut output);
        start.elapsed().as_secs_f64()
    };
    // Pages that were never written would all be the same one.
    (0..BLOCKS as u32).for_each(|block| _ = attend(&[vec![block]], &(0..1), 0));
    for (name, sequences, shared, positions) in CASES {
        let own = positions.end.div_ceil(BLOCK_SIZE) - shared;
        let table = |sequence| (0..shared).chain((shared + sequence * own..).take(own)).map(|id| id as u32).collect();
        let tables = Vec::from_iter((0..sequences).map(table));
        let mut seconds = Vec::from_iter((0..ROUNDS * LAYERS).map(|turn| attend(&tables, &positions, turn % LAYERS)));
        seconds.sort_by(f64::total_cmp);
        let median = seconds[seconds.len() / 2];
        let operations = 2 * heads * head_size * sequences * (positions.end.pow(2) - positions.start.pow(2));
        let bytes = 4 * kv_heads * head_size * (shared + sequences * own) * BLOCK_SIZE;
        let [operations, bytes] = [operations, bytes].map(|amount| amount as f64 / median / 1e9);
        println!("{name}: {:.0} us, {operations:.0} GOP/s, {bytes:.1} GB/s", median * 1e6);
    }
    Ok(())
}
