// Chooses the top experts of one row in each workgroup, and adds the row to their lists in `routes` (see experts.rs).
// Of equal scores, the first wins. A `rank` here is a place in the order of the scores.
{% include "parts/faults" %}
{% include "parts/routes" %}
const THREADS = 64u;

struct Arguments {
    first_row: u32,
    stride: u32,
    experts: u32,
    chosen: u32,
    normalises: u32,
    rows: u32,
    tile_rows: u32,
}
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> scores: array<f32>;
// Each expert has its index among those that are held here, or `NOT_HELD`.
@group(0) @binding(1) var<storage> places: array<u32>;
@group(0) @binding(2) var<storage, read_write> routes: array<atomic<u32>>;
// Each pair of a row and an expert gets that index, and the expert's weight in the row's sum.
@group(0) @binding(3) var<storage, read_write> picks: array<vec2u>;
@group(0) @binding(4) var<storage, read_write> row_counts: array<atomic<u32>>;

var<workgroup> own_scores: array<f32, {{ max_experts }}>;
var<workgroup> by_rank: array<u32, {{ max_experts }}>;

// Returns an integer that sorts as the score does. Unlike floats, these keep an order with NaN among them, so that every
// rank gets exactly one expert.
fn key(expert: u32) -> u32 {
    let bits = bitcast<u32>(own_scores[expert]);
    return select(bits | 0x80000000u, ~bits, bits > 0x80000000u);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    for (var expert = thread; expert < arguments.experts; expert += THREADS) {
        own_scores[expert] = scores[(arguments.first_row + group.x) * arguments.stride + expert];
    }
    workgroupBarrier();
    for (var expert = thread; expert < arguments.experts; expert += THREADS) {
        let own = key(expert);
        var rank = 0u;
        for (var other = 0u; other < arguments.experts; other++) {
            rank += u32(key(other) > own || (key(other) == own && other < expert));
        }
        by_rank[rank] = expert;
    }
    workgroupBarrier();
    for (var rank = thread; rank < arguments.chosen; rank += THREADS) {
        let top = own_scores[by_rank[0]];
        var total = 0.0;
        for (var other = 0u; other < select(arguments.experts, arguments.chosen, arguments.normalises == 1u); other++) {
            total += exp(own_scores[by_rank[other]] - top);
        }
        let weight = exp(own_scores[by_rank[rank]] - top) / total;
        let is_sound = is_finite(top) && is_finite(own_scores[by_rank[arguments.experts - 1u]]);
        let pair = group.x * arguments.chosen + rank;
        let place = places[by_rank[rank]];
        picks[pair] = vec2(place, select(0x7FC00000u, bitcast<u32>(weight), is_sound));
        if place != NOT_HELD {
            // A row's result does not depend on its slot, so the order of the workgroups does not matter.
            let slot = atomicAdd(&routes[PAIR_COUNTS + place], 1u);
            atomicStore(&routes[LISTS + place * arguments.rows + slot], pair);
            if slot % arguments.tile_rows == 0u {
                let task = atomicAdd(&routes[TASK_COUNT], 1u);
                atomicStore(&routes[TASKS + task], (place << 16u) | slot);
            }
            atomicAdd(&row_counts[place], 1u);
        }
    }
}
