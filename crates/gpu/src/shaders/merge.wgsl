// One thread joins the splits of four channels of one head, in order.
{% include "heads" %}
@group(0) @binding(1) var<storage> partials: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group.x;
    let head = (group.y * 128u + thread) / HEAD_QUADS;
    let quad = (group.y * 128u + thread) % HEAD_QUADS;
    if head >= HEADS {
        return;
    }
    let splits = min(position_of(row) / STRIPE + 1u, SPLITS);
    var peak = partials[partial_start(row, head, 0u) + HEAD_QUADS].x;
    for (var split = 1u; split < splits; split++) {
        peak = max(peak, partials[partial_start(row, head, split) + HEAD_QUADS].x);
    }
    var weighted = vec4f();
    var weight_sum = 0.0;
    for (var split = 0u; split < splits; split++) {
        let at = partial_start(row, head, split);
        let shrink = exp2(partials[at + HEAD_QUADS].x - peak);
        weighted = fma(partials[at + quad], vec4(shrink), weighted);
        weight_sum = fma(partials[at + HEAD_QUADS].y, shrink, weight_sum);
    }
    {% for lane in range(4) %}
    if 4u * quad + {{ lane }}u < HEAD_SIZE {
        output[(arguments.first_row + row) * OUTPUT_STRIDE + head * HEAD_SIZE + 4u * quad + {{ lane }}u] = weighted[{{ lane }}] / weight_sum;
    }
    {% endfor %}
}
