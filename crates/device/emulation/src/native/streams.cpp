// Streams, events and graphs. A stream's work runs as late as it may, when the host waits for it, so a host that reads
// a result or reuses page-locked memory too early gets wrong values.
#include <atomic>
#include <chrono>
#include <functional>
#include <mutex>
#include <set>

#include "driver.h"

struct Stream;
using Work = std::function<void(Stream&)>;
using Graph = std::vector<Work>;

struct Stream : std::enable_shared_from_this<Stream> {
    // The first is held while work runs, and the second while the queue changes.
    std::mutex running;
    std::mutex queueing;
    std::deque<Work> queue;
    u64 sent = 0;
    std::atomic<u64> done{0};
    // A GPU's fault fails its whole context. Here it fails only its stream, so that other tests go on.
    std::atomic<int> result{SUCCESS};
    std::unique_ptr<Graph> capture;
    u64 launches = 0;
    // The kernels from this number on have had nothing but kernels after them. It is zero if there are none.
    u32 first_overlapping = 0;

    u64 send(Work work) {
        std::lock_guard lock(queueing);
        queue.push_back(std::move(work));
        return ++sent;
    }

    int run_until(u64 count) {
        if (done >= count) return result;
        std::lock_guard lock(running);
        for (; done < count; done++) {
            std::unique_lock taking(queueing);
            Work work = std::move(queue.front());
            queue.pop_front();
            taking.unlock();
            if (result == SUCCESS) work(*this);
        }
        return result;
    }

    int run_all() { return run_until(send([](Stream& stream) { stream.first_overlapping = 0; })); }
};

static std::mutex streams_mutex;
static auto& streams = *new std::set<std::shared_ptr<Stream>>;

// The default streams have small numbers for handles. Their work is done at once.
static bool is_default(Stream* stream) { return (size_t)stream <= 2; }

void keep_for_pending_work(std::shared_ptr<void> resource) {
    std::lock_guard lock(streams_mutex);
    for (auto& stream : streams) {
        std::lock_guard queueing(stream->queueing);
        if (stream->done == stream->sent) continue;
        stream->queue.push_back([resource](Stream&) {});
        stream->sent++;
    }
}

API cuStreamCreate(Stream** stream, unsigned) {
    if (!current_device) return report(INVALID_CONTEXT, "this thread has no context");
    std::lock_guard lock(streams_mutex);
    *stream = streams.insert(std::make_shared<Stream>()).first->get();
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

static int send_copy(Stream* stream, const void* on_gpu, size_t bytes, bool may_wait, std::function<void()> copy) {
    if (bytes > 0 && !find_allocation(on_gpu, bytes)) {
        return report(INVALID_VALUE, format("a copy of %zu bytes overruns: ", bytes) + describe_address(on_gpu));
    }
    if (is_default(stream)) {
        copy();
        return SUCCESS;
    }
    Work work = [copy](Stream& stream) {
        stream.first_overlapping = 0;
        copy();
    };
    if (stream->capture) {
        stream->capture->push_back(work);
        return SUCCESS;
    }
    u64 count = stream->send(work);
    return may_wait ? stream->result.load() : stream->run_until(count);
}

API cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    return send_copy(stream, to, bytes, is_pinned(from), [=] { memcpy(to, from, bytes); });
}

API cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    return send_copy(stream, from, bytes, is_pinned(to), [=] { memcpy(to, from, bytes); });
}

API cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    if (bytes > 0 && !find_allocation(from, bytes)) return report(INVALID_VALUE, "a copy's source is out of bounds");
    return send_copy(stream, to, bytes, true, [=] { memcpy(to, from, bytes); });
}

