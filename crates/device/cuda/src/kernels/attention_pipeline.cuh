// Runs the two products of attention for tasks of up to 128 queries. Each warp has 16 queries.
//
// A step of the pipeline holds the keys of one tile and the values of the tile before, so that both products run back
// to back, and the softmax after them. With USES_WARPGROUPS, the second warpgroup lags by half a step, so that the
// softmax of one runs beside the products of the other, as in FlashAttention-3.
//
// Registers hold PASS_WIDTH channels of the values. Wider heads take several *passes*, each as a piece of work of its
// own. Each lane has room for PARKED values at the end of shared memory.
#pragma once
#include "attention_copies.cuh"
#include "attention_softmax.cuh"

static_assert(WARPS == 2 * TILE_SLABS, "each warp copies the keys or the values of one slab");

constexpr int PASSES = divide_up(VALUE_WIDTH, PASS_WIDTH);

using Keys = Part<KEY_WIDTH>;
using Values = Part<VALUE_WIDTH, PASS_WIDTH>;
constexpr int WIDE_KEYS = TILE_SLABS * Keys::WIDE_BYTES;
constexpr int COPIED_KEYS = TILE_SLABS * Keys::COPIED_BYTES;
constexpr int WIDE_VALUES = TILE_SLABS * Values::WIDE_BYTES;
constexpr int COPIED_VALUES = TILE_SLABS * Values::COPIED_BYTES;
// Without warpgroups, a step is widened over the one before, so that the widest heads fit any GPU.
constexpr int STEPS_IN_USE = USES_WARPGROUPS ? 2 : !IS_QUANTIZED;
using Buffers = Stages<WIDE_KEYS + WIDE_VALUES, COPIED_KEYS + COPIED_VALUES, STEPS_IN_USE>;
constexpr int PARKED_BYTES = PARKED * THREADS * sizeof(float);
// Where shared memory is short, all steps have their values in one place, which is refilled while keys are multiplied.
constexpr bool REUSES_VALUES = !IS_QUANTIZED && AHEAD == 1 && Buffers::BYTES + PARKED_BYTES > SHARED_BYTES;
static_assert(Buffers::BYTES - REUSES_VALUES * WIDE_VALUES + PARKED_BYTES <= SHARED_BYTES, "too little is reserved");

// One warp's copies for a task. The first four warps copy keys, and the others values.
struct Pipeline {
    const Arguments& arguments;
    const Task& task;
    int kv_head;
    int warp;
    int tiles;
    int first_channel;
    SlabFinder finder;

    METHOD bool has_keys() const { return warp < TILE_SLABS; }
    METHOD int slab() const { return warp % TILE_SLABS; }
    METHOD int index_of(int step) const { return has_keys() ? step : step - 1; }
    METHOD int position_of(int step) const { return (task.start / TILE + index_of(step)) * TILE + slab() * SLAB; }
    METHOD u8* copied(int step) const {
        const int offset = has_keys() ? slab() * Keys::COPIED_BYTES : COPIED_KEYS + slab() * Values::COPIED_BYTES;
        return Buffers::copied(REUSES_VALUES && !has_keys() ? 0 : step) + offset;
    }

    METHOD void fetch_paged(int step, int position, Range range) {
        const u8* from = finder.find(arguments, task, kv_head, index_of(step), position);
        if (has_keys()) Keys::fetch(copied(step), from, 0, position, range);
        else Values::fetch(copied(step), from + part_bytes(KEY_WIDTH), first_channel, position, range);
    }

    METHOD void fetch_packed(int step, int position, Range range) const {
        const u8* from = (const u8*)packed_key(arguments, task.first_row + (position - task.first_position), kv_head);
        const u32 stride = arguments.kv_heads * 2 * (KEY_WIDTH + VALUE_WIDTH);
        if (has_keys()) Keys::fetch_packed(copied(step), from, stride, 0, position, range);
        else Values::fetch_packed(copied(step), from + 2 * KEY_WIDTH, stride, first_channel, position, range);
    }

    METHOD void fetch(int step) {
        if ((u32)index_of(step) < (u32)tiles) {
            if constexpr (IS_PAGED) fetch_paged(step, position_of(step), {task.start, task.end});
            else fetch_packed(step, position_of(step), {task.start, task.end});
        }
        commit_copies();
    }

