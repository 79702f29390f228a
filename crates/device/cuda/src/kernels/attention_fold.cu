// Folds the states that the splits of `attention_gather` have saved. A long context has megabytes of them, so they are
// spread over all multiprocessors.
#include "attention_softmax.cuh"

KERNEL(attention_fold, 1) {
    release_next_kernel();
    const TaskList list = *arguments.list;
    const u32 kv_heads = arguments.kv_heads;
    await_earlier_kernels();
    for (u32 work = cta_index(); work < list.count * kv_heads; work += cta_count()) {
        const Task task = list.tasks[work / kv_heads];
        fold_splits<16>(arguments, task, work % kv_heads);
    }
}
