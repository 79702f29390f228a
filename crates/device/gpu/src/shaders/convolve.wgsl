// Computes a gated short convolution, with a thread for each channel of each row. The threads of a span's first row also do
// the other rows that reach back into the state, and then write the new states, so a slot can be overwritten in place.
const THREADS = 128u;
const NO_SLOT = 0xFFFFFFFFu;

struct Arguments {
    // From this index on, `tables` lists where each row's span is described. convolution.rs explains the descriptions.
    spans: u32,
    first_row: u32,
    channels: u32,
    width: u32,
    input_stride: u32,
    output_stride: u32,
    has_bias: u32,
}
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> tables: array<u32>;
@group(0) @binding(1) var<storage> input: array<f32>;
@group(0) @binding(2) var<storage> filters: array<f32>;
@group(0) @binding(3) var<storage> biases: array<f32>;
@group(0) @binding(4) var<storage, read_write> states: array<f32>;
@group(0) @binding(5) var<storage, read_write> output: array<f32>;

struct Span { first_row: u32, len: u32, read_slot: u32, write_count: u32 }

fn in_state(slot: u32, index: u32, channel: u32) -> u32 {
    return (slot * (arguments.width - 1u) + index) * arguments.channels + channel;
}

// Returns `input_gate * value` at `index`, which counts first the positions in the state, oldest first, and then the
// span's rows.
fn gated(span: Span, index: u32, channel: u32) -> f32 {
    if index >= arguments.width - 1u {
        let at = (span.first_row + index - (arguments.width - 1u)) * arguments.input_stride + channel;
        return input[at] * input[at + 2u * arguments.channels];
    }
    if span.read_slot == NO_SLOT {
        return 0.0;
    }
    return states[in_state(span.read_slot, index, channel)];
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let channel = group.y * THREADS + thread;
    let description = tables[arguments.spans + group.x];
    let span = Span({% for word in range(4) %}tables[description + {{ word }}u], {% endfor %});
    let own = arguments.first_row + group.x - span.first_row;
    let kept = arguments.width - 1u;
    if channel >= arguments.channels || (own > 0u && own < kept) {
        return;
    }
    for (var token = own; token < min(max(own + 1u, kept), span.len); token++) {
        var sum = 0.0;
        for (var tap = 0u; tap < arguments.width; tap++) {
            sum = fma(filters[channel * arguments.width + tap], gated(span, token + tap, channel), sum);
        }
        if arguments.has_bias == 1u {
            sum += biases[channel];
        }
        let row = span.first_row + token;
        output[row * arguments.output_stride + channel] = input[row * arguments.input_stride + arguments.channels + channel] * sum;
    }
    for (var index = 0u; own == 0u && index < span.write_count; index++) {
        let tokens = tables[description + 4u + 2u * index];
        let slot = tables[description + 5u + 2u * index];
        for (var position = 0u; position < kept; position++) {
            states[in_state(slot, position, channel)] = gated(span, tokens + position, channel);
        }
    }
}
