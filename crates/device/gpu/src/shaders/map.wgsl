// Clamps or standardises values, with a thread for each column of each row.
{% include "parts/faults" %}
const THREADS = 128u;

struct Arguments {
    input_start: u32,
    input_stride: u32,
    output_start: u32,
    output_stride: u32,
    len: u32,
    clamps: u32,
    factor: f32,
}
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> input: array<f32>;
// These are the lower and the upper bound, or else the means and the scales.
@group(0) @binding(1) var<storage> first: array<f32>;
@group(0) @binding(2) var<storage> second: array<f32>;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let column = group.y * THREADS + thread;
    if column >= arguments.len {
        return;
    }
    let at = arguments.output_start + group.x * arguments.output_stride + column;
    let source = arguments.input_start + group.x * arguments.input_stride + column;
    let value = {{ "output" if is_in_place else "input" }}[source];
    if arguments.clamps == 1u {
        output[at] = select(min(max(value, first[0]), second[0]), value, is_nan(value));
    } else {
        output[at] = fma(arguments.factor, value, -first[column]) * second[column];
    }
}
