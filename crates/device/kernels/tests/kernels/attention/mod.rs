//! The attention kernel against a plain softmax, and against itself when its rows are cut or batched differently.

mod stripes;

use flowrig_kernels::{
    AttentionInputs, AttentionPlan, HeadKind, HeadShape, Kernels, KeysAndValues, KvCache, KvLayout, Matrix, Norm,
    Scoring, SequenceRows,
};
use flowrig_quant::cache::Head;
use flowrig_quant::{CacheFormat, FloatFormat};

use crate::{assert_close, bits, dot, isas, kernels_for_each_isa, matrix_of, nan_matrix, normalised, random_rows};

const TOKENS: usize = 140;
const BLOCKS: [u32; 9] = [7, 2, 5, 0, 8, 1, 6, 3, 4];
const PLAIN: Scoring =
    Scoring { layer: 2, query_norm: None, scale: 1.0, cap: None, window: None, selection: None, sinks: None };
const SINKS: [f32; 4] = [-30.0, 0.5, 3.0, 12.0];
/// The formats of the cache, each with its tolerance. The reference quantizes as the integer formats do, so theirs only
/// covers a scale or minimum that another order of summation rounds the other way.
const FORMATS: [(CacheFormat, f32); 5] = [
    (CacheFormat::Float(FloatFormat::Bf16), 1e-2),
    (CacheFormat::Float(FloatFormat::F16), 1e-3),
    (CacheFormat::Float(FloatFormat::F32), 1e-5),
    (CacheFormat::Int8, 1e-3),
    (CacheFormat::Int4, 1e-3),
];

/// Returns what a key or value becomes in the cache, apart from the rounding of floats.
fn stored(head: &[f32], format: CacheFormat) -> Vec<f32> {
    let bits = match format {
        CacheFormat::Float(_) => return head.to_vec(),
        CacheFormat::Int8 => 8,
        CacheFormat::Int4 => 4,
    };
    Head::encode(head, bits).decode()[..head.len()].to_vec()
}

/// The inputs of attention for one sequence.
struct Sequence {
    shape: HeadShape,
    qkv: Vec<Vec<f32>>,
    rotations: Vec<Vec<f32>>,
    scoring: Scoring<'static>,
    /// The gains of the norms of the queries and of the keys.
    gains: Option<[Vec<f32>; 2]>,
}

impl Sequence {
    fn new(heads: usize, kv_heads: usize, head_size: usize, rotated: usize) -> Self {
        Self::of_shape(
            HeadShape { heads, kv_heads, head_size, value_head_size: head_size, kind: HeadKind::Dense },
            rotated,
        )
    }

    fn of_shape(shape: HeadShape, rotated: usize) -> Self {
        Self::of_len(shape, rotated, TOKENS)
    }

    fn of_len(shape: HeadShape, rotated: usize, tokens: usize) -> Self {
        let HeadShape { heads, kv_heads, head_size, value_head_size, .. } = shape;
        let rotation = |position: usize| {
            let angles = (0..rotated / 2).map(move |pair| position as f32 * 0.7f32.powi(pair as i32));
            angles.clone().map(f32::cos).chain(angles.map(f32::sin)).collect()
        };
        let qkv = random_rows(1, tokens, (heads + kv_heads) * head_size + kv_heads * value_head_size);
        let scoring = Scoring { scale: (head_size as f32).sqrt().recip(), ..PLAIN };
        Self { shape, qkv, rotations: (0..tokens).map(rotation).collect(), scoring, gains: None }
    }

    fn value(&self, position: usize, kv_head: usize) -> &[f32] {
        let HeadShape { heads, kv_heads, head_size, value_head_size, .. } = self.shape;
        &self.qkv[position][(heads + kv_heads) * head_size + kv_head * value_head_size..][..value_head_size]
    }

