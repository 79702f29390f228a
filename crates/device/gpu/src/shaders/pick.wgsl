// Chooses the top experts of one row in each workgroup, and adds the row to their lists in `routes` (see experts.rs).
// Of equal scores, the first wins. A `rank` here is a place in the order of the scores.
{% include "parts/sigmoid" %}
{% include "parts/routes" %}
// Sigmoids come with up to 512 experts, each of which is compared with all others.
const THREADS = {{ 256 if has_sigmoids else 64 }}u;

struct Arguments {
    first_row: u32,
    stride: u32,
    experts: u32,
    chosen: u32,
    normalises: u32,
    rows: u32,
    tile_rows: u32,
    scale: f32,
    has_choice_bias: u32,
    has_expert_scales: u32,
    groups: u32,
    chosen_groups: u32,
    epsilon: f32,
}
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> scores: array<f32>;
// Each expert has its index among those that are held here, or `NOT_HELD`.
@group(0) @binding(1) var<storage> places: array<u32>;
@group(0) @binding(2) var<storage> choice_bias: array<f32>;
@group(0) @binding(3) var<storage> expert_scales: array<f32>;
@group(0) @binding(4) var<storage, read_write> routes: array<atomic<u32>>;
// Each pair of a row and an expert gets that index, and the expert's weight in the row's sum.
@group(0) @binding(5) var<storage, read_write> picks: array<vec2u>;
@group(0) @binding(6) var<storage, read_write> row_counts: array<atomic<u32>>;

// These are what the experts are ranked by.
var<workgroup> own_scores: array<f32, {{ max_experts }}>;
var<workgroup> by_rank: array<u32, {{ max_experts }}>;

// Returns an integer that sorts as the score does. Unlike floats, these keep an order with NaN among them, so that
// every rank gets exactly one expert.
fn key(expert: u32) -> u32 {
    let bits = bitcast<u32>(own_scores[expert]);
    return select(bits | 0x80000000u, ~bits, bits > 0x80000000u);
}

{% if has_sigmoids %}
const LOWEST = -3.0e38;
var<workgroup> group_scores: array<f32, {{ max_groups }}>;

// Puts the experts outside the best groups below all others. A fault stays, so that it is found among the ranks.
fn limit_to_groups(thread: u32) {
    let size = arguments.experts / arguments.groups;
    if thread < arguments.groups {
        var best = vec2(LOWEST);
        for (var expert = thread * size; expert < (thread + 1u) * size; expert++) {
            best = vec2(max(best.x, own_scores[expert]), max(best.y, min(best.x, own_scores[expert])));
        }
        group_scores[thread] = best.x + best.y;
    }
    workgroupBarrier();
    for (var expert = thread; expert < arguments.experts; expert += THREADS) {
        let own = group_scores[expert / size];
        var rank = 0u;
        for (var other = 0u; other < arguments.groups; other++) {
            rank += u32(group_scores[other] > own || (group_scores[other] == own && other < expert / size));
        }
        if rank >= arguments.chosen_groups {
            own_scores[expert] = keeping_fault(LOWEST, own_scores[expert]);
        }
    }
    workgroupBarrier();
}

// `start` is where the row's scores are.
fn weight_of(rank: u32, start: u32) -> f32 {
    var total = 0.0;
    for (var other = 0u; other < arguments.chosen; other++) {
        total += sigmoid(scores[start + by_rank[other]]);
    }
    return sigmoid(scores[start + by_rank[rank]]) / select(1.0, total + arguments.epsilon, arguments.normalises == 1u);
}
{% else %}
fn weight_of(rank: u32, start: u32) -> f32 {
    let top = own_scores[by_rank[0]];
    var total = 0.0;
    for (var other = 0u; other < select(arguments.experts, arguments.chosen, arguments.normalises == 1u); other++) {
        total += exp(own_scores[by_rank[other]] - top);
    }
    return exp(own_scores[by_rank[rank]] - top) / total;
}
{% endif %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let start = (arguments.first_row + group.x) * arguments.stride;
    for (var expert = thread; expert < arguments.experts; expert += THREADS) {
        var score = {{ "sigmoid" if has_sigmoids else "" }}(scores[start + expert]);
        if arguments.has_choice_bias == 1u {
            score += choice_bias[expert];
        }
        own_scores[expert] = score;
    }
    workgroupBarrier();
    {% if has_sigmoids %}
    if arguments.chosen_groups < arguments.groups {
        limit_to_groups(thread);
    }
    {% endif %}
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
        var weight = weight_of(rank, start) * arguments.scale;
        if arguments.has_expert_scales == 1u {
            weight *= expert_scales[by_rank[rank]];
        }
        let is_sound = is_finite(own_scores[by_rank[0]]) && is_finite(own_scores[by_rank[arguments.experts - 1u]]);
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
