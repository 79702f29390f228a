// Copies rows into some columns of wider ones. Those need not start at a vector, so a thread takes single values.
#include "common.cuh"

struct Arguments {
    const float* input;
    float* output;
    int columns;
    int input_stride;
    int output_stride;
    u32 unused;
};

KERNEL(copy_columns, 1) {
    release_next_kernel();
    const int ctas_per_row = divide_up(arguments.columns, THREADS * PER_THREAD);
    const u64 row = cta_index() / ctas_per_row;
    const int first = cta_index() % ctas_per_row * THREADS * PER_THREAD + thread_index();
    const float* input = arguments.input + row * arguments.input_stride;
    float* output = arguments.output + row * arguments.output_stride;
    await_earlier_kernels();
    float values[PER_THREAD] = {};
    UNROLL for (int index = 0; index < PER_THREAD; index++) {
        if (first + index * THREADS < arguments.columns) values[index] = input[first + index * THREADS];
    }
    UNROLL for (int index = 0; index < PER_THREAD; index++) {
        if (first + index * THREADS < arguments.columns) output[first + index * THREADS] = values[index];
    }
}