API cuMemsetD8Async(u8* to, u8 value, size_t bytes, Stream* stream) {
    if (value == 0 && is_default(stream) && claim_as_zeros(to, bytes)) return SUCCESS;
    return send_copy(stream, to, bytes, true, [=] { memset(to, value, bytes); });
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
static void run_launch(Stream& stream, const KernelDescription* kernel, int ctas, const void* arguments) {
    static const char* const seed = getenv("FLOWRIG_EMULATION_SEED");
    static std::atomic<u32> last_number{0};
    Launch launch = {kernel, arguments, ctas};
    launch.seed = (++stream.launches + (seed ? atoll(seed) << 32 : 0)) * 0x9E3779B97F4A7C15;
    launch.seed ^= launch.seed >> 29;
    launch.order = (Order)(launch.random() % 3);
    launch.number = ++last_number;
    if (stream.first_overlapping == 0) stream.first_overlapping = launch.number;
    launch.first_overlapping = stream.first_overlapping;
    run(launch);
    if (launch.fault.empty()) return;
    stream.result = report(LAUNCH_FAILED, format("the kernel %s of %d CTAs: ", kernel->name, ctas) + launch.fault);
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
    }
    std::vector<Words4> arguments(kernel->argument_bytes / sizeof(Words4) + 1);
    memcpy(arguments.data(), parameters[0], kernel->argument_bytes);
    Work work = [=](Stream& stream) { run_launch(stream, kernel, ctas, arguments.data()); };
    counts.kernel_launches++;
    note_launch();
    if (config->stream->capture) config->stream->capture->push_back(work);
    else config->stream->send(work);
    return config->stream->result;
}

// ---- Graphs.

API cuStreamBeginCapture_v2(Stream* stream, int) {
    if (is_default(stream) || stream->capture) return report(CAPTURE_UNSUPPORTED, "this stream cannot be captured");
    stream->capture = std::make_unique<Graph>();
    return SUCCESS;
}

API cuStreamEndCapture(Stream* stream, Graph** graph) {
    return (*graph = stream->capture.release()) ? SUCCESS : report(INVALID_VALUE, "no capture has begun");
}

API cuGraphInstantiateWithFlags(std::shared_ptr<Graph>** executable, const Graph* graph, u64) {
    *executable = new std::shared_ptr<Graph>(new Graph(*graph));
    return SUCCESS;
}

API cuGraphDestroy(Graph* graph) {
    delete graph;
    return SUCCESS;
}

API cuGraphExecDestroy(std::shared_ptr<Graph>* executable) {
    delete executable;
    return SUCCESS;
}

API cuGraphLaunch(std::shared_ptr<Graph>* executable, Stream* stream) {
    counts.graph_launches++;
    stream->send([graph = *executable](Stream& stream) {
        stream.first_overlapping = 0;
        for (const Work& work : *graph) {
            if (stream.result == SUCCESS) work(stream);
        }
    });
    return stream->result;
}

// ---- Events.

using Time = std::chrono::steady_clock::time_point;

struct Event {
    std::shared_ptr<Stream> stream;
    u64 count = 0;
    std::shared_ptr<Time> time;
    std::atomic<bool> was_queried{false};
};

API cuEventCreate(Event** event, unsigned) {
    *event = new Event;
    return SUCCESS;
}

API cuEventDestroy_v2(Event* event) {
    delete event;
    return SUCCESS;
}

API cuEventRecord(Event* event, Stream* stream) {
    if (is_default(stream) || stream->capture) return report(CAPTURE_UNSUPPORTED, "an event here is not emulated");
    event->stream = stream->shared_from_this();
    event->time = std::make_shared<Time>();
    event->count = stream->send([time = event->time](Stream& stream) {
        stream.first_overlapping = 0;
        *time = std::chrono::steady_clock::now();
    });
    return stream->result;
}

API cuEventSynchronize(Event* event) {
    if (int result = wait_for_gpu(__func__)) return result;
    return event->stream ? event->stream->run_until(event->count) : SUCCESS;
}

// The first query finds the GPU still at work, and the second finds it done.
API cuEventQuery(Event* event) {
    if (has_hung()) return NOT_READY;
    bool is_pending = event->stream && event->stream->done < event->count;
    return is_pending && !event->was_queried.exchange(true) ? NOT_READY : cuEventSynchronize(event);
}

API cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
    if (!start->stream || !end->stream) return report(INVALID_VALUE, "an event has not been recorded");
    if (start->stream->done < start->count || end->stream->done < end->count) return NOT_READY;
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
    return SUCCESS;
}
