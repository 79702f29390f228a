// Checks each access of a kernel to memory. Kernels are compiled for ThreadSanitizer, which makes them call a function
// before every load and store, but it is these functions that they call.
#include <dlfcn.h>

#include <algorithm>

#include "driver.h"

static const char* verb_of(Use use) {
    const char* verbs[] = {"read", "store", "atomic", "asynchronous copy", "asynchronous copy"};
    return verbs[(int)use];
}

static void check_alignment(const void* pointer, size_t alignment) {
    if ((size_t)pointer & (alignment - 1)) fault("the address %p is misaligned for %zu bytes", pointer, alignment);
}

u32 shared_offset(const void* pointer, size_t bytes, size_t alignment) {
    size_t offset = (const u8*)pointer - cta->shared;
    if (offset > cta->shared_bytes || offset + bytes > cta->shared_bytes) {
        fault("%zu bytes at %td are out of the bounds of %u bytes of shared memory", bytes, offset, cta->shared_bytes);
    }
    check_alignment(pointer, alignment);
    return offset;
}

u32 shared_address(const void* pointer) { return FIRST_SHARED_ADDRESS + ((const u8*)pointer - cta->shared); }

// Calls `visit` with the history of each piece in a range, and with the bits of the piece's bytes that are in it.
template <typename Visit> INLINE void for_pieces(u32 offset, u32 bytes, Visit visit) {
    for (u32 end = offset + bytes; offset < end; offset = (offset | 15) + 1) {
        u32 count = std::min(end - offset, 16 - offset % 16);
        visit(cta->histories[offset / 16], (u16)(((1u << count) - 1) << offset % 16));
    }
}

INLINE bool is_unordered(const Access& earlier, u16 bytes, u8 by_lane) {
    const Warp& warp = *lane->warp;
    if (earlier.time < warp.seen.at[earlier.warp] || !(earlier.bytes & bytes)) return false;
    return earlier.warp != warp.index || (earlier.lane != by_lane && (earlier.lane | by_lane) < SEVERAL_LANES);
}

[[noreturn]] static void report_race(const History& history, Use use, const Access& earlier) {
    std::string who = earlier.lane == SEVERAL_LANES ? "" : format("lane %d of ", earlier.lane);
    fault("race in shared memory at %td: no barrier lies between this %s and an earlier %s by %swarp %d",
          (&history - cta->histories) * 16, verb_of(use), verb_of(earlier.use), who.c_str(), earlier.warp);
}

INLINE void check_piece(const History& history, u16 bytes, Use use, u8 by_lane) {
    const Access& write = history.write;
    if (write.use == Use::COPY_IN_FLIGHT && write.time >= cta->start_time) {
        fault("this %s at %td of shared memory comes before a copy to there, by warp %d, has been waited for",
              verb_of(use), (&history - cta->histories) * 16, write.warp);
    }
    // Threads may store the same value to one place. If the values differ, the orders of the warps show it.
    if (write.use != use && is_unordered(write, bytes, by_lane)) report_race(history, use, write);
    if (use == Use::READ) return;
    for (const Access& read : history.reads) {
        if (is_unordered(read, bytes, by_lane)) report_race(history, use, read);
    }
}

INLINE void record_piece(History& history, Access access) {
    Access& last = access.use == Use::READ ? history.reads[0] : history.write;
    if (last.warp == access.warp && last.time == access.time && last.use == access.use) {
        if (last.lane != access.lane) access.lane = SEVERAL_LANES;
        access.bytes |= last.bytes;
    } else if (access.use == Use::READ && last.warp != access.warp) {
        history.reads[1] = last;
    }
    last = access;
}

void check_shared(u32 offset, u32 bytes, Use use, u8 by_lane) {
    for_pieces(offset, bytes, [&](History& history, u16 bits) { check_piece(history, bits, use, by_lane); });
}

void record_shared(u32 offset, u32 bytes, Access access) {
    for_pieces(offset, bytes, [&](History& history, u16 bits) {
        access.bytes = bits;
        record_piece(history, access);
    });
}

