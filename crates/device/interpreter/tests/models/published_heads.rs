//! Programs with just the attention of published models, whose whole layers would be too large for a test.

use flowrig_interpreter::handmade::{Kind, Layer, Model, push};
use flowrig_program::{Attend, Columns, Index, KeysAndValues, Operation, PagedCache, ProjectHeads, Selection};
use flowrig_quant::{Activation, CacheFormat};
use rand::prelude::*;

const BUDGET: usize = 2048;

/// Adds an indexer with these heads, their size and the length of a group. Only DeepSeek's has groups of one.
fn index(model: &mut Model, [heads, size, group_len]: [usize; 3]) -> Selection {
    let buffer = model.buffer((heads + 1) * size + heads);
    let norm = model.norm(vec![1.0; size]);
    let cache = PagedCache { table: 0, kv_heads: 1, key_head_size: size, value_head_size: 0 };
    let index = Index {
        queries: Columns { buffer, first: 0 },
        heads,
        query_norm: (group_len > 1).then_some(norm),
        weights: None,
        key: Columns { buffer, first: heads * size },
        key_norm: norm,
        key_bias: None,
        rotations: [model.buffer(64); 2],
        cache: push(&mut model.program.paged_caches, cache),
        selection: Selection { buffer: model.buffer(BUDGET / group_len), group_len, groups: BUDGET / group_len },
    };
    model.program.forward.push(Operation::Index(index));
    index.selection
}

/// Adds attention with these query heads, KV heads, sizes of a key and of a value, and rotated channels. It is latent
/// if its keys are narrower than its values.
fn attend(model: &mut Model, shape: [usize; 5], has_value_norm: bool, selection: Option<Selection>) {
    let [heads, kv_heads, key_head_size, value_head_size, rotary_size] = shape;
    let is_latent = key_head_size < value_head_size;
    let buffer = model.buffer((heads + kv_heads) * (key_head_size + value_head_size));
    let key_norm = (!is_latent).then(|| model.norm(vec![1.0; key_head_size]));
    let value_norm = has_value_norm.then(|| model.norm(vec![1.0; value_head_size]));
    let rotations = model.buffer(rotary_size);
    // Only Gemma 4 has the norm without being latent.
    let attend = Attend {
        queries: buffer,
        heads,
        query_norm: key_norm,
        rotations,
        stored: Some(KeysAndValues { buffer, first_key: 0, first_value: 0, key_norm, value_norm, rotations }),
        cache: push(&mut model.program.paged_caches, PagedCache { table: 0, kv_heads, key_head_size, value_head_size }),
        is_latent,
        sees_whole_crops: has_value_norm && !is_latent,
        score_scale: 1.0,
        score_cap: None,
        window: None,
        selection,
        sinks: None,
        output: model.buffer(heads * value_head_size),
    };
    model.program.forward.push(Operation::Attend(attend));
}

/// Adds latent attention, whose heads have so many `unrotated` channels outside the latent space.
fn attend_latently(model: &mut Model, heads: usize, unrotated: usize, kind: Kind, selection: Option<Selection>) {
    attend(model, [heads, 1, 64, 512, 64], true, selection);
    for inputs in [unrotated, 512] {
        let layer = Layer::new(&mut StdRng::seed_from_u64(0), kind, [inputs, 16], Activation::None);
        let linear = model.linear(vec![layer], None);
        let [input, output] = [inputs, 16].map(|columns| model.buffer(columns));
        model.program.forward.push(Operation::ProjectHeads(ProjectHeads {
            input,
            heads: 1,
            passed: 0,
            linear,
            output,
        }));
    }
}

/// Returns DeepSeek-V3.2, Gemma 4 26B, GLM-4.7-Flash, Qwen4 and Qwen3.5-35B-A3B, with caches in this format.
pub fn models(format: CacheFormat) -> [Model; 5] {
    let builders: [fn(&mut Model); 5] = [
        |model| {
            let selection = index(model, [64, 128, 1]);
            attend_latently(model, 128, 128, Kind::Bf16, Some(selection));
        },
        |model| {
            attend(model, [16, 8, 256, 256, 256], true, None);
            attend(model, [16, 2, 512, 512, 512], true, None);
        },
        |model| attend_latently(model, 20, 192, Kind::F16, None),
        |model| {
            let selection = index(model, [4, 256, 4]);
            attend(model, [16, 2, 256, 256, 64], false, Some(selection));
        },
        |model| attend(model, [16, 2, 256, 256, 64], false, None),
    ];
    builders.map(|build| {
        let mut model = Model::new(1);
        model.program.windows = vec![None];
        model.settings.cache.format = format;
        build(&mut model);
        model
    })
}
