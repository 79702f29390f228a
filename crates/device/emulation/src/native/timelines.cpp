// Finds a missing dependency between streams. Launches and copies are numbered in the order in which they run here, and
// each piece of global memory remembers those that touched it last. A vector clock says which of them are sure to have
// ended on a GPU too.
#include <algorithm>
#include <atomic>

#include "driver.h"

static std::atomic<u32> last_number{0};
// This has the timeline of each recent number.
constexpr u32 REMEMBERED_NUMBERS = 1 << 24;
static u32 timeline_ids[REMEMBERED_NUMBERS];

u32 last_run_number() { return last_number; }

u32 Timeline::begin_next() {
    u32 number = ++last_number;
    timeline_ids[number % REMEMBERED_NUMBERS] = id;
    return seen[id] = number;
}

void merge(StreamClock& clock, const StreamClock& other) {
    for (auto [id, number] : other) clock[id] = std::max(clock[id], number);
}

static u32 timeline_of(u32 number) { return timeline_ids[number % REMEMBERED_NUMBERS]; }

static bool may_still_run(const Timeline& timeline, u32 number) {
    if (number <= timeline.settled || timeline_of(number) == timeline.id) return false;
    auto seen = timeline.seen.find(timeline_of(number));
    return seen == timeline.seen.end() || seen->second < number;
}

// Atomics of two streams may meet, so they count as reads.
const char* touch_beside_streams(const Timeline& timeline, u32 number, Allocation& allocation, Touch touch) {
    size_t offset = (const u8*)touch.pointer - allocation.start;
    for (size_t piece = offset / 16; piece < (offset + touch.bytes + 15) / 16; piece++) {
        Touches& last = allocation.touches[piece];
        if (may_still_run(timeline, last.store)) return "store";
        if (touch.use == Use::STORE) {
            if (may_still_run(timeline, last.reads[0]) || may_still_run(timeline, last.reads[1])) return "read";
            last.store = number;
        } else if (last.reads[0] != number) {
            if (timeline_of(last.reads[0]) != timeline.id) last.reads[1] = last.reads[0];
            last.reads[0] = number;
        }
    }
    return nullptr;
}
