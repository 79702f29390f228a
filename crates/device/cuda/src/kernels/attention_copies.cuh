// Brings slabs of the cache to shared memory, in 16 bits. Each function is the work of one warp.
//
// Positions outside the task's range become zeros, since the cache may hold anything there.
#pragma once
#include "attention.cuh"
#include "stages.cuh"

// The positions that a task reads from the cache.
struct Range {
    int start;
    int end;

    METHOD bool contains(int position) const { return start <= position && position < end; }
};

// Finds one slab of each of a task's tiles in turn. Every lane looks one up, so that the block table is waited for
// only once in 32 tiles.
struct SlabFinder {
    u64 offset;

    // Returns the slab that starts at `position`, in the task's tile number `index`. The numbers must not skip any.
    METHOD const u8* find(const Arguments& arguments, const Task& task, int kv_head, u32 index, int position) {
        if (index % 32 == 0) {
            const int own = position + lane_index() * TILE;
            const bool is_held = own < task.end && own + SLAB > task.start;
            const PagedView& cache = arguments.cache;
            const int entry = cache.entry_of(own) - task.first_block;
            offset = is_held ? cache.slab_of(task.blocks[entry], kv_head, own) - cache.first_block : 0;
        }
        return arguments.cache.first_block + shuffle(offset, index % 32);
    }
};

// The part of a slab that is WIDTH channels wide, of which a kernel wants COLUMNS.
template <int WIDTH, int COLUMNS = WIDTH> struct Part {
    // It takes so many bytes in 16 bits, and so many when it arrives.
    static constexpr int WIDE_BYTES = SLAB * COLUMNS * 2;
    static constexpr int COPIED_BYTES = IS_QUANTIZED ? part_bytes(WIDTH) : WIDE_BYTES;

    // Visits this lane's pieces: where each belongs in 16 bits, where it is in `part`, and its half of the slab.
    template <typename Visit> static METHOD void for_each_piece(u8* to, const u8* part, int first_column, Visit visit) {
        to += 16 * lane_index();
        part += (u32)(first_column + lane_index()) * PIECE_BYTES;
        UNROLL for (int index = 0; index < 2 * COLUMNS; index += 32) {
            const bool is_upper = index + (COLUMNS % 32 == 0 ? 0 : lane_index()) >= COLUMNS;
            visit(to + 16 * index, part + (index + (is_upper ? WIDTH - COLUMNS : 0)) * PIECE_BYTES, is_upper);
        }
    }

    // Starts to copy the part, whose slab starts at `position`.
    static METHOD void fetch(u8* to, const u8* part, int first_column, int position, Range range) {
        if constexpr (IS_QUANTIZED) {
            const bool is_present = position < range.end && position + SLAB > range.start;
            const u32 own = 16 * lane_index();
            UNROLL for (int byte = 0; byte < COPIED_BYTES; byte += 16 * 32) {
                if (own + byte < COPIED_BYTES) copy_async(to + own + byte, part + own + byte, is_present);
            }
        } else {
            const bool has_lower = range.contains(position + lane_index() % 8);
            const bool has_upper = range.contains(position + lane_index() % 8 + 8);
            for_each_piece(to, part, first_column, [&](u8* wide, const u8* piece, bool is_upper) {
                copy_async(wide, piece, is_upper ? has_upper : has_lower);
            });
        }
    }

    // Does the same for packed rows, which are `stride` bytes apart. `row` is that of `position`.
    static METHOD void fetch_packed(u8* to, const u8* row, u32 stride, int first_column, int position, Range range) {
        const int own = lane_index() % 8;
        const bool has_lower = range.contains(position + own);
        const bool has_upper = range.contains(position + own + 8);
        const u8* lower = row + own * stride + 2 * (first_column + lane_index() - own);
        UNROLL for (int index = 0; index < 2 * COLUMNS; index += 32) {
            const bool is_upper = index + (COLUMNS % 32 == 0 ? 0 : lane_index()) >= COLUMNS;
            const u8* piece = lower + 2 * index + (is_upper ? 8 * stride - 2 * COLUMNS : 0);
            copy_async(to + 16 * (index + lane_index()), piece, is_upper ? has_upper : has_lower);
        }
    }

    // Turns the codes of a quantized part into f16, once each lane has waited for its copies.
    static METHOD void widen(u8* to, const u8* part, int first_column, int position, Range range) {
        sync_warp();
        const u32* grids = (const u32*)(part + code_bytes(WIDTH));
        auto grid_of = [&](int own) { return range.contains(position + own) ? grids[own] : 0; };
        const u32 lower_grid = grid_of(lane_index() % 8);
        const u32 upper_grid = grid_of(lane_index() % 8 + 8);
        for_each_piece(to, part, first_column, [&](u8* wide, const u8* piece, bool is_upper) {
            *(Words4*)wide = widen_piece(piece, is_upper ? upper_grid : lower_grid);
        });
    }
};
