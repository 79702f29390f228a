// Replaces the column that each row has sampled by the id of that column's token. A workgroup takes one row.
const NO_TOKEN = 0xFFFFFFFFu;

struct Arguments { first_slot: u32 }
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> token_ids: array<f32>;
@group(0) @binding(1) var<storage, read_write> answers: array<u32>;

@compute @workgroup_size(1)
fn main(@builtin(workgroup_id) group: vec3u) {
    let slot = arguments.first_slot + group.x;
    if answers[slot] != NO_TOKEN {
        answers[slot] = u32(token_ids[answers[slot]]);
    }
}