    fn rotated_head(&self, position: usize, head: usize) -> Vec<f32> {
        let mut values = self.qkv[position][head * self.shape.head_size..][..self.shape.head_size].to_vec();
        let half = self.rotations[0].len() / 2;
        if let Some(gains) = &self.gains {
            values = normalised(&values, &gains[usize::from(head >= self.shape.heads)], 0.1);
        }
        for pair in 0..half {
            let (cos, sin) = (self.rotations[position][pair], self.rotations[position][half + pair]);
            let (low, high) = (values[pair], values[half + pair]);
            (values[pair], values[half + pair]) = (low * cos - high * sin, high * cos + low * sin);
        }
        values
    }

    fn reference(&self, format: CacheFormat) -> Vec<Vec<f32>> {
        let HeadShape { heads, kv_heads, value_head_size, .. } = self.shape;
        let tokens = self.qkv.len();
        let mut rows = vec![Vec::new(); tokens];
        for head in 0..heads {
            let kv_head = head / (heads / kv_heads);
            let keys =
                Vec::from_iter((0..tokens).map(|past| stored(&self.rotated_head(past, heads + kv_head), format)));
            let values = Vec::from_iter((0..tokens).map(|past| stored(self.value(past, kv_head), format)));
            for (position, row) in rows.iter_mut().enumerate() {
                let query = self.rotated_head(position, head);
                let Scoring { scale, cap, window, sinks, .. } = self.scoring;
                let capped = |score: f32| f64::from(cap.map_or(score, |cap| cap * (score / cap).tanh()));
                let seen = (position + 1).saturating_sub(window.unwrap_or(tokens))..=position;
                let weights =
                    Vec::from_iter(keys[seen.clone()].iter().map(|key| capped(dot(&query, key) * scale).exp()));
                let sink = sinks.map_or(0.0, |sinks| f64::from(sinks[head]).exp());
                let total = sink + weights.iter().sum::<f64>();
                let mut mixed = vec![0.0; value_head_size];
                for (past, weight) in seen.zip(&weights) {
                    for (sum, value) in mixed.iter_mut().zip(&values[past]) {
                        *sum += (weight / total) as f32 * value;
                    }
                }
                row.extend(mixed);
            }
        }
        rows
    }

    fn keys_and_values<'a>(&self, layer: usize, matrix: &'a Matrix, rotations: &'a Matrix) -> KeysAndValues<'a> {
        let HeadShape { heads, kv_heads, head_size, .. } = self.shape;
        let (first_key, first_value) = (heads * head_size, (heads + kv_heads) * head_size);
        KeysAndValues { layer, matrix, first_key, first_value, key_norm: None, value_norm: None, rotations }
    }

    /// Returns a cache in which an earlier owner has left NaN everywhere.
    fn used_cache(&self, kernels: &mut Kernels, format: CacheFormat, block_size: usize) -> KvCache {
        let mut cache = kernels
            .kv_cache(KvLayout::new(format, block_size, [1, 0, 1].map(|table| (self.shape, table))), BLOCKS.len())
            .unwrap();
        let tokens = BLOCKS.len() * block_size;
        let qkv = nan_matrix(kernels, tokens, self.qkv[0].len());
        let rotations = nan_matrix(kernels, tokens, 2);
        let plan = AttentionPlan::new(
            block_size,
            0,
            1,
            [SequenceRows { positions: 0..tokens, blocks: &BLOCKS, first_block: 0 }],
        );
        kernels.store_kv(&plan, &mut cache, &self.keys_and_values(PLAIN.layer, &qkv, &rotations));
        cache
    }

