// Computes the dot product of a query and a key, with a CTA for each of the `STREAMS` streams of each row.
#include "collectives.cuh"
#include "streams.cuh"

KERNEL(compare_streams, 1) {
    release_next_kernel();
    const int row = cta_index() / STREAMS;
    const int stream = cta_index() % STREAMS;
    await_earlier_kernels();

    const float* query = arguments.inputs[0].row(row) + stream * arguments.len;
    const float* key = arguments.inputs[1].row(row) + stream * arguments.len;
    float sum = 0.0f;
    for (int column = thread_index(); column < arguments.len; column += THREADS) {
        sum = fmaf(query[column], key[column], sum);
    }
    sum = scan_cta(sum, (float*)shared_memory()).total;
    if (thread_index() == 0) arguments.output.row(row)[stream] = sum;
}
