// Graphs, and the events that order streams, in a graph or outside.
#include <chrono>

#include "streams.h"

API cuStreamBeginCapture_v2(Stream* stream, int) {
    if (is_default(stream) || stream->capture) return report(CAPTURE_UNSUPPORTED, "this stream cannot be captured");
    stream->capture = std::make_shared<Graph>(Graph{{}, {stream}, stream->timeline.id});
    return SUCCESS;
}

API cuStreamEndCapture(Stream* stream, Graph** graph) {
    std::shared_ptr<Graph> capture = stream->capture;
    if (!capture || capture->streams[0] != stream) return report(INVALID_VALUE, "no capture has begun on this stream");
    StreamClock joined = stream->captured;
    bool are_joined = true;
    for (Stream* member : capture->streams) {
        are_joined &= joined[member->timeline.id] == member->captured[member->timeline.id];
        member->capture.reset();
        member->captured.clear();
    }
    if (!are_joined) return report(CAPTURE_UNJOINED, "a capture ends before it has waited for all of its streams");
    *graph = new Graph(*capture);
    return SUCCESS;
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

static int run_graph(const Graph& graph, Timeline& own) {
    own.first_overlapping = 0;
    std::map<u32, Timeline> branches;
    for (const auto& [id, work] : graph.nodes) {
        bool is_own = id == graph.origin;
        Timeline& timeline = is_own ? own : branches.try_emplace(id, id, own.settled, own.launches).first->second;
        if (int result = work(timeline)) return result;
    }
    return SUCCESS;
}

API cuGraphLaunch(std::shared_ptr<Graph>* executable, Stream* stream) {
    counts.graph_launches++;
    if ((*executable)->streams.size() > 1) stream->timeline.has_rivals = true;
    stream->send([graph = *executable](Timeline& own) { return run_graph(*graph, own); });
    return stream->result;
}

// ---- Events.

// What was so when a stream came to an event.
struct Moment {
    std::chrono::steady_clock::time_point time;
    StreamClock seen;
};

struct Event {
    std::shared_ptr<Moment> moment;
    // These two are set if it was recorded outside a capture, and the next two if within one.
    std::shared_ptr<Stream> stream;
    u64 count = 0;
    std::shared_ptr<Graph> capture;
    StreamClock captured;
    std::atomic<bool> was_queried{false};
    // The host waits only for events with a time. The others order streams.
    bool has_time;
    bool is_in_background = false;
};

API cuEventCreate(Event** event, unsigned flags) {
    constexpr unsigned DISABLE_TIMING = 2;
    *event = new Event;
    (*event)->has_time = !(flags & DISABLE_TIMING);
    return SUCCESS;
}

API cuEventDestroy_v2(Event* event) {
    delete event;
    return SUCCESS;
}

API cuEventRecord(Event* event, Stream* stream) {
    if (is_default(stream)) return report(CAPTURE_UNSUPPORTED, "an event here is not emulated");
    event->moment = std::make_shared<Moment>();
    event->capture = stream->capture;
    event->captured = stream->captured;
    event->stream = stream->capture ? nullptr : stream->shared_from_this();
    // In a graph, an event is only an edge, so the kernels on its two sides may still overlap.
    Work work = [moment = event->moment, is_edge = bool(stream->capture)](Timeline& timeline) {
        if (!is_edge) timeline.first_overlapping = 0;
        *moment = {std::chrono::steady_clock::now(), timeline.seen};
        return SUCCESS;
    };
    if (stream->capture) stream->capture->nodes.push_back({stream->timeline.id, work});
    else event->count = stream->send(work);
    event->is_in_background = event->stream && event->has_time && run_in_background(event->stream, event->count);
    return stream->result;
}

static thread_local int waits_until_loss = 0;

extern "C" void emulation_lose_wait(int number) { waits_until_loss = number; }

API cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
    if (waits_until_loss > 0 && --waits_until_loss == 0) return SUCCESS;
    if (is_default(stream) || !event->moment) return report(INVALID_VALUE, "this wait for an event is not emulated");
    bool is_open = event->capture && event->capture->streams[0]->capture == event->capture;
    if (is_open && !stream->capture) {
        stream->capture = event->capture;
        stream->capture->streams.push_back(stream);
    }
    if (stream->capture != event->capture) return report(CAPTURE_ISOLATION, "a wait crosses the border of a capture");
    stream->has_just_waited = true;
    Work work = [other = event->stream, count = event->count, moment = event->moment](Timeline& timeline) {
        int result = other ? other->run_until(count) : SUCCESS;
        merge(timeline.seen, moment->seen);
        timeline.first_overlapping = 0;
        return result;
    };
    if (stream->capture) {
        merge(stream->captured, event->captured);
        stream->capture->nodes.push_back({stream->timeline.id, work});
    } else {
        stream->timeline.has_rivals = event->stream->timeline.has_rivals = true;
        stream->send(work);
    }
    return stream->result;
}

API cuEventSynchronize(Event* event) {
    if (int result = wait_for_gpu(__func__)) return result;
    if (event->capture) return report(CAPTURE_UNSUPPORTED, "the host waits for an event of a capture");
    return event->stream ? event->stream->run_until(event->count) : SUCCESS;
}

// The first query finds the GPU still at work, and the second finds it done.
API cuEventQuery(Event* event) {
    if (has_hung()) return NOT_READY;
    bool is_pending = event->stream && event->stream->done < event->count;
    if (is_pending && (event->is_in_background || !event->was_queried.exchange(true))) return NOT_READY;
    return cuEventSynchronize(event);
}

API cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
    if (!start->stream || !end->stream) return report(INVALID_VALUE, "an event has not been recorded");
    if (start->stream->done < start->count || end->stream->done < end->count) return NOT_READY;
    *milliseconds = std::chrono::duration<float, std::milli>(end->moment->time - start->moment->time).count();
    return SUCCESS;
}
