use std::ops::Range;

use flowrig_gpu::{Adapter, Gpu};
use flowrig_model::{Attention, CacheSettings, Device};
use flowrig_quant::FloatFormat;
use flowrig_scheduler::{BlockTable, RequestId, Span};
use flowrig_spec::{AttentionSpec, ModelSpec};
use rand::prelude::*;

use crate::{EPSILON, adapters_by, assert_close, bits, dot, matrix, normalised, values};

pub fn model() -> ModelSpec {
    ModelSpec::from_config(&include_str!("../../../../../fixtures/chat-bf16/config.json").parse().unwrap()).unwrap()
}

#[derive(Clone, Copy, Debug)]
struct Case {
    /// Heads, KV heads, their size, and how much of that is rotated.
    shape: [usize; 4],
    block_size: usize,
    len: usize,
    window: Option<usize>,
    /// With norms of the heads, a cap and sinks.
    has_extras: bool,
}

/// The lengths cross the edges of a slab, a tile, a stripe, and a full round of the splits.
const CASES: [Case; 7] = [
    Case { shape: [6, 2, 40, 40], block_size: 16, len: 300, window: None, has_extras: false },
    Case { shape: [6, 2, 40, 20], block_size: 32, len: 300, window: Some(21), has_extras: true },
    Case { shape: [1, 1, 16, 8], block_size: 48, len: 2320, window: None, has_extras: false },
    Case { shape: [1, 1, 16, 8], block_size: 16, len: 2400, window: Some(2000), has_extras: false },
    Case { shape: [1, 1, 16, 16], block_size: 16, len: 270, window: Some(1), has_extras: true },
    Case { shape: [17, 1, 2, 2], block_size: 32, len: 65, window: None, has_extras: false },
    Case { shape: [2, 2, 256, 256], block_size: 16, len: 70, window: None, has_extras: true },
];

struct Inputs {
    spec: AttentionSpec,
    qkv: Vec<Vec<f32>>,
    rotations: Vec<Vec<f32>>,
    gains: Option<[Vec<f32>; 2]>,
    sinks: Option<Vec<f32>>,
}

impl Inputs {
    fn new(
        random: &mut StdRng,
        Case { shape: [heads, kv_heads, head_size, rotary_size], len, window, has_extras, .. }: Case,
    ) -> Self {
        let (score_scale, score_cap) = (0.9 / (head_size as f32).sqrt(), has_extras.then_some(1.5));
        let spec = AttentionSpec {
            heads,
            kv_heads,
            head_size,
            score_scale,
            score_cap,
            window,
            ..model().layers.remove(0).attention
        };
        let mut large = |len| Vec::from_iter(values(random, len).into_iter().map(|value| 2.5 * value));
        let qkv = (0..len).map(|_| large((heads + 2 * kv_heads) * head_size)).collect();
        let (gains, sinks) = has_extras.then(|| ([large(head_size), large(head_size)], large(heads))).unzip();
        Self { spec, qkv, gains, sinks, rotations: (0..len).map(|_| values(random, rotary_size)).collect() }
    }

    fn head(&self, position: usize, head: usize) -> &[f32] {
        &self.qkv[position][head * self.spec.head_size..][..self.spec.head_size]
    }

    fn rotated(&self, position: usize, index: usize) -> Vec<f32> {
        let (head, rotation) = (self.head(position, index), &self.rotations[position]);
        let gains = self.gains.as_ref().map(|gains| &gains[usize::from(index >= self.spec.heads)]);
        let head = gains.map_or(head.to_vec(), |gains| normalised(head, gains));
        let (mut rotated, half) = (head.clone(), rotation.len() / 2);
        for low in 0..half {
            rotated[low] = head[low] * rotation[low] - head[low + half] * rotation[half + low];
            rotated[low + half] = head[low + half] * rotation[low] + head[low] * rotation[half + low];
        }
        rotated
    }

    fn first_seen(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.spec.window.unwrap_or(usize::MAX))
    }

    fn reference(&self, position: usize) -> Vec<f32> {
        let (spec, seen) = (&self.spec, self.first_seen(position)..position + 1);
        let attend = |index: usize| {
            let (query, key_head) = (self.rotated(position, index), spec.heads + index / (spec.heads / spec.kv_heads));
            let score = |past| dot(&self.rotated(past, key_head), &query) * spec.score_scale;
            let capped = |score: f32| spec.score_cap.map_or(score, |cap| cap * (score / cap).tanh());
            let weights = Vec::from_iter(seen.clone().map(|past| capped(score(past)).exp()));
            let total = weights.iter().sum::<f32>() + self.sinks.as_ref().map_or(0.0, |sinks| sinks[index].exp());
            let channel = |channel: usize| {
                Vec::from_iter(seen.clone().map(|past| self.head(past, key_head + spec.kv_heads)[channel]))
            };
            Vec::from_iter((0..spec.head_size).map(|own| dot(&weights, &channel(own)) / total))
        };
        (0..spec.heads).flat_map(attend).collect()
    }
}

