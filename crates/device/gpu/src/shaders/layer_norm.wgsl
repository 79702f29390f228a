// Applies a LayerNorm to some columns of one row in each workgroup. A thread writes only the columns that it has read,
// so the output may be the input.
{% include "parts/squares" %}

struct Arguments {
    input_start: u32,
    input_stride: u32,
    output_start: u32,
    output_stride: u32,
    len: u32,
    epsilon: f32,
    has_bias: u32,
}
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> input: array<f32>;
@group(0) @binding(1) var<storage> gains: array<f32>;
@group(0) @binding(2) var<storage> biases: array<f32>;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;

fn centred_quad(start: u32, column: u32, mean: f32) -> vec4f {
    let is_inside = column + vec4(0u, 1u, 2u, 3u) < vec4(arguments.len);
    return select(vec4f(), quad_at(start, arguments.len, column) - mean, is_inside);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let len = arguments.len;
    let input_start = arguments.input_start + group.x * arguments.input_stride;
    let output_start = arguments.output_start + group.x * arguments.output_stride;
    var sum = 0.0;
    for (var column = 4u * thread; column < len; column += 4u * THREADS) {
        sum += dot(quad_at(input_start, len, column), vec4(1.0));
    }
    let mean = sum_and_peak(thread, vec2(sum)).x / f32(len);
    // The variance takes a second pass, since the mean of the squares would lose it if the mean is large.
    var squares = 0.0;
    for (var column = 4u * thread; column < len; column += 4u * THREADS) {
        let quad = centred_quad(input_start, column, mean);
        squares += dot(quad, quad);
    }
    let factor = 1.0 / sqrt(sum_and_peak(thread, vec2(squares)).x / f32(len) + arguments.epsilon);
    for (var first = 4u * thread; first < len; first += 4u * THREADS) {
        let quad = centred_quad(input_start, first, mean) * factor;
        {% for lane in range(4) %}
        if first + {{ lane }}u < len {
            let column = first + {{ lane }}u;
            var bias = 0.0;
            if arguments.has_bias == 1u {
                bias = biases[column];
            }
            output[output_start + column] = fma(quad[{{ lane }}], gains[column], bias);
        }
        {% endfor %}
    }
}
