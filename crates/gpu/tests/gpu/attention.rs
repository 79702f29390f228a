use std::ops::Range;

use flowrig_gpu::{Adapter, Gpu};
use flowrig_model::{Attention, CacheSettings, Device};
use flowrig_scheduler::{BlockTable, RequestId, Span};
use flowrig_spec::{AttentionSpec, ModelSpec};
use rand::prelude::*;

use crate::{NO_CACHE, assert_close, bits, matrix, values};

pub fn spec() -> AttentionSpec {
    let config = include_str!("../../../../fixtures/chat-bf16/config.json").parse().unwrap();
    ModelSpec::from_config(&config).unwrap().layers.remove(0).attention
}

fn rotated(head: &[f32], rotation: &[f32]) -> Vec<f32> {
    let (mut rotated, half) = (head.to_vec(), rotation.len() / 2);
    for low in 0..half {
        rotated[low] = head[low] * rotation[low] - head[low + half] * rotation[half + low];
        rotated[low + half] = head[low + half] * rotation[low] + head[low] * rotation[half + low];
    }
    rotated
}

fn reference(spec: &AttentionSpec, qkv: &[&[f32]], rotations: &[&[f32]], position: usize) -> Vec<f32> {
    let head = |position: usize, head: usize| &qkv[position][head * spec.head_size..][..spec.head_size];
    let attend = |index: usize| {
        let (query, key_head) =
            (rotated(head(position, index), rotations[position]), spec.heads + index / (spec.heads / spec.kv_heads));
        let score =
            |past| rotated(head(past, key_head), rotations[past]).iter().zip(&query).map(|(a, b)| a * b).sum::<f32>();
        let weights: Vec<f32> = (0..=position).map(|past| (score(past) * spec.score_scale).exp()).collect();
        let mixed = |channel| {
            (0..=position).map(|past| weights[past] * head(past, key_head + spec.kv_heads)[channel]).sum::<f32>()
        };
        (0..spec.head_size).map(|channel| mixed(channel) / weights.iter().sum::<f32>()).collect::<Vec<_>>()
    };
    (0..spec.heads).flat_map(attend).collect()
}

/// The lengths cross the edges of a slab, a tile, a stripe, and a full round of the splits.
#[test]
fn attention_matches_its_reference_in_the_same_bits_however_it_is_cut() {
    let shapes = [(6, 2, 40, 40, 16, 300), (1, 1, 16, 8, 48, 2320), (17, 1, 2, 2, 32, 65), (2, 2, 192, 192, 16, 70)];
    for adapter in Adapter::for_tests() {
        for case @ (heads, kv_heads, head_size, rotary_size, block_size, len) in shapes {
            let (mut gpu, random) = (Gpu::new(&adapter).unwrap(), &mut StdRng::seed_from_u64(3));
            let score_scale = 0.9 / (head_size as f32).sqrt();
            let (spec, width) = (
                AttentionSpec { heads, kv_heads, head_size, score_scale, ..spec() },
                (heads + 2 * kv_heads) * head_size,
            );
            let qkv: Vec<f32> = values(random, len * width).into_iter().map(|value| 2.5 * value).collect();
            let rotations = values(random, len * rotary_size);
            let (qkv_buffer, rotation_buffer) =
                (matrix(&mut gpu, width, &qkv), matrix(&mut gpu, rotary_size, &rotations));
            let poison = matrix(&mut gpu, width, &vec![f32::NAN; qkv.len()]);
            let mut output = gpu.buffer(len, spec.query_size()).unwrap();
            let mut blocks: Vec<u32> = (0..len.div_ceil(block_size) as u32).collect();
            let layer = Attention::plain(spec.clone(), 0, 0);
            let mut cache =
                gpu.cache(&[&layer], CacheSettings { block_size, max_blocks: blocks.len(), ..NO_CACHE }).unwrap().0;

            let mut run = |qkv, cuts: &[usize]| {
                blocks.shuffle(random);
                for Range { start, end } in cuts.windows(2).map(|cut| cut[0]..cut[1]) {
                    let span = Span {
                        request: RequestId(0),
                        start,
                        tokens: vec![0; end - start],
                        tables: vec![BlockTable { first: 0, blocks: blocks.clone() }],
                        queries: Vec::new(),
                    };
                    let batch = gpu.batch(block_size, start, &[span], 0);
                    gpu.attend(&batch, &mut cache, &layer, qkv, &rotation_buffer, &mut output);
                    gpu.end_step().unwrap();
                }
                gpu.read(&output, 0..len).unwrap()
            };
            let whole = run(&qkv_buffer, &[0, len]);
            // What an earlier owner left in the blocks must not matter.
            run(&poison, &[0, len]);
            let edges: Vec<usize> = [0, 1, 15, 16, 17, 63, 64, 255, 256, 257, 2047, 2048, 2049]
                .into_iter()
                .filter(|&edge| edge < len - 1)
                .chain([len - 1])
                .collect();
            assert!(bits(&run(&qkv_buffer, &[&edges[..], &[len]].concat())) == bits(&whole), "{case:?} on {adapter}");

            let (qkv, rotations): (Vec<_>, Vec<_>) =
                (qkv.chunks(width).collect(), rotations.chunks(rotary_size).collect());
            for position in edges {
                let actual = &whole[position * spec.query_size()..][..spec.query_size()];
                assert_close(actual, &reference(&spec, &qkv, &rotations, position), 6e-3, (case, position));
            }
        }
    }
}
