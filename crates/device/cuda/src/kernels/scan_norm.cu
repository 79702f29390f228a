// Applies the delta rule's gated norm to the results of long spans, with a CTA for each value head of each run of
// tokens.
#include "scan_heads.cuh"

static_assert(WARPS == RUN_TOKENS, "each token has a warp");

KERNEL(scan_norm, 1) {
    release_next_kernel();
    const int heads = arguments.key_heads * GROUP;
    const int head = cta_index() % heads;
    const Task task = arguments.tasks[cta_index() / heads];
    const int token = task.first_token + warp_index();
    const Head gains = load_gains(arguments);
    await_earlier_kernels();
    if (token >= task.tokens) return;

    const int row = task.first_row + token;
    const Head results = Head::load(output_of(arguments, row, head), VALUE_SIZE);
    write_gated(arguments, row, head, results, gated_gains(arguments, row, head, gains));
}
