// Sorts the pairs of a row and one of its chosen experts by expert, and lists the tiles of the products.
//
// It has two phases. In the first, a warp *picks* the experts of one row, and takes a slot for each pair among that
// expert's. The second *places* the pairs, now that it knows how many each expert has. A single CTA does both at once,
// and a larger grid is launched once for each. A row's result does not depend on its slot, so any order will do.
#include "collectives.cuh"
#include "sigmoid.cuh"

struct Arguments {
    const float* scores;
    const u32* held_indices;
    // These two are null unless the routing has them.
    const float* choice_bias;
    const float* expert_scales;
    u32* counts;
    u32* totals;
    u32* places;
    float* weights;
    // If this is not null, it gets the expert of each pair.
    u32* choices;
    Words4* tiles[2];
    u32 tile_tokens[2];
    int rows;
    int stride;
    int experts;
    int held;
    u32 normalises;
    u32 phase;
    float scale;
    float epsilon;
};

enum Phase { BOTH, PICK, PLACE };
constexpr u32 NOT_HELD = 0xFFFFFFFFu;
// Each lane looks after `PER_LANE` consecutive experts.
constexpr int MAX_EXPERTS = 32 * PER_LANE;

struct Shared {
    u32 held_indices[MAX_EXPERTS];
    u32 counts[MAX_EXPERTS];
    u32 starts[MAX_EXPERTS];
    // A single CTA keeps its pairs here between the phases.
    u32 picks[WARPS * CHOSEN];
    bool is_last;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host gives too little shared memory");

// Takes the experts outside the best groups out of the choice. Lane `g` ranks group `g` by its two best experts.
DEVICE void limit_to_groups(u32 (&keys)[PER_LANE], int group_size) {
    int groups[PER_LANE];
    UNROLL for (int index = 0; index < PER_LANE; index++) {
        groups[index] = (PER_LANE * lane_index() + index) / group_size;
    }
    float sums[GROUPS];
    float own_sum = 0.0f;
    UNROLL for (int group = 0; group < GROUPS; group++) {
        u32 first = 0;
        u32 second = 0;
        UNROLL for (int index = 0; index < PER_LANE; index++) {
            const u32 key = groups[index] == group ? keys[index] : 0;
            second = greater(second, lesser(first, key));
            first = greater(first, key);
        }
        const u32 best = max_of_warp(first);
        const bool is_first_holder = (lanes_where(first == best) & ((1u << lane_index()) - 1)) == 0 && first == best;
        sums[group] = float_of_key(best) + float_of_key(max_of_warp(is_first_holder ? second : first));
        if (lane_index() == group) own_sum = sums[group];
    }
    int rank = 0;
    UNROLL for (int group = 0; group < GROUPS; group++) {
        rank += sums[group] > own_sum || (sums[group] == own_sum && group < lane_index());
    }
    const u32 chosen = lanes_where(lane_index() < GROUPS && rank < CHOSEN_GROUPS);
    UNROLL for (int index = 0; index < PER_LANE; index++) {
        if (groups[index] < GROUPS && !(chosen >> groups[index] & 1)) keys[index] = CHOSEN;
    }
}

// Writes the weights of a row's choices, and their *picks*: the slot times `MAX_EXPERTS` plus the held expert's index.
template <typename TakeSlot>
DEVICE void pick(const Arguments& arguments, const Shared& shared, int row, u32* picks, TakeSlot take_slot) {
    const int first = PER_LANE * lane_index();
    float scores[PER_LANE];
    // An expert's key becomes its choice's number once it is chosen. That is below the key of any score.
    u32 keys[PER_LANE];
    UNROLL for (int index = 0; index < PER_LANE; index++) {
        const bool exists = first + index < arguments.experts;
        const float score = exists ? arguments.scores[(u64)row * arguments.stride + first + index] : -infinity();
        // NaN counts as infinity, which is chosen first and makes all weights NaN.
        scores[index] = score < infinity() ? score : infinity();
        float ranked = scores[index];
        if constexpr (HAS_SIGMOIDS) {
            const bool is_fault = ranked == infinity();
            scores[index] = is_fault ? ranked - ranked : exact_sigmoid(ranked);
            const float bias = exists && arguments.choice_bias ? arguments.choice_bias[first + index] : 0.0f;
            ranked = is_fault ? ranked : scores[index] + bias;
        }
        keys[index] = exists ? key_of(ranked) : CHOSEN;
    }
    if constexpr (CHOSEN_GROUPS < GROUPS) limit_to_groups(keys, arguments.experts / GROUPS);
    float peak = 0.0f;
    for (u32 choice = 0; choice < CHOSEN; choice++) {
        u32 own = 0;
        UNROLL for (int index = 0; index < PER_LANE; index++) own = greater(own, keys[index]);
        const u32 best = max_of_warp(own);
        if (choice == 0) peak = float_of_key(best);
        const u32 tied_lanes = lanes_where(own == best);
        bool is_open = (tied_lanes & ((1u << lane_index()) - 1)) == 0;
        UNROLL for (int index = 0; index < PER_LANE; index++) {
            const bool wins = is_open && keys[index] == best;
            keys[index] = wins ? choice : keys[index];
            is_open &= !wins;
        }
    }
    float total = 0.0f;
    UNROLL for (int index = 0; index < PER_LANE; index++) {
        if constexpr (!HAS_SIGMOIDS) scores[index] = fast_exp2((scores[index] - peak) * LOG2_E);
        if (keys[index] < CHOSEN || !arguments.normalises) total += scores[index];
    }
    total = sum_lanes(total) + arguments.epsilon;
    const float factor = HAS_SIGMOIDS && !arguments.normalises ? arguments.scale : arguments.scale / total;
    UNROLL for (int index = 0; index < PER_LANE; index++) {
        if (keys[index] >= CHOSEN) continue;
        const int pair = row * CHOSEN + keys[index];
        const u32 held = shared.held_indices[first + index];
        const float own_scale = arguments.expert_scales ? arguments.expert_scales[first + index] : 1.0f;
        arguments.weights[pair] = scores[index] * factor * own_scale;
        if (arguments.choices) arguments.choices[pair] = first + index;
        picks[pair] = held == NOT_HELD ? NOT_HELD : take_slot(held) * MAX_EXPERTS + held;
    }
}

DEVICE u32 padded_rows(u32 rows) { return (rows + ROW_ALIGNMENT - 1) / ROW_ALIGNMENT * ROW_ALIGNMENT; }

// Returns to each lane of a warp the sum of `size` over the counts of all experts before its own.
template <typename Size> DEVICE Prefix<u32> scan_experts(const Shared& shared, Size size) {
    u32 sum = 0;
    UNROLL for (int index = 0; index < PER_LANE; index++) sum += size(shared.counts[PER_LANE * lane_index() + index]);
    return scan_lanes(sum);
}

DEVICE void find_starts(Shared& shared) {
    u32 start = scan_experts(shared, [](u32 rows) { return padded_rows(rows); }).before;
    UNROLL for (int index = 0; index < PER_LANE; index++) {
        shared.starts[PER_LANE * lane_index() + index] = start;
        start += padded_rows(shared.counts[PER_LANE * lane_index() + index]);
    }
}

DEVICE void list_tiles(const Shared& shared, Words4* tiles, u32 tile_tokens) {
    const Prefix<u32> prefix = scan_experts(shared, [&](u32 rows) { return (rows + tile_tokens - 1) / tile_tokens; });
    if (lane_index() == 0) tiles[0] = {{prefix.total, 0, 0, 0}};
    Words4* next = tiles + 1 + prefix.before;
    for (int index = 0; index < PER_LANE; index++) {
        const u32 expert = PER_LANE * lane_index() + index;
        const u32 rows = shared.counts[expert];
        for (u32 row = 0; row < rows; row += tile_tokens) {
            *next++ = {{expert, shared.starts[expert] + row, lesser(rows - row, tile_tokens), 0}};
        }
    }
}

// Places the pairs, whose counts are in shared memory.
DEVICE void place(const Arguments& arguments, Shared& shared, const u32* picks) {
    const int warp = thread_index() / 32;
    if (warp == 0) find_starts(shared);
    sync_cta();
    for (int pair = cta_index() * THREADS + thread_index(); pair < arguments.rows * CHOSEN;
         pair += cta_count() * THREADS) {
        const u32 own = picks[pair];
        arguments.places[pair] = own == NOT_HELD ? NOT_HELD : shared.starts[own % MAX_EXPERTS] + own / MAX_EXPERTS;
    }
    if (cta_index() > 0) return;
    if (warp == WARPS - 1) list_tiles(shared, arguments.tiles[0], arguments.tile_tokens[0]);
    if (warp == WARPS - 2) list_tiles(shared, arguments.tiles[1], arguments.tile_tokens[1]);
    for (int expert = thread_index(); arguments.totals && expert < arguments.held; expert += THREADS) {
        atomic_add(&arguments.totals[expert], shared.counts[expert]);
    }
}

KERNEL(route, 1) {
    release_next_kernel();
    Shared& shared = *(Shared*)shared_memory();
    for (int expert = thread_index(); expert < MAX_EXPERTS; expert += THREADS) {
        shared.held_indices[expert] = expert < arguments.experts ? arguments.held_indices[expert] : NOT_HELD;
        shared.counts[expert] = 0;
    }
    sync_cta();
    await_earlier_kernels();

    // The grid's counts lie far apart, so that their atomics do not queue up. The first counts the CTAs that have read
    // the others.
    const auto count_of = [&](u32 held) { return arguments.counts + (1 + held) * COUNT_STRIDE; };
    const int row = cta_index() * WARPS + thread_index() / 32;
    const bool is_alone = arguments.phase == BOTH;
    u32* picks = is_alone ? shared.picks : arguments.places;
    if (arguments.phase != PLACE && row < arguments.rows) {
        pick(arguments, shared, row, picks, [&](u32 held) {
            return is_alone ? atomic_add(&shared.counts[held], 1u) : atomic_add(count_of(held), 1u);
        });
    }
    if (arguments.phase == PICK) return;
    for (int held = thread_index(); !is_alone && held < arguments.held; held += THREADS) {
        shared.counts[held] = *count_of(held);
    }
    sync_cta();
    place(arguments, shared, picks);
    if (is_alone) return;

    // The last CTA clears the counts for the next launch.
    if (thread_index() == 0) {
        fence_device();
        shared.is_last = atomic_add(arguments.counts, 1u) == (u32)cta_count() - 1;
        fence_device();
    }
    sync_cta();
    for (int index = thread_index(); shared.is_last && index <= arguments.held; index += THREADS) {
        arguments.counts[index * COUNT_STRIDE] = 0;
    }
}
