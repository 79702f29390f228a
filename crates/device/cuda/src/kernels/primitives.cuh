// Everything that kernels ask of the hardware. All inline PTX and all of CUDA's intrinsics are behind these functions,
// so that the host emulation can replace this one file and run every other unchanged.
//
// The host defines THREADS, SHARED_BYTES, ARGUMENT_BYTES and HOPPER, which is 1 if the kernel may use what sm_90a adds.
#pragma once
#include "types.cuh"

#define DEVICE static __device__ __forceinline__
#define METHOD __device__ __forceinline__

// Starts the definition of a file's one kernel, whose body sees `arguments`. At least `RESIDENT` CTAs fit the registers
// of a multiprocessor.
#define KERNEL(name, RESIDENT)                                                                                         \
    static_assert(sizeof(Arguments) == ARGUMENT_BYTES, "the host and the kernel disagree about the arguments");        \
    extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) name(const __grid_constant__ Arguments arguments)

// ---- Threads. Grids and CTAs have one dimension.

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int cta_index() { return blockIdx.x; }
DEVICE int cta_count() { return gridDim.x; }
DEVICE int lane_index() { return threadIdx.x & 31; }
// The shuffle tells the compiler that all lanes agree, which lets it use uniform registers.
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x >> 5, 0); }

// Returns the CTA's SHARED_BYTES of shared memory, which are aligned to 1,024 bytes.
DEVICE u8* shared_memory() {
    extern __shared__ __align__(1024) u8 memory[];
    return memory;
}
DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

