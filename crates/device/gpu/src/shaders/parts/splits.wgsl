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
{% endset %}
{% include "parts/heads" %}
const STRIPE = {{ stripe }}u;
const SPLITS = {{ splits }}u;
const LOG2_E = 1.442695041;

// Returns the first position in the window of a query.
fn first_seen_from(position: u32) -> u32 {
    return position + 1u - min(position + 1u, arguments.window);
}

// A split's partial result is its weighted values, and then a quad with its largest score and its sum of weights.
fn partial_start(row: u32, head: u32, split: u32) -> u32 {
    return (((row - arguments.round_start) * HEADS + head) * SPLITS + split) * (VALUE_QUADS + 1u);
}
