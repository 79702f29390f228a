// Small functions that many kernels use.
#pragma once
#include "primitives.cuh"

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

constexpr int WARPS = THREADS / 32;
constexpr float LOG2_E = 1.4426950408889634f;

template <typename T> DEVICE constexpr T lesser(T a, T b) { return a < b ? a : b; }
template <typename T> DEVICE constexpr T greater(T a, T b) { return a < b ? b : a; }
DEVICE constexpr int divide_up(int count, int each) { return (count + each - 1) / each; }

DEVICE float infinity() { return float_of(0x7F800000u); }
DEVICE bool is_finite(float value) { return (bits_of(value) & 0x7F800000u) != 0x7F800000u; }

DEVICE float shuffle(float value, int lane) { return float_of(shuffle(bits_of(value), lane)); }
DEVICE u64 shuffle(u64 value, int lane) {
    const u64 low = shuffle((u32)value, lane);
    return (u64)shuffle((u32)(value >> 32), lane) << 32 | low;
}
DEVICE float shuffle_xor(float value, int mask) { return float_of(shuffle_xor(bits_of(value), mask)); }

// Combines a value of each of `LANES` neighbouring lanes in a fixed order, and returns the result to all of them.
template <int LANES = 32, typename T, typename Combine> DEVICE T reduce_lanes(T value, Combine combine) {
    UNROLL for (int mask = 1; mask < LANES; mask *= 2) value = combine(value, shuffle_xor(value, mask));
    return value;
}

template <int LANES = 32> DEVICE float sum_lanes(float value) {
    return reduce_lanes<LANES>(value, [](float a, float b) { return a + b; });
}

// A table with the address and the number of a kernel's tasks.
template <typename Task> struct List {
    const Task* tasks;
    u64 count;
};

// Returns the index of the CTA's next piece of work. Tasks are sorted by length, so the CTAs take turns back and forth.
DEVICE u32 work_in_round(u32 round) {
    return round * cta_count() + (round % 2 ? cta_count() - 1 - cta_index() : cta_index());
}
