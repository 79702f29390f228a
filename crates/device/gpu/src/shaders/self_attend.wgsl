{% include "parts/quads" %}
// Attends to a whole segment in each workgroup, in both directions. self_attention.rs describes the scratch blocks that
// hold its keys and values. A position counts from the start of its segment.
{% set own_arguments %}
    reach: u32,
    // This is an index into `tables`.
    tasks: u32,
    task_count: u32,
    // Each head has this many distance biases, which may be none.
    bias_count: u32,
{% endset %}
{% include "parts/heads" %}
{% include "parts/softmax" %}
@group(0) @binding(3) var<storage> biases: array<f32>;
@group(0) @binding(4) var<storage, read_write> output: array<f32>;

// Returns the first and the last position that a row sees.
fn seen_by(row: u32) -> vec2u {
    let position = position_of(row);
    let len = tables[block_table_of(row) - 1u];
    return vec2(position - min(position, arguments.reach), min(position + arguments.reach, len - 1u));
}

fn tile_after(start: u32) -> u32 {
    return start + TILE;
}

// The first of the four keys lies `distance` positions after the query.
fn adjusted(scores: vec4f, head: u32, distance: i32) -> vec4f {
    if arguments.bias_count == 0u {
        return scores;
    }
    let furthest = i32(arguments.bias_count / 2u);
    let places = clamp(vec4(0, 1, 2, 3) + distance + furthest, vec4(0), vec4(2 * furthest));
    let at = head * arguments.bias_count + vec4u(places);
    return fma(vec4({% for lane in "xyzw" %}biases[at.{{ lane }}], {% endfor %}), vec4(LOG2_E), scores);
}

fn finish(folded: Folded, quad: u32, weighted: vec4f) {
    let start = (arguments.first_row + folded.row) * {{ output_stride }}u + folded.head * VALUE_SIZE;
    {% for lane in range(4) %}
    if 4u * quad + {{ lane }}u < VALUE_SIZE {
        output[start + 4u * quad + {{ lane }}u] = weighted[{{ lane }}] / folded.weight_sum;
    }
    {% endfor %}
}
