// What the parts of the emulated driver share.
#pragma once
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

struct Allocation {
    u8* start;
    size_t bytes;
    // Nothing has used the memory yet. It is poisoned at its first use, unless that clears it.
    bool is_fresh;
    // Each piece of 16 bytes has the number of the last launch that wrote to it.
    u32* writers;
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
