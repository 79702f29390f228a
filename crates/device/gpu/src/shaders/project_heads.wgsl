{% include "parts/quads" %}
// Multiplies one head of some rows by some of that head's weight rows in each workgroup, and copies the channels that
// are passed through. A *quad* is four inputs. Each sum takes its terms in order, so it has the same bits in any batch.
const ROWS = {{ rows }}u;
const COLUMNS = {{ columns }}u;
// Each thread has two columns of every fourth row.
const THREADS = 2u * COLUMNS;
const PAIRS = COLUMNS / 2u;
// This many quads of each row are in workgroup memory at once. The padding avoids bank conflicts.
const DEPTH = 16u;
const STRIDE = DEPTH + 1u;

struct Arguments {
    first_row: u32,
    rows: u32,
    // The bound part of the layer has these weight rows, counted over all heads.
    first_weight_row: u32,
    weight_rows: u32,
    row_vectors: u32,
    // These three are the sizes of one head.
    passed: u32,
    inputs: u32,
    outputs: u32,
    input_stride: u32,
    output_stride: u32,
}
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> weights: array<vec2u>;
@group(0) @binding(1) var<storage> scales_and_biases: array<vec2f>;
@group(0) @binding(2) var<storage> input: array<f32>;
@group(0) @binding(3) var<storage, read_write> output: array<f32>;

var<workgroup> left: array<vec4f, ROWS * STRIDE>;
var<workgroup> right: array<vec2u, COLUMNS * STRIDE>;

fn add_terms(sum: f32, a: vec4f, b: vec4f) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first_row = arguments.first_row + group.x * ROWS;
    let rows = min(ROWS, arguments.rows - group.x * ROWS);
    let head_input = first_row * arguments.input_stride + group.z * (arguments.passed + arguments.inputs);
    let head_output = first_row * arguments.output_stride + group.z * (arguments.passed + arguments.outputs);
    for (var index = thread; group.y == 0u && index < rows * arguments.passed; index += THREADS) {
        let row = index / arguments.passed;
        let channel = index % arguments.passed;
        let value = input[head_input + row * arguments.input_stride + channel];
        output[head_output + row * arguments.output_stride + channel] = value;
    }

    // A weight row before the bound part wraps round to a large number.
    let first_weight_row = group.z * arguments.outputs + group.y * COLUMNS - arguments.first_weight_row;
    let pair = thread % PAIRS;
    let own_row = thread / PAIRS;
    {% for turn in range(rows // 4) %}
    var sums_{{ turn }} = vec2f();
    {% endfor %}
    for (var first = 0u; 4u * first < arguments.inputs; first += DEPTH) {
        workgroupBarrier();
        {% for turn in range(8) %}
        let fetched_{{ turn }} = weights[2u * arguments.row_vectors * min(
            first_weight_row + (thread + {{ turn }}u * THREADS) / DEPTH,
            arguments.weight_rows - 1u,
        ) + first + thread % DEPTH];
        {% endfor %}
        for (var index = thread; index < rows * DEPTH; index += THREADS) {
            let channels = vec4(0u, 1u, 2u, 3u) + 4u * (first + index % DEPTH);
            let at = head_input + index / DEPTH * arguments.input_stride + arguments.passed
                + min(channels, vec4(arguments.inputs - 1u));
            let values = vec4(input[at.x], input[at.y], input[at.z], input[at.w]);
            left[index / DEPTH * STRIDE + index % DEPTH] = select(vec4f(), values, channels < vec4(arguments.inputs));
        }
        {% for turn in range(8) %}
        right[(thread + {{ turn }}u * THREADS) / DEPTH * STRIDE + thread % DEPTH] = fetched_{{ turn }};
        {% endfor %}
        workgroupBarrier();
        for (var quad = 0u; own_row < rows && quad < DEPTH; quad++) {
            let low = vec4f(quad_from_halves(right[pair * STRIDE + quad]));
            let high = vec4f(quad_from_halves(right[(pair + PAIRS) * STRIDE + quad]));
            {% for turn in range(rows // 4) %}
            let values_{{ turn }} = left[min(own_row + {{ 4 * turn }}u, rows - 1u) * STRIDE + quad];
            sums_{{ turn }} = vec2(
                add_terms(sums_{{ turn }}.x, values_{{ turn }}, low),
                add_terms(sums_{{ turn }}.y, values_{{ turn }}, high),
            );
            {% endfor %}
        }
    }

    {% for half in range(2) %}
    {
        let weight_row = first_weight_row + pair + {{ half }}u * PAIRS;
        let column = group.y * COLUMNS + pair + {{ half }}u * PAIRS;
        {% for turn in range(rows // 4) %}
        if weight_row < arguments.weight_rows && column < arguments.outputs && own_row + {{ 4 * turn }}u < rows {
            output[head_output + (own_row + {{ 4 * turn }}u) * arguments.output_stride + arguments.passed + column] =
                sums_{{ turn }}[{{ half }}] * scales_and_biases[weight_row].x;
        }
        {% endfor %}
    }
    {% endfor %}
}
