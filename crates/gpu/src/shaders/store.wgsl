// One workgroup stores one row's keys and values.
{% include "heads" %}
{% include "rope" %}
@group(0) @binding(3) var<storage, read_write> cache: array<vec2u>;

// The cache must stay finite: a later owner of the block multiplies what is left there by zero.
fn saturated(values: vec4f) -> vec4f {
    let bits = bitcast<vec4u>(values);
    return bitcast<vec4f>((bits & vec4(0x80000000u)) | min(bits & vec4(0x7FFFFFFFu), vec4(0x477FE000u)));
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let position = position_of(group.x);
    for (var index = thread; index < 2u * KV_HEADS * HEAD_QUADS; index += 256u) {
        let head = index / HEAD_QUADS;
        let values = saturated(head_quad(group.x, HEADS + head, index % HEAD_QUADS));
        let slab = slab_start(block_table_of(group.x), position, head % KV_HEADS);
        let at = slab + head / KV_HEADS * SLAB * HEAD_QUADS + in_slab(position, index % HEAD_QUADS);
        cache[at] = vec2(pack2x16float(values.xy), pack2x16float(values.zw));
    }
}
