// The state of a running kernel. Each thread of a CTA is a fibre, and all of them run on the host thread that waits for
// the stream.
#pragma once
#include <cstring>
#include <deque>
#include <string>
#include <vector>

#include "primitives.cuh"

constexpr int MAX_WARPS = 32;
constexpr u32 ALL_LANES = ~0u;
constexpr int MULTIPROCESSORS = 3;
constexpr int REGISTERS = 65536;
constexpr u32 MAX_SHARED_BYTES = 227 << 10;
// The driver keeps the first bytes of the shared window for itself.
constexpr u32 FIRST_SHARED_ADDRESS = 1024;
constexpr size_t STACK_BYTES = 128 << 10;
// Memory that holds nothing yet is filled with this, which is NaN in all float formats.
constexpr u8 POISON = 0xFF;

// ---- Races in shared memory are found with vector clocks, in which each warp counts its own time.

// What warp `w` did before the time `at[w]` has happened before whoever holds the clock.
struct Clock {
    u32 at[MAX_WARPS];
    bool has_awaited_earlier_kernels;

    void merge(const Clock& other) {
        for (int warp = 0; warp < MAX_WARPS; warp++) at[warp] = at[warp] < other.at[warp] ? other.at[warp] : at[warp];
        has_awaited_earlier_kernels |= other.has_awaited_earlier_kernels;
    }
};

enum class Use : u8 { READ, STORE, ATOMIC, COPY_IN_FLIGHT, FINISHED_BULK_COPY };
constexpr u8 SEVERAL_LANES = 32;

struct Access {
    u32 time;
    // This has a bit for each of the piece's bytes.
    u16 bytes;
    u8 warp : 5;
    Use use : 3;
    u8 lane;
};

// The latest accesses to a piece of 16 bytes. The two reads are by different warps.
struct History {
    Access write;
    Access reads[2];
};

// ---- Threads.

struct Copy {
    u8* to;
    // If this is null, the copy writes zeros.
    const void* from;
    u32 bytes;
    u32 time;
    u8 warp;
};

struct Lane {
    void* stack_pointer;
    struct Warp* warp;
    int thread;
    // These say what the lane is blocked in, and where.
    const char* awaited;
    void* frame;
    // A collective finds each lane's operands and leaves its results here.
    u32 words[6];
    const void* pointer;
    // The lane's copies in the order of their start, of which so many have finished. Each group is where it ends.
    std::vector<Copy> copies;
    size_t finished_copies;
    std::vector<size_t> groups;
    // An mbarrier has been told to wait for so many of the copies.
    size_t announced_copies;
    // So many times in a row has `load_coherent` read this address.
    const void* polled;
    int polls;

    int index() const { return thread & 31; }
};

// The registers that wgmma adds to. They hold poison until the last that uses them is waited for.
struct HeldSums {
    u32* registers[32];
    int columns;
    int users;
    // These are 16 rows of `columns` sums.
    std::vector<u32> values;
};

struct PendingProduct {
    Element element;
    bool transposes_b;
    bool adds;
    u32 a[16][8];
    u64 b;
    u32* sums;
    int group;
};

struct Warp {
    int index;
    u32 runnable;
    u32 live;
    // These lanes have reached the warp's next collective.
    u32 gathered;
    const char* collective;
    u32 now;
    Clock seen;
    int registers;
    bool has_fenced;
    int started_products;
    int committed_groups;
    std::vector<PendingProduct> products;
    std::vector<HeldSums> held;
    Lane lanes[32];
};

struct Waiters {
    u32 lanes[MAX_WARPS];
};

struct NamedBarrier {
    int arrived;
    int expected;
    Waiters waiters;
};

struct MemoryBarrier {
    int arrivals;
    int missing_arrivals;
    long missing_bytes;
    u32 phase;
    // These are the clocks of all arrivals so far, and of those in the phases that have ended.
    Clock arriving;
    Clock ended;
    std::vector<Copy> bulk_copies;
    // Each of these lanes arrives once so many of its copies have finished.
    std::vector<std::pair<Lane*, size_t>> copying_lanes;
    Waiters waiters;
};

enum class Order { FORWARD, BACKWARD, RANDOM };

struct Launch {
    const KernelDescription* kernel;
    const void* arguments;
    int ctas;
    Order order;
    u64 seed;
    // Launches are numbered. Those from `first_overlapping` on may still run when this one starts.
    u32 number;
    u32 first_overlapping;
    // This is null unless other streams may run meanwhile.
    const struct Timeline* beside_streams;
    std::string fault;

    u32 random() { return (seed = seed * 6364136223846793005 + 1442695040888963407) >> 33; }
};

struct Cta {
    Launch* launch;
    int index;
    int warp_count;
    int live_threads;
    u32 shared_bytes;
    u8* shared;
    u8* stacks;
    History* histories;
    // Times go on from one CTA to the next, so that histories need not be cleared. Earlier ones than this are stale.
    u32 start_time;
    // The stores that have happened before this clock are visible to wgmma.
    Clock fenced;
    // This counts accesses since a lane last blocked, to notice an endless loop.
    u32 accesses;
    Waiters pollers;
    // Like a warp's registers, these are counted for one lane.
    int spare_registers;
    Waiters register_waiters;
    void* host_stack_pointer;
    NamedBarrier named_barriers[16];
    std::deque<MemoryBarrier> memory_barriers;
    Warp warps[MAX_WARPS];
};

#define FAST_LOCAL static __thread __attribute__((tls_model("initial-exec")))
FAST_LOCAL Cta* cta;
FAST_LOCAL Lane* lane;

// scheduler.cpp
void run(Launch& launch);
// Runs other lanes until this one is made runnable again.
void block(const char* awaited);
void block_among(Waiters& waiters, const char* awaited);
void wake(Waiters& waiters);
void leave_cta();

// synchronisation.cpp
// Waits for all lanes of the warp. It returns true to the last of them, which does the collective's work while the
// others are still suspended.
bool gather(const char* collective);
void release_into(Clock& clock, Warp& warp);
void open_if_complete(int id);

// accesses.cpp
u32 shared_offset(const void* pointer, size_t bytes, size_t alignment);
void check_shared(u32 offset, u32 bytes, Use use, u8 by_lane);
void record_shared(u32 offset, u32 bytes, Access access);
void access_global(const void* pointer, size_t bytes, size_t alignment, Use use);
void access(const void* pointer, size_t bytes, size_t alignment, Use use);

// numbers.cpp
float flush_subnormal(float value);

// faults.cpp
std::string format(const char* pattern, ...) __attribute__((format(printf, 1, 2)));
[[noreturn]] void fault(const char* pattern, ...) __attribute__((format(printf, 1, 2), cold));
std::string describe_deadlock(Cta& stalled);
