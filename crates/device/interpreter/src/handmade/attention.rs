//! Attention sublayers with random inputs, and the checks that a GPU's attention must pass.

use std::ops::Range;

use flowrig_device::{Batch, Executable};
use flowrig_program::{Attend, KeysAndValues, Operation, PagedCache};
use flowrig_step::{BlockTable, Span};
use rand::prelude::*;

use super::{Model, assert_close, bits, push, run, span, values};

#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// These are the query heads, the KV heads, the sizes of a key and of a value, and how much of a key is rotated.
    pub shape: [usize; 5],
    pub block_size: usize,
    pub len: usize,
    pub window: Option<usize>,
    /// Whether the heads have norms, a cap and sinks, and the queries have rotations of their own.
    pub has_extras: bool,
}

/// One attention sublayer, with random inputs for one sequence.
pub struct Sublayer {
    pub case: Case,
    pub attend: Attend,
    table: usize,
    pub qkv: Vec<f32>,
    pub rotations: [Vec<f32>; 2],
}

impl Sublayer {
    pub fn declare(model: &mut Model, random: &mut StdRng, case: Case, table: usize) -> Self {
        let Case { shape: [heads, kv_heads, key_head_size, value_head_size, rotary_size], len, has_extras, .. } = case;
        let columns = (heads + kv_heads) * key_head_size + kv_heads * value_head_size;
        let mut large = |len| Vec::from_iter(values(random, len).into_iter().map(|value| 2.5 * value));
        let key_rotations = model.buffer(rotary_size);
        let qkv = model.buffer(columns);
        let [query_norm, key_norm] = [(); 2].map(|()| has_extras.then(|| model.norm(large(key_head_size))));
        let first_key = heads * key_head_size;
        let first_value = first_key + kv_heads * key_head_size;
        let attend = Attend {
            queries: qkv,
            heads,
            query_norm,
            rotations: if has_extras { model.buffer(rotary_size) } else { key_rotations },
            stored: Some(KeysAndValues {
                buffer: qkv,
                first_key,
                first_value,
                key_norm,
                value_norm: None,
                rotations: key_rotations,
            }),
            cache: push(
                &mut model.program.paged_caches,
                PagedCache { table, kv_heads, key_head_size, value_head_size },
            ),
            is_latent: false,
            sees_whole_crops: false,
            selection: None,
            score_scale: 0.9 / (key_head_size as f32).sqrt(),
            score_cap: has_extras.then_some(1.5),
            window: case.window,
            sinks: has_extras.then(|| model.vector(large(heads))),
            output: model.buffer(heads * value_head_size),
        };
        Self {
            case,
            attend,
            table,
            qkv: large(len * columns),
            rotations: [(); 2].map(|()| values(random, len * rotary_size)),
        }
    }

    fn first_seen(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.case.window.unwrap_or(usize::MAX))
    }

    pub fn write(&self, executable: &mut dyn Executable, qkv: &[f32]) {
        executable.write_rows(self.attend.queries, 0..self.case.len, qkv);
        for (buffer, values) in
            [self.attend.rotations, self.attend.stored.unwrap().rotations].into_iter().zip(&self.rotations)
        {
            executable.write_rows(buffer, 0..self.case.len, values);
        }
    }

    /// Runs some positions of the sequence as one step. Each position has the row of the same number.
    pub fn step(&self, executable: &mut dyn Executable, attend: Attend, blocks: &[u32], positions: Range<usize>) {
        let first = self.first_seen(positions.start) / self.case.block_size;
        let table = BlockTable { first, blocks: blocks[first..positions.end.div_ceil(self.case.block_size)].to_vec() };
        let spans = [Span { tables: vec![table; self.table + 1], ..span(positions) }];
        run(executable, Operation::Attend(attend), &Batch::of_spans(spans[0].start, &spans));
    }

    /// Runs a step from each of the `cuts` to the next, and returns the output of all positions.
    pub fn compute(&self, executable: &mut dyn Executable, qkv: &[f32], blocks: &[u32], cuts: &[usize]) -> Vec<f32> {
        self.write(executable, qkv);
        cuts.windows(2).for_each(|cut| self.step(executable, self.attend, blocks, cut[0]..cut[1]));
        executable.read_rows(self.attend.output, 0..self.case.len).unwrap()
    }

    /// Returns the output, after checking it against the interpreter and against other ways to cut the sequence.
    pub fn check(
        &self,
        gpu: &mut dyn Executable,
        oracle: &mut dyn Executable,
        random: &mut StdRng,
        tolerance: f32,
    ) -> Vec<u32> {
        let case @ Case { shape: [heads, _, _, value_size, _], len, block_size, .. } = self.case;
        let columns = heads * value_size;
        let in_order = Vec::from_iter(0..len.div_ceil(block_size) as u32);
        let mut compute = |qkv: &[f32], cuts: &[usize]| {
            let mut blocks = in_order.clone();
            blocks.shuffle(random);
            self.compute(gpu, qkv, &blocks, cuts)
        };
        let whole = compute(&self.qkv, &[0, len]);

        // A NaN in the last channel of each of the second row's values shows in just the rows that see them.
        let mut faulty = self.qkv.clone();
        let second_row = &mut faulty[..2 * self.qkv.len() / len];
        second_row.iter_mut().rev().step_by(value_size).take(case.shape[1]).for_each(|value| *value = f32::NAN);
        for (position, row) in compute(&faulty, &[0, 30]).chunks(columns).enumerate().take(30) {
            let sees_it = (self.first_seen(position)..=position).contains(&1);
            assert!(row.iter().all(|value| value.is_nan() == sees_it), "at {position} of {case:?}");
        }
        // What an earlier owner has left in the blocks must not matter.
        assert!(compute(&vec![f32::NAN; self.qkv.len()], &[0, len]).iter().all(|value| value.is_nan()), "{case:?}");
        let edges = [0, 1, 15, 16, 17, 63, 64, 127, 128, 255, 256, 257, 275, 276, 2047, 2048, 2049, 2254, 2255, 2256];
        let edges = Vec::from_iter(edges.into_iter().filter(|&edge| edge < len - 1).chain([len - 1]));
        assert!(bits(&compute(&self.qkv, &[&edges[..], &[len]].concat())) == bits(&whole), "{case:?}");

        // The interpreter is slow, so it fills its cache with a window of one, and attends in full only at the edges.
        self.write(oracle, &self.qkv);
        self.step(oracle, Attend { window: Some(1), ..self.attend }, &in_order, 0..len);
        for position in edges {
            self.step(oracle, self.attend, &in_order, position..position + 1);
            let expected = oracle.read_rows(self.attend.output, position..position + 1).unwrap();
            assert_close(&whole[position * columns..][..columns], &expected, tolerance, (case, position));
        }
        bits(&whole)
    }
}

/// Declares cases of one block size as the sublayers of one model, each with the block table that it is paired with.
pub fn model(cases: &[(Case, usize)], min_blocks: usize) -> (Model, Vec<Sublayer>) {
    let random = &mut StdRng::seed_from_u64(3);
    let len = cases.iter().map(|(case, _)| case.len).max().unwrap();
    let mut model = Model::new(len);
    model.program.windows = vec![None; cases.iter().map(|(_, table)| table + 1).max().unwrap()];
    model.settings.cache.block_size = cases[0].0.block_size;
    model.settings.cache.max_blocks = len.div_ceil(cases[0].0.block_size).max(min_blocks);
    let sublayers = cases.iter().map(|&(case, table)| Sublayer::declare(&mut model, random, case, table)).collect();
    (model, sublayers)
}
