// Applies the norms and RoPE to some heads of one row in each workgroup. It stores the keys and values in the cache,
// and leaves the scaled queries in scratch memory. A *quad* is four channels.
{% set own_arguments %}
    // The members of a KV head are numbered: first the query heads that share it, then its key, and then its value.
    // The last two are left out if nothing is stored.
    members: u32,
    query_stride: u32,
    first_query: u32,
    source_stride: u32,
    first_key: u32,
    first_value: u32,
    rotary_size: u32,
    rotation_stride: u32,
    query_factor: f32,
    // At each of these indices, `norms` has an epsilon and then the gains. Zero stands for no norm.
    query_norm: u32,
    key_norm: u32,
    value_norm: u32,
{% endset %}
{% include "parts/faults" %}
{% include "parts/halves" %}
{% include "parts/heads" %}
@group(0) @binding(1) var<storage> input: array<f32>;
// This has the keys and the values.
@group(0) @binding(2) var<storage> source: array<f32>;
@group(0) @binding(3) var<storage> query_rotations: array<f32>;
@group(0) @binding(4) var<storage> key_rotations: array<f32>;
@group(0) @binding(5) var<storage> norms: array<f32>;
@group(0) @binding(6) var<storage, read_write> cache: array<vec2u>;
@group(0) @binding(7) var<storage, read_write> queries: array<vec2u>;

// Each head gets this many threads.
const LANES = {{ head_lanes }}u;
const THREADS = {{ head_threads }}u;
const KEY = GROUP;
const VALUE = GROUP + 1u;
const QUERY_SIZE = KEY_SIZE{{ " + VALUE_SIZE" if shape.is_latent else "" }};

var<workgroup> squares: array<f32, THREADS>;

struct Head { row: u32, member: u32, start: u32, size: u32, norm: u32 }

fn raw(head: Head, channel: u32) -> f32 {
    if head.member < KEY {
        return input[head.start + channel];
    }
    return source[head.start + channel];
}

// Returns a channel times the gain of its norm.
fn gained(head: Head, channel: u32) -> f32 {
    if head.norm == 0u {
        return raw(head, channel);
    }
    return raw(head, channel) * norms[head.norm + 1u + channel];
}

// Returns what a head has at a `place` of its padded form.
fn rotated(head: Head, place: u32) -> f32 {
    var channel = place;
    {% if shape.is_latent %}
    // The two parts of a latent query are padded as a key and a value are.
    if head.member < KEY && place >= KEY_SIZE {
        channel = select(place + KEY_SIZE - 4u * KEY_QUADS, QUERY_SIZE, place < 4u * KEY_QUADS);
    }
    {% endif %}
    if channel >= head.size {
        return 0.0;
    }
    if channel >= arguments.rotary_size || head.member == VALUE {
        return gained(head, channel);
    }
    let angles = (arguments.first_row + head.row) * arguments.rotation_stride;
    let half = arguments.rotary_size / 2u;
    let is_low = channel < half;
    let pair = select(channel - half, channel, is_low);
    let partner = gained(head, select(pair, pair + half, is_low)) * select(1.0, -1.0, is_low);
    let cosine = select(query_rotations[angles + pair], key_rotations[angles + pair], head.member == KEY);
    let sine = select(query_rotations[angles + half + pair], key_rotations[angles + half + pair], head.member == KEY);
    return fma(gained(head, channel), cosine, partner * sine);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group.x;
    let lane = thread % LANES;
    let index = (group.y * THREADS + thread) / LANES;
    let bound_head = index / arguments.members;
    let member = index % arguments.members;
    let kv_head = arguments.first_kv_head + min(bound_head, arguments.kv_head_count - 1u);
    let query_head = kv_head * GROUP + member;
    let input_row = arguments.first_row + row;
    let query_start = input_row * arguments.query_stride + arguments.first_query + query_head * QUERY_SIZE;
    let key_start = input_row * arguments.source_stride + arguments.first_key + kv_head * KEY_SIZE;
    let value_start = input_row * arguments.source_stride + arguments.first_value + kv_head * VALUE_SIZE;
    var head = Head(row, member, query_start, QUERY_SIZE, arguments.query_norm);
    var quads = QUERY_QUADS;
    if member == KEY {
        head = Head(row, member, key_start, KEY_SIZE, arguments.key_norm);
        quads = KEY_QUADS;
    } else if member == VALUE {
        head = Head(row, member, value_start, VALUE_SIZE, arguments.value_norm);
        quads = VALUE_QUADS;
    }

    var factor = select(1.0, arguments.query_factor, member < KEY);
    if (arguments.query_norm | arguments.key_norm | arguments.value_norm) != 0u {
        var sum = 0.0;
        for (var channel = lane; head.norm != 0u && channel < head.size; channel += LANES) {
            sum = fma(raw(head, channel), raw(head, channel), sum);
        }
        squares[thread] = sum;
        workgroupBarrier();
        sum = 0.0;
        for (var other = 0u; other < LANES; other++) {
            sum += squares[thread - lane + other];
        }
        let mean = select(sum / f32(KEY_SIZE), sum / f32(max(VALUE_SIZE, 1u)), member == VALUE);
        factor /= select(sqrt(mean + norms[head.norm]), 1.0, head.norm == 0u);
    }
    for (var quad = lane; bound_head < arguments.kv_head_count && quad < quads; quad += LANES) {
        let values = factor * vec4({% for lane in range(4) %}rotated(head, 4u * quad + {{ lane }}u), {% endfor %});
        if member < KEY {
            queries[(row * HEADS + query_head) * QUERY_QUADS + quad] = halves(values);
        } else {
            let slab = slab_start(block_table_of(row), position_of(row), bound_head) + (member - KEY) * SLAB_VALUES;
            // The key becomes NaN if either it or its value is not finite. That harms no query that does not see it,
            // since such scores are dropped. The quads of a longer value are dealt to those of the key in turn.
            var is_sound = true;
            for (var own = quad; member == KEY && own < max(KEY_QUADS, VALUE_QUADS); own += KEY_QUADS) {
                for (var channel = 4u * own; channel < 4u * own + 4u; channel++) {
                    is_sound &= is_finite(source[key_start + min(channel + 1u, KEY_SIZE) - 1u])
                        && is_finite(source[value_start + min(channel + 1u, VALUE_SIZE) - 1u]);
                }
            }
            cache[slab + in_slab(position_of(row), quad)] =
                select(vec2(0x7E007E00u), halves(saturated(values)), is_sound);
        }
    }
}
