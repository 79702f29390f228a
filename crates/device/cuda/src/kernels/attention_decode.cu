// Attends for tasks of up to 16 queries, whose time goes into reading the cache.
//
// The four warps of a CTA share each tile. Each copies one slab and scores its keys. They exchange the scores, all
// compute the same weights, and each sums a quarter of the values' channels. A tile is two steps of the pipeline: its
// keys, and its values.
#include "attention_copies.cuh"
#include "attention_heads.cuh"
#include "attention_softmax.cuh"

static_assert(WARPS == TILE_SLABS, "each warp has one slab of a tile");

using Keys = Part<KEY_WIDTH>;
using Values = Part<VALUE_WIDTH>;
constexpr int WIDE_SLAB = greater(Keys::WIDE_BYTES, Values::WIDE_BYTES);
constexpr int COPIED_SLAB = greater(Keys::COPIED_BYTES, Values::COPIED_BYTES);
using Buffers = Stages<TILE_SLABS * WIDE_SLAB, TILE_SLABS * COPIED_SLAB>;

constexpr int WARP_COLUMNS = 16 * divide_up(VALUE_WIDTH / 16, WARPS);
constexpr int TASK_QUERIES = 16;

// What the warps tell each other. It follows the pipeline's buffers.
struct Exchange {
    Floats4 scores[2][TILE_SLABS][32];
    // These hold the heads of a row that this kernel prepares itself. The padding avoids bank conflicts.
    alignas(16) u16 queries[IS_QUANTIZED ? 1 : lesser(GROUP, TASK_QUERIES)][KEY_WIDTH + 8];
    alignas(16) u16 key[KEY_WIDTH];
    alignas(16) u16 value[VALUE_WIDTH];
    u32 splits_done;
};
static_assert(Buffers::BYTES + sizeof(Exchange) <= SHARED_BYTES, "the host has reserved too little");

DEVICE Exchange& exchange() { return *(Exchange*)(shared_memory() + Buffers::BYTES); }

// One warp's copies for a task.
struct Pipeline {
    const Arguments& arguments;
    const Task& task;
    int kv_head;
    int warp;
    int tiles;
    // Whether the last position is taken from the exchange, since this kernel has only just computed it.
    bool has_new_row;
    SlabFinder finder;
    const u8* slab;

    METHOD Range cached() const { return {task.start, task.end - has_new_row}; }
    METHOD int position_of(int step) const { return (task.start / TILE + step / 2) * TILE + warp * SLAB; }

    METHOD void fetch(int step) {
        u8* to = Buffers::copied(step) + warp * COPIED_SLAB;
        if (step < 2 * tiles && step % 2 == 0) {
            slab = finder.find(arguments, task, kv_head, step / 2, position_of(step));
            Keys::fetch(to, slab, 0, position_of(step), cached());
        } else if (step < 2 * tiles) {
            Values::fetch(to, slab + part_bytes(KEY_WIDTH), 0, position_of(step), cached());
        }
        commit_copies();
    }

    // Returns a step's slabs once all warps have theirs, and starts on a later step.
    template <int WIDTH> METHOD const u8* advance(int step, const u16* new_head) {
        await_copies<AHEAD - 1>();
        u8* wide = Buffers::wide(step) + warp * WIDE_SLAB;
        const u32 new_position = task.end - 1 - position_of(step);
        if constexpr (IS_QUANTIZED) {
            Part<WIDTH>::widen(wide, Buffers::copied(step) + warp * COPIED_SLAB, 0, position_of(step), cached());
        } else if (has_new_row && new_position < SLAB) {
            sync_warp();
            for (int channel = 8 * lane_index(); channel < WIDTH; channel += 8 * 32) {
                ((Words4*)wide)[piece_index(WIDTH, new_position, channel)] = *(const Words4*)(new_head + channel);
            }
        }
        sync_cta();
        fetch(step + AHEAD);
        return Buffers::wide(step);
    }
};

// Does the work of `attention_store` for a task of one row, which saves a kernel and a trip through the cache.
DEVICE void prepare_row(const Arguments& arguments, const Task& task, int kv_head, bool has_new_row, Place place) {
    for (int first = 0; first < task.queries + has_new_row; first += CTA_HEADS) {
        const int index = first + thread_index() / HEAD_LANES;
        const bool is_key = index == task.queries && has_new_row;
        const int member = is_key ? GROUP : lesser(task.first_query + index, GROUP - 1);
        const PreparedHead head = prepare_head(arguments, task.first_row, kv_head, member);
        if (index < task.queries) {
            write_in_order(exchange().queries[index], head.key);
        } else if (is_key) {
            write_in_order(exchange().key, head.key);
            write_in_order(exchange().value, head.value);
            if (task.first_query == 0) write_to_cache(arguments, place, kv_head, head);
        }
    }
    sync_cta();
}

