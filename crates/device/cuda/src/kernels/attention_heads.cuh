// Prepares the queries, keys and values of attention. All lanes of a warp must call these functions.
//
// The host defines HAS_QUERY_NORM, HAS_KEY_NORM, HAS_VALUE_NORM, and what heads.cuh asks for.
#pragma once
#include "attention.cuh"
#include "heads.cuh"

// One of a row's heads: a query, or a key with its value.
struct PreparedHead {
    // This is a query in 16 bits, or a key in the cache's format.
    EncodedHead<KEY_WIDTH> key;
    // A latent query has the channels that meet the values here.
    EncodedHead<VALUE_WIDTH> value;
};

// Prepares the query `member` of a KV head's group, or its key and value if `member` is GROUP.
DEVICE PreparedHead prepare_head(const Arguments& arguments, int row, int kv_head, int member) {
    const bool is_key = member == GROUP;
    constexpr int QUERY_SIZE = KEY_SIZE + (IS_LATENT ? VALUE_SIZE : 0);
    const u64 first_query = (u64)row * arguments.query_stride + (kv_head * GROUP + member) * QUERY_SIZE;
    const float* query = arguments.input_queries + first_query;
    const u64 stored_row = (u64)row * arguments.key_stride;
    const float* keys = is_key ? arguments.keys + stored_row + kv_head * KEY_SIZE : query;
    const float* values = is_key ? arguments.values + stored_row + kv_head * VALUE_SIZE : query + KEY_SIZE;
    const float* turns = is_key ? arguments.rotations[1] : arguments.rotations[0];
    const HeadNorm norm = is_key ? HeadNorm{arguments.gains[1], arguments.epsilons[1], HAS_KEY_NORM}
                                 : HeadNorm{arguments.gains[0], arguments.epsilons[0], HAS_QUERY_NORM};

    Head<VALUE_WIDTH> value = load_head<VALUE_SIZE>(values, is_key || IS_LATENT);
    turns += (u64)row * arguments.rotation_stride;
    Head<KEY_WIDTH> key = load_rotated<HAS_QUERY_NORM || HAS_KEY_NORM>(keys, norm, turns);
    const HeadNorm value_norm = {arguments.gains[2], arguments.epsilons[2], is_key};
    if constexpr (HAS_VALUE_NORM) normalise_head<VALUE_SIZE>(value, value_norm);
    if constexpr (IS_QUANTIZED) apply_hadamard(key);
    if constexpr (IS_QUANTIZED && IS_LATENT) apply_hadamard(value);
    PreparedHead prepared = {round_head(key), {}};
    if constexpr (!IS_QUANTIZED || IS_LATENT) prepared.value = round_head(value);
    if constexpr (IS_QUANTIZED) {
        if (!lanes_where(is_key)) return prepared;
        if constexpr (!IS_LATENT) apply_hadamard(value);
        const PreparedHead quantized = {quantize_head(key), quantize_head(value)};
        if (is_key) prepared = quantized;
    }
    // A masked position has the weight zero, which would not cancel a value that is not finite. So the fault moves to
    // the key, where only the queries that see it notice it.
    if (!is_finite(prepared.value) && is_key) {
        constexpr u32 PAIR_OF_NANS = 0x7FFF7FFFu;
        prepared.value = {};
        if constexpr (IS_QUANTIZED) prepared.key.grid = PAIR_OF_NANS;
        else prepared.key.pieces[0].at[0] = PAIR_OF_NANS;
    }
    return prepared;
}

DEVICE void write_to_cache(const Arguments& arguments, Place place, int kv_head, const PreparedHead& head) {
    u8* slab = arguments.cache.slab_of(place.block, kv_head, place.position);
    write_to_part(slab, place.position % SLAB, head.key);
    write_to_part(slab + part_bytes(KEY_WIDTH), place.position % SLAB, head.value);
}
