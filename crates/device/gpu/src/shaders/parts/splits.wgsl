// What fold.wgsl and merge.wgsl share. Both work on the rows of one *round*, which attention_plan.rs describes.
{% set own_arguments %}
    round_start: u32,
    window: u32,
    // This is an index into `tables`.
    tasks: u32,
    task_count: u32,
    // A cap of zero stands for none.
    score_cap: f32,
    has_sinks: u32,
    // If rows see ahead, `tables` holds the last position that each of them sees, from the index `last_seen` on.
    sees_ahead: u32,
    last_seen: u32,
{% endset %}
{% include "parts/heads" %}
const STRIPE = {{ stripe }}u;
const SPLITS = {{ splits }}u;

// Returns the first and the last position that a row sees.
fn seen_by(row: u32) -> vec2u {
    let position = position_of(row);
    var last = position;
    if arguments.sees_ahead == 1u {
        last = tables[arguments.last_seen + row];
    }
    return vec2(position + 1u - min(position + 1u, arguments.window), last);
}

// A split's partial result is its weighted values, and then a quad with its largest score and its sum of weights.
fn partial_start(row: u32, head: u32, split: u32) -> u32 {
    return (((row - arguments.round_start) * HEADS + head) * SPLITS + split) * (VALUE_QUADS + 1u);
}
