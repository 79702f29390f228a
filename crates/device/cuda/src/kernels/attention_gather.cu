// Attends over a gathered cache, for tasks of up to 32 queries: latent attention, sparse attention, and heads that are
// too wide for the registers of one warp. It serves prefill and decode alike.
//
// All eight warps share each *half tile* of 32 positions, which takes three phases with barriers between them.
// 1. Each warp scores one slab over a quarter of the channels, and holds only that quarter of the queries.
// 2. Eight lanes take each query, add up its quarters, and turn them into weights.
// 3. Each warp sums an eighth of the values' channels. A latent tile is still in shared memory from the first phase.
//
// For a row with a selection, a task's range counts the positions that the row sees, and so do its partitions.
#include "attention_softmax.cuh"
#include "gather.cuh"

constexpr int ROWS = TILE / 2;
constexpr int QUERIES = 32;
constexpr int BLOCKS = QUERIES / 16;
constexpr int QUARTERS = 4;
constexpr int QUERY_LANES = THREADS / QUERIES;
static_assert(WARPS == QUARTERS * ROWS / SLAB && ROWS == 4 * QUERY_LANES, "the phases must cover a half tile");

constexpr int QUARTER_STEPS = divide_up(QUERY_WIDTH / 16, QUARTERS);
constexpr int WARP_COLUMNS = 16 * divide_up(VALUE_WIDTH / 16, WARPS);
using Sums = State<WARP_COLUMNS>;

// What the phases tell each other. It follows the pipeline's buffers. The padding avoids bank conflicts.
struct Exchange {
    alignas(16) float scores[QUARTERS][QUERIES][ROWS + 8];
    alignas(16) u16 weights[QUERIES][ROWS + 8];
    // A query's weighted values so far are multiplied by this.
    float shrinks[QUERIES];
    // These are the two scales of the latest partition's fold, and the greatest exponent and the weight of all so far.
    Floats4 folds[QUERIES];
};
constexpr int BUFFER_BYTES = GatheredTile<ROWS>::Buffers::BYTES;
static_assert(BUFFER_BYTES + sizeof(Exchange) <= SHARED_BYTES, "the host has reserved too little");

DEVICE Exchange& exchange() { return *(Exchange*)(shared_memory() + BUFFER_BYTES); }

// Returns the query whose values this lane sums in a half of a block.
DEVICE int summed_query(int block, int half) { return 16 * block + 8 * half + lane_index() / 4; }

// Returns the position that a query sees as the `index`th, where its selection has left some out.
DEVICE u32 selected_position(const Arguments& arguments, const Query& query, u32 index) {
    const u32 len = arguments.group_len;
    const u32 candidates = (query.position + 1) / len;
    if (index / len >= arguments.groups) return index + (candidates - arguments.groups) * len;
    const float group = arguments.selection[(u64)query.row * arguments.selection_stride + index / len];
    return lesser((u32)round_to_int(group), candidates - 1) * len + index % len;
}

// A warp's quarter of the queries, as the first operand of `mma`.
struct Quarter {
    Words4 at[BLOCKS][QUARTER_STEPS];

    static METHOD bool has_step(int warp, int step) {
        return QUARTERS * QUARTER_STEPS == QUERY_WIDTH / 16 || warp / 2 * QUARTER_STEPS + step < QUERY_WIDTH / 16;
    }

    METHOD void load(const Arguments& arguments, const Task& task, int kv_head, int warp) {
        UNROLL for (int i = 0; i < 2 * BLOCKS; i++) {
            const Query query = query_of(task, kv_head, summed_query(i / 2, i % 2));
            const u16* head = arguments.queries + head_index(arguments, query.row, query.head) * QUERY_WIDTH;
            const u32* words = (const u32*)head + 8 * (warp / 2 * QUARTER_STEPS) + lane_index() % 4;
            UNROLL for (int step = 0; step < QUARTER_STEPS; step++) {
                at[i / 2][step].at[i % 2] = has_step(warp, step) ? words[8 * step] : 0;
                at[i / 2][step].at[i % 2 + 2] = has_step(warp, step) ? words[8 * step + 4] : 0;
            }
        }
    }

