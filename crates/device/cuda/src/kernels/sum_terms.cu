// Adds up the terms that the parts of a stage have of some rows, in the order of the parts, with a thread for each four
// channels. The bits are those of the CPU's `sum_rows`.
#include "common.cuh"

struct Arguments {
    const Floats4* own;
    const Floats4* others;
    // If this is null, `others` has all rows of one other part after all rows of the one before. Otherwise this has an
    // entry for each row and part: the term's row in `others`, or -1 if the term is zero.
    const int* places;
    Floats4* output;
    // A row has this many vectors.
    int vectors;
    int rows;
    int own_part;
    int parts;
    u32 adds;
    u32 unused;
};

// So many of a row's terms are loaded at once.
constexpr int BATCH = 8;

// Returns a part's term of a row, or null if it is zero.
DEVICE const Floats4* term_of(const Arguments& arguments, int row, int part) {
    if (part == arguments.own_part) return arguments.own + (u64)row * arguments.vectors;
    const int other = part - (part > arguments.own_part);
    const int place = arguments.places ? arguments.places[row * arguments.parts + part] : other * arguments.rows + row;
    return place < 0 ? nullptr : arguments.others + (u64)place * arguments.vectors;
}

KERNEL(sum_terms, 1) {
    release_next_kernel();
    const int ctas_per_row = divide_up(arguments.vectors, THREADS);
    const int row = cta_index() / ctas_per_row;
    const int vector = cta_index() % ctas_per_row * THREADS + thread_index();
    await_earlier_kernels();
    if (vector >= arguments.vectors) return;

    // Only a negative zero leaves the bits of all that is added to it.
    Floats4 sum = {{-0.0f, -0.0f, -0.0f, -0.0f}};
    Floats4& output = arguments.output[(u64)row * arguments.vectors + vector];
    Floats4 earlier = sum;
    if (arguments.adds) earlier = output;
    for (int first = 0; first < arguments.parts; first += BATCH) {
        Floats4 terms[BATCH] = {};
        UNROLL for (int index = 0; index < BATCH; index++) {
            const Floats4* term = first + index < arguments.parts ? term_of(arguments, row, first + index) : nullptr;
            if (term) terms[index] = term[vector];
        }
        UNROLL for (int index = 0; index < BATCH; index++) {
            if (first + index >= arguments.parts) continue;
            UNROLL for (int channel = 0; channel < 4; channel++) sum.at[channel] += terms[index].at[channel];
        }
    }
    UNROLL for (int channel = 0; channel < 4; channel++) sum.at[channel] += earlier.at[channel];
    output = sum;
}
