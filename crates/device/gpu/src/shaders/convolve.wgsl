// Computes a short convolution, with a thread for each channel of each row. The threads of a span's first row also do
// the other rows that reach back into the state, and then write the new states, so a slot can be overwritten in place.
{% include "parts/sigmoid" %}
{% include "parts/spans" %}
const THREADS = 128u;

struct Arguments {
    // From this index on, `tables` lists where each row's span is described.
    spans: u32,
    first_row: u32,
    channels: u32,
    width: u32,
    // A filter's positions lie this far apart.
    dilation: u32,
    input_stride: u32,
    output_stride: u32,
    has_bias: u32,
    // The filters either have a gate on each side, or SiLU follows them.
    is_gated: u32,
    adds: u32,
}
var<immediate> arguments: Arguments;
@group(0) @binding(1) var<storage> input: array<f32>;
@group(0) @binding(2) var<storage> filters: array<f32>;
@group(0) @binding(3) var<storage> biases: array<f32>;
@group(0) @binding(4) var<storage, read_write> states: array<f32>;
@group(0) @binding(5) var<storage, read_write> output: array<f32>;

// Returns the number of positions in a state.
fn reach() -> u32 {
    return (arguments.width - 1u) * arguments.dilation;
}

fn in_state(slot: u32, index: u32, channel: u32) -> u32 {
    return (slot * reach() + index) * arguments.channels + channel;
}

// Returns the filter's input at `index`, which counts first the positions in the state, oldest first, and then the
// span's rows.
fn filter_input(span: Span, index: u32, channel: u32) -> f32 {
    if index >= reach() {
        let at = (span.first_row + index - reach()) * arguments.input_stride + channel;
        if arguments.is_gated == 0u {
            return input[at];
        }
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
    let span = span_at(tables[arguments.spans + group.x]);
    let own = arguments.first_row + group.x - span.first_row;
    let kept = reach();
    if channel >= arguments.channels || (own > 0u && own < kept) {
        return;
    }
    for (var token = own; token < min(max(own + 1u, kept), span.len); token++) {
        var sum = 0.0;
        for (var tap = 0u; tap < arguments.width; tap++) {
            let value = filter_input(span, token + tap * arguments.dilation, channel);
            sum = fma(filters[channel * arguments.width + tap], value, sum);
        }
        if arguments.has_bias == 1u {
            sum += biases[channel];
        }
        let row = span.first_row + token;
        if arguments.is_gated == 1u {
            sum *= input[row * arguments.input_stride + arguments.channels + channel];
        } else {
            sum *= sigmoid(sum);
        }
        let at = row * arguments.output_stride + channel;
        if arguments.adds == 1u {
            sum += output[at];
        }
        output[at] = sum;
    }
    for (var index = 0u; own == 0u && index < span.write_count; index++) {
        let saved = write_of(span, index);
        for (var position = 0u; position < kept; position++) {
            states[in_state(saved.slot, position, channel)] = filter_input(span, saved.tokens + position, channel);
        }
    }
}
