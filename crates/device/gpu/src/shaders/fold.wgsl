{% include "parts/quads" %}
// Attends to one split of the context in each workgroup. geometry.rs defines splits and stripes, and merge.wgsl joins
// the splits' results.
{% include "parts/faults" %}
{% include "parts/splits" %}
{% include "parts/softmax" %}
@group(0) @binding(3) var<storage, read_write> partials: array<vec4f>;

// At the end of a stripe, this skips the stripes of the other splits.
fn tile_after(start: u32) -> u32 {
    return start + TILE + select(0u, (SPLITS - 1u) * STRIPE, (start + TILE) % STRIPE == 0u);
}

fn adjusted(scores: vec4f, head: u32, distance: i32) -> vec4f {
    if arguments.score_cap == 0.0 {
        return scores;
    }
    return vec4({% for lane in "xyzw" %}soft_cap(scores.{{ lane }}, LOG2_E * arguments.score_cap), {% endfor %});
}

fn finish(folded: Folded, quad: u32, weighted: vec4f) {
    let at = partial_start(folded.row, folded.head, folded.first_start / STRIPE % SPLITS);
    partials[at + quad] = weighted;
    if quad == 0u {
        partials[at + VALUE_QUADS] = vec4(folded.peak, folded.weight_sum, 0.0, 0.0);
    }
}
