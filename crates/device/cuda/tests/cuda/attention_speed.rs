//! Times attention alone, at the shape of Llama 3.1 8B.

use std::time::Instant;

use flowrig_cuda::Gpu;
use flowrig_device::{Batch, Executable};
use flowrig_emulation::is_emulated;
use flowrig_interpreter::handmade::{Model, push, span, values};
use flowrig_program::{Attend, KeysAndValues, Operation, PagedCache};
use flowrig_quant::{CacheFormat, FloatFormat};
use flowrig_step::{BlockTable, Span};
use rand::prelude::*;

use crate::{gpus, load};

const HEADS: usize = 32;
const KV_HEADS: usize = 8;
const HEAD_SIZE: usize = 128;
const BLOCK_SIZE: usize = 16;
const MAX_LAYERS: usize = 32;
/// Layers are added until their caches together are far larger than the L2 cache.
const WANTED_BYTES: usize = 1 << 30;

/// Each of the `spans` has so many `tokens` at the end of its `context`, of which the first positions are `shared`.
#[derive(Clone, Copy, Debug)]
struct Workload {
    spans: usize,
    tokens: usize,
    context: usize,
    shared: usize,
}

fn time(gpu: &Gpu, format: CacheFormat, workload: Workload) {
    let Workload { spans, tokens, context, shared } = workload;
    let rows = spans * tokens;
    let shared_blocks = shared / BLOCK_SIZE;
    let own_blocks = context.div_ceil(BLOCK_SIZE) - shared_blocks;
    let bytes = (shared + spans * (context - shared)) * KV_HEADS * 2 * format.head_bytes(HEAD_SIZE);
    let layers = (WANTED_BYTES / bytes / rows.div_ceil(1024)).clamp(1, MAX_LAYERS);

    let mut model = Model::new(rows.max(1024));
    model.program.windows = vec![None];
    model.settings.cache.format = format;
    model.settings.cache.block_size = BLOCK_SIZE;
    model.settings.cache.max_blocks = shared_blocks + spans * own_blocks;
    let columns = [(HEADS + 2 * KV_HEADS) * HEAD_SIZE, HEAD_SIZE, HEADS * HEAD_SIZE];
    let [qkv, rotations, output] = columns.map(|columns| model.buffer(columns));
    let cache = PagedCache { table: 0, kv_heads: KV_HEADS, key_head_size: HEAD_SIZE, value_head_size: HEAD_SIZE };
    let operations = Vec::from_iter((0..layers).map(|_| Attend {
        queries: qkv,
        rotations,
        stored: Some(KeysAndValues {
            buffer: qkv,
            first_key: HEADS * HEAD_SIZE,
            first_value: (HEADS + KV_HEADS) * HEAD_SIZE,
            key_norm: None,
            value_norm: None,
            rotations,
        }),
        is_latent: false,
        sees_whole_crops: false,
        selection: None,
        cache: push(&mut model.program.paged_caches, cache),
        heads: HEADS,
        query_norm: None,
        score_scale: (HEAD_SIZE as f32).sqrt().recip(),
        score_cap: None,
        window: None,
        sinks: None,
        output,
    }));
    model.program.forward.extend(operations.iter().copied().map(Operation::Attend));
    let mut executable = load(&model, gpu).unwrap();
    // Tensor cores draw less power on zeros, and then run at a higher clock.
    for (buffer, columns) in [(qkv, columns[0]), (rotations, columns[1])] {
        let random = values(&mut StdRng::seed_from_u64(0), 64 * columns);
        for first in (0..rows).step_by(64) {
            executable.write_rows(buffer, first..first + 64, &random);
        }
    }

    let spans = Vec::from_iter((0..spans).map(|index| {
        let own = (shared_blocks + index * own_blocks..).take(own_blocks);
        let blocks = (0..shared_blocks).chain(own).map(|block| block as u32).collect();
        Span { tables: vec![BlockTable { first: 0, blocks }], ..span(context - tokens..context) }
    }));
    let start = Instant::now();
    let batch = executable.prepare(&Batch::of_spans(0, &spans));
    let plan_us = start.elapsed().as_secs_f64() * 1e6;
    let us = executable.time_attention(&operations, batch).unwrap() * 1e6 / layers as f64;
    let operations = 4 * HEAD_SIZE * HEADS * rows * (context - tokens / 2);
    let gb_s = bytes as f64 / us / 1e3;
    let tflop_s = operations as f64 / us / 1e6;
    println!("{us:8.1} us {gb_s:5.0} GB/s {tflop_s:4.0} TFLOP/s, prepared in {plan_us:5.0} us: {format} {workload:?}");
}

#[test]
#[ignore = "measures a real GPU"]
fn time_attention() {
    assert!(!is_emulated(), "the emulation says nothing about speed");
    let gpu = &gpus()[0];
    let decode = |spans, context| Workload { spans, tokens: 1, context, shared: 0 };
    let prefill = |spans, tokens, context| Workload { spans, tokens, context, shared: 0 };
    let single = [64, 128, 256, 320, 512, 1024, 4096, 32768].map(|context| decode(1, context));
    let batched = [8, 64, 256, 1024].into_iter().flat_map(|spans| [320, 2048].map(|context| decode(spans, context)));
    let others = [
        decode(1024, 129),
        prefill(1, 4, 2048),
        prefill(1, 64, 32768),
        prefill(16, 128, 128),
        prefill(1, 2048, 2048),
        prefill(1, 8192, 8192),
        Workload { shared: 2048, ..decode(64, 2200) },
        Workload { shared: 2048, ..decode(1024, 2200) },
    ];
    for workload in single.into_iter().chain(batched).chain(others) {
        time(gpu, FloatFormat::Bf16.into(), workload);
    }
    for format in [CacheFormat::Int8, CacheFormat::Int4] {
        for workload in [decode(1, 320), decode(256, 2048), prefill(1, 2048, 2048)] {
            time(gpu, format, workload);
        }
    }
}
