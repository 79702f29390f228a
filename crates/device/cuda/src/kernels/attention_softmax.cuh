// The one arithmetic of attention, which gives a query the same bits in every kernel.
//
// Positions are cut into *partitions* of whole tiles, by their position alone. Each partition runs an online softmax
// from a fresh state, and the partitions are folded in order. A tile or a partition of which a query sees nothing
// leaves its state exactly as it was.
//
// A lane holds what `mma` gives it: of each eight columns two, for an upper and a lower query. These are its *halves*.
#pragma once
#include "attention.cuh"

// No exponent is lower. It is finite so that the difference of two such is zero.
constexpr float LEAST_EXPONENT = -1e30f;

// Short contexts have short partitions, which many CTAs can share. `Partitions` in partitions.rs has the same rule.
DEVICE bool starts_partition(const Arguments& arguments, int tile) {
    const int tiles = lesser(1 << (28 - leading_zeros((u32)(tile | 16))), arguments.longest_partition);
    return (tile & (tiles - 1)) == 0;
}

struct Query {
    int row;
    // Its index among the query heads of the row.
    int head;
    int position;
};

// Returns one of a task's queries. An index beyond the last stands for the last.
DEVICE Query query_of(const Task& task, int kv_head, int index) {
    const u32 query = task.first_query + lesser(index, task.queries - 1);
    const int token = query / GROUP;
    const int row = task.rows ? task.rows[token] : task.first_row + token;
    // The rows of a shared prefix belong to many sequences, and all stand just behind it.
    return {row, kv_head * GROUP + (int)(query % GROUP), task.first_position + (task.rows ? 0 : token)};
}

// A warp's 16 queries, as the first operand of `mma`.
struct Queries {
    Words4 at[KEY_WIDTH / 16];

    METHOD void load(int half, const u16* query, bool exists) {
        UNROLL for (int step = 0; step < KEY_WIDTH / 16; step++) {
            const u32* words = (const u32*)query + 8 * step + lane_index() % 4;
            at[step].at[half] = exists ? words[0] : 0;
            at[step].at[half + 2] = exists ? words[4] : 0;
        }
    }
};

// Adds the products of the queries with a slab's keys to eight `scores`.
DEVICE void multiply_keys(float* scores, const Queries& queries, const u8* keys) {
    const u8* own = keys + lane_index() / 16 * KEY_WIDTH * 16 + lane_index() % 16 * 16;
    UNROLL for (int step = 0; step < KEY_WIDTH / 16; step++) {
        const Words4 b = load_matrices(own + 256 * step);
        mma<ELEMENT>(scores, queries.at[step], b.at[0], b.at[1]);
        mma<ELEMENT>(scores + 4, queries.at[step], b.at[2], b.at[3]);
    }
}

// Adds 16 channels of a slab's values, times their weights, to eight `sums`. The slab is WIDTH channels wide.
template <int WIDTH> DEVICE void multiply_values(float* sums, const Words4& weights, const u8* values, int channel) {
    const int piece = piece_index(WIDTH, lane_index() % 16, channel + lane_index() / 16 * 8);
    const Words4 b = load_matrices_transposed(values + 16 * piece);
    mma<ELEMENT>(sums, weights, b.at[0], b.at[1]);
    mma<ELEMENT>(sums + 4, weights, b.at[2], b.at[3]);
}

// Returns the tanh of a scaled score. The cap itself is part of `exponent_scale`.
DEVICE float capped(const Arguments& arguments, float score) {
    if constexpr (HAS_CAP) return fmaf(-2.0f, fast_reciprocal(fast_exp2(score * arguments.cap_scale) + 1), 1.0f);
    else return score;
}

// A query sees the `len` positions that end with `last`.
struct Sight {
    int last;
    u32 len;
};

// Returns what a task's query sees of the cache. A window limits only how far back that goes.
template <bool LOOKS_AHEAD = false> DEVICE Sight sight_of(const Arguments& arguments, const Task& task, int position) {
    const u32 ahead = LOOKS_AHEAD ? arguments.aheads[task.first_row + (position - task.first_position)] : 0;
    return {position + (int)ahead, arguments.window + ahead};
}

// Hides the scores of COUNT positions from `first` on, where the query of their half does not see them.
template <int COUNT, typename SightOfHalf> DEVICE void mask(float* scores, int first, SightOfHalf sight_of_half) {
    const Sight sights[2] = {sight_of_half(0), sight_of_half(1)};
    UNROLL for (int i = 0; i < COUNT / 2; i++) {
        const u32 distance = sights[i / 2 % 2].last - first - lane_index() % 4 * 2 - (i / 4 * 8 + i % 2);
        if (distance >= sights[i / 2 % 2].len) scores[i] = -infinity();
    }
}

