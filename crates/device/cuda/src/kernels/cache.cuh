// The layout of a paged cache, which attention and its indexer share.
//
// The host defines KEY_SIZE, VALUE_SIZE, CACHE_BITS (16, 8 or 4), IS_BF16, IS_LATENT and IS_GATHERED.
#pragma once
#include "common.cuh"

constexpr Element ELEMENT = IS_BF16 ? BF16 : F16;
constexpr bool IS_QUANTIZED = CACHE_BITS < 16;

// Heads are padded with zeros to these widths. A latent query is as wide as a key and a value together.
DEVICE constexpr int width_of(int size) { return (size + 15) / 16 * 16; }
constexpr int KEY_WIDTH = width_of(KEY_SIZE);
constexpr int VALUE_WIDTH = width_of(VALUE_SIZE);
constexpr int QUERY_WIDTH = KEY_WIDTH + (IS_LATENT ? VALUE_WIDTH : 0);

// A *slab* is 16 positions of one KV head: first their keys, and then their values. Either part consists of *pieces*
// of eight channels, in the order [2][width / 8][8 positions]. Eight pieces in a row are what `load_matrices` and
// `warpgroup_mma` take as one matrix, so copies to shared memory are linear. A *gathered* cache is read one position
// at a time, so its order is [16 positions][width / 8]. In a quantized cache, the pieces are followed by the grid of
// each position, which is a pair of f16: the scale and the minimum.
constexpr int SLAB = 16;
constexpr int PIECE_BYTES = CACHE_BITS;

DEVICE constexpr int code_bytes(int width) { return 2 * width * PIECE_BYTES; }
DEVICE constexpr int part_bytes(int width) { return code_bytes(width) + (IS_QUANTIZED && width ? SLAB * 4 : 0); }
DEVICE constexpr int piece_index(int width, int position, int channel) {
    return IS_GATHERED ? (position * width + channel) / 8 : position / 8 * width + channel + position % 8;
}

constexpr int SLAB_BYTES = part_bytes(KEY_WIDTH) + part_bytes(VALUE_WIDTH);

// `PagedView` in cache.rs is the same.
struct PagedView {
    u8* first_block;
    u32 block_bytes;
    u32 block_slabs;

    // Returns the index in a sequence's block table of the block that holds a position.
    METHOD u32 entry_of(u32 position) const { return position / SLAB / block_slabs; }

    // Returns the slab in `block` that holds a position.
    METHOD u8* slab_of(u32 block, int kv_head, u32 position) const {
        const u32 index = kv_head * block_slabs + position / SLAB % block_slabs;
        return first_block + (u64)block * block_bytes + (u64)index * SLAB_BYTES;
    }
};

// Returns a piece of a quantized head in f16.
DEVICE Words4 widen_piece(const u8* piece, u32 grid) {
    // A code in the low bits of the f16 for 1,024 adds itself to that number.
    constexpr u32 OFFSETS = 0x64006400u;
    Words4 pairs;
    if constexpr (CACHE_BITS == 8) {
        const Words2 codes = *(const Words2*)piece;
        UNROLL for (int i = 0; i < 4; i++) {
            pairs.at[i] = permute_bytes(codes.at[i / 2], OFFSETS, i % 2 ? 0x5352 : 0x5150);
        }
    } else {
        const u32 codes = *(const u32*)piece;
        UNROLL for (int i = 0; i < 4; i++) pairs.at[i] = (codes >> 4 * i & 0x000F000Fu) | OFFSETS;
    }
    UNROLL for (int i = 0; i < 4; i++) {
        const u32 codes = subtract_halves(pairs.at[i], OFFSETS);
        pairs.at[i] = multiply_add_halves(codes, repeat_half<0>(grid), repeat_half<1>(grid));
    }
    return pairs;
}
