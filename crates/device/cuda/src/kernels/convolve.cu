// Computes a short convolution of `WIDTH` taps that lie `DILATION` positions apart, with a thread for each channel of
// each row. It is either `GATED` on both sides, or SiLU follows it. The threads of a span's first row also do the other
// rows that reach back into the state, and then write the new states, so a slot can be overwritten in place.
#include "sigmoid.cuh"

// convolution.rs describes this.
struct SpanOfRow {
    const Words2* writes;
    int write_count;
    int tokens;
    int token;
    u32 read_slot;
};

struct Arguments {
    const SpanOfRow* spans;
    const float* input;
    const float* filters;
    const float* biases;
    float* states;
    float* output;
    u64 slot_stride;
    int channels;
    int input_stride;
    int output_stride;
    u32 unused;
};

constexpr u32 NO_SLOT = 0xFFFFFFFFu;
// A state holds this many positions, oldest first.
constexpr int KEPT = (WIDTH - 1) * DILATION;

KERNEL(convolve, 1) {
    release_next_kernel();
    const int channels = arguments.channels;
    const int ctas_per_row = divide_up(channels, THREADS);
    const int row = cta_index() / ctas_per_row;
    const int channel = cta_index() % ctas_per_row * THREADS + thread_index();
    const SpanOfRow span = arguments.spans[row];
    const bool has_work = channel < channels && (span.token == 0 || span.token >= KEPT);
    float filter[WIDTH];
    UNROLL for (int tap = 0; tap < WIDTH; tap++) {
        filter[tap] = has_work ? arguments.filters[channel * WIDTH + tap] : 0.0f;
    }
    const float bias = has_work && arguments.biases ? arguments.biases[channel] : 0.0f;
    await_earlier_kernels();
    if (!has_work) return;

    const auto input_of = [&](int token) {
        return arguments.input + (u64)(row - span.token + token) * arguments.input_stride + channel;
    };
    const auto state_of = [&](u32 slot) { return arguments.states + slot * arguments.slot_stride + channel; };
    // Returns the filter's input at a token of the span, or in the state if that is negative.
    const auto filter_input = [&](int token) {
        if (token >= 0) return GATED ? input_of(token)[0] * input_of(token)[2 * channels] : input_of(token)[0];
        return span.read_slot == NO_SLOT ? 0.0f : state_of(span.read_slot)[(token + KEPT) * channels];
    };

    for (int token = span.token; token < lesser(greater(span.token + 1, KEPT), span.tokens); token++) {
        float window[WIDTH];
        UNROLL for (int tap = 0; tap < WIDTH; tap++) window[tap] = filter_input(token - KEPT + tap * DILATION);
        float sum = bias;
        UNROLL for (int tap = 0; tap < WIDTH; tap++) sum = fmaf(filter[tap], window[tap], sum);
        const float result = GATED ? input_of(token)[channels] * sum : silu(sum);
        float& output = arguments.output[(u64)(row - span.token + token) * arguments.output_stride + channel];
        output = ADDS ? output + result : result;
    }
    for (int write = 0; span.token == 0 && write < span.write_count; write++) {
        const Words2 tokens_and_slot = span.writes[write];
        float kept[KEPT];
        UNROLL for (int index = 0; index < KEPT; index++) {
            kept[index] = filter_input((int)tokens_and_slot.at[0] - KEPT + index);
        }
        float* state = state_of(tokens_and_slot.at[1]);
        UNROLL for (int index = 0; index < KEPT; index++) state[index * channels] = kept[index];
    }
}
