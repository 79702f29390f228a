// Scores the groups of a sequence against up to eight of its rows.
//
// A warp keeps all the queries of one row in registers, and the keys pass through shared memory in tiles of 64. Keys
// are the first operand of `mma`, so that a lane sums most of a score's heads by itself. With fewer rows than warps,
// several warps share a row and take turns at the slabs, which changes no bit.
#include "gather.cuh"
#include "index.cuh"

constexpr int ROWS = 64;
constexpr int STEPS = KEY_WIDTH / 16;
constexpr int BLOCKS = divide_up(HEADS, 8);
static_assert(GatheredTile<ROWS>::Buffers::BYTES <= SHARED_BYTES, "the host has reserved too little");

// The heads of one row, in blocks of eight. Those beyond the last are zeros.
struct Heads {
    Words2 queries[BLOCKS][STEPS];
    float weights[BLOCKS][2];

    METHOD void load(const Arguments& arguments, u64 row) {
        UNROLL for (int block = 0; block < BLOCKS; block++) {
            const int head = 8 * block + lane_index() / 4;
            const u32* words = (const u32*)(arguments.queries + (row * HEADS + head) * KEY_WIDTH) + lane_index() % 4;
            UNROLL for (int i = 0; i < 2 * STEPS; i++) {
                queries[block][i / 2].at[i % 2] = head < HEADS ? words[4 * i] : 0;
            }
            UNROLL for (int i = 0; i < 2; i++) {
                const int own = 8 * block + lane_index() % 4 * 2 + i;
                const bool is_given = own < HEADS && arguments.weights;
                weights[block][i] = is_given ? arguments.weights[row * arguments.weight_stride + own] : own < HEADS;
            }
        }
    }

    // Writes the scores of a slab's 16 keys.
    METHOD void score(const u8* keys, float* scores) const {
        float products[BLOCKS][4] = {};
        UNROLL for (int step = 0; step < STEPS; step++) {
            const Words4 a = load_matrices(keys + lane_index() % 16 * ROW_BYTES + 32 * step + (lane_index() & 16));
            UNROLL for (int block = 0; block < BLOCKS; block++) {
                mma<ELEMENT>(products[block], a, queries[block][step].at[0], queries[block][step].at[1]);
            }
        }
        float sums[2] = {};
        UNROLL for (int block = 0; block < BLOCKS; block++) {
            UNROLL for (int i = 0; i < 4; i++) {
                sums[i / 2] = fmaf(weights[block][i % 2], fmaxf(products[block][i], 0.0f), sums[i / 2]);
            }
        }
        // Even lanes go on with the upper key, and odd ones with the lower.
        const bool is_odd = lane_index() % 2;
        const float pair = (is_odd ? sums[1] : sums[0]) + shuffle_xor(is_odd ? sums[0] : sums[1], 1);
        const float total = pair + shuffle_xor(pair, 2);
        if (lane_index() % 4 < 2) scores[lane_index() / 4 + 8 * is_odd] = total;
    }
};

DEVICE void score(const Arguments& arguments, const ScoringTask& task) {
    const u32* blocks = arguments.row_table[task.first_row].blocks;
    auto locate = [&](u32 row) {
        const u32 position = (task.start + row + 1) * GROUP_LEN - 1;
        if (task.start + row >= task.end) return NO_ADDRESS;
        return address_of(arguments.cache, blocks[arguments.cache.entry_of(position)], 0, position);
    };
    const int tiles = divide_up(task.end - task.start, ROWS);
    Gather<ROWS, decltype(locate)> gather = {arguments.cache, tiles, locate, 0, 0};
    gather.start();

    const int row_bits = 32 - leading_zeros(task.rows - 1);
    const u32 warp = warp_index();
    const u32 row = warp & ((1 << row_bits) - 1);
    Heads heads;
    heads.load(arguments, task.first_row + lesser(row, task.rows - 1));
    float* scores = arguments.scores + task.first_score + row * task.score_stride;
    const u32 end = row < task.rows ? task.end : 0;
    for (int tile = 0; tile < tiles; tile++) {
        const u8* keys = gather.advance(tile);
        NO_UNROLL for (u32 first = (warp >> row_bits) * SLAB; first < ROWS; first += (WARPS >> row_bits) * SLAB) {
            const u32 group = task.start + tile * ROWS + first;
            if (group < end) heads.score(keys + first * ROW_BYTES, scores + group);
        }
    }
    sync_cta();
}

KERNEL(index_score, 1) {
    release_next_kernel();
    const List<ScoringTask> list = *arguments.list;
    await_earlier_kernels();
    for (u32 round = 0; work_in_round(round) < list.count; round++) {
        const ScoringTask task = list.tasks[work_in_round(round)];
        score(arguments, task);
    }
}
