// Brings any positions of a gathered cache to shared memory, in 16 bits. All threads of the CTA take part.
//
// A tile has a row for each of its positions. It is one step of the pipeline if a row holds all that is cached, as for
// latent attention and for an indexer, and otherwise a step of keys and a step of values.
#pragma once
#include "stages.cuh"

constexpr int TILE_STEPS = IS_LATENT || VALUE_WIDTH == 0 ? 1 : 2;
// The padding puts neighbouring rows into different banks.
constexpr int ROW_BYTES = 2 * greater(QUERY_WIDTH, VALUE_WIDTH) + 16;

// The *address* of a position is that of its slab, counted from the first block, plus its index there.
constexpr u64 NO_ADDRESS = ~0ull;

DEVICE u64 address_of(const PagedView& cache, u32 block, int kv_head, u32 position) {
    return cache.slab_of(block, kv_head, position) - cache.first_block + position % SLAB;
}

// The key or the value of one position, which LANES lanes copy.
template <int WIDTH, int LANES> struct GatheredHead {
    static constexpr int BYTES = WIDTH / 8 * PIECE_BYTES;
    // Copies take aligned runs of 16 bytes, so codes may arrive with some of a neighbour's, and a grid with three more.
    static constexpr int RUN_BYTES = divide_up(BYTES, 16) * 16;
    static constexpr int COPIED_BYTES = RUN_BYTES + (IS_QUANTIZED ? 16 : 0);

    static METHOD void fetch(u8* to, const u8* part, u32 index, bool is_present) {
        const int own = 16 * (lane_index() % LANES);
        const u8* from = part + index * BYTES / 16 * 16 + own;
        UNROLL for (int byte = 0; byte < RUN_BYTES; byte += 16 * LANES) {
            if (byte + 16 * LANES > RUN_BYTES && own + byte >= RUN_BYTES) continue;
            copy_async(to + own + byte, from + byte, is_present);
        }
        if (IS_QUANTIZED && own == 0) copy_async(to + RUN_BYTES, part + code_bytes(WIDTH) + index / 4 * 16, is_present);
    }

    // Only the last two bits of `index` matter here.
    static METHOD void widen(u8* to, const u8* copied, u32 index) {
        const u32 grid = ((const u32*)(copied + RUN_BYTES))[index % 4];
        const u8* codes = copied + index * BYTES % 16;
        UNROLL for (int first = 0; first < WIDTH / 8; first += LANES) {
            const int piece = first + lane_index() % LANES;
            if (piece < WIDTH / 8) ((Words4*)to)[piece] = widen_piece(codes + piece * PIECE_BYTES, grid);
        }
    }
};

template <int ROWS> struct GatheredTile {
    static constexpr int LANES = THREADS / ROWS;
    using Key = GatheredHead<KEY_WIDTH, LANES>;
    using Value = GatheredHead<VALUE_WIDTH, LANES>;
    static constexpr int COPIED_ROW_BYTES =
        !IS_QUANTIZED ? ROW_BYTES
        : IS_LATENT   ? Key::COPIED_BYTES + Value::COPIED_BYTES
                      : greater(Key::COPIED_BYTES, Value::COPIED_BYTES);
    // A quantized step is widened over the one before.
    using Buffers = Stages<ROWS * ROW_BYTES, ROWS * COPIED_ROW_BYTES, !IS_QUANTIZED>;
};

// The copies for a task. `locate` gives the address for each row, counted from the first tile on. With NO_ADDRESS, the
// row becomes zeros.
template <int ROWS, typename Locate> struct Gather {
    using Tile = GatheredTile<ROWS>;
    using Key = typename Tile::Key;
    using Value = typename Tile::Value;
    using Buffers = typename Tile::Buffers;
    static constexpr int LANES = Tile::LANES;

    const PagedView& cache;
    int tiles;
    Locate locate;
    // Each lane of a row looks it up for another tile, so that the block table is waited for only once in LANES tiles.
    u64 found;
    // These are the last two bits of the position in each step that is on its way, with the latest at the low end.
    u32 indices;

    METHOD int row() const { return thread_index() / LANES; }

    METHOD void fetch(int step) {
        const int tile = step / TILE_STEPS;
        indices <<= 2;
        if (tile < tiles) {
            if (step % (TILE_STEPS * LANES) == 0) found = locate((tile + lane_index() % LANES) * ROWS + row());
            const u64 address = shuffle(found, lane_index() / LANES * LANES + tile % LANES);
            const bool is_present = address != NO_ADDRESS;
            const u32 index = address % SLAB;
            const u8* keys = cache.first_block + (is_present ? address - index : 0);
            const u8* values = keys + part_bytes(KEY_WIDTH);
            u8* to = Buffers::copied(step) + row() * Tile::COPIED_ROW_BYTES;
            if (step % TILE_STEPS == 0) Key::fetch(to, keys, index, is_present);
            else Value::fetch(to, values, index, is_present);
            if constexpr (IS_LATENT) Value::fetch(to + Key::COPIED_BYTES, values, index, is_present);
            indices |= index % 4;
        }
        commit_copies();
    }

    METHOD void start() {
        NO_UNROLL for (int step = 0; step < AHEAD; step++) fetch(step);
    }

    // Returns a step's rows once all warps have theirs, and starts on a later step. The keys of a tile must have been
    // read before a barrier when its values are asked for.
    template <bool IS_VALUES = false> METHOD const u8* advance(int tile) {
        const int step = tile * TILE_STEPS + IS_VALUES;
        await_copies<AHEAD - 1>();
        if constexpr (IS_QUANTIZED) {
            if constexpr (IS_VALUES) sync_warp();
            else sync_cta();
            u8* to = Buffers::wide(step) + row() * ROW_BYTES;
            const u8* copied = Buffers::copied(step) + row() * Tile::COPIED_ROW_BYTES;
            const u32 index = indices >> 2 * (AHEAD - 1) & 3;
            if constexpr (IS_VALUES) Value::widen(to, copied, index);
            else Key::widen(to, copied, index);
            if constexpr (IS_LATENT) Value::widen(to + 2 * KEY_WIDTH, copied + Key::COPIED_BYTES, index);
        }
        sync_cta();
        fetch(step + AHEAD);
        return Buffers::wide(step);
    }
};
