// The ring of buffers through which a cache reaches the tensor cores. The host defines AHEAD.
#pragma once
#include "cache.cuh"

// The buffers of a pipeline in shared memory, with AHEAD steps on their way. Tensor cores read a 16-bit cache where it
// arrives, and a quantized one from buffers that it is widened into. They may be reading IN_USE steps while the
// next is made ready.
template <int WIDE_BYTES, int COPIED_BYTES, int IN_USE = 1> struct Stages {
    static constexpr int WIDE_COUNT = IN_USE + (IS_QUANTIZED ? 1 : AHEAD);
    static constexpr int BYTES = WIDE_COUNT * WIDE_BYTES + (IS_QUANTIZED ? AHEAD * COPIED_BYTES : 0);

    static METHOD u8* wide(u32 step) { return shared_memory() + step % WIDE_COUNT * WIDE_BYTES; }
    static METHOD u8* copied(u32 step) {
        return IS_QUANTIZED ? shared_memory() + WIDE_COUNT * WIDE_BYTES + step % AHEAD * COPIED_BYTES : wide(step);
    }
};
