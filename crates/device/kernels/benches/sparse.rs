//! The speed of one layer's latent attention, sparse attention and indexer, at DeepSeek-V3.2's and Qwen4's shapes:
//! `cargo bench -p flowrig-kernels --bench sparse`.

use std::io::Result;
use std::ops::Range;
use std::time::Instant;

use flowrig_kernels::{
    AttentionInputs, AttentionPlan, Budget, HeadKind, HeadShape, Indexer, Isa, Kernels, KvLayout, Norm, Scoring,
    Selection, SequenceRows,
};
use flowrig_quant::{CacheFormat, FloatFormat};

const BLOCK_SIZE: usize = 16;
const POSITIONS: usize = 1 << 15;
const MAX_ROWS: usize = 64;
const ROUNDS: usize = 9;
const SEEN: usize = 2048;

/// A name, the shapes of attention and of its indexer, and the positions in a group.
const MODELS: [(&str, HeadShape, HeadShape, usize); 2] = [
    (
        "DeepSeek-V3.2",
        HeadShape { heads: 128, kv_heads: 1, head_size: 64, value_head_size: 512, kind: HeadKind::Latent },
        HeadShape { heads: 64, kv_heads: 1, head_size: 128, value_head_size: 0, kind: HeadKind::Sparse },
        1,
    ),
    (
        "Qwen4",
        HeadShape { heads: 16, kv_heads: 2, head_size: 256, value_head_size: 256, kind: HeadKind::Sparse },
        HeadShape { heads: 4, kv_heads: 1, head_size: 256, value_head_size: 0, kind: HeadKind::Sparse },
        4,
    ),
];

/// The first two see all earlier positions.
const CASES: [(&str, Range<usize>); 4] = [
    ("short decode", SEEN - 1..SEEN),
    ("short prefill", SEEN - MAX_ROWS..SEEN),
    ("long decode", POSITIONS - 1..POSITIONS),
    ("long prefill", POSITIONS - MAX_ROWS..POSITIONS),
];

fn median_seconds(mut work: impl FnMut()) -> f64 {
    let mut seconds = [(); ROUNDS].map(|()| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    });
    seconds.sort_by(f64::total_cmp);
    seconds[ROUNDS / 2]
}

fn main() -> Result<()> {
    let threads = std::thread::available_parallelism()?.get();
    let kernels = &mut Kernels::new(Isa::available()[0], threads)?;
    let blocks = Vec::from_iter(0..(POSITIONS / BLOCK_SIZE) as u32);
    // Multiplying by a large odd number scatters these values, and so the chosen positions.
    let noise = |index: usize| ((index * index).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as f32 / 128.0 - 1.0;
    for (model, shape, index_shape, group_len) in MODELS {
        let layout = KvLayout::new(CacheFormat::Float(FloatFormat::Bf16), BLOCK_SIZE, [(shape, 0), (index_shape, 0)]);
        let block_len = layout.block_bytes() / 2;
        let mut cache = kernels.kv_cache(layout, blocks.len())?;
        for block in 0..blocks.len() {
            let value = |index: usize| half::bf16::from_f32(noise(block << 16 | index)).to_ne_bytes();
            cache.write_block(block, &Vec::from_iter((0..block_len).flat_map(value)));
        }
        let query_size = shape.head_size + if shape.kind == HeadKind::Latent { shape.value_head_size } else { 0 };
        let mut queries = kernels.matrix(MAX_ROWS, shape.heads * query_size)?;
        queries.rows_mut().flatten().enumerate().for_each(|(index, value)| *value = noise(index));
        let budget = Budget { group_len, groups: SEEN / group_len };
        let rotations = kernels.matrix(MAX_ROWS, 64)?;
        let mut groups = kernels.matrix(MAX_ROWS, budget.groups)?;
        let mut output = kernels.matrix(MAX_ROWS, shape.heads * shape.value_head_size)?;
        let indexer = Indexer {
            layer: 1,
            queries: (&queries, 0),
            query_norm: None,
            weights: None,
            key: (&queries, 0),
            key_norm: &Norm::new(vec![1.0; index_shape.head_size], 1e-6),
            key_bias: None,
            rotations: [&rotations; 2],
            budget,
        };
        for (case, positions) in CASES {
            let rows = SequenceRows { positions: positions.clone(), blocks: &blocks, first_block: 0 };
            let plan = AttentionPlan::new(BLOCK_SIZE, 0, threads, [rows]);
            let indexing = median_seconds(|| kernels.index(&plan, &mut cache, &indexer, &mut groups));
            let selection = Some(Selection { budget, groups: &groups });
            let scoring =
                Scoring { layer: 0, query_norm: None, scale: 0.1, cap: None, window: None, selection, sinks: None };
            let inputs = AttentionInputs { queries: &queries, rotations: &rotations, new: None };
            let attending = median_seconds(|| kernels.attend(&plan, &mut cache, scoring, inputs, &mut output));
            let operations = 2 * positions.len() * SEEN * shape.heads * (query_size + shape.value_head_size);
            let rate = operations as f64 / attending / 1e9;
            let [indexing, attending] = [indexing, attending].map(|seconds| seconds * 1e6);
            println!("{model}, {case}: indexer {indexing:.0} us, attention {attending:.0} us at {rate:.0} GOP/s");
        }
    }
    Ok(())
}
