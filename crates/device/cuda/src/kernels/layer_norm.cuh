// LayerNorm of one row in each CTA. It has the same bits with any number of threads that takes the row in one turn, so
// `encode` can do the work of `layer_norm`.
#pragma once
#include "common.cuh"

// A thread takes this many neighbouring columns in each of its turns.
constexpr int EACH = 8;
DEVICE int first_column(int turn) { return (turn * THREADS + thread_index()) * EACH; }

// `LayerNorm` in layer_norm.rs explains these.
struct LayerNorm {
    const float* gains;
    const float* biases;
    float* output;
    int output_stride;
    float epsilon;
};

// A thread's part of a row of LEN columns, with zeros beyond them. With IS_WHOLE, the row consists of aligned vectors.
template <int LEN, int TURNS, bool IS_WHOLE> struct RowPart {
    float at[TURNS][EACH];

    template <typename Visit> METHOD void for_each(Visit visit) {
        UNROLL for (int i = 0; i < TURNS * EACH; i++) visit(i / EACH, i % EACH, first_column(i / EACH) + i % EACH);
    }

    // A null `row` gives zeros.
    METHOD void load(const float* row) {
        for_each([&](int turn, int i, int column) {
            const bool exists = row && column < LEN;
            if constexpr (!IS_WHOLE) {
                at[turn][i] = exists ? row[column] : 0.0f;
            } else if (i % 4 == 0) {
                const Floats4 four = exists ? *(const Floats4*)(row + column) : Floats4{};
                UNROLL for (int j = 0; j < 4; j++) at[turn][i / 4 * 4 + j] = four.at[j];
            }
        });
    }

    METHOD void store(float* row) {
        for_each([&](int turn, int i, int column) {
            const float* four = at[turn] + i / 4 * 4;
            if (column >= LEN) return;
            if constexpr (!IS_WHOLE) row[column] = at[turn][i];
            else if (i % 4 == 0) *(Floats4*)(row + column) = {{four[0], four[1], four[2], four[3]}};
        });
    }

    // `of_warps` is shared memory with a place for each warp.
    static METHOD float mean_of_cta(float own, float* of_warps) {
        own = sum_lanes(own);
        if (lane_index() == 0) of_warps[thread_index() / 32] = own;
        sync_cta();
        return sum_lanes(lane_index() < WARPS ? of_warps[lane_index()] : 0.0f) / LEN;
    }

    // The squares are summed after the mean has been subtracted, since it may be large. `scratch` has 64 places.
    METHOD void normalise(const RowPart& gains, const RowPart& biases, float epsilon, float* scratch) {
        float sum = 0.0f;
        for_each([&](int turn, int i, int) { sum += at[turn][i]; });
        const float mean = mean_of_cta(sum, scratch);
        float squares = 0.0f;
        for_each([&](int turn, int i, int column) {
            at[turn][i] = column < LEN ? at[turn][i] - mean : 0.0f;
            squares = fmaf(at[turn][i], at[turn][i], squares);
        });
        const float factor = 1.0f / sqrtf(mean_of_cta(squares, scratch + 32) + epsilon);
        for_each([&](int turn, int i, int column) {
            at[turn][i] = column < LEN ? fmaf(at[turn][i] * factor, gains.at[turn][i], biases.at[turn][i]) : 0.0f;
        });
    }
};

// Waits for earlier kernels, normalises the CTA's row, stores that, and returns it. A thread writes only what it has
// read, so the output may be the input.
template <typename Part> DEVICE Part apply_layer_norm(const LayerNorm& norm, const float* input, float* scratch) {
    Part gains;
    Part biases;
    Part row;
    gains.load(norm.gains);
    biases.load(norm.biases);
    await_earlier_kernels();
    row.load(input);
    row.normalise(gains, biases, norm.epsilon, scratch);
    row.store(norm.output + (u64)cta_index() * norm.output_stride);
    return row;
}
