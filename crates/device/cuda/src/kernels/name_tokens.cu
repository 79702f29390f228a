// Replaces the column that each row has sampled by the id of that column's token. A thread takes one row.
#include "logits.cuh"

struct Arguments {
    const DrawTask* tasks;
    const float* token_ids;
    u32 rows;
    u32 unused;
};

KERNEL(name_tokens, 1) {
    release_next_kernel();
    await_earlier_kernels();
    const u32 row = cta_index() * THREADS + thread_index();
    if (row >= arguments.rows) return;
    u32* answer = arguments.tasks[row].answer;
    if (answer && *answer != NO_TOKEN) *answer = (u32)arguments.token_ids[*answer];
}