// Says whether this CTA is the last to finish one of a context's splits, and if so lets it see what all have saved.
DEVICE bool finishes_last(const Arguments& arguments, const Task& task, int kv_head) {
    if (thread_index() == 0) {
        u32* counter = arguments.counters + task.counter * arguments.kv_heads + kv_head;
        fence_device();
        exchange().splits_done = atomic_add(counter, 1u) + 1;
        if (exchange().splits_done == (u32)task.splits) {
            *counter = 0;
            fence_device();
        }
    }
    sync_cta();
    return exchange().splits_done == (u32)task.splits;
}

DEVICE void attend(const Arguments& arguments, const Task& task, int kv_head) {
    const int warp = warp_index();
    const int first_tile = task.start / TILE;
    const int tiles = (task.end - 1) / TILE + 1 - first_tile;
    const bool stores_rows = !IS_QUANTIZED && arguments.stores_rows;
    const bool has_new_row = stores_rows && arguments.keys && task.end > task.first_position;
    const Place place = has_new_row ? arguments.places[task.first_row] : Place{};
    Pipeline pipeline = {arguments, task, kv_head, warp, tiles, has_new_row, {}, nullptr};
    if (!arguments.may_prefetch) await_earlier_kernels();
    NO_UNROLL for (int step = 0; step < AHEAD; step++) pipeline.fetch(step);
    await_earlier_kernels();

    if (stores_rows) prepare_row(arguments, task, kv_head, has_new_row, place);
    Queries queries;
    int positions[2];
    State<WARP_COLUMNS> total;
    State<WARP_COLUMNS> partition;
    total.clear();
    partition.clear();
    const int first_channel = warp * WARP_COLUMNS;
    UNROLL for (int half = 0; half < 2; half++) {
        const int index = 8 * half + lane_index() / 4;
        const bool exists = index < task.queries;
        const Query query = query_of(task, kv_head, index);
        positions[half] = query.position;
        if (stores_rows) queries.load(half, exchange().queries[exists ? index : 0], exists);
        else queries.load(half, arguments.queries + head_index(arguments, query.row, query.head) * KEY_WIDTH, exists);
        if (task.resumed_state >= 0 && exists) {
            total.resume(half, saved_state(arguments, task.resumed_state + index, kv_head), first_channel);
        }
    }

    const bool has_lower_half = task.queries > 8;
    for (int index = 0; index < tiles; index++) {
        const int tile = first_tile + index;
        const u8* keys = pipeline.advance<KEY_WIDTH>(2 * index, exchange().key);
        float own[8] = {};
        multiply_keys(own, queries, keys + warp * WIDE_SLAB);
        UNROLL for (int i = 0; i < 8; i++) own[i] = capped(arguments, own[i]);
        auto sight = [&](int half) { return sight_of(arguments, task, positions[half]); };
        mask<SLAB>(own, tile * TILE + warp * SLAB, sight);
        exchange().scores[0][warp][lane_index()] = {{own[0], own[1], own[4], own[5]}};
        exchange().scores[1][warp][lane_index()] = {{own[2], own[3], own[6], own[7]}};

        const u8* values = pipeline.advance<VALUE_WIDTH>(2 * index + 1, exchange().value);
        Words4 weights[TILE_SLABS] = {};
        UNROLL for (int half = 0; half < 2; half++) {
            if (half == 1 && !has_lower_half) continue;
            float scores[TILE / 2];
            UNROLL for (int slab = 0; slab < TILE_SLABS; slab++) {
                const Floats4 four = exchange().scores[half][slab][lane_index()];
                UNROLL for (int i = 0; i < 4; i++) scores[8 * slab + i / 2 * 4 + 2 * half + i % 2] = four.at[i];
            }
            partition.weigh(arguments, half, scores, weights);
        }
        UNROLL for (int slab = 0; slab < TILE_SLABS; slab++) {
            UNROLL for (int column = 0; column < WARP_COLUMNS; column += 16) {
                if (WARPS * WARP_COLUMNS > VALUE_WIDTH && first_channel + column >= VALUE_WIDTH) continue;
                float* sums = partition.values + column / 2;
                multiply_values<VALUE_WIDTH>(sums, weights[slab], values + slab * WIDE_SLAB, first_channel + column);
            }
        }
        if (index + 1 == tiles || starts_partition(arguments, tile + 1)) total.absorb(partition);
    }

    UNROLL for (int half = 0; half < 2; half++) {
        total.finish(arguments, task, kv_head, half, 8 * half + lane_index() / 4, first_channel, first_channel);
    }
    sync_cta();
}

KERNEL(attention_decode, MOST_RESIDENT) {
    release_next_kernel();
    const TaskList list = *arguments.list;
    const u32 kv_heads = arguments.kv_heads;
    for (u32 round = 0; work_in_round(round) < list.count * kv_heads; round++) {
        const Task task = list.tasks[work_in_round(round) / kv_heads];
        const int kv_head = work_in_round(round) % kv_heads;
        const bool only_folds = task.start == task.end;
        if (only_folds) await_earlier_kernels();
        else attend(arguments, task, kv_head);
        if (only_folds || (task.splits > 1 && finishes_last(arguments, task, kv_head))) {
            fold_splits<8>(arguments, task, kv_head);
        }
    }
    await_earlier_kernels();
}
