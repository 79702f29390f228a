// The GPU's memory. Each allocation has addresses of its own for good, with a gap on both sides, so that an access
// out of bounds or after a free never lands in another.
#include <sys/mman.h>

#include <atomic>
#include <map>
#include <mutex>

#include "driver.h"

constexpr size_t CHUNK_BYTES = 1 << 20;
constexpr size_t CHUNKS = 1 << 21;
// The driver promises no more alignment than this, so no allocation has more.
constexpr size_t ALLOCATION_ALIGNMENT = 256;

static u8* map(void* at, size_t bytes, int protection) {
    return (u8*)mmap(at, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0), -1, 0);
}

static u8* const arena = map(nullptr, CHUNKS * CHUNK_BYTES, PROT_NONE);
static Allocation* owners[CHUNKS];
static std::atomic<size_t> used_chunks{1};

static Allocation* owner_of(const void* pointer) {
    size_t chunk = (size_t)((const u8*)pointer - arena) / CHUNK_BYTES;
    return chunk < CHUNKS ? owners[chunk] : nullptr;
}

Allocation* find_allocation(const void* pointer, size_t bytes) {
    Allocation* owner = owner_of(pointer);
    if (!owner || pointer < owner->start || (const u8*)pointer + bytes > owner->start + owner->bytes) return nullptr;
    if (owner->is_fresh) {
        static std::mutex poisoning;
        std::lock_guard lock(poisoning);
        if (owner->is_fresh) memset(owner->start, POISON, owner->bytes);
        owner->is_fresh = false;
    }
    return owner;
}

std::string describe_address(const void* pointer) {
    Allocation* owner = owner_of(pointer);
    if (!owner) return format("%p is in no allocation", pointer);
    return format("it is at %td of an allocation of %zu bytes", (const u8*)pointer - owner->start, owner->bytes);
}

// This leaves room for the alignment and for a gap.
static size_t chunks_for(size_t bytes) { return bytes / CHUNK_BYTES + 2; }

API cuMemAlloc_v2(u8** address, size_t bytes) {
    if (int result = wait_for_gpu(__func__)) return result;
    if (!current_device) return report(INVALID_CONTEXT, "this thread has no context");
    if (bytes == 0) return report(INVALID_VALUE, "an allocation has no bytes");
    if (bytes > MEMORY_BYTES) return OUT_OF_MEMORY;
    size_t chunks = chunks_for(bytes);
    size_t first = used_chunks.fetch_add(chunks);
    if (arena == MAP_FAILED || first + chunks > CHUNKS) return OUT_OF_MEMORY;
    u8* start = map(arena + first * CHUNK_BYTES, ALLOCATION_ALIGNMENT + bytes, PROT_READ | PROT_WRITE);
    if (start == MAP_FAILED) return OUT_OF_MEMORY;
    *address = start + ALLOCATION_ALIGNMENT;
    auto* allocation = new Allocation{*address, bytes, true, (u32*)calloc(bytes / 16 + 1, sizeof(u32))};
    allocation->touches = (Touches*)calloc(bytes / 16 + 1, sizeof(Touches));
    std::fill_n(owners + first, chunks, allocation);
    counts.allocations++;
    return SUCCESS;
}

API cuMemFree_v2(u8* address) {
    if (int result = wait_for_gpu(__func__)) return result;
    Allocation* owner = owner_of(address);
    if (!owner || owner->start != address) return report(INVALID_VALUE, "what is freed is not an allocation");
    keep_for_pending_work(std::shared_ptr<Allocation>(owner, [](Allocation* freed) {
        u8* start = freed->start - ALLOCATION_ALIGNMENT;
        std::fill_n(owners + (start - arena) / CHUNK_BYTES, chunks_for(freed->bytes), nullptr);
        map(start, ALLOCATION_ALIGNMENT + freed->bytes, PROT_NONE);
        free(freed->writers);
        free(freed->touches);
        delete freed;
    }));
    return SUCCESS;
}

// All memory always counts as free, so that the tests of one process do not depend on each other.
API cuMemGetInfo_v2(size_t* free_bytes, size_t* total_bytes) {
    *free_bytes = *total_bytes = MEMORY_BYTES;
    return current_device ? SUCCESS : report(INVALID_CONTEXT, "this thread has no context");
}

bool claim_as_zeros(u8* address, size_t bytes) {
    Allocation* owner = owner_of(address);
    if (!owner || !owner->is_fresh || owner->start != address || owner->bytes != bytes) return false;
    owner->is_fresh = false;
    return true;
}

static std::mutex pinned_mutex;
// This has the size of each range of page-locked memory.
static auto& pinned = *new std::map<const u8*, size_t>;

bool is_pinned(const void* pointer) {
    std::lock_guard lock(pinned_mutex);
    auto after = pinned.upper_bound((const u8*)pointer);
    return after != pinned.begin() && pointer < std::prev(after)->first + std::prev(after)->second;
}

API cuMemHostAlloc(u8** start, size_t bytes, unsigned) {
    if (int result = wait_for_gpu(__func__)) return result;
    if (!current_device) return report(INVALID_CONTEXT, "this thread has no context");
    if (!(*start = (u8*)malloc(bytes))) return OUT_OF_MEMORY;
    std::lock_guard lock(pinned_mutex);
    pinned[*start] = bytes;
    counts.allocations++;
    return SUCCESS;
}

API cuMemFreeHost(u8* start) {
    if (int result = wait_for_gpu(__func__)) return result;
    if (std::lock_guard lock(pinned_mutex); pinned.erase(start) == 0) return INVALID_VALUE;
    keep_for_pending_work(std::shared_ptr<void>(start, free));
    return SUCCESS;
}
