// The arguments that all of attention's kernels share.
//
// The host defines GROUP (the query heads of one KV head), HAS_CAP, IS_PAGED, and what cache.cuh asks for. A *query* is
// one query head of one token, and is a row of the tensor cores' products.
#pragma once
#include "cache.cuh"
#include "operand.cuh"

// The softmax takes a *tile* of positions at a time. Tiles start at multiples of their size.
constexpr int TILE = 64;
constexpr int TILE_SLABS = TILE / SLAB;

// A saved state of a query's softmax has its weighted values, its greatest exponent and the sum of its weights.
constexpr int STATE_FLOATS = VALUE_WIDTH + 4;

// Says where a row's keys and values go.
struct alignas(8) Place {
    u32 block;
    u32 position;
};

// Some queries and a range of positions. It is carried out once for each KV head. `Task` in task.rs explains it.
struct alignas(16) Task {
    const u32* blocks;
    const int* rows;
    int first_block;
    int first_row;
    int first_position;
    int first_query;
    int queries;
    int start;
    int end;
    int resumed_state;
    int first_state;
    int split;
    int splits;
    int counter;
};

using TaskList = List<Task>;

// `Arguments` in arguments.rs explains these.
struct Arguments {
    const float* input_queries;
    const float* keys;
    const float* values;
    const float* rotations[2];
    const float* gains[3];
    const float* sinks;
    const float* selection;
    const float* distance_biases;
    PagedView cache;
    u16* packed;
    const u32* aheads;
    const Place* places;
    const TaskList* list;
    u16* queries;
    float* states;
    u32* counters;
    float* rotated_output;
    float* output;
    Operand operand;
    int query_stride;
    int key_stride;
    int selection_stride;
    int rotation_stride;
    int output_stride;
    int rows;
    int kv_heads;
    u32 groups;
    u32 group_len;
    int first_sparse_position;
    int window;
    int longest_partition;
    float epsilons[3];
    float cap_scale;
    float exponent_scale;
    int stores_rows;
    int may_prefetch;
    int biased_distance;
    float bias_scale;
    int unused;
};

// Returns the index of a head among the query heads of all rows.
DEVICE u64 head_index(const Arguments& arguments, int row, int head) {
    return (u64)row * (arguments.kv_heads * GROUP) + head;
}

// An encoder has no cache, so its keys and values are *packed*: row after row, with each head's key before its value.
// Returns one such key. The row may lie before the batch's first.
DEVICE u16* packed_key(const Arguments& arguments, int row, int head) {
    return arguments.packed + ((long long)row * arguments.kv_heads + head) * (KEY_WIDTH + VALUE_WIDTH);
}

// Writes an even channel of a head's result, and the next.
DEVICE void write_output(const Arguments& arguments, int row, int head, int channel, float first, float second) {
    if (channel >= VALUE_SIZE) return;
    const int column = head * VALUE_SIZE + channel;
    const bool has_second = channel + 1 < VALUE_SIZE;
    if (arguments.output) {
        float* to = arguments.output + (u64)row * arguments.output_stride + column;
        if constexpr (VALUE_SIZE % 2 == 0) {
            *(Floats2*)to = {{first, second}};
        } else {
            to[0] = first;
            if (has_second) to[1] = second;
        }
    } else {
        const u32 pair = pack_pair<BF16>(first, second);
        if constexpr (VALUE_SIZE % 2 == 0) {
            *(u32*)arguments.operand.at(row, 2 * column) = pair;
        } else {
            *(u16*)arguments.operand.at(row, 2 * column) = (u16)pair;
            if (has_second) *(u16*)arguments.operand.at(row, 2 * column + 2) = (u16)(pair >> 16);
        }
    }
}