// Folds a later partition into the state of those before it.
struct Fold {
    float greatest;
    float earlier_scale;
    float later_scale;

    METHOD Fold(float earlier_greatest, float later_greatest) {
        greatest = fmaxf(earlier_greatest, later_greatest);
        earlier_scale = fast_exp2(earlier_greatest - greatest);
        later_scale = fast_exp2(later_greatest - greatest);
    }
    METHOD Fold(float greatest, float earlier_scale, float later_scale)
        : greatest(greatest), earlier_scale(earlier_scale), later_scale(later_scale) {}
    METHOD float operator()(float earlier, float later) const {
        return fmaf(earlier, earlier_scale, later * later_scale);
    }
};

// Divides the weighted values of a query by the sum of all its weights, and writes them.
struct Result {
    Query query;
    float scale;

    METHOD Result(const Arguments& arguments, Query query, float greatest, float weight) : query(query) {
        if (arguments.sinks) weight += fast_exp2(arguments.sinks[query.head] * LOG2_E - greatest);
        scale = fast_reciprocal(weight);
    }
    METHOD void write(const Arguments& arguments, int channel, float first, float second) const {
        // Adding zero hides the sign of a zero, which masked positions can change.
        first = fmaf(first, scale, 0.0f);
        second = fmaf(second, scale, 0.0f);
        if constexpr (IS_QUANTIZED) {
            float* head = arguments.rotated_output + head_index(arguments, query.row, query.head) * VALUE_WIDTH;
            *(Floats2*)(head + channel) = {{first, second}};
        } else {
            write_output(arguments, query.row, query.head, channel, first, second);
        }
    }
};

DEVICE float* saved_state(const Arguments& arguments, int index, int kv_head) {
    return arguments.states + ((u64)index * arguments.kv_heads + kv_head) * STATE_FLOATS;
}

// Folds the saved states of a task's splits, and writes the results. BATCH states are loaded before the first is used.
template <int BATCH> DEVICE void fold_splits(const Arguments& arguments, const Task& task, int kv_head) {
    for (int index = thread_index(); index < task.queries * (VALUE_WIDTH / 4); index += THREADS) {
        const int query = index / (VALUE_WIDTH / 4);
        const int channel = index % (VALUE_WIDTH / 4) * 4;
        Floats4 values = {};
        float greatest = LEAST_EXPONENT;
        float weight = 0;
        for (int first = 0; first < task.splits; first += BATCH) {
            Floats4 later_values[BATCH];
            Floats2 later_totals[BATCH];
            UNROLL for (int i = 0; i < BATCH; i++) {
                const int split = lesser(first + i, task.splits - 1);
                const float* saved = saved_state(arguments, task.first_state + query * task.splits + split, kv_head);
                later_values[i] = *(const Floats4*)(saved + channel);
                later_totals[i] = *(const Floats2*)(saved + VALUE_WIDTH);
            }
            UNROLL for (int i = 0; i < BATCH; i++) {
                if (first + i >= task.splits) continue;
                const Fold fold(greatest, later_totals[i].at[0]);
                greatest = fold.greatest;
                weight = fold(weight, later_totals[i].at[1]);
                UNROLL for (int j = 0; j < 4; j++) values.at[j] = fold(values.at[j], later_values[i].at[j]);
            }
        }
        const Result result(arguments, query_of(task, kv_head, query), greatest, weight);
        result.write(arguments, channel, values.at[0], values.at[1]);
        result.write(arguments, channel + 2, values.at[2], values.at[3]);
    }
}