static void access_allocation(Allocation& allocation, const void* pointer, size_t bytes, Use use) {
    const Launch& launch = *cta->launch;
    size_t offset = (const u8*)pointer - allocation.start;
    u32* first = allocation.writers + offset / 16;
    u32* end = allocation.writers + (offset + bytes + 15) / 16;
    if (!lane->warp->seen.has_awaited_earlier_kernels) {
        if (use != Use::READ) fault("this %s to global memory comes before await_earlier_kernels", verb_of(use));
        if (std::any_of(first, end, [&](u32 writer) { return writer >= launch.first_overlapping; })) {
            fault("this read of what another kernel writes comes before await_earlier_kernels");
        }
    }
    if (use != Use::READ) std::fill(first, end, launch.number);
    if (!launch.beside_streams) return;
    const char* rival = touch_beside_streams(*launch.beside_streams, launch.number, allocation, {pointer, bytes, use});
    if (rival) {
        fault("race between streams: no event lies between this %s and another stream's %s: %s", verb_of(use), rival,
              describe_address(pointer).c_str());
    }
}

void access_global(const void* pointer, size_t bytes, size_t alignment, Use use) {
    Allocation* allocation = find_allocation(pointer, bytes);
    if (!allocation) {
        fault("this %s of %zu bytes is out of bounds: %s", verb_of(use), bytes, describe_address(pointer).c_str());
    }
    check_alignment(pointer, alignment);
    access_allocation(*allocation, pointer, bytes, use);
}

static bool is_constant_of_kernel(const void* pointer) {
    Dl_info place, kernel;
    return dladdr(pointer, &place) && dladdr(cta->launch->kernel, &kernel) && place.dli_fbase == kernel.dli_fbase;
}

static void access_beyond_stack(const void* pointer, size_t bytes, size_t alignment, Use use) {
    constexpr size_t NEAR_BYTES = 8 << 20;
    constexpr u32 MAX_ACCESSES = 1 << 28;
    if (++cta->accesses > MAX_ACCESSES) fault("this loop seems to be endless");
    if ((size_t)((const u8*)pointer - cta->shared) + NEAR_BYTES < 2 * NEAR_BYTES) {
        Access access = {lane->warp->now, 0, (u8)lane->warp->index, use, (u8)lane->index()};
        for_pieces(shared_offset(pointer, bytes, alignment), bytes, [&](History& history, u16 bits) {
            check_piece(history, bits, use, access.lane);
            access.bytes = bits;
            record_piece(history, access);
        });
    } else if (Allocation* allocation = find_allocation(pointer, bytes)) {
        check_alignment(pointer, alignment);
        access_allocation(*allocation, pointer, bytes, use);
    } else if (use != Use::READ || !is_constant_of_kernel(pointer)) {
        access_global(pointer, bytes, alignment, use);
    }
}

inline void access(const void* pointer, size_t bytes, size_t alignment, Use use) {
    if ((size_t)((const u8*)pointer - cta->stacks) / STACK_BYTES == (size_t)lane->thread) return;
    size_t in_arguments = (const u8*)pointer - (const u8*)cta->launch->arguments;
    if (use == Use::READ && in_arguments < (size_t)cta->launch->kernel->argument_bytes) return;
    access_beyond_stack(pointer, bytes, alignment, use);
    // This keeps the call from becoming a jump, so that a fault finds the kernel's frame.
    asm volatile("");
}

// An aggregate of 16 bytes may be aligned to only 8. The compiler's own check covers types that ask for more.
#define HOOKS(BYTES, ALIGNMENT)                                                                                        \
    extern "C" void __tsan_read##BYTES(void* pointer) { access(pointer, BYTES, ALIGNMENT, Use::READ); }                \
    extern "C" void __tsan_write##BYTES(void* pointer) { access(pointer, BYTES, ALIGNMENT, Use::STORE); }
HOOKS(1, 1)
HOOKS(2, 2)
HOOKS(4, 4)
HOOKS(8, 8)
HOOKS(16, 8)
extern "C" void __tsan_read_range(void* pointer, size_t bytes) { access(pointer, bytes, 1, Use::READ); }
extern "C" void __tsan_write_range(void* pointer, size_t bytes) { access(pointer, bytes, 1, Use::STORE); }
extern "C" void __tsan_init() {}

// UndefinedBehaviorSanitizer calls these.
extern "C" void __ubsan_handle_type_mismatch_v1_abort(void*, void* pointer) {
    fault("the address %p is misaligned for its type", pointer);
}
extern "C" void __ubsan_handle_out_of_bounds_abort(void*, size_t index) {
    fault("the index %d is out of the bounds of its array", (int)index);
}
extern "C" void __ubsan_handle_divrem_overflow_abort() { fault("an integer is divided by zero"); }
extern "C" void __ubsan_handle_shift_out_of_bounds_abort(void*, size_t, size_t count) {
    fault("a shift by %d bits is undefined", (int)count);
}
