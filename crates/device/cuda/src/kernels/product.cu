// Multiplies an operand with a linear layer, or each expert's rows with that expert's layer.
//
// A CTA stays on its multiprocessor and takes tile after tile. One warp copies weights and operands into a ring of
// stages in shared memory, and the others multiply. The weights are the tensor cores' A, which comes from registers, so
// low-bit codes are widened on the way, and the tokens are B, which may be as narrow as eight. A sum takes its terms in
// the same order in every tile, and `mma` rounds as `warpgroup_mma` does, so the choice of a tile never changes a bit.
// With FP8 they round differently, so the host offers a GPU only tiles with one of them.
#include "product_copies.cuh"
#include "product_output.cuh"
#include "product_runs.cuh"

struct Consumer {
    const Arguments& arguments;
    Shared& shared;
    // This is the warp's first strip within a tile, and the partial sum that it computes.
    int own_strip;
    int split;
    Codebook book = arguments.layer;
    Cursor cursor = {};
    int lane_place = swizzled(lane_index() % 8, lane_index() / 8 * 16);

    // Adds the products of the next stage, which starts at the slice `first`.
    METHOD void multiply_stage(Sums& sums, int first) {
        auto multiply = [&](int slice) {
            int narrow = arguments.layer.narrow_slices;
            int offset = piece_offset(first + slice, narrow) - piece_offset(first, narrow);
            const u8* weights = shared.weights[cursor.stage][own_strip] + offset;
            Run run = {weights, shared.operands[cursor.stage][slice], nullptr, lane_place};
#if HAS_BLOCK_SCALES
            run.block_scales = shared.block_scales[cursor.stage][slice];
#endif
            if (is_wide(first + slice, narrow)) multiply_run<true>(sums, book, run);
            else multiply_run<false>(sums, book, run);
        };
        constexpr int TURN_SLICES = RUN_SLICES * SPLIT_WARPS;
        barrier_wait(&shared.is_full[cursor.stage], cursor.parity);
        // A layer has whole runs, so only a stage of several can be short. A whole one is free of branches.
        if (STAGE_SLICES == RUN_SLICES || first + STAGE_SLICES <= arguments.layer.slices) {
            UNROLL for (int turn = 0; turn < STAGE_SLICES; turn += TURN_SLICES) multiply(turn + RUN_SLICES * split);
        } else {
            int count = arguments.layer.slices - first;
            NO_UNROLL for (int slice = RUN_SLICES * split; slice < count; slice += TURN_SLICES) multiply(slice);
        }
#if HOPPER && (!USES_WARPGROUPS || HAS_BLOCK_SCALES)
        // A bulk copy could otherwise overtake the last reads of the stage. A warpgroup has waited for its own, unless
        // it then reads block scales.
        fence_async_proxy();
#endif
        sync_warp();
        if (lane_index() == 0) barrier_arrive(&shared.is_empty[cursor.stage]);
        cursor.advance();
    }

    template <typename Visit> DEVICE void for_each_sum(Visit visit) {
        UNROLL for (int strip = 0; strip < WARP_STRIPS; strip++) {
            UNROLL for (int i = 0; i < STRIP_SUMS; i++) visit(strip, i);
        }
    }

    // Leaves the whole sums of a tile with the warps of the first split.
    METHOD void multiply_tile(Sums& sums) {
        NO_UNROLL for (int pass = 0; pass < PASSES; pass++) {
            Sums partial = {};
            int slices = arguments.layer.slices;
            NO_UNROLL for (int first = pass * STAGE_SLICES; first < slices; first += PASSES * STAGE_SLICES) {
                multiply_stage(partial, first);
            }
            for_each_sum([&](int strip, int i) {
                sums[strip][i] = pass == 0 ? partial[strip][i] : sums[strip][i] + partial[strip][i];
            });
        }
#if SPLIT_WARPS > 1
        auto partial = [&](int split, int strip, int i) -> float& {
            return shared.partial_sums[split - 1][own_strip + strip][i][lane_index()];
        };
        // The first barrier keeps the sums of the tile before until they have been read.
        sync_some(1, 32 * CONSUMER_WARPS);
        if (split > 0) for_each_sum([&](int strip, int i) { partial(split, strip, i) = sums[strip][i]; });
        sync_some(1, 32 * CONSUMER_WARPS);
        if (split > 0) return;
        UNROLL for (int other = 1; other < SPLIT_WARPS; other++) {
            for_each_sum([&](int strip, int i) { sums[strip][i] += partial(other, strip, i); });
        }
#endif
    }

    METHOD void run() {
        await_earlier_kernels();
        Tiles tiles(arguments);
        for (int index = cta_index(); index < tiles.count(); index += cta_count()) {
            // A small tile hides the time to read its scales behind its products. A large one has no registers for
            // that.
            constexpr bool IS_SMALL = WARP_STRIPS * TOKENS <= 64;
            Tile tile;
            Scales scales;
            auto read_scales = [&] {
                tile = tiles.at(index);
                scales.read(arguments, tile.tokens, tile.first_strip + own_strip);
            };
            if constexpr (IS_SMALL) read_scales();
            // A tile of one token takes its row eight times.
            if constexpr (TOKENS == 1) {
                lane_place = swizzled(tile.tokens.first_row, lane_index() / 8 * 16) % SLICE_BYTES;
            }
            Sums sums = {};
            multiply_tile(sums);
            if constexpr (!IS_SMALL) read_scales();
            if (split == 0) store_sums(arguments, tile.tokens, tile.first_strip + own_strip, scales, sums);
        }
    }
};

KERNEL(product, RESIDENT_CTAS) {
    release_next_kernel();
    Shared& shared = *(Shared*)shared_memory();
    if (thread_index() < STAGES) {
        barrier_init(&shared.is_full[thread_index()], COPY_ARRIVALS);
        barrier_init(&shared.is_empty[thread_index()], CONSUMER_WARPS);
    }
    sync_cta();
    int warp = warp_index();
    if (warp < CONSUMER_WARPS) {
#if HOPPER
        if constexpr (MOVES_REGISTERS) raise_registers<224>();
#endif
        Consumer{arguments, shared, warp / SPLIT_WARPS * WARP_STRIPS, warp % SPLIT_WARPS}.run();
    } else {
#if HOPPER
        if constexpr (MOVES_REGISTERS) lower_registers<56>();
#endif
        if (warp == CONSUMER_WARPS) produce(arguments, shared);
    }
}
