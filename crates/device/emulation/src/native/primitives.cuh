// The host's twin of the kernels' primitives.cuh, which says what each of these does. What is only declared here is
// defined in the emulation's library, so that a kernel compiles quickly.
#pragma once
#include "types.cuh"

#define DEVICE static inline
#define METHOD inline
#define PURE __attribute__((const))
#define INLINE static inline __attribute__((always_inline))

struct KernelDescription {
    const char* name;
    void (*run)(const void* arguments);
    int threads;
    int shared_bytes;
    int argument_bytes;
    int resident_ctas;
};

#define KERNEL(name, RESIDENT)                                                                                         \
    static_assert(sizeof(Arguments) == ARGUMENT_BYTES, "the host and the kernel disagree about the arguments");        \
    static void kernel_body(const Arguments& arguments);                                                               \
    static void run_kernel(const void* arguments) { kernel_body(*(const Arguments*)arguments); }                       \
    extern "C" const KernelDescription kernel_description = {                                                          \
        #name, run_kernel, THREADS, SHARED_BYTES, ARGUMENT_BYTES, RESIDENT};                                           \
    static void kernel_body(const Arguments& arguments)

// ---- Threads.

PURE int thread_index();
PURE int cta_index();
PURE int cta_count();
INLINE int lane_index() { return thread_index() & 31; }
int warp_index();

PURE u8* shared_memory();
u32 shared_address(const void* pointer);

void sync_cta();
void sync_warp();
void sync_some(int id, int threads);

u32 shuffle(u32 value, int lane);
u32 shuffle_xor(u32 value, int mask);
u32 lanes_where(bool vote);
u32 max_of_warp(u32 value);

INLINE void release_next_kernel() {}
void await_earlier_kernels();

// ---- Atomics and bits.

u32 atomic_add(u32* address, u32 value);
u64 atomic_add(u64* address, u64 value);
u32 atomic_count(u32* address, u32 last);
INLINE void fence_device() {}
u32 load_coherent(const u32* address);
void add_pair_to(float* address, float first, float second);

INLINE int leading_zeros(u32 bits) { return bits == 0 ? 32 : __builtin_clz(bits); }
PURE u32 permute_bytes(u32 low, u32 high, u32 selectors);

// ---- Floats.

extern "C" {
float fmaf(float, float, float) noexcept;
float fmaxf(float, float) noexcept;
float fminf(float, float) noexcept;
float fabsf(float) noexcept;
float sqrtf(float) noexcept;
float expf(float) noexcept;
float expm1f(float) noexcept;
float logf(float) noexcept;
float log1pf(float) noexcept;
float tanhf(float) noexcept;
}

INLINE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
INLINE float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
PURE int round_to_int(float value);
PURE float fast_exp2(float value);
PURE float fast_reciprocal(float value);

template <Element ELEMENT> PURE u32 pack_pair(float first, float second);
template <Element ELEMENT> PURE Floats2 unpack_pair(u32 pair);
PURE u32 pack_fp8_pair(float first, float second);
template <int HALF> INLINE u32 repeat_half(u32 pair) { return (pair >> 16 * HALF & 0xFFFF) * 0x10001; }
PURE u32 subtract_halves(u32 a, u32 b);
PURE u32 multiply_halves(u32 a, u32 b);
PURE u32 multiply_add_halves(u32 a, u32 b, u32 c);

// ---- Asynchronous copies.

void copy_async(void* shared, const void* global, bool is_present = true);
void commit_copies();
void await_copies_but(int pending);
template <int PENDING> INLINE void await_copies() { await_copies_but(PENDING); }

void barrier_init(u64* barrier, int arrivals);
void barrier_arrive(u64* barrier);
void barrier_arrive_after_copies(u64* barrier);
void barrier_wait(u64* barrier, u32 parity);

#if HOPPER
void barrier_arrive_expecting(u64* barrier, u32 bytes);
void copy_bulk(void* shared, const void* global, u32 bytes, u64* barrier, bool is_read_once);
void fence_async_proxy();
#endif

// ---- Tensor cores.

Words4 load_matrices(const void* shared_row);
Words4 load_matrices_transposed(const void* shared_row);
template <Element ELEMENT> void mma(Sum<ELEMENT>* sums, const Words4& a, u32 b0, u32 b1);

#if HOPPER
void warpgroup_fence();
void warpgroup_commit();
void warpgroup_wait_but(int pending);
template <int PENDING> INLINE void warpgroup_wait() { warpgroup_wait_but(PENDING); }

void change_registers(int count, bool raises);
template <int COUNT> INLINE void lower_registers() { change_registers(COUNT, false); }
template <int COUNT> INLINE void raise_registers() { change_registers(COUNT, true); }

INLINE void pin_register(float&) {}
INLINE void pin_register(int&) {}

void start_warpgroup_mma(Element element, int columns, bool transposes_b, bool adds, void* sums, const Words4& a,
                         u64 b);
template <Element ELEMENT, int COLUMNS, bool TRANSPOSES_B = false, bool KEEPS_SUMS = true>
INLINE void warpgroup_mma(Sum<ELEMENT>* sums, const Words4& a, u64 b) {
    static_assert(COLUMNS % 8 == 0 && COLUMNS <= 256 && !(TRANSPOSES_B && ELEMENT >= INT8), "PTX has no such wgmma");
    start_warpgroup_mma(ELEMENT, COLUMNS, TRANSPOSES_B, KEEPS_SUMS, sums, a, b);
}
#endif
