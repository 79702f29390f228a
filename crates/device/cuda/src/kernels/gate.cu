// Combines values with their gates, with a thread for each four channels.
#include "operand.cuh"
#include "sigmoid.cuh"

struct Arguments {
    const float* gates;
    Floats4* values;
    // If this has bytes, the results go there in bf16, and `values` stays as it is.
    Operand operand;
    // A row has this many vectors.
    int vectors;
    int columns;
    u32 columns_per_gate;
    int gate_stride;
};

KERNEL(gate, 1) {
    release_next_kernel();
    const int ctas_per_row = divide_up(arguments.vectors, THREADS);
    const int row = cta_index() / ctas_per_row;
    const int vector = cta_index() % ctas_per_row * THREADS + thread_index();
    const float* gates[4];
    UNROLL for (int part = 0; part < 4; part++) {
        const u32 column = lesser(4 * vector + part, arguments.columns - 1);
        gates[part] = arguments.gates + (u64)row * arguments.gate_stride + column / arguments.columns_per_gate;
    }
    await_earlier_kernels();
    if (vector >= arguments.vectors) return;

    Floats4& place = arguments.values[(u64)row * arguments.vectors + vector];
    Floats4 values = place;
    UNROLL for (int part = 0; part < 4; part++) {
        const float value = values.at[part];
        // GELU uses 1 + tanh(x) = 2 sigmoid(2x).
        const float doubled = value * fmaf(value * value, 0.044715f * 1.5957691f, 1.5957691f);
        values.at[part] = IS_GELU ? value * exact_sigmoid(doubled) * *gates[part] : value * exact_sigmoid(*gates[part]);
    }
    if (arguments.operand.bytes) arguments.operand.write_bf16(row, 4 * vector, values);
    else place = values;
}
