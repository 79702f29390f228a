// Copies one row of logits in each workgroup, and applies its mask, biases and penalties. NaN and infinity stay as they
// are. The edits are those of a `Recipe`, in rising order of their ids. A *quad* is four logits. `tables` holds the
// step's lists of integers, among them the tasks that `edit_task` in sampler.rs writes.
{% include "parts/faults" %}
const THREADS = 256u;
const MINUS_INFINITY = 0xFF800000u;
const FIRST_ANSWER = {{ first_answer }}u;
const NO_TOKEN = 0xFFFFFFFFu;
const EDIT_WORDS = 4u;

struct Arguments { tasks: u32, quads: u32 }
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> tables: array<u32>;
@group(0) @binding(1) var<storage> logits: array<vec4u>;
@group(0) @binding(2) var<storage> answers: array<u32>;
@group(0) @binding(3) var<storage, read_write> edited: array<u32>;

fn has_edit(edits: u32, count: u32, id: u32) -> bool {
    var first = 0u;
    for (var left = count; left > 1u; left -= left / 2u) {
        first += select(0u, left / 2u, tables[edits + EDIT_WORDS * (first + left / 2u)] <= id);
    }
    return tables[edits + EDIT_WORDS * first] == id;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let task = arguments.tasks + 7u * group.x;
    let start = tables[task] * 4u * arguments.quads;
    let mask = tables[task + 1u];
    let mask_words = tables[task + 2u];
    let edits = tables[task + 3u];
    let edit_count = tables[task + 4u];
    let first_placeholder = edit_count - tables[task + 5u];
    let penalties = tables[task + 6u];

    for (var quad = thread; quad < arguments.quads; quad += THREADS) {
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
    for (var index = thread; index < edit_count; index += THREADS) {
        let last = edits + EDIT_WORDS * (edit_count - 1u);
        let edit = edits + EDIT_WORDS * index;
        var id = tables[edit];
        var gives_way = false;
        if index >= first_placeholder {
            id = answers[id - FIRST_ANSWER];
            gives_way = has_edit(edits, edit_count, id);
        }
        var repeats = 0u;
        for (var other = first_placeholder; other < edit_count; other++) {
            if answers[tables[edits + EDIT_WORDS * other] - FIRST_ANSWER] == id {
                repeats++;
                gives_way = gives_way || other < index;
            }
        }
        // An awaited token is missing if its logits were not finite.
        if gives_way || id == NO_TOKEN {
            continue;
        }
        let at = start + id;
        if is_finite(bitcast<f32>(edited[at])) {
            let biased = bitcast<f32>(edited[at]) + bitcast<f32>(tables[edit + 1u]);
            let repetition = bitcast<f32>(tables[select(edit, last, repeats > 0u) + 2u]);
            let penalty = bitcast<f32>(tables[penalties + tables[edit + 3u] + repeats]);
            let logit = select(biased * repetition, biased / repetition, biased > 0.0) - penalty;
            // An extreme factor must not make the row infinite.
            edited[at] = bitcast<u32>(clamp(logit, -3e38, 3e38));
        }
    }
}
