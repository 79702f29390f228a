// Chooses the groups with the highest scores, exactly, and writes them in rising order. Of equal scores, the earlier
// group wins.
//
// A CTA finds the lowest score to keep by radix selection, and then gathers what is kept. Only integers are added, so
// no order of the threads changes the result. Where a few long rows would leave most of the GPU idle, a first launch
// keeps the best of each part of a row, and a second chooses among those.
#include "collectives.cuh"

// `Choice` in index/rounds.rs explains this.
struct alignas(16) Choice {
    u32 first_score;
    u32 count;
    u32 first_group;
    u32 listed_groups;
    u32 row;
    u32 kept_scores;
    u32 kept_groups;
    u32 unused;
};
constexpr u32 NOWHERE = ~0u;

struct Arguments {
    const List<Choice>* list;
    float* scratch;
    float* selection;
    u32 selection_stride;
    u32 groups;
};

// A thread takes so many neighbouring scores at a time.
constexpr int EACH = 16;
constexpr int DIGIT_BITS = 11;
constexpr int BINS = 1 << DIGIT_BITS;
constexpr int THREAD_BINS = BINS / THREADS;

// The scores to keep are those above a key, and the first `ties` of those that equal it.
struct Threshold {
    u32 key;
    u32 ties;
};

struct Shared {
    u32 bins[BINS];
    u32 sums[WARPS];
    Threshold found;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host has reserved too little");

DEVICE Shared& shared() { return *(Shared*)shared_memory(); }

struct Run {
    u32 keys[EACH];
    // The keys from this one on are padding.
    int len;

    METHOD Run(const float* scores, int first, int count) : len(count - first) {
        UNROLL for (int i = 0; i < EACH; i += 4) {
            const Floats4 four = i < len ? *(const Floats4*)(scores + first + i) : Floats4{};
            UNROLL for (int j = 0; j < 4; j++) keys[i + j] = key_of(four.at[j]);
        }
    }
};

// Takes a threshold whose key is known above `shift + bits`, and finds its next `bits`.
DEVICE Threshold refine(const float* scores, int count, Threshold known, int shift, int bits) {
    UNROLL for (int i = 0; i < THREAD_BINS; i++) shared().bins[i * THREADS + thread_index()] = 0;
    sync_cta();
    for (int first = EACH * thread_index(); first < count; first += EACH * THREADS) {
        const Run run(scores, first, count);
        UNROLL for (int i = 0; i < EACH; i++) {
            const u32 digit = (run.keys[i] ^ known.key) >> shift;
            if (i < run.len && digit >> bits == 0) atomic_add(&shared().bins[digit], 1u);
        }
    }
    sync_cta();

    const int highest = BINS - 1 - THREAD_BINS * thread_index();
    u32 members[THREAD_BINS];
    u32 sum = 0;
    UNROLL for (int i = 0; i < THREAD_BINS; i++) sum += members[i] = shared().bins[highest - i];
    u32 above = scan_cta(sum, shared().sums).before;
    UNROLL for (int i = 0; i < THREAD_BINS; i++) {
        const bool holds_last = above < known.ties && known.ties <= above + members[i];
        if (holds_last) shared().found = {known.key | (u32)(highest - i) << shift, known.ties - above};
        above += members[i];
    }
    sync_cta();
    return shared().found;
}

DEVICE void choose(const Arguments& arguments, const Choice& choice) {
    float* row = arguments.selection + (u64)choice.row * arguments.selection_stride;
    if (choice.first_score == NOWHERE) {
        for (u32 i = thread_index(); i < arguments.groups; i += THREADS) row[i] = i < choice.count ? (float)i : -1.0f;
        return;
    }
    const float* scores = arguments.scratch + choice.first_score;
    Threshold threshold = {0, arguments.groups};
    NO_UNROLL for (int end = 32; end > 0; end -= DIGIT_BITS) {
        threshold = refine(scores, choice.count, threshold, greater(end - DIGIT_BITS, 0), lesser(end, DIGIT_BITS));
    }

    float* groups = choice.kept_groups == NOWHERE ? row : arguments.scratch + choice.kept_groups;
    u32 above_so_far = 0;
    u32 ties_so_far = 0;
    for (u32 start = 0; start < choice.count; start += EACH * THREADS) {
        const u32 first = start + EACH * thread_index();
        const Run run(scores, first, choice.count);
        // One scan counts both: the keys above the threshold in the low half, and the ties in the high half.
        u32 counts = 0;
        UNROLL for (int i = 0; i < EACH; i++) {
            if (i < run.len && run.keys[i] >= threshold.key) counts += run.keys[i] > threshold.key ? 1 : 1 << 16;
        }
        const Prefix<u32> prefix = scan_cta(counts, shared().sums);
        u32 ties = ties_so_far + (prefix.before >> 16);
        u32 place = above_so_far + (prefix.before & 0xFFFF) + lesser(ties, threshold.ties);
        UNROLL for (int i = 0; i < EACH; i++) {
            if (i >= run.len || run.keys[i] < threshold.key) continue;
            if (run.keys[i] == threshold.key && ties++ >= threshold.ties) continue;
            const bool is_listed = choice.listed_groups != NOWHERE;
            const u32 index = first + i;
            groups[place] = is_listed ? arguments.scratch[choice.listed_groups + index] : choice.first_group + index;
            if (choice.kept_scores != NOWHERE) arguments.scratch[choice.kept_scores + place] = scores[index];
            place++;
        }
        above_so_far += prefix.total & 0xFFFF;
        ties_so_far += prefix.total >> 16;
    }
}

KERNEL(index_choose, 2) {
    release_next_kernel();
    const List<Choice> list = *arguments.list;
    await_earlier_kernels();
    for (u32 round = 0; work_in_round(round) < list.count; round++) {
        const Choice choice = list.tasks[work_in_round(round)];
        choose(arguments, choice);
    }
}
