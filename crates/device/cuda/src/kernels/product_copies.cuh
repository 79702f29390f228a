// The producer warp of the product kernel, which fills the stages.
#pragma once
#include "product.cuh"

// With bulk copies, one lane arrives at a stage's barrier. Otherwise each lane arrives for its own copies.
constexpr int COPY_ARRIVALS = HOPPER ? 1 : 32;

// Some ranges of equally many bytes, at equal distances.
struct Copies {
    u8* to;
    int to_stride;
    const u8* from;
    u64 from_stride;
    int count;
    int bytes;

    METHOD void start(u64* barrier, bool is_read_once) const {
        int lane = lane_index();
#if HOPPER
        if (lane < count) copy_bulk(to + lane * to_stride, from + lane * from_stride, bytes, barrier, is_read_once);
#else
        for (int i = 0; i < count; i++) {
            for (int at = 16 * lane; at < bytes; at += 16 * 32) {
                copy_async(to + i * to_stride + at, from + i * from_stride + at);
            }
        }
#endif
    }
};

// The slices of one tile that go into one stage.
struct Load {
    const Arguments& arguments;
    const Tile& tile;
    int first_slice;
    int slices;

    METHOD Copies weights(Shared& shared, int stage) const {
        const Layer& layer = arguments.layer;
        u64 first_strip = (u64)tile.tokens.expert * layer.strips + tile.first_strip;
        int start = piece_offset(first_slice, layer.narrow_slices);
        return {shared.weights[stage][0],
                STAGE_SLICES * MAX_PIECE_BYTES,
                layer.weights + first_strip * layer.strip_bytes + start,
                layer.strip_bytes,
                lesser(TILE_STRIPS, layer.strips - tile.first_strip),
                piece_offset(first_slice + slices, layer.narrow_slices) - start};
    }

    // The rows that the tile lacks keep whatever they held, which reaches only their own sums.
    METHOD Copies operand(Shared& shared, int stage) const {
        const Operand& input = arguments.input;
        bool is_contiguous = input.capacity == TOKENS && tile.tokens.first_row == 0;
        return {shared.operands[stage][0],
                TOKENS * SLICE_BYTES,
                input.bytes + (first_slice * input.capacity + tile.tokens.first_row) * SLICE_BYTES,
                input.capacity * SLICE_BYTES,
                is_contiguous ? 1 : slices,
                (is_contiguous ? slices * TOKENS : tile.tokens.rows) * SLICE_BYTES};
    }

#if HAS_BLOCK_SCALES
    METHOD Copies block_scales(Shared& shared, int stage) const {
        static_assert(TOKENS % 4 == 0, "a copy starts at a multiple of 16 bytes");
        const Operand& input = arguments.input;
        return {(u8*)shared.block_scales[stage][0],
                TOKENS * sizeof(float),
                (const u8*)input.block_scale(arguments.layer.slices, first_slice, tile.tokens.first_row),
                input.block_scale_stride() * sizeof(float),
                slices,
                divide_up(tile.tokens.rows, 4) * 16};
    }
#else
    METHOD Copies block_scales(Shared&, int) const { return {}; }
#endif
};

// Visits this CTA's loads in the order in which the consumers take them, until `visit` returns false.
template <typename Visit> DEVICE void for_each_load(const Arguments& arguments, Visit visit) {
    Tiles tiles(arguments);
    int slices = arguments.layer.slices;
    for (int index = cta_index(); index < tiles.count(); index += cta_count()) {
        Tile tile = tiles.at(index);
        NO_UNROLL for (int pass = 0; pass < PASSES; pass++) {
            NO_UNROLL for (int first = pass * STAGE_SLICES; first < slices; first += PASSES * STAGE_SLICES) {
                if (!visit(Load{arguments, tile, first, lesser(STAGE_SLICES, slices - first)})) return;
            }
        }
    }
}

DEVICE void produce(const Arguments& arguments, Shared& shared) {
    bool is_read_once = arguments.rows <= TOKENS;
    // A dense layer's weights depend on nothing, so they stream in while the kernels before this one still run.
    int early = 0;
    if (!arguments.token_tiles) {
        for_each_load(arguments, [&](const Load& load) {
            load.weights(shared, early).start(&shared.is_full[early], is_read_once);
            return ++early < STAGES;
        });
    }
    await_earlier_kernels();

    Cursor cursor;
    for_each_load(arguments, [&](const Load& load) {
        u64* is_full = &shared.is_full[cursor.stage];
        Copies weights = load.weights(shared, cursor.stage);
        Copies operand = load.operand(shared, cursor.stage);
        Copies scales = load.block_scales(shared, cursor.stage);
        barrier_wait(&shared.is_empty[cursor.stage], cursor.parity ^ 1);
        if (early > 0) early--;
        else weights.start(is_full, is_read_once);
        operand.start(is_full, false);
        if constexpr (HAS_BLOCK_SCALES) scales.start(is_full, false);
#if HOPPER
        // A lane without a copy must not fall a whole phase behind.
        sync_warp();
        int bytes = weights.count * weights.bytes + operand.count * operand.bytes + scales.count * scales.bytes;
        if (lane_index() == 0) barrier_arrive_expecting(is_full, bytes);
#else
        barrier_arrive_after_copies(is_full);
#endif
        cursor.advance();
        return true;
    });
#if !HOPPER
    commit_copies();
    await_copies<0>();
#endif
}
