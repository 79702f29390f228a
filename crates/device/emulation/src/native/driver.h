// What the parts of the emulated driver share.
#pragma once
#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "machine.h"

#define API extern "C" int

// These are the driver's own numbers.
enum Result {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    NO_BINARY_FOR_GPU = 209,
    NOT_FOUND = 500,
    NOT_READY = 600,
    LAUNCH_FAILED = 719,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_UNJOINED = 904,
    CAPTURE_ISOLATION = 905,
};

constexpr size_t MEMORY_BYTES = 1ull << 30;

struct Device {
    const char* name;
    int capability;
    int shared_bytes;
};

struct Function {
    const KernelDescription* kernel;
    const Device* device;
    int allowed_shared_bytes;
};

// The numbers of the launches or copies that last touched a piece of 16 bytes. The two reads are of different streams.
struct Touches {
    u32 store;
    u32 reads[2];
};

struct Allocation {
    u8* start;
    size_t bytes;
    // Nothing has used the memory yet. It is poisoned at its first use, unless that clears it.
    bool is_fresh;
    // Each piece of 16 bytes has the number of the last launch that wrote to it.
    u32* writers;
    // These are only kept up by streams that run beside others.
    Touches* touches;
};

struct Touch {
    const void* pointer;
    size_t bytes;
    Use use;
};

// This has a number for each timeline.
using StreamClock = std::map<u32, u32>;

// The work of one stream, or of one branch of a graph, as it runs.
struct Timeline {
    u32 id;
    // The launches and copies up to this number had ended when the current work was sent.
    u32 settled;
    u64 launches;
    // Whether other timelines may run meanwhile, as they always may beside a branch.
    std::atomic<bool> has_rivals;
    // The kernels from this number on have had nothing but kernels after them. It is zero if there are none.
    u32 first_overlapping = 0;
    // This has the last launch or copy of each timeline that the current work is sure to come after.
    StreamClock seen;

    Timeline() : id(0), settled(0), launches(0), has_rivals(false) {}
    Timeline(u32 id, u32 settled, u64 launches) : id(id), settled(settled), launches(launches), has_rivals(true) {}
    // Returns the number of a new launch or copy.
    u32 begin_next();
};

struct Counts {
    u64 allocations;
    u64 kernel_launches;
    u64 graph_launches;
};

static thread_local Counts counts;
// This is the device of the thread's current context.
static thread_local const Device* current_device;

// memory.cpp
// Returns the allocation that holds all of these bytes, if there is one.
Allocation* find_allocation(const void* pointer, size_t bytes);
std::string describe_address(const void* pointer);
bool is_pinned(const void* pointer);
// Says whether the range is all of an allocation that nothing has used, which then keeps the zeros of its mapping.
bool claim_as_zeros(u8* address, size_t bytes);

// streams.cpp
// Keeps something alive until all that has been sent to any stream has run.
void keep_for_pending_work(std::shared_ptr<void> resource);
// Queues or captures work that the host does in the GPU's place, such as a copy, and that touches this memory.
struct Stream;
int send_transfer(Stream* stream, std::vector<Touch> touches, std::function<int()> work);

// timelines.cpp
u32 last_run_number();
void merge(StreamClock& clock, const StreamClock& other);
// Notes an access. If it races with another stream, this returns what that one did: "read" or "store".
const char* touch_beside_streams(const Timeline& timeline, u32 number, Allocation& allocation, Touch touch);

// compiler.cpp
// Returns the kernel of an image that the emulated NVRTC has made, or null.
const KernelDescription* load_image(const std::string& image);

// planted.cpp
void note_launch();
bool has_hung();
// This starts each call in which a real driver may wait for kernels. It returns the result of a planted fault.
int wait_for_gpu(const char* call);

// faults.cpp
// Describes a failure on stderr, and returns its result.
int report(Result result, const std::string& message);
std::string output_of(const std::string& command, bool* has_succeeded = nullptr);
