{% include "parts/quads" %}
// Computes one tile of a matrix product in each workgroup. While one slice of the inner dimension is multiplied in
// workgroup memory, all threads fetch the next into registers. Every shape of tile adds the terms of a sum in the same
// order. A *quad* is four inputs, a *piece* is 32, and a *term* is the dot product over one piece. A *column* comes
// from one weight row. `left` holds inputs, and `right` holds weights.
{% from "parts/arrays" import matrix %}
{% include "parts/products" %}
{% include "parts/integer_tiles" if integers else "parts/float_tiles" %}
// The multiplying units, which are subgroups or single threads, form a grid.
const UNIT_ROWS = {{ tile.unit_rows }}u;
const UNIT_COLUMNS = {{ tile.unit_columns }}u;
{# Each unit keeps `high` by `wide` sums, which are cooperative matrices or pairs of columns. #}
{% set high = tile.rows // tile.unit_rows // (cooperative.side if cooperative else 1) %}
{% set wide = tile.columns // tile.unit_columns // (cooperative.side if cooperative else 2) %}
{% set input_fetches = (tile.rows * tile.depth // (16 if integers else 8) + tile.threads - 1) // tile.threads %}
{% set weight_fetches = (tile.columns * tile.depth // 4 // fetch_quads + tile.threads - 1) // tile.threads %}

{% if cooperative %}
var<workgroup> finished: array<f32, UNIT_ROWS * UNIT_COLUMNS * SIDE * SIDE>;
{% endif %}

// Returns the row or the column of the tile that a fetch of `quads` is for, and its first quad within the slice.
fn place(index: u32, quads: u32) -> vec2u {
    return vec2(index / (QUADS / quads), index % (QUADS / quads) * quads);
}

fn fetch_input(task: Task, at: vec2u, row: u32, first_quad: u32) -> Input {
    if at.x < task.count && first_quad + at.y < arguments.quads {
        return read_input(row, first_quad + at.y);
    }
    return Input();
}

fn fetch_columns(task: Task, at: vec2u, first_column: u32, first_quad: u32) -> Fetched {
    if at.x < COLUMNS && first_column + at.x < arguments.columns && first_quad + at.y < arguments.quads {
        return fetch_weights(task.expert, first_column + at.x, first_quad + at.y);
    }
    return Fetched();
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) thread: u32,
    {% if cooperative %}@builtin(subgroup_id) unit: u32,{% endif %}
) {
    let task = task_at(group.x);
    if task.count == 0u {
        return;
    }
    prepare_weights(thread);
    let first_column = group.y * COLUMNS;
    {% if cooperative %}
    let unit_column = unit % UNIT_COLUMNS * (COLUMNS / UNIT_COLUMNS);
    {% else %}
    let unit = thread;
    let unit_column = unit % UNIT_COLUMNS * 2u;
    {% endif %}
    let unit_row = unit / UNIT_COLUMNS * (ROWS / UNIT_ROWS);
    let multiplies = unit_row < task.count;
    {% for r in range(high) %}{% for c in range(wide) %}
    var sums_{{ r }}_{{ c }} = {{ "Sums()" if cooperative else "vec2f()" }};
    {% endfor %}{% endfor %}

    {% for i in range(input_fetches) %}
    let input_place_{{ i }} = place(thread + {{ i }}u * THREADS, INPUT_QUADS);
    let row_{{ i }} = input_row(task, input_place_{{ i }}.x);
    var input_{{ i }} = fetch_input(task, input_place_{{ i }}, row_{{ i }}, 0u);
    {% endfor %}{% for i in range(weight_fetches) %}
    let weight_place_{{ i }} = place(thread + {{ i }}u * THREADS, FETCH_QUADS);
    var weights_{{ i }} = fetch_columns(task, weight_place_{{ i }}, first_column, 0u);
    {% endfor %}
    for (var first_quad = 0u; first_quad < arguments.quads; first_quad += QUADS) {
        {% for i in range(input_fetches) %}
        if input_place_{{ i }}.x < ROWS {
            put_input(input_place_{{ i }}.x, input_place_{{ i }}.y, input_{{ i }});
        }
        {% endfor %}{% for i in range(weight_fetches) %}
        if weight_place_{{ i }}.x < COLUMNS {
            put_weights(weight_place_{{ i }}.x, weight_place_{{ i }}.y, weights_{{ i }});
        }
        {% endfor %}
        workgroupBarrier();
        {% for i in range(input_fetches) %}
        input_{{ i }} = fetch_input(task, input_place_{{ i }}, row_{{ i }}, first_quad + QUADS);
        {% endfor %}{% for i in range(weight_fetches) %}
        weights_{{ i }} = fetch_columns(task, weight_place_{{ i }}, first_column, first_quad + QUADS);
        {% endfor %}
        {% if cooperative %}
        {# Rows are padded to 16 quads, so the end can come only between such runs. #}
        {% for run in range(0, tile.depth // 4, 16) %}
        if multiplies && first_quad + {{ run }}u < arguments.quads {
            {% for quad in range(run, [run + 16, tile.depth // 4] | min, cooperative.side // 4) %}{% for c in range(wide) %}
            let right_{{ quad }}_{{ c }} = coopLoad<Right>({{ matrix("weight_tile", "(unit_column + " ~ c ~ "u * SIDE) * STRIDE + " ~ quad ~ "u", "STRIDE") }});
            {% endfor %}{% for r in range(high) %}
            let left_{{ quad }}_{{ r }} = coopLoadT<Left>({{ matrix("input_tile", "(unit_row + " ~ r ~ "u * SIDE) * STRIDE + " ~ quad ~ "u", "STRIDE") }});
            {% for c in range(wide) %}
            sums_{{ r }}_{{ c }} = coopMultiplyAdd(left_{{ quad }}_{{ r }}, right_{{ quad }}_{{ c }}, sums_{{ r }}_{{ c }});
            {% endfor %}{% endfor %}{% endfor %}
        }
        {% endfor %}{% else %}
        for (var piece = 0u; multiplies && piece < min(PIECES, (arguments.quads - first_quad) / 8u); piece++) {
            {% if integers %}{% for c in range(wide) %}
            let even_{{ c }} = weight_piece(unit_column + {{ 2 * c }}u * UNIT_COLUMNS, piece);
            let odd_{{ c }} = weight_piece(unit_column + {{ 2 * c }}u * UNIT_COLUMNS + 1u, piece);
            {% endfor %}{% for r in range(high) %}
            let left_{{ r }} = input_piece(unit_row + {{ r }}u, piece);
            {% for c in range(wide) %}
            let term_{{ r }}_{{ c }} = vec2(integer_term(left_{{ r }}, even_{{ c }}), integer_term(left_{{ r }}, odd_{{ c }}));
            {% endfor %}{% endfor %}{% else %}{% for r in range(high) %}{% for c in range(wide) %}
            var term_{{ r }}_{{ c }} = vec2(opaque(0.0));
            {% endfor %}{% endfor %}
            for (var quad = 8u * piece; quad < 8u * piece + 8u; quad++) {
                {% for c in range(wide) %}
                let even_{{ c }} = weight_tile[(unit_column + {{ 2 * c }}u * UNIT_COLUMNS) * STRIDE + quad];
                let odd_{{ c }} = weight_tile[(unit_column + {{ 2 * c }}u * UNIT_COLUMNS + 1u) * STRIDE + quad];
                {% endfor %}{% for r in range(high) %}
                let left_{{ r }} = input_tile[(unit_row + {{ r }}u) * STRIDE + quad];
                {% for c in range(wide) %}{% set term = "term_" ~ r ~ "_" ~ c %}
                {{ term }} = vec2(add_dot({{ term }}.x, left_{{ r }}, even_{{ c }}), add_dot({{ term }}.y, left_{{ r }}, odd_{{ c }}));
                {% endfor %}{% endfor %}
            }
            {% endif %}{% for r in range(high) %}{% for c in range(wide) %}{% set own = "_" ~ r ~ "_" ~ c %}
            sums{{ own }} = vec2(add_term(sums{{ own }}.x, term{{ own }}.x), add_term(sums{{ own }}.y, term{{ own }}.y));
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
    finish_fragments(task, thread, {{ r }}u * SIDE, first_column + {{ c }}u * SIDE);
    {% else %}
    finish(task, unit_row + {{ r }}u, first_column + unit_column + {{ 2 * c }}u * UNIT_COLUMNS, sums_{{ r }}_{{ c }});
    {% endif %}
    {% endfor %}{% endfor %}
}

{% if cooperative %}
// Finishes one cooperative matrix of each unit, whose elements can be reached only through memory. The row and the
// column are those of the first unit's matrix.
fn finish_fragments(task: Task, thread: u32, tile_row: u32, column: u32) {
    workgroupBarrier();
    for (var at = 2u * thread; at < UNIT_ROWS * UNIT_COLUMNS * SIDE * SIDE; at += 2u * THREADS) {
        let unit = at / (SIDE * SIDE);
        let unit_row = unit / UNIT_COLUMNS * (ROWS / UNIT_ROWS) + at / SIDE % SIDE;
        let unit_column = unit % UNIT_COLUMNS * (COLUMNS / UNIT_COLUMNS) + at % SIDE;
        finish(task, tile_row + unit_row, column + unit_column, vec2(finished[at], finished[at + 1u]));
    }
    workgroupBarrier();
}
{% endif %}
