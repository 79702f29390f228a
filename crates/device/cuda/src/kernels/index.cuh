// The arguments that the indexer's kernels share. `Arguments` in index/arguments.rs explains them.
//
// The host defines HEADS, GROUP_LEN, and what cache.cuh asks for.
#pragma once
#include "cache.cuh"

struct alignas(16) Row {
    const u32* blocks;
    u32 position;
    u32 unused;
};

// Some rows of one span, and a range of groups to score them against.
struct alignas(16) ScoringTask {
    u32 first_row;
    u32 rows;
    u32 start;
    u32 end;
    u32 first_score;
    u32 score_stride;
    u32 unused[2];
};

struct Arguments {
    const float* input_queries;
    const float* keys;
    const float* weights;
    const float* rotations[2];
    const float* gains[2];
    const float* key_bias;
    PagedView cache;
    const Row* row_table;
    const List<ScoringTask>* list;
    u16* queries;
    float* scores;
    int query_stride;
    int key_stride;
    int weight_stride;
    int rotation_stride;
    float epsilons[2];
    u32 rows;
    u32 first_head;
};

DEVICE u8* slab_of(const Arguments& arguments, const Row& row, u32 position) {
    return arguments.cache.slab_of(row.blocks[arguments.cache.entry_of(position)], 0, position);
}
