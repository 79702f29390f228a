//! Checks the forms of attention beyond the usual one: other sources of keys and values, latent heads, selections
//! and crops.

use std::ops::Range;

use flowrig_program::{Attend, KeysAndValues, Operation, PagedCache, Selection};
use flowrig_quant::CacheFormat;
use rand::prelude::*;

use super::paged::{self, Sequence, Tokens};
use super::{Load, Model, assert_close, push, values};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    /// The queries, the keys and the values have norms and share a buffer, and the heads have a cap and sinks.
    Normalised,
    /// The same columns of another buffer are the keys and the values, and each has its own norm.
    KeysAsValues,
    /// An earlier operation with other queries stores the keys and values.
    Shared,
    Latent,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub form: Form,
    /// These are the query heads, the KV heads, the sizes of a key and of a value, and how much of a key is rotated.
    pub shape: [usize; 5],
    pub block_size: usize,
    /// This is at least 40.
    pub len: usize,
    pub window: Option<usize>,
    /// These are the length of a group and the number of groups that a row sees.
    pub selection: Option<[usize; 2]>,
    /// The positions of each crop whose tokens see each other.
    pub crops: &'static [Range<usize>],
}

impl Case {
    pub const fn new(form: Form, shape: [usize; 5], len: usize) -> Self {
        Self { form, shape, block_size: 16, len, window: None, selection: None, crops: &[] }
    }
}

pub const DENSE: [Case; 4] = [
    Case::new(Form::Normalised, [6, 2, 40, 20, 8], 70),
    Case { block_size: 32, ..Case::new(Form::KeysAsValues, [4, 2, 24, 24, 24], 70) },
    Case { window: Some(21), ..Case::new(Form::Shared, [3, 1, 32, 32, 16], 70) },
    Case::new(Form::Latent, [5, 1, 6, 42, 6], 300),
];
pub const SPARSE: [Case; 3] = [
    Case { selection: Some([1, 5]), ..Case::new(Form::Latent, [18, 1, 8, 32, 8], 70) },
    Case { selection: Some([3, 23]), block_size: 48, ..Case::new(Form::Normalised, [6, 2, 40, 20, 8], 150) },
    Case { selection: Some([1, 270]), ..Case::new(Form::Latent, [2, 1, 16, 16, 16], 330) },
];
/// These touch, lie across tiles and partitions, and end the sequence. The checks start spans within most of them.
const CROPS: &[Range<usize>] = &[0..3, 14..18, 18..19, 19..40, 50..200, 250..270, 322..330];
/// The last of these has heads beyond 256 channels.
pub const WITH_CROPS: [Case; 4] = [
    Case { crops: CROPS, ..Case::new(Form::Normalised, [6, 2, 40, 20, 8], 330) },
    Case { crops: CROPS, window: Some(21), ..Case::new(Form::Shared, [2, 1, 32, 32, 16], 330) },
    Case { crops: CROPS, window: Some(90), block_size: 32, ..Case::new(Form::KeysAsValues, [1, 1, 24, 24, 24], 330) },
    Case { crops: &[2..9, 14..62], ..Case::new(Form::KeysAsValues, [2, 1, 272, 272, 128], 118) },
];
/// These have the heads of Gemma 4 and of DeepSeek V3.
pub const WIDE: [Case; 2] =
    [Case::new(Form::KeysAsValues, [4, 2, 512, 512, 128], 70), Case::new(Form::Latent, [17, 1, 64, 512, 64], 70)];
/// These have the numbers of heads and the budgets of real models, and are slow without a real GPU.
pub const LARGE: [Case; 4] = [
    Case::new(Form::Latent, [128, 1, 64, 512, 64], 70),
    Case { selection: Some([1, 40]), ..Case::new(Form::Latent, [64, 1, 64, 512, 64], 70) },
    Case { selection: Some([4, 16]), ..Case::new(Form::Normalised, [24, 2, 256, 256, 64], 100) },
    Case { selection: Some([4, 512]), ..Case::new(Form::Latent, [1, 1, 16, 16, 16], 2200) },
];

/// Returns a random selection for each of these positions.
pub(crate) fn random_selections(
    random: &mut StdRng,
    selection: Selection,
    positions: impl Iterator<Item = usize>,
) -> Vec<f32> {
    let row = |position: usize| {
        let mut groups = Vec::from_iter(0..selection.candidates(position));
        groups.shuffle(random);
        groups.truncate(selection.groups);
        groups.sort_unstable();
        groups.into_iter().map(|group| group as f32).chain(std::iter::repeat(-1.0)).take(selection.groups)
    };
    positions.flat_map(row).collect()
}

