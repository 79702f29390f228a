// The layout of a product's input, its *operand*, as tensor cores read it from shared memory.
//
// A row is cut into *slices* of 128 bytes. All rows of the first slice come first, then those of the second, so one
// copy fetches a slice of many rows. Within a slice, the pieces of 16 bytes are swizzled by the row's number, which
// keeps reads free of bank conflicts. A row is padded with zeros to whole slices.
//
// With *block scales*, each slice of a row of FP8 has a scale too. Those follow all the slices, in the same order.
#pragma once
#include "common.cuh"

constexpr int SLICE_BYTES = 128;

// Returns where a byte of a slice lies, counted from that slice of a row whose number is a multiple of eight.
DEVICE int swizzled(int row, int byte) { return row * SLICE_BYTES + (byte ^ (row & 7) << 4); }

// A row is multiplied by `factor` before it is rounded, and its sums by `scale`.
struct RowScale {
    float scale;
    float factor;
};

// A power of two takes a row's peak, which is given by its bits, to just below 2^15, and rounds nothing.
DEVICE RowScale scale_for_f16(u32 peak) {
    const u32 exponent = lesser(greater(peak >> 23, 20u), 254u) - 14;
    return {float_of(exponent << 23), float_of((254 - exponent) << 23)};
}

struct Operand {
    u8* bytes;
    // Each row's sums are multiplied by its scale. This is null if there are none.
    float* scales;
    // The number of rows that each slice has room for.
    u64 capacity;

    // Returns the address of a byte of a row. Up to 16 aligned bytes are contiguous.
    METHOD u8* at(int row, int byte) const {
        return bytes + (u32)byte / SLICE_BYTES * capacity * SLICE_BYTES + swizzled(row, (u32)byte % SLICE_BYTES);
    }

    // Returns the number of block scales from one slice to the next, which keeps their copies aligned.
    METHOD u64 block_scale_stride() const { return (capacity + 3) & ~3ull; }

    // Returns the address of a block scale, in an operand that has so many `slices`.
    METHOD float* block_scale(int slices, int slice, int row) const {
        return (float*)(bytes + slices * capacity * SLICE_BYTES) + slice * block_scale_stride() + row;
    }

    // Rounds four values to bf16, and writes them to a row from a column on that four divides.
    template <typename Four> METHOD void write_bf16(int row, int column, const Four& values) const {
        const Words2 pairs = {pack_pair<BF16>(values.at[0], values.at[1]), pack_pair<BF16>(values.at[2], values.at[3])};
        *(Words2*)at(row, 2 * column) = pairs;
    }
};