    template <int USED> METHOD void score(const u8* keys, int warp) const {
        const int row = warp % 2 * SLAB + lane_index() / 16 * 8 + lane_index() % 8;
        const u8* own = keys + row * ROW_BYTES + 32 * (warp / 2 * QUARTER_STEPS) + (lane_index() & 8) * 2;
        float scores[USED][8] = {};
        UNROLL for (int step = 0; step < QUARTER_STEPS; step++) {
            if (!has_step(warp, step)) continue;
            const Words4 b = load_matrices(own + 32 * step);
            UNROLL for (int block = 0; block < USED; block++) {
                mma<ELEMENT>(scores[block], at[block][step], b.at[0], b.at[1]);
                mma<ELEMENT>(scores[block] + 4, at[block][step], b.at[2], b.at[3]);
            }
        }
        UNROLL for (int i = 0; i < 4 * USED; i++) {
            float* to = exchange().scores[warp / 2][summed_query(i / 4, i % 2)] + warp % 2 * SLAB + i / 2 % 2 * 8;
            ((Floats2*)to)[lane_index() % 4] = {{scores[i / 4][i % 4 * 2], scores[i / 4][i % 4 * 2 + 1]}};
        }
    }
};

// The greatest exponent and the weight of one query in a partition, of which each lane sums its own positions.
struct Softmax {
    float greatest = LEAST_EXPONENT;
    float weight = 0;

    // The query sees `len` positions, of which the last is at this `distance` after the half tile's first.
    METHOD void weigh(const Arguments& arguments, int distance, u32 len, bool ends_partition) {
        const int query = thread_index() / QUERY_LANES;
        const int first = 4 * (lane_index() % QUERY_LANES);
        Floats4 scores = *(const Floats4*)(exchange().scores[0][query] + first);
        UNROLL for (int quarter = 1; quarter < QUARTERS; quarter++) {
            const Floats4 terms = *(const Floats4*)(exchange().scores[quarter][query] + first);
            UNROLL for (int i = 0; i < 4; i++) scores.at[i] += terms.at[i];
        }
        float best = -infinity();
        UNROLL for (int i = 0; i < 4; i++) {
            const bool is_seen = (u32)(distance - first - i) < len;
            scores.at[i] = is_seen ? capped(arguments, scores.at[i]) : -infinity();
            best = fmaxf(best, scores.at[i]);
        }
        best = reduce_lanes<QUERY_LANES>(best, [](float a, float b) { return fmaxf(a, b); });
        const float before = greatest;
        greatest = fmaxf(before, best * arguments.exponent_scale);
        const float shrink = fast_exp2(before - greatest);
        weight *= shrink;
        Words2 pairs;
        UNROLL for (int i = 0; i < 2; i++) {
            const float even = fast_exp2(fmaf(scores.at[2 * i], arguments.exponent_scale, -greatest));
            const float odd = fast_exp2(fmaf(scores.at[2 * i + 1], arguments.exponent_scale, -greatest));
            weight += even + odd;
            pairs.at[i] = pack_pair<ELEMENT>(even, odd);
        }
        *(Words2*)(exchange().weights[query] + first) = pairs;
        if (first == 0) exchange().shrinks[query] = shrink;
        if (!ends_partition) return;

        weight = sum_lanes<QUERY_LANES>(weight);
        if (first == 0) {
            Floats4& total = exchange().folds[query];
            const Fold fold(total.at[2], greatest);
            total = {{fold.earlier_scale, fold.later_scale, fold.greatest, fold(total.at[3], weight)}};
        }
        greatest = LEAST_EXPONENT;
        weight = 0;
    }
};

template <int USED> DEVICE void sum_values(Sums* partition, const u8* values, int first_channel) {
    UNROLL for (int i = 0; i < 2 * USED; i++) {
        const float shrink = exchange().shrinks[summed_query(i / 2, i % 2)];
        partition[i / 2].for_each_pair(i % 2, 0, [&](float& first, float& second, int) {
            first *= shrink;
            second *= shrink;
        });
    }
    const u8* own = values + lane_index() % 16 * ROW_BYTES + 2 * first_channel + (lane_index() & 16);
    UNROLL for (int first = 0; first < ROWS; first += SLAB) {
        Words4 weights[USED];
        UNROLL for (int block = 0; block < USED; block++) {
            const u16* row = exchange().weights[16 * block + lane_index() % 16];
            weights[block] = load_matrices(row + first + lane_index() / 16 * 8);
        }
        UNROLL for (int column = 0; column < WARP_COLUMNS; column += 16) {
            if (WARPS * WARP_COLUMNS > VALUE_WIDTH && first_channel + column >= VALUE_WIDTH) continue;
            const Words4 b = load_matrices_transposed(own + first * ROW_BYTES + 2 * column);
            UNROLL for (int block = 0; block < USED; block++) {
                mma<ELEMENT>(partition[block].values + column / 2, weights[block], b.at[0], b.at[1]);
                mma<ELEMENT>(partition[block].values + column / 2 + 4, weights[block], b.at[2], b.at[3]);
            }
        }
    }
}

