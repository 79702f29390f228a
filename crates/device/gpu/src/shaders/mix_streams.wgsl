// Sums a row's streams, each value times the sigmoid of its gate, with a thread for each column of a stream.
{% include "parts/sigmoid" %}
const THREADS = 128u;

// A row of the input starts with `columns` in streams of `len`.
struct Arguments { first_row: u32, len: u32, columns: u32, input_stride: u32, output_stride: u32 }
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> streams: array<f32>;
@group(0) @binding(1) var<storage> gates: array<f32>;
@group(0) @binding(2) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = arguments.first_row + group.x;
    let own = group.y * THREADS + thread;
    if own >= arguments.len {
        return;
    }
    var sum = 0.0;
    for (var column = own; column < arguments.columns; column += arguments.len) {
        let at = row * arguments.input_stride + column;
        sum = fma(streams[at], sigmoid(gates[at]), sum);
    }
    output[row * arguments.output_stride + own] = sum;
}
