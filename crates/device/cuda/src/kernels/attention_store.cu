// Rotates the queries and keys of all rows, stores the keys and values in the cache or packs them, and leaves the
// queries in 16 bits for the kernels that attend.
#include "attention_heads.cuh"

KERNEL(attention_store, KEY_WIDTH + VALUE_WIDTH > 576 ? 1 : KEY_WIDTH + VALUE_WIDTH > 256 ? 2 : 3) {
    release_next_kernel();
    // The keys of a row come after all its queries, so that most warps have nothing to quantize.
    const u32 query_heads = arguments.kv_heads * GROUP;
    const u32 row_heads = query_heads + (arguments.keys ? arguments.kv_heads : 0);
    const u32 index = cta_index() * CTA_HEADS + thread_index() / HEAD_LANES;
    const bool exists = index < arguments.rows * row_heads;
    const int row = exists ? index / row_heads : 0;
    const u32 head = index % row_heads;
    const bool is_key = head >= query_heads;
    const int kv_head = is_key ? head - query_heads : head / GROUP;
    const Place place = IS_PAGED ? arguments.places[row] : Place{};
    await_earlier_kernels();

    const PreparedHead prepared = prepare_head(arguments, row, kv_head, is_key ? GROUP : head % GROUP);
    if (!exists) return;
    if (is_key && IS_PAGED) return write_to_cache(arguments, place, kv_head, prepared);
    if (is_key) {
        write_in_order(packed_key(arguments, row, kv_head), prepared.key);
        return write_in_order(packed_key(arguments, row, kv_head) + KEY_WIDTH, prepared.value);
    }
    u16* query = arguments.queries + head_index(arguments, row, head) * QUERY_WIDTH;
    write_in_order(query, prepared.key);
    if constexpr (IS_LATENT) write_in_order(query + KEY_WIDTH, prepared.value);
}
