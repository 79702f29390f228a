{% include "parts/quads" %}
// Saturates a GPU's memory or one kind of its arithmetic, to measure the peak rate. Each thread keeps several
// independent sums or loads (*chains*) under way. Results are stored so that the compiler must compute them.
const THREADS = {{ threads }}u;

struct Arguments { turns: u32, vectors: u32, seed: u32 }
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> memory: array<vec4u>;
@group(0) @binding(1) var<storage, read_write> results: array<u32>;

{% if unit == "Matrices" %}
var<workgroup> operands: array<f16, SIDE * SIDE>;
var<workgroup> stored: array<f32, SIDE * SIDE>;
{% endif %}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(global_invocation_id) id: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    {% if unit == "Memory" %}
    var sum = vec4u();
    let step = groups.x * THREADS;
    for (var at = id.x; at + {{ chains - 1 }}u * step < arguments.vectors; at += {{ chains }}u * step) {
        sum += {% for chain in range(chains) %}{{ " ^ " if chain else "" }}memory[at + {{ chain }}u * step]{% endfor %};
    }
    results[id.x] = sum.x ^ sum.y ^ sum.z ^ sum.w;
    {% elif unit == "Matrices" %}
    for (var at = thread; at < SIDE * SIDE; at += THREADS) {
        operands[at] = f16(at ^ arguments.seed) * 1e-3;
        stored[at] = f32(at);
    }
    workgroupBarrier();
    let left = coopLoadT<Left>(&operands[0], SIDE);
    let right = coopLoad<Right>(&operands[0], SIDE);
    {% for chain in range(chains) %}
    var sums_{{ chain }} = coopLoadT<Sums>(&stored[0], SIDE * ((arguments.seed >> {{ chain }}u) & 1u));
    {% endfor %}
    for (var turn = 0u; turn < arguments.turns; turn++) {
        {% for chain in range(chains) %}
        sums_{{ chain }} = coopMultiplyAdd(left, right, sums_{{ chain }});
        {% endfor %}
    }
    {% for chain in range(chains) %}
    workgroupBarrier();
    coopStoreT(sums_{{ chain }}, &stored[0], SIDE);
    workgroupBarrier();
    results[id.x] ^= bitcast<u32>(stored[thread % (SIDE * SIDE)]);
    {% endfor %}
    {% else %}
    {% set is_float = unit == "Floats" %}
    let factor = {{ "1.0 / f32(id.x + arguments.seed)" if is_float else "id.x * arguments.seed" }};
    {% for chain in range(chains) %}
    var sums_{{ chain }} = {{ "vec4f" if is_float else "vec4i" }}(vec4(0u, 1u, 2u, 3u) + {{ 4 * chain }}u + id.x);
    {% endfor %}
    for (var turn = 0u; turn < arguments.turns; turn++) {
        {% for chain in range(chains) %}{% if is_float %}
        sums_{{ chain }} = fma(sums_{{ chain }}, vec4(factor), vec4(factor));
        {% else %}
        sums_{{ chain }} += vec4({% for lane in "xyzw" %}dot4I8Packed(bitcast<u32>(sums_{{ chain }}.{{ lane }}), factor), {% endfor %});
        {% endif %}{% endfor %}
    }
    let sum = {% for chain in range(chains) %}{{ " + " if chain else "" }}sums_{{ chain }}{% endfor %};
    results[id.x] = bitcast<u32>(sum.x + sum.y + sum.z + sum.w);
    {% endif %}
}
