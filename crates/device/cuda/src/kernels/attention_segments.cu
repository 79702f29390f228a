// An encoder's attention, for tasks of up to 128 queries of one segment. Positions count from the segment's first row,
// so a query meets the same tiles in any batch and in any task.
//
// No segment is split among CTAs, so there are no partitions. One state leaves the registers for RESIDENT_CTAS, of which
// one multiplies while another waits for the first tile of a short text. The host also defines HAS_DISTANCE_BIASES.
#include "attention_pipeline.cuh"

// Adds the biases to the scores of the tile that starts at `first`, in the units of those scores.
DEVICE void add_distance_biases(const Arguments& arguments, int head, float* scores, int first, const int* positions) {
    const int furthest = arguments.biased_distance;
    const float* at_zero = arguments.distance_biases + head * (2 * furthest + 1) + furthest;
    UNROLL for (int i = 0; i < TILE / 2; i++) {
        const int distance = first + lane_index() % 4 * 2 - positions[i / 2 % 2] + (i / 4 * 8 + i % 2);
        scores[i] = fmaf(at_zero[greater(lesser(distance, furthest), -furthest)], arguments.bias_scale, scores[i]);
    }
}

DEVICE void attend(const Arguments& arguments, const Task& task, int head, int pass) {
    const int warp = warp_index();
    const int first_tile = task.start / TILE;
    const int tiles = (task.end - 1) / TILE + 1 - first_tile;
    // The last pass may overlap the one before.
    const int first_channel = lesser(pass * PASS_WIDTH, VALUE_WIDTH - PASS_WIDTH);
    Pipeline pipeline = {arguments, task, head, warp, tiles, first_channel, {}};
    await_earlier_kernels();
    NO_UNROLL for (int step = 0; step < AHEAD; step++) pipeline.fetch(step);

    Queries queries;
    int positions[2];
    UNROLL for (int half = 0; half < 2; half++) {
        const Query query = query_of(task, head, 16 * warp + 8 * half + lane_index() / 4);
        positions[half] = query.position;
        queries.load(half, arguments.queries + head_index(arguments, query.row, head) * KEY_WIDTH, true);
    }
    const int reach = arguments.window - 1;
    auto sight = [&](int half) {
        const int last = lesser(positions[half] + reach, task.end - 1);
        return Sight{last, (u32)(last - positions[half] + arguments.window)};
    };
    // All queries see the whole of the tiles in this range.
    const int first_unmasked = divide_up(greater(task.first_position + task.queries - 1 - reach, 0), TILE);
    const int unmasked_end = lesser(task.first_position + arguments.window, task.end) / TILE;
    State<PASS_WIDTH> state;
    state.clear();
    float scores[TILE / 2];
    Words4 weights[TILE_SLABS];
    pipeline.land(0);

    const bool lags = warp >= WARPS / 2;
    if (USES_WARPGROUPS && lags) meet();
    multiply<false, true>(pipeline, 0, state.values, weights, scores, queries, [] {});
    for (int step = 1;; step++) {
        const int tile = first_tile + step - 1;
        if constexpr (HAS_DISTANCE_BIASES) add_distance_biases(arguments, head, scores, tile * TILE, positions);
        if (tile < first_unmasked || tile >= unmasked_end) mask<TILE>(scores, tile * TILE, sight);
        UNROLL for (int half = 0; half < 2; half++) state.weigh(arguments, half, scores, weights);
        if (step == tiles) break;
        multiply<true, true>(pipeline, step, state.values, weights, scores, queries, [] {});
    }
    multiply<true, false>(pipeline, tiles, state.values, weights, scores, queries, [] {});
    if (USES_WARPGROUPS && !lags) meet();

    UNROLL for (int half = 0; half < 2; half++) {
        const int index = 16 * warp + 8 * half + lane_index() / 4;
        state.weight[half] = sum_lanes<4>(state.weight[half]);
        if (index < task.queries) state.write(arguments, task, head, half, index, first_channel, pass * PASS_WIDTH);
    }
    meet();
}

KERNEL(attention_segments, RESIDENT_CTAS) {
    release_next_kernel();
    const TaskList& list = *arguments.list;
    const u32 heads = arguments.kv_heads;
    for (u32 round = 0; work_in_round(round) < list.count * heads * PASSES; round++) {
        const u32 work = work_in_round(round);
        attend(arguments, list.tasks[work / PASSES / heads], work / PASSES % heads, work % PASSES);
    }
    await_earlier_kernels();
}
