// Applies an RMS norm to some heads of one row in each workgroup, in place, and multiplies them by the SiLU or the
// sigmoid of their gates.
{% include "parts/sigmoid" %}
// Each head gets this many threads.
const LANES = {{ head_lanes }}u;
const THREADS = {{ head_threads }}u;

struct Arguments {
    first_row: u32,
    heads: u32,
    head_size: u32,
    first_gate: u32,
    gate_stride: u32,
    stride: u32,
    epsilon: f32,
    has_silu: u32,
}
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> gates: array<f32>;
@group(0) @binding(1) var<storage> gains: array<f32>;
@group(0) @binding(2) var<storage, read_write> values: array<f32>;

var<workgroup> squares: array<f32, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = arguments.first_row + group.x;
    let lane = thread % LANES;
    let head = (group.y * THREADS + thread) / LANES;
    let size = select(0u, arguments.head_size, head < arguments.heads);
    let start = row * arguments.stride + head * size;
    var sum = 0.0;
    for (var channel = lane; channel < size; channel += LANES) {
        sum = fma(values[start + channel], values[start + channel], sum);
    }
    squares[thread] = sum;
    workgroupBarrier();
    sum = 0.0;
    for (var other = 0u; other < LANES; other++) {
        sum += squares[thread - lane + other];
    }
    let factor = 1.0 / sqrt(sum / f32(arguments.head_size) + arguments.epsilon);
    for (var channel = lane; channel < size; channel += LANES) {
        let gate = gates[row * arguments.gate_stride + arguments.first_gate + head * size + channel];
        values[start + channel] *= factor * gains[channel] * select(1.0, gate, arguments.has_silu == 1u) * sigmoid(gate);
    }
}