DEVICE void sync_cta() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }
// Waits until `threads` threads, in whole warps, have reached the barrier `id`, which is from 1 to 15.
DEVICE void sync_some(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// All 32 lanes must take part in these.
DEVICE u32 shuffle(u32 value, int lane) { return __shfl_sync(~0u, value, lane); }
DEVICE u32 shuffle_xor(u32 value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
DEVICE u32 lanes_where(bool vote) { return __ballot_sync(~0u, vote); }
DEVICE u32 max_of_warp(u32 value) { return __reduce_max_sync(~0u, value); }

// ---- Programmatic dependent launch. On Hopper, a kernel may start while those before it in the stream still run.

// Lets the next kernel start as soon as every CTA of this one has called this or has ended.
DEVICE void release_next_kernel() {
#if HOPPER
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns once the kernel before has ended. Until then, a thread may read only what no kernel writes, such as weights
// and tables, and may write no global memory. Every CTA must call this, so that its own end implies that of all
// earlier kernels.
DEVICE void await_earlier_kernels() {
#if HOPPER
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// ---- Atomics and bits.

DEVICE u32 atomic_add(u32* address, u32 value) { return atomicAdd(address, value); }
DEVICE u64 atomic_add(u64* address, u64 value) { return atomicAdd(address, value); }
// Returns a counter's value and adds one to it, or sets it to zero if it was `last`.
DEVICE u32 atomic_count(u32* address, u32 last) { return atomicInc(address, last); }
// Makes this thread's earlier writes to global memory visible to all CTAs before its later ones.
DEVICE void fence_device() { __threadfence(); }
// Reads a word that another CTA of this kernel may have written, and so bypasses the L1 cache.
DEVICE u32 load_coherent(const u32* address) { return __ldcg(address); }

// Adds to two floats in global memory without waiting for their old values. Subnormal numbers count as zero.
DEVICE void add_pair_to(float* address, float first, float second) {
#if HOPPER
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(address), "f"(first), "f"(second));
#else
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address), "f"(first));
    asm volatile("red.global.add.f32 [%0+4], %1;" ::"l"(address), "f"(second));
#endif
}

DEVICE int leading_zeros(u32 bits) { return __clz(bits); }

// Each of the four low nibbles of `selectors` picks one of the eight bytes of `low` and `high`. If the nibble's top bit
// is set, the result is that byte's top bit, repeated.
DEVICE u32 permute_bytes(u32 low, u32 high, u32 selectors) {
    u32 result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
    return result;
}

// ---- Floats. Kernels are compiled without contraction, so that an expression has the same bits wherever it is
// inlined. They may also call fmaf, fmaxf, fminf, fabsf, sqrtf, expf, expm1f, logf, log1pf and tanhf.

DEVICE u32 bits_of(float value) { return __float_as_uint(value); }
DEVICE float float_of(u32 bits) { return __uint_as_float(bits); }
// Rounds to the nearest integer, and ties to even. NaN gives zero.
DEVICE int round_to_int(float value) { return __float2int_rn(value); }

// These two are off by up to two units in the last place, and treat subnormal numbers as zero.
DEVICE float fast_exp2(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}
DEVICE float fast_reciprocal(float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

// A pair of 16-bit floats is a word, with the first in its low half.
template <Element ELEMENT> DEVICE u32 pack_pair(float first, float second) {
    u32 pair;
    if constexpr (ELEMENT == BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

template <Element ELEMENT> DEVICE Floats2 unpack_pair(u32 pair) {
    Floats2 values = {float_of(pair << 16), float_of(pair & 0xFFFF0000u)};
    if constexpr (ELEMENT == F16) {
        asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
            : "=f"(values.at[0]), "=f"(values.at[1])
            : "r"(pair));
    }
    return values;
}

// Rounds to two E4M3 numbers, with the first in the low byte. What is beyond their range becomes the largest. Like
// products of FP8, this needs sm_89.
DEVICE u32 pack_fp8_pair(float first, float second) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
    return pair;
}

// Returns a pair of f16 that both equal the first or the second of `pair`. This form folds into the next instruction.
template <int HALF> DEVICE u32 repeat_half(u32 pair) {
    if constexpr (HALF == 0) asm("{.reg .f16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {a, a};}" : "+r"(pair));
    else asm("{.reg .f16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {b, b};}" : "+r"(pair));
    return pair;
}

// These work on pairs of f16, and round once.
DEVICE u32 subtract_halves(u32 a, u32 b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
DEVICE u32 multiply_halves(u32 a, u32 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
DEVICE u32 multiply_add_halves(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// ---- Asynchronous copies from global to shared memory. All addresses and sizes are multiples of 16 bytes.

// Starts to copy 16 bytes. Unless `is_present`, it reads nothing and writes zeros.
DEVICE void copy_async(void* shared, const void* global, bool is_present = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
                 "r"(is_present ? 16 : 0)
                 : "memory");
}
// Closes a group of this thread's copies.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits until at most the latest `PENDING` of this thread's groups are unfinished.
template <int PENDING> DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// An mbarrier is a word of 64 bits in shared memory. A phase ends once it has had its `arrivals` and all expected
// bytes. A `sync_cta` must lie between this and any other use.
DEVICE void barrier_init(u64* barrier, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
#if HOPPER
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

DEVICE void barrier_arrive(u64* barrier) {
    asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(shared_address(barrier))
                 : "memory");
}

// Arrives once all of this thread's earlier `copy_async` have finished.
DEVICE void barrier_arrive_after_copies(u64* barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Waits until the number of the barrier's current phase, which starts at zero, differs from `parity` in its last bit.
DEVICE void barrier_wait(u64* barrier, u32 parity) {
    asm volatile("{.reg .pred done; again:\n"
#if HOPPER
                 "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
#else
                 "mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n"
#endif
                 "@!done bra again;}" ::"r"(shared_address(barrier)),
                 "r"(parity)
                 : "memory");
}

#if HOPPER
// Arrives, and makes the phase also wait for so many bytes of `copy_bulk`, which may have been started before.
DEVICE void barrier_arrive_expecting(u64* barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
                 : "memory");
}

// Starts one copy of any size, which counts toward the barrier's bytes. What `is_read_once` leaves the L2 cache first.
DEVICE void copy_bulk(void* shared, const void* global, u32 bytes, u64* barrier, bool is_read_once) {
    u64 policy;
    if (is_read_once) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(bytes), "r"(shared_address(barrier)), "l"(policy)
                 : "memory");
}

// Orders this thread's earlier accesses to shared memory, finished `copy_async` included, before `warpgroup_mma` and
// `copy_bulk`.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
#endif

// ---- Tensor cores. All lanes of a warp must take part.

// Loads four matrices of 8 by 8 elements of 16 bits. Lanes 8i to 8i+7 give the addresses of the rows of matrix i.
DEVICE Words4 load_matrices(const void* shared_row) {
    Words4 words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
                 : "r"(shared_address(shared_row))
                 : "memory");
    return words;
}

DEVICE Words4 load_matrices_transposed(const void* shared_row) {
    Words4 words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
                 : "r"(shared_address(shared_row))
                 : "memory");
    return words;
}

#define MMA(SHAPE_AND_TYPES, SUM)                                                                                      \
    asm("mma.sync.aligned." SHAPE_AND_TYPES " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"         \
        : SUM(sums[0]), SUM(sums[1]), SUM(sums[2]), SUM(sums[3])                                                       \
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1))

// Adds the product of 16 rows of A and 8 columns of B, over 32 bytes of each, to this lane's four `sums`.
template <Element ELEMENT> DEVICE void mma(Sum<ELEMENT>* sums, const Words4& a, u32 b0, u32 b1) {
    if constexpr (ELEMENT == BF16) MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
    else if constexpr (ELEMENT == F16) MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
    else if constexpr (ELEMENT == FP8) MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
    else MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
}

#if HOPPER
// A warpgroup is four warps, of which the first has an index that four divides. All of them must take part in these.

