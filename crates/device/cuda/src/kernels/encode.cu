// Turns one row of f32 in each CTA into a row of a product's operand: it applies the norm's gains, the weights' order
// and their rotation, and rounds. The norm's divisor goes into the row's scale, with the factor that fits the row into
// the range of f16, int8 or FP8. With HAS_BLOCK_SCALES, each slice is fitted by itself.
//
// With HAS_LAYER_NORM, it first does the work of the `layer_norm` before it, and goes on with that one's result.
#include "layer_norm.cuh"
#include "operand.cuh"
#include "rotation.cuh"

struct Arguments {
    const float* input;
    const float* gains;
    // The input that each column of the operand takes. One beyond INPUTS stands for zero.
    const u32* order;
    // For experts, each CTA has the row of the operand here, or -1 if it has none.
    const int* places;
    Operand output;
    LayerNorm layer_norm;
    int input_stride;
    // So many CTAs in a row read the same input row. With zero, the input's rows are sorted as the operand's are.
    int copies;
    float epsilon;
    int unused;
};

constexpr Element ELEMENT = (Element)ELEMENT_TYPE;
constexpr int TURNS = divide_up(PADDED_INPUTS, THREADS * EACH);

// Returns what takes values with this `peak` to the whole range of int8 or FP8.
DEVICE RowScale scale_for_bytes(u32 peak) {
    constexpr float LARGEST = ELEMENT == INT8 ? 127.0f : 448.0f;
    float factor = LARGEST / float_of(peak);
    return {float_of(peak) / LARGEST, is_finite(factor) ? factor : 0.0f};
}

// Peaks are compared by their bits, so that NaN wins and reaches the scale.
DEVICE u32 peak_of(const float (&values)[EACH]) {
    u32 peak = 0;
    UNROLL for (int i = 0; i < EACH; i++) peak = greater(peak, bits_of(fabsf(values[i])));
    return peak;
}

template <int LANES = 32> DEVICE u32 peak_of_lanes(u32 peak) {
    return reduce_lanes<LANES>(peak, [](u32 a, u32 b) { return greater(a, b); });
}

// Reads a thread's columns of a row. The row is padded to whole vectors, but the padding may hold anything.
DEVICE void read(const float* row, const u32 (&sources)[EACH], int first, float (&values)[EACH]) {
    if constexpr (HAS_ORDER) {
        UNROLL for (int i = 0; i < EACH; i++) values[i] = sources[i] < INPUTS ? row[sources[i]] : 0.0f;
    } else {
        UNROLL for (int i = 0; i < EACH; i += 4) {
            Floats4 four = first + i < INPUTS ? *(const Floats4*)(row + first + i) : Floats4{};
            UNROLL for (int j = 0; j < 4; j++) values[i + j] = first + i + j < INPUTS ? four.at[j] : 0.0f;
        }
    }
}

// Returns the sum of all threads' `squares`, and the largest of their `peak`s.
DEVICE void reduce_cta(float& squares, u32& peak) {
    Words2* of_warps = (Words2*)shared_memory();
    Words2 own = {bits_of(sum_lanes(squares)), peak_of_lanes(peak)};
    if (lane_index() == 0) of_warps[thread_index() / 32] = own;
    sync_cta();
    own = lane_index() < WARPS ? of_warps[lane_index()] : Words2{};
    squares = sum_lanes(float_of(own.at[0]));
    peak = peak_of_lanes(own.at[1]);
}

DEVICE void write(const Operand& output, int row, int first, const float (&values)[EACH], float factor) {
    if constexpr (ELEMENT == INT8) {
        Words2 codes = {};
        UNROLL for (int i = 0; i < EACH; i++) codes.at[i / 4] |= (round_to_int(values[i] * factor) & 255u) << i % 4 * 8;
        *(Words2*)output.at(row, first) = codes;
    } else if constexpr (ELEMENT == FP8) {
        Words2 codes = {};
        UNROLL for (int i = 0; i < EACH; i += 2) {
            codes.at[i / 4] |= pack_fp8_pair(values[i] * factor, values[i + 1] * factor) << i % 4 * 8;
        }
        *(Words2*)output.at(row, first) = codes;
    } else {
        Words4 pairs;
        UNROLL for (int i = 0; i < 4; i++) {
            pairs.at[i] = pack_pair<ELEMENT>(values[2 * i] * factor, values[2 * i + 1] * factor);
        }
        *(Words4*)output.at(row, 2 * first) = pairs;
    }
}

KERNEL(encode, 1) {
    release_next_kernel();
    u32 sources[TURNS][EACH] = {};
    float gains[TURNS][EACH];
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        int first = first_column(turn);
        if constexpr (HAS_ORDER) {
            UNROLL for (int i = 0; i < EACH; i++) {
                sources[turn][i] = first < PADDED_INPUTS ? arguments.order[first + i] : INPUTS;
            }
        }
        if constexpr (HAS_NORM) read(arguments.gains, sources[turn], first, gains[turn]);
    }
#if HAS_LAYER_NORM
    const int row = cta_index();
    const float* input = arguments.input + (u64)row * arguments.input_stride;
    using Part = RowPart<INPUTS, TURNS, INPUTS % 4 == 0>;
    Part normalised = apply_layer_norm<Part>(arguments.layer_norm, input, (float*)shared_memory() + 64);
    auto& values = normalised.at;
#else
    await_earlier_kernels();
    int row = arguments.places ? arguments.places[cta_index()] : cta_index();
    if (row < 0) return;
    int input_row = arguments.copies ? cta_index() / arguments.copies : row;
    float values[TURNS][EACH];
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        const float* input = arguments.input + (u64)input_row * arguments.input_stride;
        read(input, sources[turn], first_column(turn), values[turn]);
    }
#endif

    constexpr bool NEEDS_PEAK = ELEMENT != BF16 && !HAS_BLOCK_SCALES;
    float squares = 0.0f;
    u32 peak = 0;
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        if constexpr (HAS_NORM) {
            UNROLL for (int i = 0; i < EACH; i++) {
                squares = fmaf(values[turn][i], values[turn][i], squares);
                values[turn][i] *= gains[turn][i];
            }
        }
        if constexpr (IS_ROTATED) rotate_blocks(values[turn]);
        if constexpr (NEEDS_PEAK) peak = greater(peak, peak_of(values[turn]));
    }
    if constexpr (HAS_NORM || NEEDS_PEAK) reduce_cta(squares, peak);

    RowScale of_row = {1.0f, 1.0f};
    if constexpr (NEEDS_PEAK) of_row = ELEMENT == F16 ? scale_for_f16(peak) : scale_for_bytes(peak);
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        int first = first_column(turn);
        RowScale own = of_row;
        if constexpr (HAS_BLOCK_SCALES) {
            own = scale_for_bytes(peak_of_lanes<SLICE_BYTES / EACH>(peak_of(values[turn])));
            if (first < PADDED_INPUTS && first % SLICE_BYTES == 0) {
                *arguments.output.block_scale(PADDED_INPUTS / SLICE_BYTES, first / SLICE_BYTES, row) = own.scale;
            }
        }
        if (first < PADDED_INPUTS) write(arguments.output, row, first, values[turn], own.factor);
    }
    if (thread_index() == 0) {
        float scale = of_row.scale;
        arguments.output.scales[row] = HAS_NORM ? scale / sqrtf(squares / INPUTS + arguments.epsilon) : scale;
    }
}
