// The shapes and the arguments that all kernels of a scan share.
//
// The host defines KEY_SIZE, VALUE_SIZE, GROUP (the value heads of one key head), TAPS, RUN_TOKENS and IS_ALIGNED,
// which is 1 if every head and every row of a state starts at a multiple of 16 bytes. IS_MAMBA chooses Mamba-2 over
// the delta rule, HAS_SILU an output gate of SiLU over the sigmoid, and HAS_BIAS biases after the filters.
#pragma once
#include "operand.cuh"
#include "sigmoid.cuh"

constexpr u32 NO_SLOT = 0xFFFFFFFFu;

// `Task` in scan/plan.rs explains this.
struct alignas(8) Task {
    const Words2* writes;
    int first_row;
    int tokens;
    u32 read_slot;
    int first_token;
};

// `Arguments` in scan/mod.rs explains these.
struct Arguments {
    const Task* tasks;
    const float* input;
    const float* filters;
    const float* biases;
    const float* a_log;
    const float* dt_bias;
    const float* gains;
    const float* skips;
    float* histories;
    float* states;
    u32* counters;
    float* filtered;
    float* output;
    Operand operand;
    u64 slot_stride;
    int input_stride;
    int filtered_stride;
    int output_stride;
    int key_heads;
    int channels;
    float epsilon;
    int may_prefetch;
    int first_rate;
};

// Goes through the states that a span leaves, in the order of their tokens.
struct Writes {
    const Words2* list;
    Words2 next;

    METHOD explicit Writes(const Task& task) : list(task.writes), next(*list) {}
    // Returns the number of tokens before the next state. After the last, this exceeds the length of any span.
    METHOD int end() const { return next.at[0]; }
    METHOD u32 slot() const { return next.at[1]; }
    METHOD void advance() { next = *++list; }
};

// The three parts of a row's channels.
enum Part { QUERIES, KEYS, VALUES };

// Returns the channel at which a head starts.
DEVICE int first_channel(const Arguments& arguments, int part, int head) {
    return part * arguments.key_heads * KEY_SIZE + head * (part == VALUES ? VALUE_SIZE : KEY_SIZE);
}

DEVICE float* output_of(const Arguments& arguments, int row, int head) {
    return arguments.output + (u64)row * arguments.output_stride + head * VALUE_SIZE;
}

DEVICE const float* gates_of(const Arguments& arguments, int row, int head) {
    return arguments.input + (u64)row * arguments.input_stride + arguments.channels + head * VALUE_SIZE;
}

DEVICE float output_gate(float gate) { return HAS_SILU ? silu(gate) : exact_sigmoid(gate); }

template <int COUNT> struct alignas(4 * COUNT) Floats { float at[COUNT]; };

// Returns `COUNT` values from `first` on, of a row that has `size`. Those beyond its end are zeros.
template <int COUNT> DEVICE Floats<COUNT> load_within(const float* row, int first, int size) {
    Floats<COUNT> values = {};
    if constexpr (IS_ALIGNED) {
        if (first < size) values = *(const Floats<COUNT>*)(row + first);
    } else {
        UNROLL for (int i = 0; i < COUNT; i++) values.at[i] = first + i < size ? row[first + i] : 0.0f;
    }
    return values;
}

template <int COUNT> DEVICE void store_within(float* row, int first, int size, const Floats<COUNT>& values) {
    if constexpr (IS_ALIGNED) {
        if (first < size) *(Floats<COUNT>*)(row + first) = values;
    } else {
        UNROLL for (int i = 0; i < COUNT; i++) {
            if (first + i < size) row[first + i] = values.at[i];
        }
    }
}