// These move registers between the warpgroups of a CTA: each thread of this one then has `COUNT`.
template <int COUNT> DEVICE void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// This comes before the first `warpgroup_mma`, and again whenever other instructions have written its registers.
DEVICE void warpgroup_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void warpgroup_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void warpgroup_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Stops the compiler from moving uses of a sum across this point. It does not know that `warpgroup_wait` writes them.
DEVICE void pin_register(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
DEVICE void pin_register(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }

// An instruction names each of its sums, so its text and its operands are put together from pieces.
#define SUM_NAMES_8 "%0, %1, %2, %3"
#define SUM_NAMES_16 SUM_NAMES_8 ", %4, %5, %6, %7"
#define SUM_NAMES_32 SUM_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SUM_NAMES_64 SUM_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SUM_NAMES_80 SUM_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SUM_NAMES_96 SUM_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define SUM_NAMES_128 SUM_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SUM_NAMES_160 SUM_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define SUM_NAMES_192 SUM_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SUM_NAMES_224                                                                                                  \
    SUM_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define SUM_NAMES_256                                                                                                  \
    SUM_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define FOUR_SUMS(SUM, i) SUM(sums[i]), SUM(sums[i + 1]), SUM(sums[i + 2]), SUM(sums[i + 3])
#define SIXTEEN_SUMS(SUM, i) FOUR_SUMS(SUM, i), FOUR_SUMS(SUM, i + 4), FOUR_SUMS(SUM, i + 8), FOUR_SUMS(SUM, i + 12)
#define SUMS_8(SUM) FOUR_SUMS(SUM, 0)
#define SUMS_16(SUM) SUMS_8(SUM), FOUR_SUMS(SUM, 4)
#define SUMS_32(SUM) SIXTEEN_SUMS(SUM, 0)
#define SUMS_64(SUM) SUMS_32(SUM), SIXTEEN_SUMS(SUM, 16)
#define SUMS_80(SUM) SUMS_64(SUM), FOUR_SUMS(SUM, 32), FOUR_SUMS(SUM, 36)
#define SUMS_96(SUM) SUMS_64(SUM), SIXTEEN_SUMS(SUM, 32)
#define SUMS_128(SUM) SUMS_96(SUM), SIXTEEN_SUMS(SUM, 48)
#define SUMS_160(SUM) SUMS_128(SUM), SIXTEEN_SUMS(SUM, 64)
#define SUMS_192(SUM) SUMS_160(SUM), SIXTEEN_SUMS(SUM, 80)
#define SUMS_224(SUM) SUMS_192(SUM), SIXTEEN_SUMS(SUM, 96)
#define SUMS_256(SUM) SUMS_224(SUM), SIXTEEN_SUMS(SUM, 112)
#define WGMMA(N, TYPES, SUM, OPERANDS)                                                                                 \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" SUM_NAMES_##N "}, " OPERANDS ";"                    \
                 : SUMS_##N(SUM)                                                                                       \
                 : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(b), "n"((int)KEEPS_SUMS),               \
                   "n"((int)TRANSPOSES_B))
#define WGMMA_CASE(N, A_B_AND_ADDS, TRANSPOSES)                                                                        \
    if constexpr (COLUMNS == N) {                                                                                      \
        if constexpr (ELEMENT == BF16) WGMMA(N, "k16.f32.bf16.bf16", "+f", A_B_AND_ADDS ", 1, 1, " TRANSPOSES);        \
        else if constexpr (ELEMENT == F16) WGMMA(N, "k16.f32.f16.f16", "+f", A_B_AND_ADDS ", 1, 1, " TRANSPOSES);      \
        else if constexpr (ELEMENT == FP8) WGMMA(N, "k32.f32.e4m3.e4m3", "+f", A_B_AND_ADDS ", 1, 1");                 \
        else WGMMA(N, "k32.s32.s8.s8", "+r", A_B_AND_ADDS);                                                            \
    }

// Starts what `COLUMNS / 8` calls of `mma` do, for each warp with its own A. `b` is PTX's matrix descriptor of B in
// shared memory. Each column of B is contiguous there, or with `TRANSPOSES_B` each row. Without `KEEPS_SUMS`, it
// overwrites the sums. With FP8, they keep fewer bits than those of `mma`.
template <Element ELEMENT, int COLUMNS, bool TRANSPOSES_B = false, bool KEEPS_SUMS = true>
DEVICE void warpgroup_mma(Sum<ELEMENT>* sums, const Words4& a, u64 b) {
    static_assert(COLUMNS == 8 || COLUMNS == 16 || COLUMNS == 80 || (COLUMNS % 32 == 0 && COLUMNS <= 256),
                  "this shape is not written");
    WGMMA_CASE(8, "{%4, %5, %6, %7}, %8, %9", "%10")
    WGMMA_CASE(16, "{%8, %9, %10, %11}, %12, %13", "%14")
    WGMMA_CASE(32, "{%16, %17, %18, %19}, %20, %21", "%22")
    WGMMA_CASE(64, "{%32, %33, %34, %35}, %36, %37", "%38")
    WGMMA_CASE(80, "{%40, %41, %42, %43}, %44, %45", "%46")
    WGMMA_CASE(96, "{%48, %49, %50, %51}, %52, %53", "%54")
    WGMMA_CASE(128, "{%64, %65, %66, %67}, %68, %69", "%70")
    WGMMA_CASE(160, "{%80, %81, %82, %83}, %84, %85", "%86")
    WGMMA_CASE(192, "{%96, %97, %98, %99}, %100, %101", "%102")
    WGMMA_CASE(224, "{%112, %113, %114, %115}, %116, %117", "%118")
    WGMMA_CASE(256, "{%128, %129, %130, %131}, %132, %133", "%134")
}
#endif
