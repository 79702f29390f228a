// Stores the key that an indexer has for one row in each workgroup, with a thread for each channel. A row that ends its
// group stores the mean of the group's keys, normalised and rotated. Any other stores its own as it is.
{% set own_arguments %}
    // A launch takes either the rows that end a group, or the others.
    ends_group: u32,
    group_len: u32,
    stride: u32,
    first_key: u32,
    rotary_size: u32,
    rotation_stride: u32,
    // At this index, `norms` has the epsilon and then the gains.
    norm: u32,
    is_layer_norm: u32,
{% endset %}
{% include "parts/halves" %}
{% include "parts/heads" %}
{% include "parts/reduce" %}
@group(0) @binding(1) var<storage> input: array<f32>;
@group(0) @binding(2) var<storage> rotations: array<f32>;
@group(0) @binding(3) var<storage> norms: array<f32>;
@group(0) @binding(4) var<storage> bias: array<f32>;
@group(0) @binding(5) var<storage, read_write> cache: array<vec2u>;

var<workgroup> key: array<f32, THREADS>;

fn cache_index(row: u32, position: u32, quad: u32) -> u32 {
    return slab_start(block_table_of(row), position, 0u) + in_slab(position, quad);
}

fn rotated(row: u32, channel: u32) -> f32 {
    if channel >= arguments.rotary_size || arguments.ends_group == 0u {
        return key[channel];
    }
    let angles = (arguments.first_row + row) * arguments.rotation_stride;
    let half = arguments.rotary_size / 2u;
    let pair = channel % half;
    let partner = select(key[pair], -key[pair + half], channel < half);
    return fma(key[channel], rotations[angles + pair], partner * rotations[angles + half + pair]);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group.x;
    let position = position_of(row);
    if u32((position + 1u) % arguments.group_len == 0u) != arguments.ends_group {
        return;
    }
    let is_channel = thread < KEY_SIZE;
    let channel = min(thread, KEY_SIZE - 1u);
    var value = input[(arguments.first_row + row) * arguments.stride + arguments.first_key + channel];
    if arguments.ends_group == 1u {
        var earlier = 0.0;
        for (var past = position + 1u - arguments.group_len; past < position; past++) {
            earlier += unpack2x16float(cache[cache_index(row, past, channel / 4u)][channel / 2u % 2u])[channel % 2u];
        }
        value = select(0.0, (earlier + value) / f32(arguments.group_len), is_channel);
        if arguments.is_layer_norm == 1u {
            let mean = sum_and_peak(thread, vec2(value)).x / f32(KEY_SIZE);
            value = select(0.0, value - mean, is_channel);
        }
        let squares = sum_and_peak(thread, vec2(value * value)).x;
        value *= norms[arguments.norm + 1u + channel] / sqrt(squares / f32(KEY_SIZE) + norms[arguments.norm]);
        if arguments.is_layer_norm == 1u {
            value += bias[channel];
        }
    }
    key[thread] = select(0.0, value, is_channel);
    workgroupBarrier();
    if thread < KEY_QUADS {
        let values = vec4({% for lane in range(4) %}rotated(row, 4u * thread + {{ lane }}u), {% endfor %});
        cache[cache_index(row, position, thread)] = halves(saturated(values));
    }
}