// The state of the softmax of a warp's queries, for COLUMNS channels of the values.
template <int COLUMNS> struct State {
    float values[COLUMNS / 2];
    // All weights are relative to two to the power of this.
    float greatest[2];
    // Within a partition, each lane sums only the weights of its own columns.
    float weight[2];

    METHOD void clear() {
        UNROLL for (int i = 0; i < COLUMNS / 2; i++) values[i] = 0;
        greatest[0] = greatest[1] = LEAST_EXPONENT;
        weight[0] = weight[1] = 0;
    }

    // Visits a half's pairs of values, with the first's channel.
    template <typename Visit> METHOD void for_each_pair(int half, int first_channel, Visit visit) {
        UNROLL for (int step = 0; step < COLUMNS / 8; step++) {
            float* pair = values + 4 * step + 2 * half;
            visit(pair[0], pair[1], first_channel + 8 * step + lane_index() % 4 * 2);
        }
    }

    // Turns a half of a tile's scores into the weights of its slabs, and makes room for their values.
    METHOD void weigh(const Arguments& arguments, int half, const float* scores, Words4* weights) {
        auto score = [&](int step, int column) { return scores[4 * step + 2 * half + column]; };
        float best[2] = {score(0, 0), score(0, 1)};
        UNROLL for (int i = 2; i < TILE / 4; i++) best[i % 2] = fmaxf(best[i % 2], score(i / 2, i % 2));
        const float tile_best = reduce_lanes<4>(fmaxf(best[0], best[1]), [](float a, float b) { return fmaxf(a, b); });
        const float before = greatest[half];
        greatest[half] = fmaxf(before, tile_best * arguments.exponent_scale);
        const float shrink = fast_exp2(before - greatest[half]);
        weight[half] *= shrink;
        UNROLL for (int step = 0; step < TILE / 8; step++) {
            const float first = fast_exp2(fmaf(score(step, 0), arguments.exponent_scale, -greatest[half]));
            const float second = fast_exp2(fmaf(score(step, 1), arguments.exponent_scale, -greatest[half]));
            weight[half] += first + second;
            weights[step / 2].at[step % 2 * 2 + half] = pack_pair<ELEMENT>(first, second);
        }
        for_each_pair(half, 0, [&](float& first, float& second, int) {
            first *= shrink;
            second *= shrink;
        });
    }

    METHOD void absorb_values(int half, const Fold& fold, const State& partition) {
        UNROLL for (int i = 0; i < COLUMNS / 4; i++) {
            const int index = i / 2 * 4 + 2 * half + i % 2;
            values[index] = fold(values[index], partition.values[index]);
        }
    }

    // Folds in the state of the next partition, and clears that.
    METHOD void absorb(State& partition) {
        UNROLL for (int half = 0; half < 2; half++) {
            const Fold fold(greatest[half], partition.greatest[half]);
            greatest[half] = fold.greatest;
            weight[half] = fold(weight[half], sum_lanes<4>(partition.weight[half]));
            absorb_values(half, fold, partition);
        }
        partition.clear();
    }

    METHOD void resume(int half, const float* saved, int first_channel) {
        for_each_pair(half, first_channel, [&](float& first, float& second, int channel) {
            const Floats2 pair = channel < VALUE_WIDTH ? *(const Floats2*)(saved + channel) : Floats2{};
            first = pair.at[0];
            second = pair.at[1];
        });
        greatest[half] = saved[VALUE_WIDTH];
        weight[half] = saved[VALUE_WIDTH + 1];
    }

    static METHOD bool owns(int first_owned, int channel) { return first_owned <= channel && channel < VALUE_WIDTH; }

    // Writes the result of the task's query `index`. The channels below `first_owned` are left to another CTA.
    METHOD void write(const Arguments& arguments, const Task& task, int kv_head, int half, int index,
                      int first_channel, int first_owned) {
        const Result result(arguments, query_of(task, kv_head, index), greatest[half], weight[half]);
        auto write_pair = [&](float first, float second, int channel) {
            if (owns(first_owned, channel)) result.write(arguments, channel, first, second);
        };
        // This takes the choice between the two kinds of output out of the loop.
        if (arguments.output) for_each_pair(half, first_channel, write_pair);
        else for_each_pair(half, first_channel, write_pair);
    }

    // Ends the task for that query: this writes the result, or saves the state if others go on from it.
    METHOD void finish(const Arguments& arguments, const Task& task, int kv_head, int half, int index,
                       int first_channel, int first_owned) {
        if (index >= task.queries) return;
        if (task.first_state >= 0) {
            float* saved = saved_state(arguments, task.first_state + index * task.splits + task.split, kv_head);
            for_each_pair(half, first_channel, [&](float first, float second, int channel) {
                if (owns(first_owned, channel)) *(Floats2*)(saved + channel) = {{first, second}};
            });
            const bool is_first = first_owned == 0 && lane_index() % 4 == 0;
            if (is_first) *(Floats2*)(saved + VALUE_WIDTH) = {{greatest[half], weight[half]}};
        } else {
            write(arguments, task, kv_head, half, index, first_channel, first_owned);
        }
    }
};
