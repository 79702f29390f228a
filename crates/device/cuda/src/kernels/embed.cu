// Copies tokens' weight rows out of a table, which is packed for products since it may also be the output layer. A warp
// takes one slice of one token.
#include "rotation.cuh"
#include "weights.cuh"

struct Arguments {
    Layer layer;
    // If this is not null, it has the column of the output that each stored weight belongs to.
    const u32* order;
    const u32* tokens;
    // Ids from FIRST_ANSWER on refer to these slots.
    const u32* answers;
    float* output;
    int output_stride;
    int columns;
    u32 first_token;
    u32 token_count;
    float scale;
    u32 adds;
};

constexpr int PER_WORD = ELEMENT == INT8 ? 4 : 2;
constexpr int SLICE_LEN = 32 * PER_WORD;

// Writes this lane's weights of the odd or the even one of its two weight rows to their places in `values`.
template <bool IS_WIDE> DEVICE void unpack(const u8* bytes, const Codebook& book, bool is_odd, float* values) {
    Piece<IS_WIDE> piece(bytes, lane_index());
    UNROLL for (int step = 0; step < STEPS; step++) {
        Words4 fragment = piece.fragment(step, book);
        UNROLL for (int half = 0; half < 2; half++) {
            u32 word = is_odd ? fragment.at[2 * half + 1] : fragment.at[2 * half];
            float* own = values + (8 * step + 4 * half + lane_index() % 4) * PER_WORD;
            if constexpr (ELEMENT == INT8) {
                UNROLL for (int i = 0; i < 4; i++) own[i] = (signed char)(word >> 8 * i);
            } else {
                *(Floats2*)own = unpack_pair<ELEMENT>(word);
            }
        }
    }
}

KERNEL(embed, 1) {
    release_next_kernel();
    await_earlier_kernels();
    int ctas_per_row = divide_up(arguments.layer.slices, WARPS);
    int row = cta_index() / ctas_per_row;
    int warp = warp_index();
    int slice = cta_index() % ctas_per_row * WARPS + warp;
    if (slice >= arguments.layer.slices) return;

    Codebook book(arguments.layer);
    u32 token = arguments.tokens[row];
    if (token >= FIRST_ANSWER) token = arguments.answers[token - FIRST_ANSWER];
    u32 weight_row = token - arguments.first_token;
    bool is_held = weight_row < arguments.token_count;
    float* values = (float*)shared_memory() + warp * SLICE_LEN;
    if (is_held && lane_index() / 4 == weight_row % 16 / 2) {
        const u8* strip = arguments.layer.weights + (u64)(weight_row / 16) * arguments.layer.strip_bytes;
        const u8* piece = strip + piece_offset(slice, arguments.layer.narrow_slices);
        if (is_wide(slice, arguments.layer.narrow_slices)) unpack<true>(piece, book, weight_row % 2, values);
        else unpack<false>(piece, book, weight_row % 2, values);
    }
    sync_warp();

    float scale = is_held ? arguments.layer.factors[weight_row / 2].scales[weight_row % 2] : 0.0f;
    UNROLL for (int block = 0; block < SLICE_LEN / 64; block++) {
        int first = 64 * block + 2 * lane_index();
        Floats2 pair = is_held ? *(const Floats2*)(values + first) : Floats2{};
        if constexpr (IS_ROTATED) rotate_blocks(pair.at);
        UNROLL for (int i = 0; i < 2; i++) {
            u32 stored = slice * SLICE_LEN + first + i;
            u32 column = arguments.order ? arguments.order[stored] : stored;
            if (column >= (u32)arguments.columns) continue;
            float& place = arguments.output[(u64)row * arguments.output_stride + column];
            const float weight = pair.at[i] * scale * arguments.scale;
            place = arguments.adds ? place + weight : weight;
        }
    }
}
