// What the sampler's kernels share. sampler/tasks.rs describes the structs that the host fills.
//
// A row of logits is cut into *chunks* of a fixed size, which one warp reads at once. A *fault* is a NaN or plus
// infinity.
#pragma once
#include "collectives.cuh"

constexpr int CHUNK_PER_LANE = CHUNK / 32;
constexpr u32 NO_TOKEN = 0xFFFFFFFFu;
constexpr float LARGEST_FLOAT = 3.402823466e38f;

struct View {
    float* logits;
    const u32* mask;
    u32 limit;
    float scale;
};

struct Edit {
    u32 id;
    float bias;
    float repetition;
    u32 count;
    float original;
};

struct DrawTask {
    u32* answer;
    Edit* edits;
    const float* penalties;
    u32 edit_count;
    float max_gap;
    u32 top_k;
    float top_p;
    float uniform;
    u32 placeholders;
};

// What `survey` finds in one chunk.
struct alignas(16) Summary {
    // The largest logit that the view allows, or plus infinity if the chunk has a fault.
    float peak;
    u32 likeliest;
    // The sum of the softmax weights, on a scale where that of the chunk's peak is one.
    float mass;
    u32 unused;
};

DEVICE float weight_of(float logit, float peak, float scale) { return fast_exp2((logit - peak) * (scale * LOG2_E)); }

// A lane's share of a chunk, in rising order of the ids.
struct Chunk {
    u32 first_id;
    float logits[CHUNK_PER_LANE];

    METHOD u32 id(int index) const { return first_id + index / 4 * 128 + index % 4; }

    // Ids from `end` on get minus infinity.
    METHOD void load(const float* row, int chunk, u32 end) {
        first_id = chunk * CHUNK + 4 * lane_index();
        UNROLL for (int index = 0; index < CHUNK_PER_LANE; index += 4) {
            Floats4 four = {};
            if (id(index) < end) four = *(const Floats4*)(row + id(index));
            UNROLL for (int part = 0; part < 4; part++) logits[index + part] = four.at[part];
        }
        cut_off(end);
    }

    METHOD void cut_off(u32 end) {
        if (id(CHUNK_PER_LANE - 1) < end) return;
        UNROLL for (int index = 0; index < CHUNK_PER_LANE; index++) {
            if (id(index) >= end) logits[index] = -infinity();
        }
    }

    METHOD void apply_mask(const View& view) {
        if (!view.mask) return;
        UNROLL for (int index = 0; index < CHUNK_PER_LANE; index += 4) {
            const u32 allowed = id(index) < view.limit ? view.mask[id(index) / 32] >> id(index) % 32 : 0;
            UNROLL for (int part = 0; part < 4; part++) {
                if (!(allowed >> part & 1)) logits[index + part] = -infinity();
            }
        }
    }
};
