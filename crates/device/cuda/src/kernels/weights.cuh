// The layout of a linear layer's weights, and how they become the A fragments of tensor cores. linear/pack.rs writes
// it.
//
// A *strip* is 16 weight rows, and a *piece* is the part of a strip that meets one slice of the operand, in four
// *steps* of 32 bytes. A strip's pieces follow each other. Within a piece, the weights lie in the order of the lanes
// that need them, so reading them takes no transposition and has no bank conflict. Lanes 4i to 4i+3 hold weight rows 2i
// and 2i+1.
//
// The host defines ELEMENT_TYPE, and GROUP: the number of weights that share a scale, or zero if they are multiplied as
// they are. Pieces with groups have codes and then factors, and are widened to f16. A *narrow* piece has codes of four
// bits, and a *wide* one of eight. The narrow pieces of a strip come first. With HAS_BLOCK_SCALES, a piece of FP8
// ends with an f32 scale for each weight row.
#pragma once
#include "common.cuh"

constexpr Element ELEMENT = (Element)ELEMENT_TYPE;
constexpr int STEPS = 4;

// How a narrow code becomes its level. `Lookup` in linear/format.rs has the same numbers.
enum Lookup { NO_NARROW_CODES, CONSECUTIVE, SEVEN_BITS, EIGHT_BITS };

// Describes a packed layer. `Layer` in linear/mod.rs is the same.
struct Layer {
    const u8* weights;
    const struct RowFactors* factors;
    // A byte for each narrow code: its level, plus an offset that makes it positive.
    u32 table[4];
    // This is a pair of f16: 1,024 plus that offset.
    u32 narrow_zero;
    int strips;
    int slices;
    int narrow_slices;
    u64 strip_bytes;
};

// A byte that is put below the high byte of these f16 is added to their value of 1,024.
constexpr u32 HALVES_OF_1024 = 0x64006400u;
constexpr u32 WIDE_ZERO = HALVES_OF_1024 + 0x00800080u;

// The constants of widening. They go through a shuffle, since the compiler would otherwise take them for uniform values
// and copy them into a register before each use.
struct Codebook {
    u32 table[4];
    u32 base;
    u32 narrow_zero;

    METHOD Codebook(const Layer& layer) : narrow_zero(layer.narrow_zero) {
        auto own = [](u32 value) { return GROUP ? shuffle_xor(value + lane_index(), 1) - (lane_index() ^ 1) : value; };
        UNROLL for (int i = 0; i < 4; i++) table[i] = own(layer.table[i]);
        base = own(HALVES_OF_1024);
    }
};

#if GROUP == 0

constexpr int CODE_BYTES = STEPS * 32 * sizeof(Words4);
constexpr int MAX_PIECE_BYTES = CODE_BYTES + HAS_BLOCK_SCALES * 8 * sizeof(Floats2);

DEVICE int piece_offset(int slice, int) { return slice * MAX_PIECE_BYTES; }

template <bool IS_WIDE> struct Piece {
    const Words4* own;
    // These are the block scales of the lane's two weight rows, if there are any.
    const Floats2* scales;

    METHOD Piece(const u8* bytes, int lane)
        : own((const Words4*)bytes + lane), scales((const Floats2*)(bytes + CODE_BYTES) + lane / 4) {}
    METHOD Words4 fragment(int step, const Codebook&) const { return own[32 * step]; }
};

#else

constexpr int CODE_PLANE_BYTES = 32 * sizeof(Words4);
constexpr int FACTORS_PER_GROUP = 1 + HAS_MINIMA;
constexpr int FACTOR_WORDS = 64 / GROUP * FACTORS_PER_GROUP;

// The scale and any minimum of each group, as pairs of f16 for two weight rows.
struct alignas(lesser(4 * FACTOR_WORDS, 16)) Factors {
    u32 at[FACTOR_WORDS];
};

