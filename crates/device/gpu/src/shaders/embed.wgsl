{% include "parts/quads" %}
// Looks up one token's embedding in each workgroup. A large embedding table is cut into *parts* by token, and each
// launch binds one. An id from `FIRST_ANSWER` on stands for a token that has been sampled into `answers`. A *quad*
// is four channels.
const THREADS = 256u;
{% if format.is_rotated %}{% include "parts/rotation" %}{% endif %}
const FIRST_ANSWER = {{ first_answer }}u;

struct Arguments {
    // The tokens start at this index of `tables`.
    tokens: u32,
    first_row: u32,
    // The part of the table has this many weight rows, starting with this token's.
    columns: u32,
    first_token: u32,
    quads: u32,
    row_vectors: u32,
    inputs: u32,
    scale: f32,
    adds: u32,
}
var<immediate> arguments: Arguments;
{% include "parts/weights" %}
@group(0) @binding(4) var<storage> tables: array<u32>;
@group(0) @binding(5) var<storage> answers: array<u32>;
@group(0) @binding(6) var<storage, read_write> output: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    prepare_weights(thread);
    var id = tables[arguments.tokens + group.x];
    if id - FIRST_ANSWER < {{ answer_slots }}u {
        id = answers[id - FIRST_ANSWER];
    }
    let is_here = id - arguments.first_token < arguments.columns;
    let token = select(0u, id - arguments.first_token, is_here);
    let scale = scales_and_biases[token / 2u][token % 2u * 2u] * arguments.scale;
    for (var first = 0u; first < arguments.quads; first += THREADS) {
        let quad = min(first + thread, arguments.quads - 1u);
        var values = vec4f(weight_quad(fetch_weights(0u, token, quad - quad % FETCH_QUADS), quad % FETCH_QUADS));
        {% if format.is_rotated %}values = rotate(thread, values);{% endif %}
        // The first part leaves zeros for a token that no part has.
        if (is_here || arguments.first_token == 0u) && first + thread < arguments.quads {
            let is_inside = vec4(0u, 1u, 2u, 3u) + 4u * quad < vec4(select(0u, arguments.inputs, is_here));
            let at = (arguments.first_row + group.x) * arguments.quads + quad;
            var result = select(vec4f(), values * scale, is_inside);
            if arguments.adds == 1u {
                result += output[at];
            }
            output[at] = result;
        }
    }
}
