// Undoes the Hadamard transform of a quantized cache's values on attention's result, which may be in place.
#include "attention.cuh"
#include "heads.cuh"

KERNEL(attention_unrotate, VALUE_WIDTH > 256 ? 2 : 4) {
    release_next_kernel();
    const u32 row_heads = arguments.kv_heads * GROUP;
    const u32 index = cta_index() * CTA_HEADS + thread_index() / HEAD_LANES;
    const bool exists = index < arguments.rows * row_heads;
    await_earlier_kernels();

    Head<VALUE_WIDTH> head;
    const float* rotated = arguments.rotated_output + (u64)index * VALUE_WIDTH;
    UNROLL for (int piece = 0; piece < head.PIECES; piece++) {
        UNROLL for (int start = 0; start < 8; start += 4) {
            const int channel = channel_of(piece) + start;
            const Floats4 own = exists && channel < VALUE_WIDTH ? *(const Floats4*)(rotated + channel) : Floats4{};
            UNROLL for (int i = 0; i < 4; i++) head.at[piece][start + i] = own.at[i];
        }
    }
    apply_hadamard(head);
    if (!exists) return;
    UNROLL for (int piece = 0; piece < head.PIECES; piece++) {
        UNROLL for (int i = 0; i < 8; i += 2) {
            const float* pair = &head.at[piece][i];
            write_output(arguments, index / row_heads, index % row_heads, channel_of(piece) + i, pair[0], pair[1]);
        }
    }
}