constexpr int NARROW_PIECE_BYTES = CODE_PLANE_BYTES + 8 * sizeof(Factors);
constexpr int MAX_PIECE_BYTES = NARROW_PIECE_BYTES + HAS_WIDE_CODES * CODE_PLANE_BYTES;

DEVICE int piece_offset(int slice, int narrow_slices) {
    return slice * NARROW_PIECE_BYTES + HAS_WIDE_CODES * greater(slice - narrow_slices, 0) * CODE_PLANE_BYTES;
}

// Returns the byte of the table for each of the four low nibbles of `codes`. `flipped` has their top bits inverted.
DEVICE u32 look_up(const u32 (&table)[4], u32 codes, u32 flipped) {
    if constexpr (LOOKUP == SEVEN_BITS) {
        // A selector with its top bit set repeats the top bit of a byte, which is zero throughout this table.
        return permute_bytes(table[0], table[1], codes) | permute_bytes(table[2], table[3], flipped);
    } else {
        u32 low = permute_bytes(table[0], table[1], codes & 0x7777u);
        u32 high = permute_bytes(table[2], table[3], codes & 0x7777u);
        return permute_bytes(low, high, 0x3210u | (codes >> 1 & 0x4444u));
    }
}

template <bool IS_WIDE> struct Piece {
    Words4 codes[1 + IS_WIDE];
    Factors factors;

    METHOD Piece(const u8* bytes, int lane) {
        UNROLL for (int plane = 0; plane <= IS_WIDE; plane++) codes[plane] = ((const Words4*)bytes)[32 * plane + lane];
        factors = ((const Factors*)(bytes + (1 + IS_WIDE) * CODE_PLANE_BYTES))[lane / 4];
    }

    // Returns the levels of a step as f16, each with the offset of its kind of code.
    METHOD Words4 levels(int step, const Codebook& book) const {
        Words4 pairs;
        UNROLL for (int half = 0; half < 2; half++) {
            u32 word = IS_WIDE ? codes[IS_WIDE * step / 2].at[step % 2 * 2 + half] : codes[0].at[step];
            if constexpr (!IS_WIDE && LOOKUP == CONSECUTIVE) {
                pairs.at[2 * half] = (word >> 8 * half & 0x000F000Fu) | book.base;
                pairs.at[2 * half + 1] = (word >> (8 * half + 4) & 0x000F000Fu) | book.base;
            } else {
                u32 bytes = IS_WIDE ? word : look_up(book.table, word >> 16 * half, (word ^ 0x88888888u) >> 16 * half);
                pairs.at[2 * half] = permute_bytes(bytes, book.base, 0x5150u);
                pairs.at[2 * half + 1] = permute_bytes(bytes, book.base, 0x5352u);
            }
        }
        return pairs;
    }

    METHOD Words4 fragment(int step, const Codebook& book) const {
        Words4 pairs = levels(step, book);
        const int group = step * 16 / GROUP * FACTORS_PER_GROUP;
        UNROLL for (int i = 0; i < 4; i++) {
            auto of_row = [&](u32 pair) { return i % 2 ? repeat_half<1>(pair) : repeat_half<0>(pair); };
            u32 level = subtract_halves(pairs.at[i], IS_WIDE ? WIDE_ZERO : book.narrow_zero);
            u32 scale = of_row(factors.at[group]);
            pairs.at[i] = HAS_MINIMA ? multiply_add_halves(level, scale, of_row(factors.at[group + HAS_MINIMA]))
                                     : multiply_halves(level, scale);
        }
        return pairs;
    }
};

#endif

// Says whether the pieces of a slice are wide. The compiler knows the answer unless the layer has both kinds.
DEVICE bool is_wide(int slice, int narrow_slices) {
    return HAS_WIDE_CODES && (LOOKUP == NO_NARROW_CODES || slice >= narrow_slices);
}

// What each sum of two weight rows is multiplied by, and what is then added to it.
struct alignas(16) RowFactors {
    float scales[2];
    float biases[2];
};
