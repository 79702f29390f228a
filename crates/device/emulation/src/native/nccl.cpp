// A stand-in for NCCL's sends and receives, between processes of one host. It is as strict as NCCL may be: a send waits
// for its receive, and both must have the same size and come from the same capture, or from none.
//
// FLOWRIG_EMULATION_NCCL=old reports a version that is too old, and =wrong changes a bit of all that is received.
// FLOWRIG_EMULATION_NCCL_LOG names a file that gets a line for each send.
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <fstream>
#include <future>
#include <random>
#include <utility>

#include "streams.h"

// These are NCCL's own numbers.
enum NcclResult { NCCL_SUCCESS = 0, NCCL_SYSTEM_ERROR = 2, NCCL_INVALID_ARGUMENT = 4, NCCL_INVALID_USAGE = 5 };
constexpr int NCCL_UINT8 = 1;

struct UniqueId {
    char name[128];
};

// The transfers in one direction between two ranks have a socket of their own.
struct Channel {
    int socket = -1;
    u64 captures = 0;
};

struct Communicator {
    int rank;
    const Device* device;
    std::vector<Channel> outgoing;
    std::vector<Channel> incoming;
};

// Both sides of a transfer tell each other this. Those that are captured have a number, counted in their channel.
struct Envelope {
    u64 bytes;
    u64 capture;
};

struct Message {
    Communicator* communicator;
    Stream* stream;
    int peer;
    bool is_receive;
    u8* address;
    Envelope envelope;

    Channel& channel() const { return (is_receive ? communicator->incoming : communicator->outgoing)[peer]; }
};

static thread_local std::unique_ptr<std::vector<Message>> open_group;
static std::atomic<bool> is_aborted{false};

static bool is_planted(const char* fault) {
    const char* planted = getenv("FLOWRIG_EMULATION_NCCL");
    return planted && strcmp(planted, fault) == 0;
}

static int refuse_call(NcclResult result, const std::string& why) {
    report(INVALID_VALUE, "NCCL: " + why);
    return result;
}

// Sends or receives all of these bytes. Like a GPU, it waits for a rank that is gone until it is aborted, and then
// returns false.
static bool move_bytes(int socket, bool is_receive, void* start, size_t bytes) {
    const timeval patience = {0, 100000};
    setsockopt(socket, SOL_SOCKET, is_receive ? SO_RCVTIMEO : SO_SNDTIMEO, &patience, sizeof patience);
    for (u8* next = (u8*)start; bytes > 0;) {
        ssize_t moved = is_receive ? recv(socket, next, bytes, 0) : send(socket, next, bytes, MSG_NOSIGNAL);
        if (is_aborted) return false;
        if (moved <= 0) {
            usleep(1000);
            continue;
        }
        next += moved;
        bytes -= moved;
    }
    return true;
}

static int deliver(const Message& message) {
    const int socket = message.channel().socket;
    Envelope own = message.envelope;
    Envelope other;
    if (!move_bytes(socket, false, &own, sizeof own)) return LAUNCH_FAILED;
    if (!move_bytes(socket, true, &other, sizeof other)) return LAUNCH_FAILED;
    if (own.bytes != other.bytes || own.capture != other.capture) {
        const char* pattern = "NCCL: rank %d has %llu bytes in capture %llu, but rank %d has %llu in capture %llu";
        return report(LAUNCH_FAILED, format(pattern, message.communicator->rank, own.bytes, own.capture, message.peer,
                                            other.bytes, other.capture));
    }
    if (!move_bytes(socket, message.is_receive, message.address, own.bytes)) return LAUNCH_FAILED;
    if (message.is_receive && is_planted("wrong")) message.address[own.bytes / 2] ^= 1;
    return SUCCESS;
}

static int deliver_all(const std::vector<Message>& messages, u32 stream) {
    static const char* const log = getenv("FLOWRIG_EMULATION_NCCL_LOG");
    std::vector<std::future<int>> deliveries;
    for (const Message& message : messages) {
        deliveries.push_back(std::async(std::launch::async, deliver, message));
        if (!log || message.is_receive) continue;
        const char* how = message.envelope.capture ? "graph" : "call";
        std::ofstream(log, std::ios::app) << format("rank %d stream %u %s\n", message.communicator->rank, stream, how);
    }
    int result = SUCCESS;
    for (auto& delivery : deliveries) result = std::max(result, delivery.get());
    return result;
}

API ncclGetVersion(int* version) { return *version = is_planted("old") ? 21003 : 22705, NCCL_SUCCESS; }
extern "C" const char* ncclGetErrorString(int) { return "the emulation has refused a call"; }
API ncclCommGetAsyncError(Communicator*, int* result) { return *result = NCCL_SUCCESS; }
API ncclCommAbort(Communicator*) { return is_aborted = true, NCCL_SUCCESS; }

