// Sums a row's `STREAMS` streams, each value times the sigmoid of its gate, with a thread for each column of a stream.
#include "sigmoid.cuh"
#include "streams.cuh"

KERNEL(mix_streams, 1) {
    release_next_kernel();
    const int ctas_per_row = divide_up(arguments.len, THREADS);
    const int row = cta_index() / ctas_per_row;
    const int column = cta_index() % ctas_per_row * THREADS + thread_index();
    await_earlier_kernels();
    if (column >= arguments.len) return;

    const float* values = arguments.inputs[0].row(row) + column;
    const float* gates = arguments.inputs[1].row(row) + column;
    float sum = 0.0f;
    UNROLL for (int stream = 0; stream < STREAMS; stream++) {
        sum = fmaf(values[stream * arguments.len], exact_sigmoid(gates[stream * arguments.len]), sum);
    }
    arguments.output.row(row)[column] = sum;
}
