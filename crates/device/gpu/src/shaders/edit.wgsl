// One workgroup copies one row of logits, with its mask, biases and penalties applied. A fault stays what it is.
{% include "parts/faults" %}
const THREADS = 256u;
const MINUS_INFINITY = 0xFF800000u;

struct Arguments { tasks: u32, stride: u32 }
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> tables: array<u32>;
@group(0) @binding(1) var<storage> logits: array<vec4u>;
@group(0) @binding(2) var<storage, read_write> edited: array<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let task = arguments.tasks + 5u * group.x;
    let start = tables[task] * arguments.stride;
    let mask = tables[task + 1u];
    let mask_words = tables[task + 2u];
    let edits = tables[task + 3u];
    let edit_count = tables[task + 4u];

    for (var quad = thread; quad < arguments.stride / 4u; quad += THREADS) {
        let bits = logits[start / 4u + quad];
        var allowed = 15u;
        if quad / 8u < mask_words {
            allowed = tables[mask + quad / 8u] >> (quad % 8u * 4u);
        }
        {% for lane in range(4) %}
        {
            let stays = (allowed & {{ 2 ** lane }}u) != 0u || !is_finite(bitcast<f32>(bits[{{ lane }}]));
            edited[start + 4u * quad + {{ lane }}u] = select(MINUS_INFINITY, bits[{{ lane }}], stays);
        }
        {% endfor %}
    }
    storageBarrier();
    for (var edit = edits + 4u * thread; edit < edits + 4u * edit_count; edit += 4u * THREADS) {
        let at = start + tables[edit];
        if is_finite(bitcast<f32>(edited[at])) {
            let biased = bitcast<f32>(edited[at]) + bitcast<f32>(tables[edit + 1u]);
            let repetition = bitcast<f32>(tables[edit + 2u]);
            let logit = select(biased * repetition, biased / repetition, biased > 0.0) - bitcast<f32>(tables[edit + 3u]);
            // An extreme factor must not make the row infinite.
            edited[at] = bitcast<u32>(clamp(logit, -3e38, 3e38));
        }
    }
}
