// The steps before and after the recurrence: the convolution, and the gated norm. A warp does them for one head.
#pragma once
#include "scan.cuh"

// This is `Scan::EPSILON`.
constexpr float LENGTH_EPSILON = 1e-6f;
// A history holds this many positions, oldest first.
constexpr int KEPT = TAPS - 1;
// A lane has so many *pieces* of four channels.
constexpr int PIECES = divide_up(greater(KEY_SIZE, VALUE_SIZE), 4 * 32);

DEVICE int channel_of(int piece) { return 4 * (32 * piece + lane_index()); }

// A lane's channels of a head, which is padded with zeros.
struct Head {
    Floats<4> pieces[PIECES];

    METHOD static Head load(const float* from, int size) {
        Head head;
        UNROLL for (int piece = 0; piece < PIECES; piece++) {
            head.pieces[piece] = load_within<4>(from, channel_of(piece), size);
        }
        return head;
    }
    METHOD void store(float* to, int size) const {
        UNROLL for (int piece = 0; piece < PIECES; piece++) store_within(to, channel_of(piece), size, pieces[piece]);
    }
    METHOD float& at(int index) { return pieces[index / 4].at[index % 4]; }

    METHOD float sum_of_squares() {
        float sum = 0.0f;
        UNROLL for (int index = 0; index < 4 * PIECES; index++) sum = fmaf(at(index), at(index), sum);
        return sum_lanes(sum);
    }
};

// The latest inputs of one head's filters, within a span.
struct History {
    const Arguments& arguments;
    const Task& task;
    int first;
    int size;
    Head kept[KEPT];

    METHOD History(const Arguments& arguments, const Task& task, int part, int head)
        : arguments(arguments), task(task), first(first_channel(arguments, part, head)),
          size(part == VALUES ? VALUE_SIZE : KEY_SIZE), kept{} {}

    METHOD float* place(u32 slot, int index) const {
        return arguments.histories + slot * arguments.slot_stride + index * arguments.channels + first;
    }

    // Goes to the start of the span.
    METHOD void load() {
        UNROLL for (int index = 0; index < KEPT; index++) {
            kept[index] = task.read_slot == NO_SLOT ? Head{} : Head::load(place(task.read_slot, index), size);
        }
    }

    METHOD Head input(int token) const {
        return Head::load(arguments.input + (u64)(task.first_row + token) * arguments.input_stride + first, size);
    }

    METHOD void push(const Head& newest) {
        UNROLL for (int index = 0; index < KEPT; index++) kept[index] = index + 1 < KEPT ? kept[index + 1] : newest;
    }

    // Goes from before one token to before a later one.
    METHOD void skip(int from, int to) {
        UNROLL for (int token = -KEPT; token < 0; token++) {
            if (to + token >= from) push(input(to + token));
        }
    }

    // Leaves all of the span's histories in their slots. No other warp may still have to read the span's first.
    METHOD void save_all() {
        load();
        int position = 0;
        for (Writes writes(task); writes.end() <= task.tokens; writes.advance()) {
            skip(position, writes.end());
            position = writes.end();
            UNROLL for (int index = 0; index < KEPT; index++) kept[index].store(place(writes.slot(), index), size);
        }
    }
};

// The convolution of one head, with the activation and the scaling that follow it.
struct Filters {
    float weights[4 * PIECES][TAPS];
    Head biases;

    METHOD void load(const History& history) {
        if constexpr (HAS_BIAS) biases = Head::load(history.arguments.biases + history.first, history.size);
        // The weights of a channel are one vector, if there are four.
        constexpr int COUNT = TAPS % 4 == 0 ? 4 : 1;
        UNROLL for (int index = 0; index < 4 * PIECES; index++) {
            const int channel = channel_of(index / 4) + index % 4;
            const float* own = history.arguments.filters + (history.first + channel) * TAPS;
            UNROLL for (int tap = 0; tap < TAPS; tap += COUNT) {
                const auto some = channel < history.size ? *(const Floats<COUNT>*)(own + tap) : Floats<COUNT>{};
                UNROLL for (int i = 0; i < COUNT; i++) weights[index][tap + i] = some.at[i];
            }
        }
    }

    // Calls `take` with each of some tokens and its filtered head. The history must be that before the first.
    template <typename Take> METHOD void apply(History& history, int part, int first, int end, Take take) const {
        Head next = history.input(first);
        NO_UNROLL for (int token = first; token < end; token++) {
            Head newest = next;
            if (token + 1 < end) next = history.input(token + 1);
            Head head;
            UNROLL for (int index = 0; index < 4 * PIECES; index++) {
                float sum = weights[index][KEPT] * newest.at(index);
                UNROLL for (int tap = 0; tap < KEPT; tap++) {
                    sum = fmaf(weights[index][tap], history.kept[tap].at(index), sum);
                }
                if constexpr (HAS_BIAS) sum += biases.pieces[index / 4].at[index % 4];
                head.at(index) = silu(sum);
            }
            if (!IS_MAMBA && part != VALUES) {
                const float squares = (head.sum_of_squares() + LENGTH_EPSILON) * (part == QUERIES ? KEY_SIZE : 1);
                const float factor = fast_reciprocal(sqrtf(squares));
                UNROLL for (int index = 0; index < 4 * PIECES; index++) head.at(index) *= factor;
            }
            take(token, head);
            history.push(newest);
        }
    }
};

// Returns the gains of a value head's norm. Mamba-2 has no such norm, and gets ones.
DEVICE Head load_gains(const Arguments& arguments) {
    Head ones;
    UNROLL for (int index = 0; index < 4 * PIECES; index++) ones.at(index) = 1.0f;
    return IS_MAMBA ? ones : Head::load(arguments.gains, VALUE_SIZE);
}

// Returns what a value head's normalised results are multiplied by in a row, given the norm's gains.
DEVICE Head gated_gains(const Arguments& arguments, int row, int head, Head gains) {
    Head gates = Head::load(gates_of(arguments, row, head), VALUE_SIZE);
    UNROLL for (int index = 0; index < 4 * PIECES; index++) gains.at(index) *= output_gate(gates.at(index));
    return gains;
}

// Writes the results for a value head of a row, times their gated gains. Those of the delta rule are normalised first.
DEVICE void write_gated(const Arguments& arguments, int row, int head, Head results, Head gains) {
    float factor = 1.0f;
    if constexpr (!IS_MAMBA) {
        factor = fast_reciprocal(sqrtf(results.sum_of_squares() * (1.0f / VALUE_SIZE) + arguments.epsilon));
    }
    UNROLL for (int index = 0; index < 4 * PIECES; index++) {
        results.at(index) = results.at(index) * factor * gains.at(index);
    }
    if (!arguments.operand.bytes) return results.store(output_of(arguments, row, head), VALUE_SIZE);
    // The host passes an operand only if four divides a head's size.
    UNROLL for (int piece = 0; piece < PIECES; piece++) {
        if (channel_of(piece) >= VALUE_SIZE) continue;
        arguments.operand.write_bf16(row, head * VALUE_SIZE + channel_of(piece), results.pieces[piece]);
    }
}
