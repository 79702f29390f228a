// Makes a row from a segment. A CTA has 128 columns of one segment, whose rows its warps take in turn. That order
// depends on nothing but the segment's length.
#include "common.cuh"

// pooling.rs has the same numbers.
enum Reduction { MEAN, MAX, JOIN };

struct Arguments {
    // Each row of the output has the first row of its segment, and the end.
    const Words2* segments;
    const float* input;
    float* output;
    int input_stride;
    int output_stride;
    int columns;
    int unused;
};

// A lane has so many loads on their way.
constexpr int BATCH = 4;

DEVICE void combine(Floats4& results, const Floats4& values) {
    UNROLL for (int i = 0; i < 4; i++) {
        const float value = values.at[i];
        const bool is_larger = value > results.at[i] || value != value;
        results.at[i] = REDUCTION == MEAN ? results.at[i] + value : is_larger ? value : results.at[i];
    }
}

KERNEL(pool, 1) {
    release_next_kernel();
    const int ctas_per_row = divide_up(arguments.columns, 4 * 32);
    const u64 row = cta_index() / ctas_per_row;
    const int column = 4 * (cta_index() % ctas_per_row * 32 + lane_index());
    const Words2 segment = arguments.segments[row];
    const int len = segment.at[1] - segment.at[0];
    const int warp = thread_index() / 32;
    await_earlier_kernels();

    const float start = REDUCTION == MAX ? -infinity() : 0.0f;
    const Floats4 neutral = {{start, start, start, start}};
    // The input's rows are padded to whole vectors, but joined rows are not aligned.
    auto load = [&](int index) {
        const float* from = arguments.input + (u64)(segment.at[0] + index) * arguments.input_stride + column;
        return index < len && column < arguments.columns ? *(const Floats4*)from : Floats4(neutral);
    };
    auto store = [&](int part, const Floats4& values) {
        float* to = arguments.output + row * arguments.output_stride + part * arguments.columns + column;
        UNROLL for (int i = 0; i < 4; i++) if (column + i < arguments.columns) to[i] = values.at[i];
    };
    if constexpr (REDUCTION == JOIN) {
        for (int index = warp; index < len; index += WARPS) store(index, load(index));
    } else {
        Floats4 results = neutral;
        for (int first = warp; first < len; first += BATCH * WARPS) {
            Floats4 values[BATCH];
            UNROLL for (int i = 0; i < BATCH; i++) values[i] = load(first + i * WARPS);
            UNROLL for (int i = 0; i < BATCH; i++) combine(results, values[i]);
        }
        Floats4* of_threads = (Floats4*)shared_memory();
        of_threads[thread_index()] = results;
        sync_cta();
        if (warp > 0) return;
        UNROLL for (int other = 1; other < WARPS; other++) combine(results, of_threads[32 * other + lane_index()]);
        if constexpr (REDUCTION == MEAN) {
            UNROLL for (float& sum : results.at) sum /= len;
        }
        store(0, results);
    }
}
