// Applies the QK norm and RoPE to some heads of one row in each workgroup. It stores the keys and values in the cache,
// and leaves the queries for fold.wgsl, scaled so that softmax can use `exp2`. A *quad* is four channels.
{% include "parts/faults" %}
{% include "parts/heads" %}
@group(0) @binding(1) var<storage> qkv: array<f32>;
@group(0) @binding(2) var<storage> query_rotations: array<f32>;
@group(0) @binding(3) var<storage> key_rotations: array<f32>;
@group(0) @binding(4) var<storage> query_gains: array<f32>;
@group(0) @binding(5) var<storage> key_gains: array<f32>;
@group(0) @binding(6) var<storage, read_write> cache: array<vec2u>;
@group(0) @binding(7) var<storage, read_write> queries: array<vec2u>;

// Each head gets this many threads.
const LANES = {{ head_lanes }}u;
const THREADS = {{ head_threads }}u;
// The members of a KV head are numbered: first the query heads that share it, then its key, and then its value.
const KEY = GROUP;
const VALUE = GROUP + 1u;

var<workgroup> squares: array<f32, THREADS>;

// Clamps to the range of f16, NaN included. Values must be finite, since a later owner of the block multiplies what is left
// there by zero.
fn saturated(values: vec4f) -> vec4f {
    let bits = bitcast<vec4u>(values);
    return bitcast<vec4f>((bits & vec4(0x80000000u)) | min(bits & vec4(0x7FFFFFFFu), vec4(0x477FE000u)));
}

fn halves(values: vec4f) -> vec2u {
    return vec2(pack2x16float(values.xy), pack2x16float(values.zw));
}

fn size_of(member: u32) -> u32 {
    return select(KEY_SIZE, VALUE_SIZE, member == VALUE);
}

// Returns a channel of the head at `start`, times the gain of its norm.
fn gained(start: u32, member: u32, channel: u32) -> f32 {
    if arguments.has_norms == 0u || member == VALUE {
        return qkv[start + channel];
    }
    return qkv[start + channel] * select(query_gains[channel], key_gains[channel], member == KEY);
}

fn rotated(row: u32, start: u32, member: u32, channel: u32) -> f32 {
    if channel >= size_of(member) {
        return 0.0;
    }
    if channel >= arguments.rotary_size || member == VALUE {
        return gained(start, member, channel);
    }
    let angles = (arguments.first_row + row) * arguments.rotation_stride;
    let half = arguments.rotary_size / 2u;
    let is_low = channel < half;
    let pair = select(channel - half, channel, is_low);
    let partner = gained(start, member, select(pair, pair + half, is_low)) * select(1.0, -1.0, is_low);
    let cosine = select(query_rotations[angles + pair], key_rotations[angles + pair], member == KEY);
    let sine = select(query_rotations[angles + half + pair], key_rotations[angles + half + pair], member == KEY);
    return fma(gained(start, member, channel), cosine, partner * sine);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group.x;
    let lane = thread % LANES;
    let index = (group.y * THREADS + thread) / LANES;
    let bound_head = index / (VALUE + 1u);
    let member = index % (VALUE + 1u);
    let kv_head = arguments.first_kv_head + min(bound_head, arguments.kv_head_count - 1u);
    let head = select(HEADS + kv_head, kv_head * GROUP + member, member < KEY);
    let row_start = (arguments.first_row + row) * QKV_STRIDE;
    let value_start = row_start + (HEADS + KV_HEADS) * KEY_SIZE + kv_head * VALUE_SIZE;
    let start = select(row_start + head * KEY_SIZE, value_start, member == VALUE);

    var factor = select(1.0, LOG2_E * arguments.score_scale, member < KEY);
    if arguments.has_norms == 1u {
        var sum = 0.0;
        for (var channel = lane; channel < size_of(member); channel += LANES) {
            sum = fma(qkv[start + channel], qkv[start + channel], sum);
        }
        squares[thread] = sum;
        workgroupBarrier();
        sum = 0.0;
        for (var other = 0u; other < LANES; other++) {
            sum += squares[thread - lane + other];
        }
        factor /= select(sqrt(sum / f32(KEY_SIZE) + arguments.epsilon), 1.0, member == VALUE);
    }
    let quads = select(KEY_QUADS, VALUE_QUADS, member == VALUE);
    for (var quad = lane; bound_head < arguments.kv_head_count && quad < quads; quad += LANES) {
        let values = factor * vec4({% for lane in range(4) %}rotated(row, start, member, 4u * quad + {{ lane }}u), {% endfor %});
        if member < KEY {
            queries[(row * HEADS + head) * KEY_QUADS + quad] = halves(values);
        } else {
            let slab = slab_start(block_table_of(row), position_of(row), bound_head) + (member - KEY) * SLAB_VALUES;
            // The key becomes NaN if either it or its value is not finite. That harms no query that does not see it, since
            // such scores are dropped. The quads of a longer value are dealt to those of the key in turn.
            var is_sound = true;
            for (var own = quad; member == KEY && own < max(KEY_QUADS, VALUE_QUADS); own += KEY_QUADS) {
                for (var channel = 4u * own; channel < 4u * own + 4u; channel++) {
                    is_sound &= is_finite(qkv[start + min(channel, KEY_SIZE - 1u)]) && is_finite(qkv[value_start + min(channel, VALUE_SIZE - 1u)]);
                }
            }
            cache[slab + in_slab(position_of(row), quad)] = select(vec2(0x7E007E00u), halves(saturated(values)), is_sound);
        }
    }
}
