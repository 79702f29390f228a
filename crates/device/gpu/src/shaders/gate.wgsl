// Combines values with their gates, with a thread for each column of each row.
{% include "parts/sigmoid" %}
const THREADS = 128u;

struct Arguments {
    gate_start: u32,
    gate_stride: u32,
    start: u32,
    stride: u32,
    columns: u32,
    columns_per_gate: u32,
    is_gelu: u32,
}
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> gates: array<f32>;
@group(0) @binding(1) var<storage, read_write> values: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let column = group.y * THREADS + thread;
    if column >= arguments.columns {
        return;
    }
    let gate = gates[arguments.gate_start + group.x * arguments.gate_stride + column / arguments.columns_per_gate];
    let at = arguments.start + group.x * arguments.stride + column;
    let value = values[at];
    if arguments.is_gelu == 1u {
        // (1 + tanh(x)) / 2 is sigmoid(2x).
        values[at] = value * sigmoid(value * fma(value * value, 0.0713548163, 1.5957691216)) * gate;
    } else {
        values[at] = value * sigmoid(gate);
    }
}
