// Applies an RMS norm to one group of columns of one row in each workgroup, and stores the result. A thread writes only
// the columns that it has read, so the output may be the input.
{% include "parts/squares" %}

struct Arguments {
    input_start: u32,
    input_stride: u32,
    output_start: u32,
    output_stride: u32,
    mean_square_start: u32,
    // This is zero unless the mean squares are given.
    mean_square_stride: u32,
    group_len: u32,
    gain_count: u32,
    epsilon: f32,
    adds: u32,
    has_factor: u32,
}
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> input: array<f32>;
@group(0) @binding(1) var<storage> gains: array<f32>;
@group(0) @binding(2) var<storage> mean_squares: array<f32>;
@group(0) @binding(3) var<storage> last_factor: array<f32>;
@group(0) @binding(4) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let len = arguments.group_len;
    let input_start = arguments.input_start + group.x * arguments.input_stride + group.y * len;
    let output_start = arguments.output_start + group.x * arguments.output_stride + group.y * len;
    let first_gain = group.y * len % arguments.gain_count;
    var mean_square: f32;
    if arguments.mean_square_stride == 0u {
        mean_square = sum_of_squares(thread, input_start, len) / f32(len);
    } else {
        mean_square = mean_squares[arguments.mean_square_start + group.x * arguments.mean_square_stride];
    }
    let factor = 1.0 / sqrt(mean_square + arguments.epsilon);
    var last = 1.0;
    if arguments.has_factor == 1u {
        last = last_factor[0];
    }
    for (var first = 4u * thread; first < len; first += 4u * THREADS) {
        let quad = quad_at(input_start, len, first);
        {% for lane in range(4) %}
        if first + {{ lane }}u < len {
            let column = first + {{ lane }}u;
            let earlier = select(0.0, output[output_start + column], arguments.adds == 1u);
            output[output_start + column] = (earlier + quad[{{ lane }}] * factor * gains[first_gain + column]) * last;
        }
        {% endfor %}
    }
}