    fn attend(&self, kernels: &mut Kernels, format: CacheFormat, block_size: usize, chunk: usize) -> Vec<Vec<f32>> {
        let mut cache = self.used_cache(kernels, format, block_size);
        let (qkv, rotations) = (matrix_of(kernels, &self.qkv), matrix_of(kernels, &self.rotations));
        let mut output = nan_matrix(kernels, TOKENS, self.shape.heads * self.shape.value_head_size);
        let norms = self.gains.clone().map(|gains| gains.map(|gains| Norm::new(gains, 0.1)));
        let [query_norm, key_norm] = [0, 1].map(|side| norms.as_ref().map(|norms| &norms[side]));
        let scoring = Scoring { query_norm, ..self.scoring };
        let new = KeysAndValues { key_norm, ..self.keys_and_values(scoring.layer, &qkv, &rotations) };
        for start in (0..TOKENS).step_by(chunk) {
            let first_block = (start + 1).saturating_sub(scoring.window.unwrap_or(TOKENS)) / block_size;
            let rows = SequenceRows {
                positions: start..TOKENS.min(start + chunk),
                blocks: &BLOCKS[first_block..],
                first_block,
            };
            let plan = AttentionPlan::new(block_size, start, kernels.threads(), [rows]);
            let inputs = AttentionInputs { queries: &qkv, rotations: &rotations, new: Some(new) };
            kernels.attend(&plan, &mut cache, scoring, inputs, &mut output);
        }
        output.rows_mut().map(|row| row.to_vec()).collect()
    }
}

/// Returns sequences with windows around the edges of slabs and tiles, each with some of the other options.
fn sequences_with_options() -> impl Iterator<Item = Sequence> {
    [1, 2, 16, 17, 64, 128, 129, 139].into_iter().enumerate().map(|(index, window)| {
        let plain = Sequence::new(4, 2, 20, 12);
        let has = |bit: usize| index & bit != 0;
        let cap = has(1).then_some(0.8);
        let sinks = has(2).then_some(&SINKS[..]);
        let gains = has(4).then(|| [2, 3].map(|seed| random_rows(seed, 1, 20).remove(0)));
        Sequence { scoring: Scoring { window: Some(window), scale: 0.4, cap, sinks, ..PLAIN }, gains, ..plain }
    })
}

#[test]
fn attention_matches_the_reference_for_every_shape_and_option() {
    let shapes = [(6, 2, 64, 64), (2, 2, 6, 6), (7, 1, 16, 8), (2, 1, 100, 100), (1, 1, 96, 32), (1, 1, 512, 64)];
    let plain = shapes.map(|(heads, kv_heads, head_size, rotated)| Sequence::new(heads, kv_heads, head_size, rotated));
    plain.iter().for_each(check_against_reference);
    sequences_with_options().for_each(|sequence| check_against_reference(&sequence));
}

/// The sizes lie below, on and above the width of a vector, and of the register tile of the widest instruction set.
#[test]
fn values_may_be_wider_or_narrower_than_keys() {
    for (head_size, value_head_size) in [(16, 15), (16, 17), (66, 16), (6, 63), (96, 64), (32, 65)] {
        let sequence = Sequence::of_shape(
            HeadShape { heads: 2, kv_heads: 2, head_size, value_head_size, kind: HeadKind::Dense },
            6,
        );
        check_against_reference(&sequence);
        check_bits(sequence);
    }
    let shape = HeadShape { heads: 4, kv_heads: 2, head_size: 192, value_head_size: 128, kind: HeadKind::Dense };
    assert_eq!(KvLayout::new(FloatFormat::Bf16.into(), 16, [(shape, 0)]).block_bytes(), 16 * 2 * (192 + 128) * 2);
}

fn check_against_reference(sequence: &Sequence) {
    for (format, tolerance) in FORMATS {
        let expected = sequence.reference(format);
        // Undoing the Hadamard transform gathers the error of a minimum from all channels into the first.
        let gain =
            if let CacheFormat::Float(_) = format { 1.0 } else { (sequence.shape.value_head_size as f32).sqrt() };
        for mut kernels in kernels_for_each_isa(2) {
            let case = format!("{} {format} {:?}", kernels.isa().name(), sequence.shape);
            let actual = sequence.attend(&mut kernels, format, 16, 37);
            assert_close(&actual.concat(), &expected.concat(), gain * tolerance, &case);
        }
    }
}

/// Returns a sequence whose keys grow, so that later tiles overtake the running maximum.
fn sequence_with_rising_scores() -> Sequence {
    let mut sequence = Sequence::new(3, 1, 32, 32);
    for (position, row) in sequence.qkv.iter_mut().enumerate() {
        row[3 * 32..4 * 32].iter_mut().for_each(|key| *key *= 1.04f32.powi(position as i32));
    }
    sequence
}