// Folds a block's partition into the total of those before it, and clears it.
DEVICE void absorb(Sums& total, Sums& partition, int block) {
    UNROLL for (int half = 0; half < 2; half++) {
        const Floats4 shared = exchange().folds[summed_query(block, half)];
        const Fold fold(shared.at[2], shared.at[0], shared.at[1]);
        total.absorb_values(half, fold, partition);
    }
    partition.clear();
}

// The task's queries lie in the first USED blocks.
template <int USED> DEVICE void attend(const Arguments& arguments, const Task& task, int kv_head) {
    const int warp = warp_index();
    const int first_tile = task.start / ROWS;
    const int tiles = (task.end - 1) / ROWS + 1 - first_tile;
    auto selects = [&] { return query_of(task, 0, 0).position >= arguments.first_sparse_position; };
    auto locate = [&](int row) {
        const int index = task.start / ROWS * ROWS + row;
        if (index < task.start || index >= task.end) return NO_ADDRESS;
        const u32 position = selects() ? selected_position(arguments, query_of(task, 0, 0), index) : index;
        const u32 block = task.blocks[arguments.cache.entry_of(position) - task.first_block];
        return address_of(arguments.cache, block, kv_head, position);
    };
    Gather<ROWS, decltype(locate)> gather = {arguments.cache, tiles, locate, 0, 0};
    gather.start();

    Quarter queries;
    queries.load(arguments, task, kv_head, warp);
    const int own_position = selects() ? task.end - 1 : query_of(task, 0, thread_index() / QUERY_LANES).position;
    const Sight sight = sight_of<SEES_AHEAD>(arguments, task, own_position);
    Softmax softmax;
    if (thread_index() < QUERIES) exchange().folds[thread_index()] = {{0, 0, LEAST_EXPONENT, 0}};
    Sums totals[USED];
    Sums partitions[USED];
    UNROLL for (int block = 0; block < USED; block++) {
        totals[block].clear();
        partitions[block].clear();
    }

    for (int index = 0; index < tiles; index++) {
        const int next = first_tile + index + 1;
        const bool ends_partition = index + 1 == tiles || (next % 2 == 0 && starts_partition(arguments, next / 2));
        const u8* keys = gather.advance(index);
        queries.score<USED>(keys, warp);
        sync_cta();
        const int distance = sight.last - (next - 1) * ROWS;
        if (warp < WARPS * USED / BLOCKS) softmax.weigh(arguments, distance, sight.len, ends_partition);
        if constexpr (IS_LATENT) sync_cta();
        const u8* values = IS_LATENT ? keys + 2 * KEY_WIDTH : gather.template advance<true>(index);
        sum_values<USED>(partitions, values, warp * WARP_COLUMNS);
        if (!ends_partition) continue;
        UNROLL for (int block = 0; block < USED; block++) absorb(totals[block], partitions[block], block);
    }

    UNROLL for (int i = 0; i < 2 * USED; i++) {
        const int query = summed_query(i / 2, i % 2);
        Sums& total = totals[i / 2];
        total.greatest[i % 2] = exchange().folds[query].at[2];
        total.weight[i % 2] = exchange().folds[query].at[3];
        total.finish(arguments, task, kv_head, i % 2, query, warp * WARP_COLUMNS, warp * WARP_COLUMNS);
    }
    sync_cta();
}

KERNEL(attention_gather, 1) {
    release_next_kernel();
    const TaskList& list = *arguments.list;
    const u32 kv_heads = arguments.kv_heads;
    await_earlier_kernels();
    for (u32 round = 0; work_in_round(round) < list.count * kv_heads; round++) {
        const Task& task = list.tasks[work_in_round(round) / kv_heads];
        const int kv_head = work_in_round(round) % kv_heads;
        if (task.queries > 16) attend<BLOCKS>(arguments, task, kv_head);
        else attend<1>(arguments, task, kv_head);
    }
}
