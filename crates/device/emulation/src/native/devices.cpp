// The two emulated GPUs, their contexts and the kernels that are loaded into them.
#include <cstdio>
#include <cstdlib>

#include "driver.h"

static const Device DEVICES[] = {{"Emulated Hopper", 90, MAX_SHARED_BYTES}, {"Emulated Ada", 89, 99 << 10}};

// Returns the GPU with this number among those that CUDA_VISIBLE_DEVICES leaves, or null. Unlike the real driver,
// this takes a GPU that is listed again for another of its kind.
static const Device* device_at(int ordinal) {
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    for (const char* entry = visible ? visible : "0,1"; *entry == '0' || *entry == '1'; entry += 2) {
        if (ordinal-- == 0) return &DEVICES[*entry - '0'];
        if (entry[1] != ',') break;
    }
    return nullptr;
}

template <typename T> static int answer(T* output, T value) {
    *output = value;
    return SUCCESS;
}

API cuGetErrorName(int result, const char** name) {
    return result == LAUNCH_FAILED ? answer<const char*>(name, "CUDA_ERROR_LAUNCH_FAILED") : INVALID_VALUE;
}

API cuInit(unsigned) { return device_at(0) ? SUCCESS : NO_DEVICE; }
API cuDriverGetVersion(int* version) { return answer(version, 13000); }
API cuDeviceGet(int* device, int ordinal) { return device_at(ordinal) ? answer(device, ordinal) : INVALID_DEVICE; }
API cuDeviceTotalMem_v2(size_t* bytes, int) { return answer(bytes, MEMORY_BYTES); }

API cuDeviceGetCount(int* count) {
    for (*count = 0; device_at(*count);) ++*count;
    return SUCCESS;
}

API cuDeviceGetUuid_v2(char* uuid, int device) {
    memset(uuid, 1 + device, 16);
    return SUCCESS;
}

API cuDeviceGetName(char* name, int length, int device) {
    snprintf(name, length, "%s", device_at(device)->name);
    return SUCCESS;
}

API cuDeviceGetAttribute(int* value, int attribute, int ordinal) {
    enum { MULTIPROCESSOR_COUNT = 16, INTEGRATED = 18, L2_BYTES = 38, MAJOR = 75, MINOR = 76, SHARED_PER_CTA = 97 };
    const Device& device = *device_at(ordinal);
    switch (attribute) {
    case MULTIPROCESSOR_COUNT: return answer(value, MULTIPROCESSORS);
    case INTEGRATED: return answer(value, 0);
    case L2_BYTES: return answer(value, 64 << 10);
    case MAJOR: return answer(value, device.capability / 10);
    case MINOR: return answer(value, device.capability % 10);
    case SHARED_PER_CTA: return answer(value, device.shared_bytes);
    default: return report(INVALID_VALUE, format("a device's attribute %d is not emulated", attribute));
    }
}

API cuDevicePrimaryCtxRetain(const Device** context, int device) { return answer(context, device_at(device)); }
API cuDevicePrimaryCtxRelease_v2(int) { return wait_for_gpu(__func__); }
API cuCtxSetCurrent(const Device* context) { return answer(&current_device, context); }

// A module has one kernel, so both handles are the same.
API cuModuleLoadData(Function** module, const char* image) {
    if (int result = wait_for_gpu(__func__)) return result;
    if (!current_device) return report(INVALID_CONTEXT, "this thread has no context");
    int capability = 0;
    if (sscanf(image, "// sm_%d", &capability) != 1) return INVALID_IMAGE;
    if (capability / 10 != current_device->capability / 10 || capability > current_device->capability) {
        return report(NO_BINARY_FOR_GPU, format("code for sm_%d does not run on %s", capability, current_device->name));
    }
    const KernelDescription* kernel = load_image(image);
    if (!kernel) return INVALID_IMAGE;
    if (kernel->threads % 32 != 0 || kernel->threads > MAX_WARPS * 32) {
        return report(INVALID_VALUE, format("the kernel %s cannot have %d threads", kernel->name, kernel->threads));
    }
    return answer(module, new Function{kernel, current_device, 48 << 10});
}

API cuModuleGetFunction(Function** function, Function* module, const char* name) {
    return strcmp(name, module->kernel->name) == 0 ? answer(function, module) : NOT_FOUND;
}

API cuModuleUnload(Function* module) {
    if (int result = wait_for_gpu(__func__)) return result;
    delete module;
    return SUCCESS;
}

enum FunctionAttribute { MAX_DYNAMIC_SHARED_BYTES = 8, CARVEOUT = 9 };

API cuFuncSetAttribute(Function* function, int attribute, int value) {
    if (attribute == CARVEOUT) return SUCCESS;
    if (attribute != MAX_DYNAMIC_SHARED_BYTES) return report(INVALID_VALUE, "a kernel's attribute is not emulated");
    if (value <= function->device->shared_bytes) return answer(&function->allowed_shared_bytes, value);
    return report(INVALID_VALUE, format("the kernel %s asks for too much shared memory: %d bytes, of %d",
                                        function->kernel->name, value, function->device->shared_bytes));
}