API ncclGetUniqueId(UniqueId* id) {
    *id = {};
    snprintf(id->name, sizeof id->name, "flowrig-emulation-%d-%x", getpid(), std::random_device()());
    return NCCL_SUCCESS;
}

API ncclCommInitRank(Communicator** output, int ranks, UniqueId id, int rank) {
    if (!current_device) return refuse_call(NCCL_INVALID_USAGE, "this thread has no context");
    if (rank < 0 || rank >= ranks || !id.name[0]) return refuse_call(NCCL_INVALID_ARGUMENT, "the rank or id is wrong");
    // A name that starts with a zero leaves no file behind.
    auto call = [&](auto function, int socket, int of_rank) {
        sockaddr_un address = {AF_UNIX};
        snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.64s-%d", id.name, of_rank);
        return function(socket, (sockaddr*)&address, sizeof address) == 0;
    };
    auto new_socket = [] { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); };
    const int listener = new_socket();
    if (!call(bind, listener, rank) || listen(listener, ranks) != 0) {
        return refuse_call(NCCL_SYSTEM_ERROR, format("rank %d cannot listen, or is there twice", rank));
    }
    Communicator own = {rank, current_device, std::vector<Channel>(ranks), std::vector<Channel>(ranks)};
    for (int peer = 0; peer < ranks; peer++) {
        if (peer == rank) continue;
        own.outgoing[peer].socket = new_socket();
        while (!call(connect, own.outgoing[peer].socket, peer)) usleep(1000);
        move_bytes(own.outgoing[peer].socket, false, &rank, sizeof rank);
    }
    for (int count = 1, peer; count < ranks; count++) {
        const int accepted = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
        if (!move_bytes(accepted, true, &peer, sizeof peer) || peer >= ranks) return NCCL_SYSTEM_ERROR;
        own.incoming[peer].socket = accepted;
    }
    close(listener);
    start_background();
    *output = new Communicator(own);
    return NCCL_SUCCESS;
}

API ncclGroupStart() {
    if (open_group) return refuse_call(NCCL_INVALID_USAGE, "nested groups are not emulated");
    open_group = std::make_unique<std::vector<Message>>();
    return NCCL_SUCCESS;
}

static int add_message(Message message, int type) {
    const Communicator& own = *message.communicator;
    if (!open_group || type != NCCL_UINT8) return refuse_call(NCCL_INVALID_USAGE, "only groups of bytes are emulated");
    if (own.device != current_device) return refuse_call(NCCL_INVALID_USAGE, "this thread has another context");
    if (message.peer == own.rank || (size_t)message.peer >= own.outgoing.size()) {
        return refuse_call(NCCL_INVALID_ARGUMENT, format("rank %d has no peer %d", own.rank, message.peer));
    }
    for (const Message& other : *open_group) {
        bool is_written = message.is_receive || other.is_receive;
        bool overlaps = message.address < other.address + other.envelope.bytes &&
                        other.address < message.address + message.envelope.bytes;
        if (is_written && overlaps) return refuse_call(NCCL_INVALID_ARGUMENT, "a group receives into what it uses");
        if (other.stream != message.stream || &other.channel() == &message.channel()) {
            return refuse_call(NCCL_INVALID_USAGE, "a group with two streams, or a peer twice, is not emulated");
        }
    }
    if (message.stream->capture) message.envelope.capture = ++message.channel().captures;
    open_group->push_back(message);
    return NCCL_SUCCESS;
}

API ncclSend(u8* address, size_t count, int type, int peer, Communicator* communicator, Stream* stream) {
    return add_message({communicator, stream, peer, false, address, {count}}, type);
}

API ncclRecv(u8* address, size_t count, int type, int peer, Communicator* communicator, Stream* stream) {
    return add_message({communicator, stream, peer, true, address, {count}}, type);
}

API ncclGroupEnd() {
    if (!open_group) return refuse_call(NCCL_INVALID_USAGE, "no group is open");
    const std::vector<Message> messages = *std::exchange(open_group, nullptr);
    if (messages.empty()) return NCCL_SUCCESS;
    std::vector<Touch> touches;
    for (const Message& message : messages) {
        touches.push_back({message.address, message.envelope.bytes, message.is_receive ? Use::STORE : Use::READ});
    }
    Stream* stream = messages[0].stream;
    auto work = [messages, id = stream->timeline.id] { return deliver_all(messages, id); };
    return send_transfer(stream, touches, work) == INVALID_VALUE ? NCCL_INVALID_ARGUMENT : NCCL_SUCCESS;
}
