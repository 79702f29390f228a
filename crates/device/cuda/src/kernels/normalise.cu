// Applies an RMS norm to one group of columns of one row in each CTA, and stores the result. Each thread holds
// `PER_THREAD` vectors of four channels, and writes only those, so the output may be the input. With `ONLY_SUMS`, the
// CTA stops at the sum of the squares, and writes that, times `scale`, to the output's first column.
#include "collectives.cuh"

struct Arguments {
    const float* input;
    const float* gains;
    // These two are null unless the operation has them.
    const float* mean_squares;
    const float* last_factor;
    float* output;
    int input_stride;
    int output_stride;
    int mean_square_stride;
    int groups;
    int group_len;
    int gain_count;
    float epsilon;
    float scale;
    u32 adds;
    u32 unused;
};

// Returns four of a group's `len` values, with zeros in the place of those beyond them. With `IS_ALIGNED`, all groups
// are whole vectors.
DEVICE Floats4 load(const float* group, int column, int len) {
    Floats4 values = {};
    if (IS_ALIGNED && column < len) values = *(const Floats4*)(group + column);
    UNROLL for (int part = 0; part < 4; part++) {
        if (!IS_ALIGNED && column + part < len) values.at[part] = group[column + part];
    }
    return values;
}

DEVICE void store(float* group, int column, int len, const Floats4& values) {
    if (IS_ALIGNED && column < len) *(Floats4*)(group + column) = values;
    UNROLL for (int part = 0; part < 4; part++) {
        if (!IS_ALIGNED && column + part < len) group[column + part] = values.at[part];
    }
}

DEVICE int column_of(int index) { return 4 * (index * THREADS + thread_index()); }

KERNEL(normalise, 1) {
    release_next_kernel();
    const int len = arguments.group_len;
    const u64 row = cta_index() / arguments.groups;
    const int start = cta_index() % arguments.groups * len;
    Floats4 gains[PER_THREAD] = {};
    UNROLL for (int index = 0; index < PER_THREAD; index++) {
        if (!ONLY_SUMS) gains[index] = load(arguments.gains + start % arguments.gain_count, column_of(index), len);
    }
    const float last_factor = arguments.last_factor ? *arguments.last_factor : 1.0f;
    await_earlier_kernels();

    float* output = arguments.output + row * arguments.output_stride + start;
    Floats4 values[PER_THREAD];
    Floats4 sums[PER_THREAD] = {};
    UNROLL for (int index = 0; index < PER_THREAD; index++) {
        values[index] = load(arguments.input + row * arguments.input_stride + start, column_of(index), len);
        if (arguments.adds) sums[index] = load(output, column_of(index), len);
    }
    float squares = 0.0f;
    UNROLL for (int index = 0; index < PER_THREAD; index++) {
        UNROLL for (const float value : values[index].at) squares = fmaf(value, value, squares);
    }
    squares = scan_cta(squares, (float*)shared_memory()).total;
    if (ONLY_SUMS && thread_index() == 0) *output = arguments.scale * squares;

    const float* given = arguments.mean_squares;
    const float mean_square = given ? given[row * arguments.mean_square_stride] : squares / (float)len;
    const float factor = 1.0f / sqrtf(mean_square + arguments.epsilon);
    UNROLL for (int index = 0; index < PER_THREAD; index++) {
        UNROLL for (int part = 0; part < 4; part++) {
            const float sum = fmaf(values[index].at[part] * factor, gains[index].at[part], sums[index].at[part]);
            sums[index].at[part] = sum * last_factor;
        }
        if (!ONLY_SUMS) store(output, column_of(index), len, sums[index]);
    }
}
