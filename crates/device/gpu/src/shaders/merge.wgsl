// Joins the partial attention results that fold.wgsl has left for each *split* of a row's context (see geometry.rs), in
// order. There is a thread for each *quad* of four channels. An attention sink counts as one more score, which has no
// value.
{% include "parts/splits" %}
@group(0) @binding(1) var<storage> partials: array<vec4f>;
@group(0) @binding(2) var<storage> sinks: array<f32>;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;

const OUTPUT_STRIDE = {{ output_stride }}u;

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = arguments.round_start + group.x;
    let head = (group.y * 128u + thread) / VALUE_QUADS;
    let quad = (group.y * 128u + thread) % VALUE_QUADS;
    if head >= HEADS {
        return;
    }
    let seen = seen_by(row);
    let first_stripe = seen.x / STRIPE;
    let end_stripe = min(seen.y / STRIPE + 1u, first_stripe + SPLITS);
    var sink = -1e30;
    if arguments.has_sinks == 1u {
        sink = LOG2_E * sinks[head];
    }
    var peak = sink;
    for (var stripe = first_stripe; stripe < end_stripe; stripe++) {
        peak = max(peak, partials[partial_start(row, head, stripe % SPLITS) + VALUE_QUADS].x);
    }
    var weighted = vec4f();
    var weight_sum = exp2(sink - peak);
    for (var stripe = first_stripe; stripe < end_stripe; stripe++) {
        let at = partial_start(row, head, stripe % SPLITS);
        let shrink = exp2(partials[at + VALUE_QUADS].x - peak);
        weighted = fma(partials[at + quad], vec4(shrink), weighted);
        weight_sum = fma(partials[at + VALUE_QUADS].y, shrink, weight_sum);
    }
    {% for lane in range(4) %}
    if 4u * quad + {{ lane }}u < VALUE_SIZE {
        output[(arguments.first_row + row) * OUTPUT_STRIDE + head * VALUE_SIZE + 4u * quad + {{ lane }}u] = weighted[{{ lane }}] / weight_sum;
    }
    {% endfor %}
}
