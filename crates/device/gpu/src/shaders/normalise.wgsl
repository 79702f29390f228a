// Applies an RMS norm to one row in each workgroup, and adds the result to the same row of the output. A *quad* is four
// channels.
{% include "parts/reduce" %}

struct Arguments { first_row: u32, quads: u32, columns: u32, epsilon: f32 }
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> input: array<vec4f>;
@group(0) @binding(1) var<storage> gains: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> output: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let start = (arguments.first_row + group.x) * arguments.quads;
    var squares = 0.0;
    for (var quad = thread; quad < arguments.quads; quad += THREADS) {
        squares += dot(input[start + quad], input[start + quad]);
    }
    let factor = 1.0 / sqrt(sum_and_peak(thread, vec2(squares)).x / f32(arguments.columns) + arguments.epsilon);
    for (var quad = thread; quad < arguments.quads; quad += THREADS) {
        output[start + quad] += input[start + quad] * factor * gains[quad];
    }
}
