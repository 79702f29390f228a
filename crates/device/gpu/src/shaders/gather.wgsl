// Copies one slab of the positions that a row sees in sparse attention, for one KV head, in each workgroup. Each row of
// the round gets a block of its own, which holds those positions in rising order.
{% set own_arguments %}
    round_start: u32,
    selection_stride: u32,
    group_len: u32,
    groups: u32,
{% endset %}
{% include "parts/heads" %}
@group(0) @binding(1) var<storage> selection: array<f32>;
@group(0) @binding(2) var<storage> cache: array<vec4u>;
@group(0) @binding(3) var<storage, read_write> gathered: array<vec4u>;

const THREADS = 128u;
const SLAB_QUADS = SLAB * (KEY_QUADS + VALUE_QUADS);

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let row = arguments.round_start + group.z;
    let len = arguments.group_len;
    let candidates = (position_of(row) + 1u) / len;
    let chosen = min(candidates, arguments.groups);
    let seen = chosen * len + (position_of(row) + 1u) % len;
    if group.x * SLAB >= seen {
        return;
    }
    // A thread copies two quads at a time, all of one position. The last position also fills the rest of its slab,
    // whose values get no weight but must be finite.
    let place = min(group.x * SLAB + 2u * thread / CHUNK_QUADS % SLAB, seen - 1u);
    var source_group = candidates;
    if place / len < chosen {
        // The clamp keeps the reads within the sequence, whatever the buffer holds.
        let number = selection[(arguments.first_row + row) * arguments.selection_stride + place / len];
        source_group = min(u32(number), candidates - 1u);
    }
    let position = source_group * len + place % len;
    let source = slab_start(block_table_of(row), position, group.y);
    let destination = ((group.z * groups.y + group.y) * groups.x + group.x) * SLAB_QUADS;
    for (var at = 2u * thread; at < SLAB_QUADS; at += 2u * THREADS) {
        let quad = at / (SLAB * CHUNK_QUADS) * CHUNK_QUADS + at % CHUNK_QUADS;
        gathered[(destination + at) / 2u] = cache[(source + in_slab(position, quad)) / 2u];
    }
}
