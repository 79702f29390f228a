// Stores a row in each of its streams, times the stream's weight, with a thread for each column of each stream.
{% include "parts/sigmoid" %}
const THREADS = 128u;
// These are the values of `weighting`. With zero, each weight is one.
const DOUBLED = 1u;
const ROOTED = 2u;

struct Arguments {
    first_row: u32,
    first_input: u32,
    first_score: u32,
    input_stride: u32,
    score_stride: u32,
    output_stride: u32,
    len: u32,
    weighting: u32,
    least_score: f32,
    adds: u32,
}
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> input: array<f32>;
@group(0) @binding(1) var<storage> scores: array<f32>;
@group(0) @binding(2) var<storage, read_write> output: array<f32>;

fn weight_of(score: f32) -> f32 {
    if arguments.weighting == DOUBLED {
        return 2.0 * sigmoid(score);
    }
    return sigmoid(keeping_fault(sign(score) * sqrt(max(abs(score), arguments.least_score)), score));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = arguments.first_row + group.x;
    let column = group.y * THREADS + thread;
    let stream = group.z;
    if column >= arguments.len {
        return;
    }
    var value = input[row * arguments.input_stride + arguments.first_input + column];
    if arguments.weighting == DOUBLED || arguments.weighting == ROOTED {
        value *= weight_of(scores[row * arguments.score_stride + arguments.first_score + stream]);
    }
    let at = row * arguments.output_stride + stream * arguments.len + column;
    if arguments.adds == 1u {
        value += output[at];
    }
    output[at] = value;
}
