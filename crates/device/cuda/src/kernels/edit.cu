// Applies the biases and penalties of one row in each CTA, in place, or undoes them. NaN and infinities stay as they
// are. The edits are those of a `Recipe`, in rising order of their ids.
#include "logits.cuh"

struct Arguments {
    const View* views;
    const DrawTask* tasks;
    const u32* answers;
    u32 undoes;
    u32 unused;
};

DEVICE bool has_edit(const DrawTask& task, u32 id) {
    u32 first = 0;
    for (u32 left = task.edit_count; left > 1; left -= left / 2) {
        if (task.edits[first + left / 2].id <= id) first += left / 2;
    }
    return task.edits[first].id == id;
}

KERNEL(edit, 1) {
    release_next_kernel();
    const DrawTask task = arguments.tasks[cta_index()];
    float* logits = arguments.views[cta_index()].logits;
    await_earlier_kernels();

    const u32 first_placeholder = task.edit_count - task.placeholders;
    for (u32 index = thread_index(); index < task.edit_count; index += THREADS) {
        Edit& edit = task.edits[index];
        const bool is_placeholder = index >= first_placeholder;
        const u32 id = is_placeholder ? arguments.answers[edit.id - FIRST_ANSWER] : edit.id;
        // An awaited token is missing if its logits were not finite.
        if (id == NO_TOKEN) continue;
        bool gives_way = is_placeholder && has_edit(task, id);
        u32 repeats = 0;
        for (u32 other = first_placeholder; other < task.edit_count; other++) {
            if (arguments.answers[task.edits[other].id - FIRST_ANSWER] != id) continue;
            repeats++;
            gives_way |= other < index;
        }
        if (gives_way) continue;
        if (arguments.undoes) {
            logits[id] = edit.original;
            continue;
        }
        const float original = logits[id];
        edit.original = original;
        if (!is_finite(original)) continue;
        const float biased = original + edit.bias;
        const float repetition = repeats ? task.edits[task.edit_count - 1].repetition : edit.repetition;
        const float scaled = biased > 0.0f ? biased / repetition : biased * repetition;
        const float edited = scaled - task.penalties[edit.count + repeats];
        // An extreme factor must not make the row infinite.
        logits[id] = fminf(fmaxf(edited, -LARGEST_FLOAT), LARGEST_FLOAT);
    }
}
