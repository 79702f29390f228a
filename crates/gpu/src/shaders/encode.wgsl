// One workgroup turns one row of activations into f16 and a scale, with the norm and int8's rotation fused in.
const THREADS = 256u;
{% if int8 %}{% include "rotation" %}{% endif %}

struct Arguments { first_row: u32, quads: u32, columns: u32, epsilon: f32 }
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> input: array<vec4f>;
@group(0) @binding(1) var<storage> gains: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> encoded: array<vec2u>;
@group(0) @binding(3) var<storage, read_write> row_scales: array<f32>;

// A sum of squares, and a largest magnitude.
var<workgroup> by_thread: array<vec2f, THREADS>;
var<workgroup> by_sixteen: array<vec2f, 16>;

fn combine(a: vec2f, b: vec2f) -> vec2f {
    return vec2(a.x + b.x, max(a.y, b.y));
}

fn gained(values: vec4f, quad: u32) -> vec4f {
    return values{% if norm %} * gains[quad]{% endif %};
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let start = (arguments.first_row + group.x) * arguments.quads;
    var totals = vec2f();
    for (var quad = thread; quad < arguments.quads; quad += THREADS) {
        let values = input[start + quad];
        let sizes = abs(gained(values, quad));
        totals = combine(totals, vec2(dot(values, values), max(max(sizes.x, sizes.y), max(sizes.z, sizes.w))));
    }
    by_thread[thread] = totals;
    workgroupBarrier();
    if thread < 16u {
        for (var part = 1u; part < 16u; part++) {
            totals = combine(totals, by_thread[thread + 16u * part]);
        }
        by_sixteen[thread] = totals;
    }
    workgroupBarrier();
    totals = vec2f();
    for (var part = 0u; part < 16u; part++) {
        totals = combine(totals, by_sixteen[part]);
    }

    // A power of two brings the peak below 2^12. The rotation can multiply it by 8, and f16 ends at 2^16.
    let exponent = clamp(bitcast<u32>(totals.y) >> 23u, 20u, 254u);
    let factor = bitcast<f32>((265u - exponent) << 23u);
    if thread == 0u {
        var scale = bitcast<f32>((exponent - 11u) << 23u);
        {% if norm %}scale /= sqrt(totals.x / f32(arguments.columns) + arguments.epsilon);{% endif %}
        row_scales[group.x] = scale;
    }
    for (var first = 0u; first < arguments.quads; first += THREADS) {
        let quad = min(first + thread, arguments.quads - 1u);
        var values = gained(input[start + quad], quad) * factor;
        {% if int8 %}values = rotate(thread, values);{% endif %}
        if first + thread < arguments.quads {
            encoded[group.x * arguments.quads + quad] = vec2(pack2x16float(values.xy), pack2x16float(values.zw));
        }
    }
}