    // Makes this warp's share of a step ready, once so many later steps have been fetched. The others may read it
    // after the next barrier.
    template <int LATER = AHEAD - 1> METHOD void land(int step) {
        await_copies<LATER>();
        if constexpr (IS_QUANTIZED) {
            const Range range = {task.start, task.end};
            u8* keys = Buffers::wide(step) + slab() * Keys::WIDE_BYTES;
            u8* values = Buffers::wide(step) + WIDE_KEYS + slab() * Values::WIDE_BYTES;
            if ((u32)index_of(step) < (u32)tiles) {
                if (has_keys()) Keys::widen(keys, copied(step), 0, position_of(step), range);
                else Values::widen(values, copied(step), first_channel, position_of(step), range);
            }
        }
#if USES_WARPGROUPS
        fence_async_proxy();
#endif
    }
};

#if USES_WARPGROUPS
// Describes matrices of 8 by 8 without a swizzle, by the bytes between neighbours along the sum and along the columns.
DEVICE u64 describe(const u8* start, int inner_stride, int column_stride) {
    return (shared_address(start) & 0x3FFFF) >> 4 | (u64)(inner_stride >> 4) << 16 | (u64)(column_stride >> 4) << 32;
}

template <int COUNT> DEVICE void pin_registers(float* sums) {
    UNROLL for (int i = 0; i < COUNT; i++) pin_register(sums[i]);
}
#endif

// The CTA's warps meet here. Lagging warpgroups reach it at different places in the code.
DEVICE void meet() { sync_some(1, THREADS); }

// Runs the products of a step, and moves the pipeline on meanwhile. It calls `after_values` as soon as the `sums` are
// complete, which without warpgroups is before the scores take their registers.
template <bool HAS_VALUES, bool HAS_KEYS, typename Then>
DEVICE void multiply(Pipeline& pipeline, int step, float* sums, const Words4* weights, float* scores,
                     const Queries& queries, Then after_values) {
    const u8* keys = Buffers::wide(step);
    const u8* values = Buffers::wide(REUSES_VALUES ? 0 : step) + WIDE_KEYS;
#if USES_WARPGROUPS
    UNROLL for (int i = 0; i < (HAS_KEYS ? TILE / 2 : 0); i++) scores[i] = 0;
    pin_registers<HAS_VALUES ? PASS_WIDTH / 2 : 0>(sums);
    pin_registers<HAS_KEYS ? TILE / 2 : 0>(scores);
    const u64 first_keys = describe(keys, 128, 16 * KEY_WIDTH);
    const u64 first_values = describe(values, 16 * PASS_WIDTH, 128);
    meet();
    warpgroup_fence();
    UNROLL for (int i = 0; i < (HAS_KEYS ? KEY_WIDTH / 16 : 0); i++) {
        warpgroup_mma<ELEMENT, TILE>(scores, queries.at[i], first_keys + i * (256 >> 4));
    }
    UNROLL for (int slab = 0; slab < (HAS_VALUES ? TILE_SLABS : 0); slab++) {
        warpgroup_mma<ELEMENT, PASS_WIDTH, true>(sums, weights[slab], first_values + slab * (Values::WIDE_BYTES >> 4));
    }
    warpgroup_commit();
    if constexpr (HAS_KEYS) {
        // Landing ends in a fence, which should not have fresh copies to wait for.
        pipeline.land<AHEAD - 2>(step + 1);
        pipeline.fetch(step + AHEAD);
    }
    // The other warpgroup may queue its products behind these.
    meet();
    warpgroup_wait<0>();
    pin_registers<HAS_VALUES ? PASS_WIDTH / 2 : 0>(sums);
    pin_registers<HAS_KEYS ? TILE / 2 : 0>(scores);
    after_values();
#else
    meet();
    if constexpr (HAS_KEYS && PARKED == 0) pipeline.fetch(step + AHEAD);
    UNROLL for (int slab = 0; slab < (HAS_VALUES ? TILE_SLABS : 0); slab++) {
        UNROLL for (int column = 0; column < PASS_WIDTH; column += 16) {
            multiply_values<PASS_WIDTH>(sums + column / 2, weights[slab], values + slab * Values::WIDE_BYTES, column);
        }
    }
    // The addresses of the copies need registers too, which wide queries leave only now.
    if constexpr (HAS_KEYS && PARKED > 0) {
        if constexpr (REUSES_VALUES) meet();
        pipeline.fetch(step + AHEAD);
    }
    after_values();
    UNROLL for (int i = 0; i < (HAS_KEYS ? TILE / 2 : 0); i++) scores[i] = 0;
    UNROLL for (int slab = 0; slab < (HAS_KEYS ? TILE_SLABS : 0); slab++) {
        multiply_keys(scores + 8 * slab, queries, keys + slab * Keys::WIDE_BYTES);
    }
    if constexpr (HAS_KEYS && STEPS_IN_USE == 0) meet();
    if constexpr (HAS_KEYS) pipeline.land(step + 1);
#endif
}
