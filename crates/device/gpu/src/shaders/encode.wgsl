// Encodes one row of activations for a product in each workgroup: as f16 with one scale, or as int8 with a scale for
// each piece of 32 inputs. It also applies the norm, and reorders and rotates the inputs as the weights have been. A
// *quad* is four inputs.
{% include "parts/reduce" %}
{% if is_rotated %}{% include "parts/rotation" %}{% endif %}

struct Arguments { first_row: u32, quads: u32, columns: u32, epsilon: f32 }
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> input: array<vec4f>;
@group(0) @binding(1) var<storage> gains: array<vec4f>;
@group(0) @binding(2) var<storage> order: array<vec4u>;
@group(0) @binding(3) var<storage, read_write> encoded: array<{{ "vec4u" if integers else "vec2u" }}>;
@group(0) @binding(4) var<storage, read_write> scales: array<{{ "vec2u" if integers else "f32" }}>;

fn gained(start: u32, quad: u32) -> vec4f {
    return input[start + quad]{% if has_norm %} * gains[quad]{% endif %};
}

fn ordered(start: u32, quad: u32) -> vec4f {
    {% if is_reordered %}
    let places = order[quad];
    return vec4({% for lane in "xyzw" %}gained(start, places.{{ lane }} / 4u)[places.{{ lane }} % 4u], {% endfor %});
    {% else %}
    return gained(start, quad);
    {% endif %}
}

{% if integers %}
// Each piece takes nine quads instead of eight, which avoids bank conflicts.
var<workgroup> unrounded: array<vec4f, THREADS / 8u * 9u>;

// Rounds one piece to int8. Magnitudes are compared as integers, so that a NaN wins, and reaches the product as the scale.
fn quantize(piece: u32, at: u32, row_scale: f32) {
    var magnitudes = vec4u();
    {% for quad in range(8) %}
    let values_{{ quad }} = unrounded[9u * piece + {{ quad }}u];
    magnitudes = max(magnitudes, bitcast<vec4u>(values_{{ quad }}) & vec4(0x7FFFFFFFu));
    {% endfor %}
    let peak = bitcast<f32>(max(max(max(magnitudes.x, magnitudes.y), max(magnitudes.z, magnitudes.w)), 0x0A000000u));
    var sums = vec2i();
    {% for quad in range(8) %}
    let codes_{{ quad }} = vec4i(round(values_{{ quad }} * (127.0 / peak)));
    sums[{{ quad // 4 }}] += dot(codes_{{ quad }}, vec4i(1));
    {% endfor %}{% for unit in range(2) %}
    encoded[2u * at + {{ unit }}u] = vec4({% for quad in range(4 * unit, 4 * unit + 4) %}pack4xI8(codes_{{ quad }}.xzyw), {% endfor %});
    {% endfor %}
    scales[at] = vec2(bitcast<u32>(peak / 127.0 * row_scale), pack2x16float(vec2f(sums)));
}
{% endif %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let start = (arguments.first_row + group.x) * arguments.quads;
    var totals = vec2f();
    for (var quad = thread; quad < arguments.quads; quad += THREADS) {
        let values = input[start + quad];
        let sizes = abs(gained(start, quad));
        totals = combine(totals, vec2(dot(values, values), max(max(sizes.x, sizes.y), max(sizes.z, sizes.w))));
    }
    totals = sum_and_peak(thread, totals);

    // A power of two brings the peak below 2^12. The rotation can multiply it by 8, and f16 ends at 2^16.
    let exponent = clamp(bitcast<u32>(totals.y) >> 23u, 20u, 254u);
    let factor = bitcast<f32>((265u - exponent) << 23u);
    var scale = bitcast<f32>((exponent - 11u) << 23u);
    {% if has_norm %}scale /= sqrt(totals.x / f32(arguments.columns) + arguments.epsilon);{% endif %}
    for (var first = 0u; first < arguments.quads; first += THREADS) {
        var values = ordered(start, min(first + thread, arguments.quads - 1u)) * factor;
        {% if is_rotated %}values = rotate(thread, values);{% endif %}
        {% if integers %}
        workgroupBarrier();
        unrounded[thread + thread / 8u] = values;
        workgroupBarrier();
        if 8u * thread < min(THREADS, arguments.quads - first) {
            quantize(thread, (group.x * arguments.quads + first) / 8u + thread, scale);
        }
        {% else %}
        if first + thread < arguments.quads {
            encoded[group.x * arguments.quads + first + thread] = vec2(pack2x16float(values.xy), pack2x16float(values.zw));
        }
        {% endif %}
    }
    {% if not integers %}
    if thread == 0u {
        scales[group.x] = scale;
    }
    {% endif %}
}
