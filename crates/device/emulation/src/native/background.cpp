// Lets streams run without their host. Ranks need that: the GPU of one waits for that of another, whose host may in
// turn be waiting for the first host.
#include <condition_variable>
#include <thread>

#include "streams.h"

struct Background {
    std::mutex mutex;
    std::condition_variable has_work;
    // Each stream has to run until it has done so much.
    std::deque<std::pair<std::shared_ptr<Stream>, u64>> goals;

    void work() {
        for (;;) {
            std::unique_lock lock(mutex);
            has_work.wait(lock, [&] { return !goals.empty(); });
            auto [stream, count] = goals.front();
            goals.pop_front();
            lock.unlock();
            stream->run_until(count);
        }
    }
};

static std::atomic<Background*> background;

void start_background() {
    if (background) return;
    background = new Background;
    std::thread(&Background::work, background.load()).detach();
}

bool run_in_background(std::shared_ptr<Stream> stream, u64 count) {
    Background* own = background;
    if (!own) return false;
    std::lock_guard lock(own->mutex);
    own->goals.emplace_back(std::move(stream), count);
    own->has_work.notify_one();
    return true;
}
