{% include "parts/quads" %}
// Multiplies a few input rows by the weights, as in a decode, where memory bandwidth is the limit. A *quad* is four
// inputs, a *piece* is 32, and a *term* is the dot product over one piece. A *column* of the output comes from one
// weight row. Each thread reads one piece of two weight rows straight from memory, so that a workgroup's reads are long
// and contiguous. The terms are then added in order. `left` holds inputs, and `right` holds weights.
{% include "parts/products" %}
const PAIRS = COLUMNS / 2u;
// The terms are padded, so that the threads that add them up have no bank conflicts.
const STRIDE = PIECES + 1u;
{% set fetches = 8 // fetch_quads %}

var<workgroup> terms: array<vec2f, ROWS * PAIRS * STRIDE>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let task = task_at(group.x);
    if task.count == 0u {
        return;
    }
    prepare_weights(thread);
    let pieces = arguments.quads / 8u;
    let column = min(group.y * COLUMNS + thread / PIECES * 2u, arguments.columns - 2u);
    var sums = vec2f();
    for (var first = 0u; first < pieces; first += PIECES) {
        let piece = first + thread % PIECES;
        if piece < pieces {
            {% for c in range(2) %}{% for f in range(fetches) %}
            let fetched_{{ c }}_{{ f }} = fetch_weights(task.expert, column + {{ c }}u, 8u * piece + {{ f }}u * FETCH_QUADS);
            {% endfor %}{% endfor %}
            {% for c in range(2) %}{% if integers %}
            {% set low = "fetched_" ~ c ~ "_0, 0u" %}
            {% set high = "fetched_" ~ c ~ ("_1, 0u" if fetches == 2 else "_0, 4u") %}
            let right_{{ c }} = WeightPiece(sixteen_levels({{ low }}), sixteen_levels({{ high }}), vec4(weight_factors({{ low }}), weight_factors({{ high }})).xzyw);
            {% else %}{% for quad in range(8) %}
            let right_{{ c }}_{{ quad }} = weight_quad(fetched_{{ c }}_{{ quad // fetch_quads }}, {{ quad % fetch_quads }}u);
            {% endfor %}{% endif %}{% endfor %}
            for (var tile_row = 0u; tile_row < task.count; tile_row++) {
                let at = input_row(task, tile_row) * pieces + piece;
                {% if integers %}
                let left = InputPiece(inputs[2u * at], inputs[2u * at + 1u], input_scales[at]);
                let term = vec2(integer_term(left, right_0), integer_term(left, right_1));
                {% else %}
                var term = vec2(opaque(0.0));
                {% for quad in range(8) %}
                {% if quad is even %}let halves_{{ quad // 2 }} = inputs[4u * at + {{ quad // 2 }}u];{% endif %}
                let left_{{ quad }} = quad_from_halves(halves_{{ quad // 2 }}.{{ "xy" if quad is even else "zw" }});
                term = vec2(add_dot(term.x, left_{{ quad }}, right_0_{{ quad }}), add_dot(term.y, left_{{ quad }}, right_1_{{ quad }}));
                {% endfor %}{% endif %}
                terms[(tile_row * PAIRS + thread / PIECES) * STRIDE + thread % PIECES] = term;
            }
        }
        workgroupBarrier();
        if thread < task.count * PAIRS {
            for (var lane = 0u; lane < min(PIECES, pieces - first); lane++) {
                let term = terms[thread * STRIDE + lane];
                sums = vec2(add_term(sums.x, term.x), add_term(sums.y, term.y));
            }
        }
        workgroupBarrier();
    }
    finish(task, thread / PAIRS, group.y * COLUMNS + thread % PAIRS * 2u, sums);
}
