// What streams, events and graphs share.
#pragma once
#include <atomic>
#include <mutex>

#include "driver.h"

// Work returns the driver's result.
using Work = std::function<int(Timeline&)>;

// A graph has the work of all the streams that took part in its capture, in the order of the calls.
struct Graph {
    struct Node {
        u32 timeline;
        Work work;
    };
    std::vector<Node> nodes;
    // The capture began on the first of these. They are only valid until it ends.
    std::vector<Stream*> streams;
    u32 origin;
};

struct Stream : std::enable_shared_from_this<Stream> {
    // The first is held while work runs, and the second while the queue changes.
    std::mutex running;
    std::mutex queueing;
    std::deque<Work> queue;
    u64 sent = 0;
    std::atomic<u64> done{0};
    // A GPU's fault fails its whole context. Here it fails only its stream and those that wait for it, so that other
    // tests go on.
    std::atomic<int> result{SUCCESS};
    Timeline timeline;
    std::shared_ptr<Graph> capture;
    // During a capture, this has for each stream how many of the graph's nodes this one is sure to come after.
    StreamClock captured;
    // Whether it has waited for an event since its last launch.
    bool has_just_waited = false;

    // Queues work, and returns how much has to be done for it to have run.
    u64 send(Work work);
    // Adds work to the graph that is being captured, or else queues it.
    int add(Work work);
    int run_until(u64 count);
    int run_all();
};

// The default streams have small numbers for handles. Their work is done at once.
inline bool is_default(Stream* stream) { return (size_t)stream <= 2; }

// background.cpp
void start_background();
// Has the stream do so much of its work on another thread, if that has been started, and says whether it has.
bool run_in_background(std::shared_ptr<Stream> stream, u64 count);
