// How a warp of the product kernel multiplies one run of slices, with each kind of instruction.
#pragma once
#include "product.cuh"

// Says where a warp finds a run of slices in shared memory.
struct Run {
    // These are the run's weights in the warp's first strip.
    const u8* weights;
    const u8* operand;
    // These are the operand's, if it has any.
    const float* block_scales;
    // This is the place within a slice that the lane gives to `load_matrices` for the first two steps.
    int lane_place;

    template <bool IS_WIDE> METHOD Piece<IS_WIDE> piece(int strip, int slice) const {
        int offset = strip * STAGE_SLICES * MAX_PIECE_BYTES + piece_offset(slice, IS_WIDE ? 0 : RUN_SLICES);
        return Piece<IS_WIDE>(weights + offset, lane_index());
    }
};

// Describes a slice in shared memory with the 128-byte swizzle, in which groups of eight rows lie 1,024 bytes apart.
DEVICE u64 descriptor(const u8* slice) { return shared_address(slice) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62; }

// A warpgroup's fence must come after its fragments are computed, or the compiler runs the products one at a time.
#if USES_WARPGROUPS
static_assert(WARP_STRIPS == 1 && STRIP_WARPS % 4 == 0 && SPLIT_WARPS == 1, "a warpgroup takes four strips");

template <bool IS_WIDE>
DEVICE void prepare_fragments(Words4 (&fragments)[STEPS], const Piece<IS_WIDE>& piece, const Codebook& book) {
    UNROLL for (int step = 0; step < STEPS; step++) fragments[step] = piece.fragment(step, book);
    UNROLL for (Words4& fragment : fragments) {
        UNROLL for (u32& word : fragment.at) pin_register((int&)word);
    }
    warpgroup_fence();
}
#endif

// The preprocessor cannot see an enum.
#define IS_FP8 (ELEMENT_TYPE == 3)
static_assert(IS_FP8 == (ELEMENT == FP8), "the elements have other numbers");

#if IS_FP8

// Tensor cores keep few bits of a sum of FP8, so each slice starts from zero. This adds its sums for a group of eight
// tokens to those in f32.
DEVICE void promote(float* sums, const float* of_slice, const Run& run, int strip, int slice, int group) {
    if constexpr (HAS_BLOCK_SCALES) {
        Floats2 of_weights = *run.piece<false>(strip, slice).scales;
        Floats2 of_tokens = ((const Floats2*)(run.block_scales + slice * TOKENS + 8 * group))[lane_index() % 4];
        UNROLL for (int i = 0; i < 4; i++) {
            sums[i] = fmaf(of_slice[i], of_weights.at[i / 2] * of_tokens.at[i % 2], sums[i]);
        }
    } else {
        UNROLL for (int i = 0; i < 4; i++) sums[i] += of_slice[i];
    }
}

#endif

#if IS_FP8 && USES_WARPGROUPS

template <bool IS_WIDE> DEVICE void multiply_run(Sums& sums, const Codebook& book, const Run& run) {
    Words4 fragments[RUN_SLICES][STEPS];
    float of_slices[RUN_SLICES][STRIP_SUMS];
    UNROLL for (int slice = 0; slice < RUN_SLICES; slice++) {
        prepare_fragments(fragments[slice], run.piece<IS_WIDE>(0, slice), book);
        u64 b = descriptor(run.operand + slice * TOKENS * SLICE_BYTES);
        warpgroup_mma<FP8, TOKENS, false, false>(of_slices[slice], fragments[slice][0], b);
        UNROLL for (int step = 1; step < STEPS; step++) {
            warpgroup_mma<FP8, TOKENS>(of_slices[slice], fragments[slice][step], b + 2 * step);
        }
        warpgroup_commit();
    }
    warpgroup_wait<0>();
    UNROLL for (int slice = 0; slice < RUN_SLICES; slice++) {
        UNROLL for (float& sum : of_slices[slice]) pin_register(sum);
        UNROLL for (int group = 0; group < TOKEN_GROUPS; group++) {
            promote(sums[0] + 4 * group, of_slices[slice] + 4 * group, run, 0, slice, group);
        }
    }
}

#elif IS_FP8

template <bool IS_WIDE> DEVICE void multiply_run(Sums& sums, const Codebook& book, const Run& run) {
    UNROLL for (int slice = 0; slice < RUN_SLICES; slice++) {
        Words4 fragments[WARP_STRIPS][STEPS];
        UNROLL for (int strip = 0; strip < WARP_STRIPS; strip++) {
            Piece<IS_WIDE> piece = run.piece<IS_WIDE>(strip, slice);
            UNROLL for (int step = 0; step < STEPS; step++) fragments[strip][step] = piece.fragment(step, book);
        }
        UNROLL for (int group = 0; group < TOKEN_GROUPS; group++) {
            const u8* rows = run.operand + (slice * TOKENS + 8 * group) * SLICE_BYTES;
            Words4 halves[2] = {load_matrices(rows + run.lane_place), load_matrices(rows + (run.lane_place ^ 64))};
            UNROLL for (int strip = 0; strip < WARP_STRIPS; strip++) {
                float of_slice[4] = {};
                UNROLL for (int step = 0; step < STEPS; step++) {
                    const u32* b = halves[step / 2].at + step % 2 * 2;
                    mma<FP8>(of_slice, fragments[strip][step], b[0], b[1]);
                }
                promote(sums[strip] + 4 * group, of_slice, run, strip, slice, group);
            }
        }
    }
}

#elif USES_WARPGROUPS

template <bool IS_WIDE> DEVICE void multiply_run(Sums& sums, const Codebook& book, const Run& run) {
    Words4 fragments[RUN_SLICES][STEPS];
    UNROLL for (auto& sum : sums[0]) pin_register(sum);
    UNROLL for (int slice = 0; slice < RUN_SLICES; slice++) {
        prepare_fragments(fragments[slice], run.piece<IS_WIDE>(0, slice), book);
        u64 b = descriptor(run.operand + slice * TOKENS * SLICE_BYTES);
        UNROLL for (int step = 0; step < STEPS; step++) {
            warpgroup_mma<ELEMENT, TOKENS>(sums[0], fragments[slice][step], b + 2 * step);
        }
        warpgroup_commit();
    }
    warpgroup_wait<0>();
    UNROLL for (auto& sum : sums[0]) pin_register(sum);
}

#else

template <bool IS_WIDE> DEVICE void multiply_run(Sums& sums, const Codebook& book, const Run& run) {
    UNROLL for (int slice = 0; slice < RUN_SLICES; slice++) {
        UNROLL for (int step = 0; step < STEPS; step += 2) {
            Words4 fragments[WARP_STRIPS][2];
            UNROLL for (int strip = 0; strip < WARP_STRIPS; strip++) {
                Piece<IS_WIDE> piece = run.piece<IS_WIDE>(strip, slice);
                UNROLL for (int i = 0; i < 2; i++) fragments[strip][i] = piece.fragment(step + i, book);
            }
            UNROLL for (int group = 0; group < TOKEN_GROUPS; group++) {
                const u8* rows = run.operand + (slice * TOKENS + 8 * group) * SLICE_BYTES;
                Words4 b = load_matrices(rows + (run.lane_place ^ 32 * step));
                UNROLL for (int i = 0; i < 2; i++) {
                    UNROLL for (int strip = 0; strip < WARP_STRIPS; strip++) {
                        mma<ELEMENT>(sums[strip] + 4 * group, fragments[strip][i], b.at[2 * i], b.at[2 * i + 1]);
                    }
                }
            }
        }
    }
}

#endif
