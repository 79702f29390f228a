// Stores a row in each of its `STREAMS` streams, times the stream's weight, with a thread for each column of a stream.
// The weights are one unless they are `DOUBLED` or `ROOTED`.
#include "sigmoid.cuh"
#include "streams.cuh"

DEVICE float weight_of(float score, float least_score) {
    if (DOUBLED) return 2.0f * exact_sigmoid(score);
    // Both comparisons fail for a NaN, which thus stays one.
    const float root = sqrtf(greater(fabsf(score), least_score));
    return exact_sigmoid(score > 0.0f ? root : score < 0.0f ? -root : score);
}

KERNEL(inject, 1) {
    release_next_kernel();
    const int ctas_per_row = divide_up(arguments.len, THREADS);
    const int row = cta_index() / ctas_per_row;
    const int column = cta_index() % ctas_per_row * THREADS + thread_index();
    await_earlier_kernels();
    if (column >= arguments.len) return;

    const float value = arguments.inputs[0].row(row)[column];
    const float* scores = arguments.inputs[1].row(row);
    float* output = arguments.output.row(row) + column;
    // All loads come before the first store, which the compiler could not move them across.
    float results[STREAMS];
    UNROLL for (int stream = 0; stream < STREAMS; stream++) {
        results[stream] = DOUBLED || ROOTED ? value * weight_of(scores[stream], arguments.least_score) : value;
        if (ADDS) results[stream] += output[stream * arguments.len];
    }
    UNROLL for (int stream = 0; stream < STREAMS; stream++) output[stream * arguments.len] = results[stream];
}