/// Returns the output, and the bytes of the first block. The cache has at least `cache_blocks`.
fn check(gpu: &mut Gpu, case @ Case { block_size, len, .. }: Case, cache_blocks: usize) -> (Vec<u32>, Vec<u8>) {
    let random = &mut StdRng::seed_from_u64(3);
    let inputs @ Inputs { spec, qkv, rotations, gains, sinks } = &Inputs::new(random, case);
    let [qkv_buffer, rotation_buffer] = [qkv, rotations].map(|rows| matrix(gpu, rows[0].len(), &rows.concat()));
    let mut faulty = qkv.clone();
    faulty[1][spec.query_size() + spec.kv_size()..].fill(f32::NAN);
    let faulty = matrix(gpu, qkv[0].len(), &faulty.concat());
    let (poison, mut output) =
        (matrix(gpu, qkv[0].len(), &vec![f32::NAN; len * qkv[0].len()]), gpu.buffer(len, spec.query_size()).unwrap());
    let head_norms = gains.clone().map(|gains| gains.map(|gains| gpu.norm(gains, EPSILON).unwrap()));
    let layer = Attention { head_norms, sinks: sinks.clone(), ..Attention::plain(spec.clone(), 0, 0) };
    let mut blocks = Vec::from_iter(0..len.div_ceil(block_size) as u32);
    let max_blocks = blocks.len().max(cache_blocks);
    let settings = CacheSettings { format: FloatFormat::F16.into(), block_size, max_bytes: usize::MAX, max_blocks };
    let (mut cache, held, _) = gpu.cache(&[&layer], settings).unwrap();
    assert_eq!(held, max_blocks);

    let mut run = |qkv, cuts: &[usize]| {
        blocks.shuffle(random);
        for Range { start, end } in cuts.windows(2).map(|cut| cut[0]..cut[1]) {
            let first = inputs.first_seen(start) / block_size;
            let tables = vec![BlockTable { first, blocks: blocks[first..end.div_ceil(block_size)].to_vec() }];
            let span = Span { request: RequestId(0), start, tokens: vec![0; end - start], tables, queries: Vec::new() };
            let batch = gpu.batch(block_size, start, &[span], 0);
            gpu.attend(&batch, &mut cache, &layer, qkv, &rotation_buffer, &mut output);
            gpu.end_step().unwrap();
        }
        (gpu.read(&output, 0..len).unwrap(), gpu.read_blocks(&cache, &blocks[..1]).unwrap())
    };
    let (whole, block) = run(&qkv_buffer, &[0, len]);
    // A fault in the second row's values shows in just the rows that see them.
    for (position, row) in run(&faulty, &[0, 30]).0.chunks(spec.query_size()).enumerate().take(30) {
        let sees_it = (inputs.first_seen(position)..=position).contains(&1);
        assert!(row.iter().all(|value| value.is_nan() == sees_it), "at {position} of {case:?}");
    }
    // What an earlier owner left in the blocks must not matter.
    assert!(run(&poison, &[0, len]).0.iter().all(|value| value.is_nan()), "a fault must show in {case:?}");
    let edges = [0, 1, 15, 16, 17, 63, 64, 255, 256, 257, 275, 276, 2047, 2048, 2049, 2254, 2255, 2256];
    let edges = Vec::from_iter(edges.into_iter().filter(|&edge| edge < len - 1).chain([len - 1]));
    assert!(bits(&run(&qkv_buffer, &[&edges[..], &[len]].concat()).0) == bits(&whole), "{case:?}");
    for position in edges {
        let actual = &whole[position * spec.query_size()..][..spec.query_size()];
        assert_close(actual, &inputs.reference(position), 6e-3, (case, position));
    }
    (bits(&whole), block)
}

#[test]
fn attention_matches_its_reference_in_the_same_bits_however_it_is_cut() {
    for adapter in adapters_by(|features| (features.f16, features.cooperative)) {
        let mut gpu = Gpu::new(&adapter).unwrap();
        CASES.into_iter().for_each(|case| drop(check(&mut gpu, case, 0)));
    }
}

#[test]
fn a_cache_larger_than_a_binding_is_split_and_holds_the_same() {
    for whole in adapters_by(|_| ()) {
        let (case, mut narrow) = (Case { len: 40, ..CASES[0] }, whole.clone());
        narrow.max_buffer_bytes = 1 << 20;
        let [whole, split] = [whole, narrow].map(|adapter: Adapter| check(&mut Gpu::new(&adapter).unwrap(), case, 300));
        assert!(whole == split);
    }
}
