// Attends over the cache for tasks of up to 128 queries, whose time goes into the tensor cores.
//
// Registers hold two states. Beside wide queries, each lane *parks* some values of the folded one in shared memory,
// since only the end of a partition needs them. With SEES_AHEAD, the tokens of a crop see each other.
#include "attention_pipeline.cuh"

// The state of all the partitions so far.
struct Total : State<PASS_WIDTH> {
    METHOD Floats4& parked(int index) const {
        return ((Floats4*)(shared_memory() + SHARED_BYTES - PARKED_BYTES))[index / 4 * THREADS + thread_index()];
    }
    METHOD void park() const {
        UNROLL for (int i = 0; i < PARKED; i += 4) {
            parked(i) = {{values[i], values[i + 1], values[i + 2], values[i + 3]}};
        }
    }
    METHOD void add(State& partition) {
        UNROLL for (int i = 0; i < PARKED; i += 4) {
            const Floats4 four = parked(i);
            UNROLL for (int j = 0; j < 4; j++) values[i + j] = four.at[j];
        }
        absorb(partition);
        park();
    }
};

DEVICE void attend(const Arguments& arguments, const Task& task, int kv_head, int pass) {
    const int warp = warp_index();
    const int first_tile = task.start / TILE;
    const int tiles = (task.end - 1) / TILE + 1 - first_tile;
    // The last pass may overlap the one before.
    const int first_channel = lesser(pass * PASS_WIDTH, VALUE_WIDTH - PASS_WIDTH);
    Pipeline pipeline = {arguments, task, kv_head, warp, tiles, first_channel, {}};
    await_earlier_kernels();

    Queries queries;
    int positions[2];
    UNROLL for (int half = 0; half < 2; half++) {
        const Query query = query_of(task, kv_head, 16 * warp + 8 * half + lane_index() / 4);
        positions[half] = query.position;
        queries.load(half, arguments.queries + head_index(arguments, query.row, query.head) * KEY_WIDTH, true);
    }
    NO_UNROLL for (int step = 0; step < AHEAD; step++) pipeline.fetch(step);
    // All queries see the whole of the tiles in this range.
    const int last_position = task.first_position + (task.first_query + task.queries - 1) / GROUP;
    const int first_unmasked = (greater(last_position + 1 - arguments.window, 0) + TILE - 1) / TILE;
    const int unmasked_end = (task.first_position + task.first_query / GROUP + 1) / TILE;
    Total total;
    State<PASS_WIDTH> partition;
    total.clear();
    total.park();
    partition.clear();
    float scores[TILE / 2];
    Words4 weights[TILE_SLABS];
    pipeline.land(0);

    const bool lags = warp >= WARPS / 2;
    if (USES_WARPGROUPS && lags) meet();
    multiply<false, true>(pipeline, 0, partition.values, weights, scores, queries, [] {});
    for (int step = 1;; step++) {
        const int tile = first_tile + step - 1;
        UNROLL for (int i = 0; i < TILE / 2; i++) scores[i] = capped(arguments, scores[i]);
        if (tile < first_unmasked || tile >= unmasked_end) {
            mask<TILE>(scores, tile * TILE, [&](int half) {
                return sight_of<SEES_AHEAD>(arguments, task, positions[half]);
            });
        }
        UNROLL for (int half = 0; half < 2; half++) partition.weigh(arguments, half, scores, weights);
        if (step == tiles) break;
        multiply<true, true>(pipeline, step, partition.values, weights, scores, queries, [&] {
            if (starts_partition(arguments, tile + 1)) total.add(partition);
        });
    }
    multiply<true, false>(pipeline, tiles, partition.values, weights, scores, queries, [] {});
    if (USES_WARPGROUPS && !lags) meet();
    total.add(partition);

    UNROLL for (int half = 0; half < 2; half++) {
        const int index = 16 * warp + 8 * half + lane_index() / 4;
        total.finish(arguments, task, kv_head, half, index, first_channel, pass * PASS_WIDTH);
    }
    meet();
}

KERNEL(attention_prefill, 1) {
    release_next_kernel();
    const TaskList& list = *arguments.list;
    const u32 kv_heads = arguments.kv_heads;
    for (u32 round = 0; work_in_round(round) < list.count * kv_heads * PASSES; round++) {
        const u32 work = work_in_round(round);
        const Task& task = list.tasks[work / PASSES / kv_heads];
        attend(arguments, task, work / PASSES % kv_heads, work % PASSES);
    }
    await_earlier_kernels();
}