#[test]
fn scores_far_above_the_first_tile_are_rescaled() {
    let sequence = sequence_with_rising_scores();
    for (format, tolerance) in [(FloatFormat::F32.into(), 1e-4), (CacheFormat::Int4, 1e-2)] {
        let expected = sequence.reference(format).concat();
        for mut kernels in kernels_for_each_isa(2) {
            let actual = sequence.attend(&mut kernels, format, 16, TOKENS);
            assert_close(&actual.concat(), &expected, tolerance, kernels.isa().name());
        }
    }
}

#[test]
fn scores_beyond_the_range_of_their_powers_get_an_exponent() {
    for offset in [-300.0, -45.0, 45.0, 300.0] {
        // The last channel is not rotated, and adds the same to all scores, which changes no softmax.
        let [mut plain, mut shifted] = [(); 2].map(|()| Sequence::new(1, 1, 16, 8));
        for (plain, shifted) in plain.qkv.iter_mut().zip(&mut shifted.qkv) {
            plain[15] = 0.0;
            shifted[15] = 4.0;
            shifted[31] = offset;
        }
        for (format, tolerance) in [FORMATS[0], (FloatFormat::F32.into(), 1e-4)] {
            for mut kernels in kernels_for_each_isa(2) {
                let actual = shifted.attend(&mut kernels, format, 16, 37).concat();
                assert_close(&actual, &plain.reference(format).concat(), tolerance, kernels.isa().name());
            }
        }
    }
}

#[test]
fn a_nan_in_a_key_or_value_is_not_quantized_away() {
    for (column, format) in [60, 110].into_iter().flat_map(|column| FORMATS.map(|(format, _)| (column, format))) {
        let mut sequence = Sequence::new(1, 1, 40, 8);
        sequence.qkv[71][column] = f32::NAN;
        for mut kernels in kernels_for_each_isa(1) {
            let rows = sequence.attend(&mut kernels, format, 16, 1);
            let has_nan = rows.iter().map(|row| row.iter().any(|value| value.is_nan()));
            assert!(has_nan.eq((0..TOKENS).map(|position| position >= 71)), "{} {format}", kernels.isa().name());
        }
    }
}

#[test]
fn the_bits_do_not_depend_on_chunks_blocks_or_threads() {
    sequences_with_options().chain([sequence_with_rising_scores()]).for_each(check_bits);
}

fn check_bits(sequence: Sequence) {
    for (isa, format) in isas().flat_map(|isa| FORMATS.map(|(format, _)| (isa, format))) {
        let run = |threads, block_size, chunk| {
            bits(&sequence.attend(&mut Kernels::new(isa, threads).unwrap(), format, block_size, chunk).concat())
        };
        let whole = run(1, 16, TOKENS);
        for (threads, block_size, chunk) in [(1, 16, 1), (3, 32, 7), (2, 48, 64), (2, 128, 65)] {
            assert!(run(threads, block_size, chunk) == whole, "{} {format} chunks of {chunk}", isa.name());
        }
    }
}

#[test]
#[should_panic(expected = "two sequences write block 3")]
fn a_plan_with_two_writers_of_one_slab_is_refused() {
    let spans = [0..2, 5..6].map(|positions| SequenceRows { positions, blocks: &[3], first_block: 0 });
    let sequence = sequence_with_rising_scores();
    let mut kernels = kernels_for_each_isa(1).next().unwrap();
    let mut cache = kernels.kv_cache(KvLayout::new(FORMATS[0].0, 16, [(sequence.shape, 0)]), 4).unwrap();
    let [qkv, rotations] = [&sequence.qkv, &sequence.rotations].map(|rows| matrix_of(&mut kernels, &rows[..3]));
    kernels.store_kv(&AttentionPlan::new(16, 0, 1, spans), &mut cache, &sequence.keys_and_values(0, &qkv, &rotations));
}
