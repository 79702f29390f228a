// Imitates a kernel that hangs or faults on a real GPU, to test how the host gets past it. FLOWRIG_EMULATION_HANG or
// FLOWRIG_EMULATION_FAULT has the number of the process's launch that does so.
#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "driver.h"

static std::atomic<bool> is_hung{false};
static std::atomic<int> sticky_result{SUCCESS};

void note_launch() {
    static const char* const hang = getenv("FLOWRIG_EMULATION_HANG");
    static const char* const fault = getenv("FLOWRIG_EMULATION_FAULT");
    static std::atomic<long> launches{0};
    long number = ++launches;
    if (hang && number == atol(hang)) is_hung = true;
    if (fault && number == atol(fault)) sticky_result = LAUNCH_FAILED;
}

bool has_hung() { return is_hung; }

int wait_for_gpu(const char* call) {
    if (!is_hung) return sticky_result;
    fprintf(stderr, "CUDA emulation: %s would wait for ever for a kernel that hangs\n", call);
    abort();
}
