// The arguments of the kernels that work on several residual streams. residual_streams.rs fills them in.
#pragma once
#include "common.cuh"

struct Rows {
    float* first;
    u64 stride;

    METHOD float* row(int index) const { return first + index * stride; }
};

struct Arguments {
    Rows inputs[2];
    Rows output;
    // A stream has this many columns.
    int len;
    float least_score;
};