/// Adds the case's operations to the model, and returns them. Only the first stores keys and values.
fn declare(model: &mut Model, random: &mut StdRng, case: Case) -> Vec<Attend> {
    let Case { form, shape: [heads, kv_heads, key_head_size, value_head_size, rotary_size], .. } = case;
    let is_latent = form == Form::Latent;
    let query_size = key_head_size + if is_latent { value_head_size } else { 0 };
    let [keys, all_values] = [key_head_size, value_head_size].map(|size| kv_heads * size);
    let (queries, buffer, first_key, first_value) = match form {
        Form::Normalised | Form::Shared => {
            let qkv = model.buffer(heads * query_size + keys + all_values + 3);
            (qkv, qkv, heads * query_size, heads * query_size + keys)
        }
        Form::KeysAsValues => (model.buffer(heads * query_size), model.buffer(5 + keys.max(all_values)), 5, 5),
        Form::Latent => (model.buffer(heads * query_size), model.buffer(7 + all_values + keys), 7 + all_values, 7),
    };
    let mut large = |len| Vec::from_iter(values(random, len).into_iter().map(|value| 2.5 * value));
    let stored = KeysAndValues {
        buffer,
        first_key,
        first_value,
        key_norm: (!is_latent).then(|| model.norm(large(key_head_size))),
        value_norm: Some(model.norm(large(value_head_size))),
        rotations: model.buffer(rotary_size),
    };
    let selection = |[group_len, groups]: [usize; 2]| Selection { buffer: model.buffer(groups), group_len, groups };
    let selection = case.selection.map(selection);
    let first = Attend {
        queries,
        heads,
        query_norm: (!is_latent).then(|| model.norm(large(query_size))),
        rotations: if form == Form::Normalised { model.buffer(rotary_size) } else { stored.rotations },
        stored: Some(stored),
        cache: push(&mut model.program.paged_caches, PagedCache { table: 0, kv_heads, key_head_size, value_head_size }),
        is_latent,
        sees_whole_crops: !case.crops.is_empty(),
        score_scale: 0.9 / (query_size as f32).sqrt(),
        score_cap: (form == Form::Normalised).then_some(1.5),
        window: case.window,
        selection,
        sinks: (form == Form::Normalised).then(|| model.vector(large(heads))),
        output: model.buffer(heads * value_head_size),
    };
    let second =
        (form == Form::Shared).then(|| Attend { queries: model.buffer(heads * query_size), stored: None, ..first });
    let all = Vec::from_iter([first].into_iter().chain(second));
    model.program.forward.extend(all.iter().copied().map(Operation::Attend));
    all
}

/// Checks that attention is within `tolerance` of the interpreter, in the same bits however its positions are computed.
pub fn check(load: Load, case: Case, format: CacheFormat, tolerance: f32) {
    let random = &mut StdRng::seed_from_u64(3);
    let Case { len, block_size, .. } = case;
    let mut model = paged::model(len, block_size, format);
    let attends = declare(&mut model, random, case);
    let first = attends[0];
    let stored = first.stored.expect("the first operation stores");
    let mut fill = |mut buffers: Vec<usize>, size: f32| {
        buffers.dedup();
        let rows = |buffer: usize| {
            let values = values(random, len * model.program.buffers[buffer].columns);
            (buffer, values.into_iter().map(|value| size * value).collect())
        };
        Vec::from_iter(buffers.into_iter().map(rows))
    };
    let activations = fill([stored.buffer].into_iter().chain(attends.iter().map(|own| own.queries)).collect(), 2.5);
    let mut positional = fill(vec![first.rotations, stored.rotations], 1.0);
    positional.extend(first.selection.map(|own| (own.buffer, random_selections(random, own, 0..len))));
    let sequence = Sequence { model: &model, activations, positional, output: first.output, crops: case.crops };

    let budget = first.selection.map_or(0, |selection| selection.first_sparse_position());
    let mut edges = vec![0, 1, 15, 17, 64, 255, 257, budget.saturating_sub(1), budget, budget + 1, len - 1];
    edges.retain(|&edge| edge < len);
    edges.sort_unstable();
    edges.dedup();
    let name = format!("{case:?} in {format}");
    let [whole, faulty] = sequence.check_bits(load(&model).as_mut(), &edges, &name);
    assert!(faulty.iter().all(|value| value.is_nan()), "a fault is lost in {name}");

    // The interpreter is slow, so it fills its cache with a window of one, and attends in full only at the edges.
    let mut oracle = model.interpreted();
    let blocks = sequence.blocks_in_order();
    let filling = Operation::Attend(Attend { window: Some(1), selection: None, sees_whole_crops: false, ..first });
    sequence.run(oracle.as_mut(), &[filling], &[sequence.span(&blocks, 0..len)], Tokens::Right);
    for position in edges {
        let expected = sequence.step(oracle.as_mut(), &[sequence.span(&blocks, position..position + 1)], Tokens::Right);
        assert_close(&whole[position * whole.len() / len..][..expected.len()], &expected, tolerance, (&name, position));
    }
}
