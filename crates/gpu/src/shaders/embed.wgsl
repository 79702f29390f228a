{% include "quads" %}
// One workgroup copies one token's weights to a row of activations, if they lie in this part of the table.
const THREADS = 256u;
{% if int8 %}{% include "rotation" %}{% endif %}

struct Arguments { tokens: u32, first_row: u32, quads: u32, first_token: u32, token_count: u32, columns: u32, scale: f32 }
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> tables: array<u32>;
@group(0) @binding(1) var<storage> weights: array<{{ "u32" if int8 else "vec2u" }}>;
@group(0) @binding(2) var<storage> scales_and_biases: array<vec2f>;
@group(0) @binding(3) var<storage, read_write> output: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let wanted = tables[arguments.tokens + group.x] - arguments.first_token;
    let token = min(wanted, arguments.token_count - 1u);
    for (var first = 0u; first < arguments.quads; first += THREADS) {
        let stored = weights[token * arguments.quads + min(first + thread, arguments.quads - 1u)];
        let values = {{ "rotate(thread, quad_from_codes(stored))" if int8 else "quad_from_halves(stored)" }};
        if token == wanted && first + thread < arguments.quads {
            let is_inside = vec4(0u, 1u, 2u, 3u) + 4u * (first + thread) < vec4(arguments.columns);
            let at = (arguments.first_row + group.x) * arguments.quads + first + thread;
            output[at] = select(vec4f(), values * scales_and_biases[token].x * arguments.scale, is_inside);
        }
    }
}
