// Clamps or standardises some columns of a row in each CTA. They need not be aligned, and may be the output's.
#include "common.cuh"

struct Arguments {
    const float* input;
    float* output;
    // With CLAMPS these are the two bounds, and otherwise the means and the scales.
    const float* vectors[2];
    int input_stride;
    int output_stride;
    int len;
    float factor;
};

// A thread has so many loads on their way.
constexpr int BATCH = 8;

// Comparisons do the clamping, since fminf would hide a NaN.
DEVICE float mapped(const Arguments& arguments, float value, int column) {
    const float first = arguments.vectors[0][CLAMPS ? 0 : column];
    const float second = arguments.vectors[1][CLAMPS ? 0 : column];
    const float raised = value < first ? first : value;
    return CLAMPS ? (raised > second ? second : raised) : (arguments.factor * value - first) * second;
}

KERNEL(map_columns, 1) {
    release_next_kernel();
    await_earlier_kernels();
    const float* input = arguments.input + (u64)cta_index() * arguments.input_stride;
    float* output = arguments.output + (u64)cta_index() * arguments.output_stride;
    for (int first = thread_index(); first < arguments.len; first += BATCH * THREADS) {
        float results[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) {
            const int column = first + i * THREADS;
            results[i] = column < arguments.len ? mapped(arguments, input[column], column) : 0.0f;
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            if (first + i * THREADS < arguments.len) output[first + i * THREADS] = results[i];
        }
    }
}
