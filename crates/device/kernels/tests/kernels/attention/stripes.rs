//! Sequences of many tiles, which are cut into stripes for any number of threads and share prefixes of any length.

use std::ops::Range;

use flowrig_kernels::{
    AttentionInputs, AttentionPlan, HeadKind, HeadShape, Kernels, KvCache, KvLayout, Scoring, SequenceRows,
};
use flowrig_quant::{CacheFormat, FloatFormat};

use super::{PLAIN, SINKS, Sequence};
use crate::{assert_close, bits, kernels_for_each_isa, matrix_of, nan_matrix};

/// Attends to `spans` in one step, which is planned for so many `threads`. Each has a block table and its positions.
fn attend_together(
    sequence: &Sequence,
    kernels: &mut Kernels,
    cache: &mut KvCache,
    threads: usize,
    spans: &[(Vec<u32>, Range<usize>)],
) -> Vec<Vec<f32>> {
    let rows = |all: &[Vec<f32>]| Vec::from_iter(spans.iter().flat_map(|span| all[span.1.clone()].to_vec()));
    let qkv = matrix_of(kernels, &rows(&sequence.qkv));
    let rotations = matrix_of(kernels, &rows(&sequence.rotations));
    let mut output = nan_matrix(kernels, qkv.rows(), sequence.shape.heads * sequence.shape.value_head_size);
    let spans = spans.iter().map(|(blocks, own)| SequenceRows { positions: own.clone(), blocks, first_block: 0 });
    let plan = AttentionPlan::new(16, 0, threads, spans);
    let new = Some(sequence.keys_and_values(0, &qkv, &rotations));
    // The second layer finds the plan as the first has left it.
    for _ in 0..2 {
        let inputs = AttentionInputs { queries: &qkv, rotations: &rotations, new };
        output.rows_mut().for_each(|row| row.fill(f32::NAN));
        kernels.attend(&plan, cache, Scoring { layer: 0, ..sequence.scoring }, inputs, &mut output);
    }
    output.rows_mut().map(|row| row.to_vec()).collect()
}

#[test]
fn the_bits_do_not_depend_on_stripes_or_on_who_shares_a_prefix() {
    const LEN: usize = 900;
    const TABLE_LEN: usize = LEN.div_ceil(16);
    // All branches hold the same tokens. Each has so many blocks in common with the others, and these new positions.
    let branches =
        [(48, 899..900), (48, 770..773), (20, 382..387), (40, 640..641), (8, 128..160), (33, 700..701), (2, 70..71)];
    let spans = Vec::from_iter(branches.into_iter().enumerate().map(|(index, (shared, positions))| {
        let id = |block| (block + TABLE_LEN * (index + 1) * usize::from(block >= shared)) as u32;
        (Vec::from_iter((0..TABLE_LEN).map(id)), positions)
    }));
    let options = [
        (HeadKind::Dense, None, None),
        (HeadKind::Dense, Some(300), Some(&SINKS[..])),
        (HeadKind::Dense, Some(50), None),
        (HeadKind::Sparse, None, None),
    ];
    for (kind, window, sinks) in options {
        let shape = HeadShape { heads: 4, kv_heads: 2, head_size: 8, value_head_size: 8, kind };
        let mut plain = Sequence::of_len(shape, 8, LEN);
        // With these queries, some tiles have scores too large for their weights to need no exponent.
        for row in plain.qkv.iter_mut().filter(|_| sinks.is_some()) {
            row[..8].iter_mut().for_each(|query| *query *= 14.0);
        }
        let sequence = Sequence { scoring: Scoring { window, sinks, scale: 1.0, ..PLAIN }, ..plain };
        let exact = CacheFormat::Float(FloatFormat::F32);
        let expected = sequence.reference(exact).concat();
        for format in [exact, FloatFormat::Bf16.into(), CacheFormat::Int4] {
            for mut kernels in kernels_for_each_isa(2) {
                let case = format!("{} {format} {kind:?}, window {window:?}", kernels.isa().name());
                let mut cache = kernels.kv_cache(KvLayout::new(format, 16, [(shape, 0)]), TABLE_LEN * 8).unwrap();
                let mut attend =
                    |threads, spans: &[_]| attend_together(&sequence, &mut kernels, &mut cache, threads, spans);
                let whole = attend(1, &[(spans[0].0.clone(), 0..LEN)]);
                if format == exact {
                    assert_close(&whole.concat(), &expected, 1e-4, &case);
                }
                for (table, positions) in &spans {
                    let first = table.iter().take_while(|&&block| (block as usize) < TABLE_LEN).count() * 16;
                    attend(1, &[(table.clone(), first.min(positions.start - 1)..positions.start)]);
                }
                let alone = Vec::from_iter(spans.iter().flat_map(|span| bits(&whole[span.1.clone()].concat())));
                for threads in [1, 3, 64] {
                    assert!(bits(&attend(threads, &spans).concat()) == alone, "{case}, {threads} threads");
                    assert!(bits(&attend(threads, &spans[..1])[0]) == bits(&whole[LEN - 1]), "{case}, one row");
                }
            }
        }
    }
}
