// Streams, with their copies and launches. A stream's work runs as late as it may, when the host or another stream
// waits for it, so a host that reads a result or reuses page-locked memory too early gets wrong values.
#include <set>

#include "streams.h"

// Whatever has run by the time that work is sent, the host has waited for.
u64 Stream::send(Work work) {
    std::lock_guard lock(queueing);
    queue.push_back([work = std::move(work), settled = last_run_number()](Timeline& timeline) {
        timeline.settled = settled;
        return work(timeline);
    });
    return ++sent;
}

int Stream::add(Work work) {
    if (capture) {
        capture->nodes.push_back({timeline.id, std::move(work)});
        captured[timeline.id] = capture->nodes.size();
    } else {
        send(std::move(work));
    }
    return result;
}

int Stream::run_until(u64 count) {
    if (done >= count) return result;
    std::lock_guard lock(running);
    for (; done < count; done++) {
        std::unique_lock taking(queueing);
        Work work = std::move(queue.front());
        queue.pop_front();
        taking.unlock();
        if (result == SUCCESS) result = work(timeline);
    }
    return result;
}

int Stream::run_all() {
    return run_until(send([](Timeline& timeline) {
        timeline.first_overlapping = 0;
        return SUCCESS;
    }));
}

static std::mutex streams_mutex;
static auto& streams = *new std::set<std::shared_ptr<Stream>>;

void keep_for_pending_work(std::shared_ptr<void> resource) {
    std::lock_guard lock(streams_mutex);
    for (auto& stream : streams) {
        std::lock_guard queueing(stream->queueing);
        if (stream->done == stream->sent) continue;
        stream->queue.push_back([resource](Timeline&) { return SUCCESS; });
        stream->sent++;
    }
}

API cuStreamCreate(Stream** stream, unsigned) {
    if (!current_device) return report(INVALID_CONTEXT, "this thread has no context");
    std::lock_guard lock(streams_mutex);
    static u32 last_id = 0;
    *stream = streams.insert(std::make_shared<Stream>()).first->get();
    (*stream)->timeline.id = ++last_id;
    return SUCCESS;
}

API cuStreamSynchronize(Stream* stream) {
    if (int result = wait_for_gpu(__func__)) return result;
    if (is_default(stream)) return SUCCESS;
    return stream->capture ? report(CAPTURE_UNSUPPORTED, "a stream is waited for during a capture") : stream->run_all();
}

API cuStreamQuery(Stream* stream) { return has_hung() ? NOT_READY : cuStreamSynchronize(stream); }

API cuStreamDestroy_v2(Stream* stream) {
    stream->run_all();
    std::shared_ptr<Stream> last = stream->shared_from_this();
    std::lock_guard lock(streams_mutex);
    streams.erase(last);
    return SUCCESS;
}

// ---- Copies.

int send_transfer(Stream* stream, std::vector<Touch> touches, std::function<int()> work) {
    for (auto [pointer, bytes, use] : touches) {
        if (bytes == 0 || find_allocation(pointer, bytes)) continue;
        return report(INVALID_VALUE, format("a copy of %zu bytes overruns: ", bytes) + describe_address(pointer));
    }
    if (is_default(stream)) return work();
    return stream->add([=](Timeline& timeline) {
        timeline.first_overlapping = 0;
        u32 number = timeline.begin_next();
        for (Touch touch : touches) {
            Allocation* allocation = timeline.has_rivals ? find_allocation(touch.pointer, touch.bytes) : nullptr;
            const char* rival = allocation ? touch_beside_streams(timeline, number, *allocation, touch) : nullptr;
            if (!rival) continue;
            const char* pattern = "race between streams: no event lies between a copy and another stream's %s: ";
            return report(LAUNCH_FAILED, format(pattern, rival) + describe_address(touch.pointer));
        }
        return work();
    });
}

static int send_copy(Stream* stream, std::vector<Touch> touches, bool may_wait, std::function<void()> copy) {
    int result = send_transfer(stream, touches, [copy] { return copy(), SUCCESS; });
    return result != SUCCESS || may_wait || is_default(stream) || stream->capture ? result : stream->run_all();
}

API cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    return send_copy(stream, {{to, bytes, Use::STORE}}, is_pinned(from), [=] { memcpy(to, from, bytes); });
}

API cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    return send_copy(stream, {{from, bytes, Use::READ}}, is_pinned(to), [=] { memcpy(to, from, bytes); });
}

API cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    std::vector<Touch> touches = {{from, bytes, Use::READ}, {to, bytes, Use::STORE}};
    return send_copy(stream, touches, true, [=] { memcpy(to, from, bytes); });
}

API cuMemsetD8Async(u8* to, u8 value, size_t bytes, Stream* stream) {
    if (value == 0 && is_default(stream) && claim_as_zeros(to, bytes)) return SUCCESS;
    return send_copy(stream, {{to, bytes, Use::STORE}}, true, [=] { memset(to, value, bytes); });
}

// ---- Kernels.

struct LaunchAttribute {
    int id;
    alignas(8) int value[16];
};

struct LaunchConfig {
    unsigned grid[3];
    unsigned block[3];
    unsigned shared_bytes;
    Stream* stream;
    LaunchAttribute* attributes;
    unsigned attribute_count;
};

// Each launch has another order, but a stream's orders are the same in every run. FLOWRIG_EMULATION_SEED changes them.
static int run_launch(Timeline& timeline, const KernelDescription* kernel, int ctas, const void* arguments) {
    static const char* const seed = getenv("FLOWRIG_EMULATION_SEED");
    Launch launch = {kernel, arguments, ctas};
    launch.seed = (++timeline.launches + (seed ? atoll(seed) << 32 : 0)) * 0x9E3779B97F4A7C15;
    launch.seed ^= launch.seed >> 29;
    launch.order = (Order)(launch.random() % 3);
    launch.number = timeline.begin_next();
    if (timeline.first_overlapping == 0) timeline.first_overlapping = launch.number;
    launch.first_overlapping = timeline.first_overlapping;
    launch.beside_streams = timeline.has_rivals ? &timeline : nullptr;
    run(launch);
    if (launch.fault.empty()) return SUCCESS;
    return report(LAUNCH_FAILED, format("the kernel %s of %d CTAs: ", kernel->name, ctas) + launch.fault);
}

API cuLaunchKernelEx(const LaunchConfig* config, const Function* function, void** parameters, void**) {
    constexpr int OVERLAP_ATTRIBUTE = 6;
    const KernelDescription* kernel = function->kernel;
    auto refuse = [&](const char* why) { return report(INVALID_VALUE, format("the kernel %s %s", kernel->name, why)); };
    if (function->device != current_device) return refuse("belongs to another context");
    if (is_default(config->stream)) return refuse("is launched in a default stream, which is not emulated");
    if (config->grid[1] * config->grid[2] * config->block[1] * config->block[2] != 1) return refuse("has dimensions");
    int ctas = config->grid[0];
    if (ctas < 1) return refuse("has no CTAs, or too many");
    if ((int)config->block[0] != kernel->threads || (int)config->shared_bytes != kernel->shared_bytes) {
        return refuse("is launched with other CTAs than it was compiled for");
    }
    if (kernel->shared_bytes > function->allowed_shared_bytes) return refuse("has too much shared memory");
    for (unsigned index = 0; index < config->attribute_count; index++) {
        bool is_known = config->attributes[index].id == OVERLAP_ATTRIBUTE && function->device->capability >= 90;
        if (!is_known) return refuse("has an attribute that this GPU lacks");
        if (config->stream->has_just_waited) return refuse("may start early, although it follows a wait for an event");
    }
    config->stream->has_just_waited = false;
    std::vector<Words4> arguments(kernel->argument_bytes / sizeof(Words4) + 1);
    memcpy(arguments.data(), parameters[0], kernel->argument_bytes);
    counts.kernel_launches++;
    note_launch();
    return config->stream->add([=](Timeline& own) { return run_launch(own, kernel, ctas, arguments.data()); });
}
