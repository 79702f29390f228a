// Computes the dot product of a query and a key, with a workgroup for each stream of each row.
{% include "parts/reduce" %}

struct Arguments { first_row: u32, len: u32, query_stride: u32, key_stride: u32, output_stride: u32 }
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> queries: array<f32>;
@group(0) @binding(1) var<storage> keys: array<f32>;
@group(0) @binding(2) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = arguments.first_row + group.x;
    let first = group.y * arguments.len;
    var sum = 0.0;
    for (var column = first + thread; column < first + arguments.len; column += THREADS) {
        sum = fma(queries[row * arguments.query_stride + column], keys[row * arguments.key_stride + column], sum);
    }
    let total = sum_and_peak(thread, vec2(sum)).x;
    if thread == 0u {
        output[row * arguments.output_stride + group.y] = total;
    }
}
