// Adds up the weighted outputs of a row's experts, the likeliest first, with a thread for each *quad* of four channels.
// `picks` comes from pick.wgsl. The first workgroup also resets the counts in `routes` (see experts.rs) for the next
// layer.
{% include "parts/routes" %}
const THREADS = 128u;

struct Arguments { first_row: u32, quads: u32, chosen: u32, held: u32, adds: u32 }
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> picks: array<vec2u>;
@group(0) @binding(1) var<storage> expert_outputs: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> routes: array<u32>;
@group(0) @binding(3) var<storage, read_write> output: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    for (var index = thread; group.x + group.y == 0u && index < PAIR_COUNTS + arguments.held; index += THREADS) {
        routes[index] = 0u;
    }
    let quad = group.y * THREADS + thread;
    if quad >= arguments.quads {
        return;
    }
    let at = (arguments.first_row + group.x) * arguments.quads + quad;
    var sum = select(vec4f(), output[at], arguments.adds == 1u);
    for (var pair = group.x * arguments.chosen; pair < (group.x + 1u) * arguments.chosen; pair++) {
        if picks[pair].x != NOT_HELD {
            sum = fma(expert_outputs[pair * arguments.quads + quad], vec4(bitcast<f32>(picks[pair].y)), sum);
        }
    }
    output[at] = sum;
}
