// Runs a kernel without the CUDA device around it, for the emulation's own tests.
#include "driver.h"

// Takes the steps of a script, as `probe` in library.rs describes them.
static int follow(const char* script, LaunchConfig config, Stream** streams, Function* function, u8* address) {
    Event event;
    Graph* graph = nullptr;
    int result = SUCCESS;
    for (config.stream = streams[0]; *script && result == SUCCESS; script++) {
        void* parameter = &address;
        if (*script == '0' || *script == '1') config.stream = streams[*script - '0'];
        if (*script == 'k') result = cuLaunchKernelEx(&config, function, &parameter, nullptr);
        if (*script == 'z') result = cuMemsetD8Async(address, 0, sizeof(u32), config.stream);
        if (*script == 'r') result = cuEventRecord(&event, config.stream);
        if (*script == 'w') result = cuStreamWaitEvent(config.stream, &event, 0);
        if (*script == '[') result = cuStreamBeginCapture_v2(config.stream, 0);
        if (*script == ']' && (result = cuStreamEndCapture(config.stream, &graph)) == SUCCESS) {
            std::shared_ptr<Graph> executable(graph);
            for (int replay = 0; replay < 2; replay++) result = cuGraphLaunch(&executable, config.stream);
        }
    }
    return result;
}

// The kernel `probe` gets the address of a copy of `words`, which is copied back after the script's last step.
API emulation_probe(const char* source, int ctas, const char* script, u32* words, size_t count) {
    const char* option = "--gpu-architecture=sm_90a";
    Program program = {"probe.cu", source};
    if (nvrtcCompileProgram(&program, 1, &option) != SUCCESS) return report(INVALID_IMAGE, program.log);
    cuCtxSetCurrent(&DEVICES[0]);
    Function* function;
    if (int result = cuModuleLoadData(&function, program.image.c_str())) return result;
    std::unique_ptr<Function> owned(function);
    unsigned threads = function->kernel->threads;
    unsigned shared_bytes = function->kernel->shared_bytes;
    if (int result = cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED_BYTES, shared_bytes)) return result;

    LaunchConfig config = {{(unsigned)ctas, 1, 1}, {threads, 1, 1}, shared_bytes};
    u8* address = nullptr;
    Stream* streams[2];
    for (Stream*& stream : streams) cuStreamCreate(&stream, 0);
    cuMemAlloc_v2(&address, count * sizeof(u32));
    cuMemcpyHtoDAsync_v2(address, words, count * sizeof(u32), streams[0]);
    int result = follow(script, config, streams, function, address);
    if (result == SUCCESS) result = cuMemcpyDtoHAsync_v2(words, address, count * sizeof(u32), streams[0]);
    for (Stream* stream : streams) cuStreamDestroy_v2(stream);
    cuMemFree_v2(address);
    return result;
}
