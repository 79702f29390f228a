// The code that `product` and `stream` share: which rows a workgroup has, how terms are added, and how a sum is
// finished. A *quad* is four inputs, a *piece* is 32, and a *term* is the dot product over one piece. experts.rs
// describes `routes`.
{% include "parts/faults" %}
const THREADS = {{ tile.threads }}u;
const ROWS = {{ tile.rows }}u;
const COLUMNS = {{ tile.columns }}u;
const QUADS = {{ tile.depth // 4 }}u;
// This many pieces are in a slice of the tile's depth.
const PIECES = QUADS / 8u;

struct Arguments {
    // These are the rows of the input, the weight rows of each expert, and the quads in either kind of row.
    rows: u32,
    columns: u32,
    quads: u32,
    row_vectors: u32,
    output_start: u32,
    output_stride: u32,
    // This many consecutive rows of the output share a row of the input.
    fan_out: u32,
    adds: u32,
    activation: u32,
    slope: f32,
    limit: f32,
    // The host always passes zero, but the compiler cannot know that.
    zero: u32,
}
var<immediate> arguments: Arguments;
{% include "parts/weights" %}
@group(0) @binding(4) var<storage> inputs: array<vec4u>;
// Each row has a scale here. With integers, each piece has a scale, and the sums of the codes in its two halves.
@group(0) @binding(5) var<storage> input_scales: array<{{ "vec2u" if integers else "f32" }}>;
@group(0) @binding(6) var<storage> routes: array<u32>;
@group(0) @binding(7) var<storage, read_write> output: array<f32>;

// A workgroup multiplies `count` rows by one expert's weights. With routes, `first` is an index into the expert's list.
struct Task { expert: u32, first: u32, count: u32 }

{% if is_routed %}
{% include "parts/routes" %}
fn task_at(index: u32) -> Task {
    if index >= routes[TASK_COUNT] {
        return Task();
    }
    let expert = routes[TASKS + index] >> 16u;
    let first = routes[TASKS + index] & 0xFFFFu;
    return Task(expert, first, min(ROWS, routes[PAIR_COUNTS + expert] - first));
}

fn output_row(task: Task, tile_row: u32) -> u32 {
    return routes[LISTS + task.expert * arguments.rows + task.first + tile_row];
}
{% else %}
fn task_at(index: u32) -> Task {
    return Task(0u, index * ROWS, min(ROWS, arguments.rows - index * ROWS));
}

fn output_row(task: Task, tile_row: u32) -> u32 {
    return task.first + tile_row;
}
{% endif %}

// The rows of a tile that lie past the task's end repeat its last row.
fn input_row(task: Task, tile_row: u32) -> u32 {
    return output_row(task, min(tile_row, task.count - 1u)){{ " / arguments.fan_out" if is_routed else "" }};
}

// Returns `value` in a way that no compiler can see through, so that none fuses or reorders arithmetic across it for
// one tile and not for another.
fn opaque(value: f32) -> f32 {
    return bitcast<f32>(bitcast<u32>(value) | arguments.zero);
}

// Without cooperative matrices, a sum is the terms of its pieces, added from first to last.
fn add_term(sum: f32, term: f32) -> f32 {
    return opaque(sum + opaque(term));
}

{% if integers %}
// A piece comes in two halves of 16 bytes. The weights' factors are the scales of their halves, and then their minima.
struct InputPiece { low: vec4u, high: vec4u, scales: vec2u }
struct WeightPiece { low: vec4u, high: vec4u, factors: vec4f }

fn dot_sixteen(a: vec4u, b: vec4u) -> i32 {
    return dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}

fn sixteen_levels(fetched: Fetched, first: u32) -> vec4u {
    return vec4({% for quad in range(4) %}weight_levels(fetched, first + {{ quad }}u), {% endfor %});
}

fn integer_term(left: InputPiece, right: WeightPiece) -> f32 {
    let low = dot_sixteen(left.low, right.low);
    let high = dot_sixteen(left.high, right.high);
    {% if format.group == 16 %}
    var sum = opaque(fma(f32(low), right.factors.x, opaque(f32(high) * right.factors.y)));
    {% elif format.group %}
    var sum = opaque(f32(low + high) * right.factors.x);
    {% else %}
    var sum = f32(low + high);
    {% endif %}
    {% if format.has_minima %}
    let codes = unpack2x16float(left.scales.y);
    sum = opaque(fma(codes.x, right.factors.z, fma(codes.y, right.factors.w, sum)));
    {% endif %}
    return sum * bitcast<f32>(left.scales.x);
}
{% endif %}

// These are the kinds of activation, as `activation_words` in linear.rs numbers them.
{% for name in ["PLAIN", "CAPPED", "SQUARED_RELU", "SILU", "GELU_TANH", "CLAMPED", "GELU"] %}
const {{ name }} = {{ loop.index0 }}u;
{% endfor %}

// This is the exact GELU, with the CPU's fit of the binary logarithm of the normal distribution's tail.
fn gelu(value: f32) -> f32 {
    let size = min(abs(value), 6.5);
    var exponent = 2.6573629e-5f;
    {% for coefficient in ["-0.00071101385", "0.00788568", "-0.05310522", "-0.45900184", "-1.1511277", "-1.0"] %}
    exponent = opaque(fma(exponent, size, {{ coefficient }}));
    {% endfor %}
    return keeping_fault(max(value, 0.0) - opaque(size * exp2(exponent)), value);
}

fn gated(gate_and_value: vec2f) -> f32 {
    var gate = gate_and_value.x;
    var value = gate_and_value.y;
    var slope = arguments.slope;
    if arguments.activation == GELU {
        return opaque(gelu(gate)) * value;
    }
    if arguments.activation == GELU_TANH {
        // (1 + tanh(x)) / 2 is sigmoid(2x).
        slope = fma(gate * gate, 0.0713548163, 1.5957691216);
    } else if arguments.activation == CLAMPED {
        gate = keeping_fault(min(gate, arguments.limit), gate);
        value = keeping_fault(clamp(value, -arguments.limit, arguments.limit), value) + 1.0;
    }
    return opaque(gate * value) / (1.0 + exp(min(-opaque(gate * slope), 80.0)));
}

fn squared_relu(value: f32) -> f32 {
    let positive = keeping_fault(max(value, 0.0), value);
    return positive * positive;
}

fn store(at: u32, value: f32) {
    if arguments.adds == 1u {
        output[at] += opaque(value);
    } else {
        output[at] = value;
    }
}

// Scales and stores an even column and the next. In a gated layer they are a gate and its value.
fn finish(task: Task, tile_row: u32, column: u32, sums: vec2f) {
    if tile_row >= task.count || column >= arguments.columns {
        return;
    }
    let scale_and_bias = scales_and_biases[(task.expert * arguments.columns + column) / 2u];
    let scales = scale_and_bias.xz{{ "" if integers else " * input_scales[input_row(task, tile_row)]" }};
    var values = fma(sums, vec2(opaque(scales.x), opaque(scales.y)), scale_and_bias.yw);
    let start = arguments.output_start + output_row(task, tile_row) * arguments.output_stride;
    {% if is_ungated %}
    values = vec2(gated(vec2(opaque(values.x), 1.0)), gated(vec2(opaque(values.y), 1.0)));
    {% else %}
    if arguments.activation >= SILU {
        store(start + column / 2u, gated(vec2(opaque(values.x), opaque(values.y))));
        return;
    }
    if arguments.activation == CAPPED {
        values = vec2(soft_cap(values.x, arguments.limit), soft_cap(values.y, arguments.limit));
    } else if arguments.activation == SQUARED_RELU {
        values = vec2(squared_relu(opaque(values.x)), squared_relu(opaque(values.y)));
    }
    {% endif %}
    store(start + column, values.x);
    store(start + column + 1u, values.y);
}
