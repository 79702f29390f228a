// Applies a LayerNorm that no product follows, to ROW_LEN columns of one row in each CTA.
#include "layer_norm.cuh"

struct Arguments {
    LayerNorm norm;
    const float* input;
    u64 input_stride;
};

KERNEL(layer_norm, 1) {
    release_next_kernel();
    using Part = RowPart<ROW_LEN, divide_up(ROW_LEN, THREADS * EACH), IS_ALIGNED>;
    const float* input = arguments.input + cta_index() * arguments.input_stride;
    apply_layer_norm<Part>(arguments.norm, input, (float*)shared_memory());
}
