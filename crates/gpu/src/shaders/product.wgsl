{% include "quads" %}
// One workgroup multiplies one tile. All its threads fetch the next slice of the inner dimension into registers while
// the current one, in workgroup memory, is multiplied. Every tile shape adds a sum's terms in the same order.
const THREADS = {{ tile.threads }}u;
const ROWS = {{ tile.rows }}u;
const COLUMNS = {{ tile.columns }}u;
const QUADS = {{ tile.depth // 4 }}u;
// Padded, so that the rows start in different banks.
const STRIDE = QUADS + {{ 2 if cooperative else 1 }}u;
// The multiplying units, which are subgroups or single threads, form a grid.
const UNIT_ROWS = {{ tile.unit_rows }}u;
const UNIT_COLUMNS = {{ tile.unit_columns }}u;
{% set high = tile.rows // tile.unit_rows // (cooperative.side if cooperative else 1) %}
{% set wide = tile.columns // tile.unit_columns // (cooperative.side if cooperative else 2) %}
{# Fetches are 16 bytes: two quads of f16, or four of int8. #}
{% set weight_quads = 4 if int8 else 2 %}
{% set input_fetches = (tile.rows * tile.depth // 8 + tile.threads - 1) // tile.threads %}
{% set weight_fetches = (tile.columns * tile.depth // 4 // weight_quads + tile.threads - 1) // tile.threads %}
const WEIGHT_QUADS = {{ weight_quads }}u;

struct Arguments {
    rows: u32,
    columns: u32,
    quads: u32,
    output_start: u32,
    output_stride: u32,
    is_gated: u32,
    adds: u32,
}
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> inputs: array<vec4u>;
@group(0) @binding(1) var<storage> row_scales: array<f32>;
@group(0) @binding(2) var<storage> weights: array<vec4u>;
@group(0) @binding(3) var<storage> scales_and_biases: array<vec4f>;
@group(0) @binding(4) var<storage, read_write> output: array<f32>;

var<workgroup> input_tile: array<Quad, ROWS * STRIDE>;
var<workgroup> weight_tile: array<Quad, COLUMNS * STRIDE>;
{% if cooperative %}
var<workgroup> finished: array<f32, UNIT_ROWS * UNIT_COLUMNS * SIDE * SIDE>;
{% endif %}

{% for name, size, count, quads in [("input", "ROWS", "rows", "2u"), ("weight", "COLUMNS", "columns", "WEIGHT_QUADS")] %}
fn fetch_{{ name }}(index: u32, first: u32, first_quad: u32) -> vec4u {
    let line = index / (QUADS / {{ quads }});
    let quad = first_quad + index % (QUADS / {{ quads }}) * {{ quads }};
    if line < {{ size }} && first + line < arguments.{{ count }} && quad < arguments.quads {
        return {{ name }}s[((first + line) * arguments.quads + quad) / {{ quads }}];
    }
    return vec4u();
}

fn stage_{{ name }}(index: u32, words: vec4u) {
    let line = index / (QUADS / {{ quads }});
    let at = line * STRIDE + index % (QUADS / {{ quads }}) * {{ quads }};
    if line < {{ size }} {
        {% if int8 and name == "weight" %}{% for word in range(4) %}
        weight_tile[at + {{ word }}u] = quad_from_codes(words[{{ word }}]);
        {% endfor %}{% else %}
        {{ name }}_tile[at] = quad_from_halves(words.xy);
        {{ name }}_tile[at + 1u] = quad_from_halves(words.zw);
        {% endif %}
    }
}
{% endfor %}

// Scales and stores an even column and the next. In a gated layer they are a gate and its value.
fn finish(row: u32, column: u32, sums: vec2f) {
    if row >= arguments.rows || column >= arguments.columns {
        return;
    }
    let scale_and_bias = scales_and_biases[column / 2u];
    var values = fma(sums, scale_and_bias.xz * row_scales[row], scale_and_bias.yw);
    var at = arguments.output_start + row * arguments.output_stride + column;
    if arguments.is_gated == 1u {
        at -= column / 2u;
        values.x = values.x * values.y / (1.0 + exp(min(-values.x, 80.0)));
    } else {
        output[at + 1u] = store(at + 1u, values.y);
    }
    output[at] = store(at, values.x);
}

fn store(at: u32, value: f32) -> f32 {
    if arguments.adds == 1u {
        return output[at] + value;
    }
    return value;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) thread: u32,
    {% if cooperative %}@builtin(subgroup_id) unit: u32,{% endif %}
) {
    let first_row = group.x * ROWS;
    let first_column = group.y * COLUMNS;
    {% if cooperative %}
    let unit_row = unit / UNIT_COLUMNS * (ROWS / UNIT_ROWS);
    let unit_column = unit % UNIT_COLUMNS * (COLUMNS / UNIT_COLUMNS);
    {% else %}
    let unit = thread;
    let unit_row = unit / UNIT_COLUMNS * (ROWS / UNIT_ROWS);
    let unit_column = unit % UNIT_COLUMNS * 2u;
    {% endif %}
    let multiplies = unit < UNIT_ROWS * UNIT_COLUMNS && first_row + unit_row < arguments.rows;
    {% for r in range(high) %}{% for c in range(wide) %}
    var sums_{{ r }}_{{ c }} = {{ "Sums()" if cooperative else "vec2f()" }};
    {% endfor %}{% endfor %}

    {% for i in range(input_fetches) %}
    var input_{{ i }} = fetch_input(thread + {{ i }}u * THREADS, first_row, 0u);
    {% endfor %}{% for i in range(weight_fetches) %}
    var weight_{{ i }} = fetch_weight(thread + {{ i }}u * THREADS, first_column, 0u);
    {% endfor %}
    for (var first_quad = 0u; first_quad < arguments.quads; first_quad += QUADS) {
        {% for i in range(input_fetches) %}
        stage_input(thread + {{ i }}u * THREADS, input_{{ i }});
        {% endfor %}{% for i in range(weight_fetches) %}
        stage_weight(thread + {{ i }}u * THREADS, weight_{{ i }});
        {% endfor %}
        workgroupBarrier();
        {% for i in range(input_fetches) %}
        input_{{ i }} = fetch_input(thread + {{ i }}u * THREADS, first_row, first_quad + QUADS);
        {% endfor %}{% for i in range(weight_fetches) %}
        weight_{{ i }} = fetch_weight(thread + {{ i }}u * THREADS, first_column, first_quad + QUADS);
        {% endfor %}
        {% if cooperative %}
        {# Rows are padded to 16 quads, so the end can come only between such runs. #}
        {% for run in range(0, tile.depth // 4, 16) %}
        if multiplies && first_quad + {{ run }}u < arguments.quads {
            {% for quad in range(run, [run + 16, tile.depth // 4] | min, cooperative.side // 4) %}{% for c in range(wide) %}
            let right_{{ quad }}_{{ c }} = coopLoad<Right>(&weight_tile[(unit_column + {{ c }}u * SIDE) * STRIDE + {{ quad }}u], STRIDE);
            {% endfor %}{% for r in range(high) %}
            let left_{{ quad }}_{{ r }} = coopLoadT<Left>(&input_tile[(unit_row + {{ r }}u * SIDE) * STRIDE + {{ quad }}u], STRIDE);
            {% for c in range(wide) %}
            sums_{{ r }}_{{ c }} = coopMultiplyAdd(left_{{ quad }}_{{ r }}, right_{{ quad }}_{{ c }}, sums_{{ r }}_{{ c }});
            {% endfor %}{% endfor %}{% endfor %}
        }
        {% endfor %}{% else %}
        for (var quad = 0u; multiplies && quad < min(QUADS, arguments.quads - first_quad); quad++) {
            {% for c in range(wide) %}
            let even_{{ c }} = weight_tile[(unit_column + {{ 2 * c }}u * UNIT_COLUMNS) * STRIDE + quad];
            let odd_{{ c }} = weight_tile[(unit_column + {{ 2 * c }}u * UNIT_COLUMNS + 1u) * STRIDE + quad];
            {% endfor %}{% for r in range(high) %}
            let left_{{ r }} = input_tile[(unit_row + {{ r }}u) * STRIDE + quad];
            {% for c in range(wide) %}{% set sums = "sums_" ~ r ~ "_" ~ c %}
            {{ sums }} = vec2(add_dot({{ sums }}.x, left_{{ r }}, even_{{ c }}), add_dot({{ sums }}.y, left_{{ r }}, odd_{{ c }}));
            {% endfor %}{% endfor %}
        }
        {% endif %}
        workgroupBarrier();
    }

    {% for r in range(high) %}{% for c in range(wide) %}
    {% if cooperative %}
    if multiplies {
        coopStoreT(sums_{{ r }}_{{ c }}, &finished[unit * SIDE * SIDE], SIDE);
    }
    finish_fragments(thread, first_row + {{ r }}u * SIDE, first_column + {{ c }}u * SIDE);
    {% else %}
    if multiplies {
        finish(first_row + unit_row + {{ r }}u, first_column + unit_column + {{ 2 * c }}u * UNIT_COLUMNS, sums_{{ r }}_{{ c }});
    }
    {% endif %}
    {% endfor %}{% endfor %}
}

{% if cooperative %}
// A matrix's elements can be reached only through memory. The position is that of the first unit's.
fn finish_fragments(thread: u32, row: u32, column: u32) {
    workgroupBarrier();
    for (var at = 2u * thread; at < UNIT_ROWS * UNIT_COLUMNS * SIDE * SIDE; at += 2u * THREADS) {
        let unit = at / (SIDE * SIDE);
        let unit_row = unit / UNIT_COLUMNS * (ROWS / UNIT_ROWS) + at / SIDE % SIDE;
        let unit_column = unit % UNIT_COLUMNS * (COLUMNS / UNIT_COLUMNS) + at % SIDE;
        finish(row + unit_row, column + unit_column, vec2(finished[at], finished[at + 1u]));
    }
    workgroupBarrier();
}
{% endif %}
