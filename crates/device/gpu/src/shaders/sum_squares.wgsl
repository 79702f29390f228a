// Sums the squares of some columns of one row in each workgroup.
{% include "parts/squares" %}

struct Arguments { input_start: u32, input_stride: u32, output_start: u32, output_stride: u32, len: u32, scale: f32 }
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> input: array<f32>;
@group(0) @binding(1) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let sum = sum_of_squares(thread, arguments.input_start + group.x * arguments.input_stride, arguments.len);
    if thread == 0u {
        output[arguments.output_start + group.x * arguments.output_stride] = arguments.scale * sum;
    }
}
