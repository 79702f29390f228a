// Finds the likeliest tokens of a row without sorting it. A *quad* is four neighbouring logits, and a *fault* is a NaN
// or plus infinity.
//
// Tokens are ordered by a pair of integers: a key that sorts as the logits do, and then a tie-breaker that favours the
// lower id. An *edge* is such a pair used as a cut-off, and a token *reaches* it if its own pair is at least as large.
// Top-k and top-p find their edges by radix selection.
{% from "parts/scan" import scan %}
{% include "parts/reduce" %}
const NOT_FINITE = 0xFFFFFFFFu;
// These are the keys of the lowest finite logit and of infinity. A masked token has minus infinity, just below the first.
const LOWEST = 0x00800000u;
const INFINITE = 0xFF800000u;

// The tasks start at this index of `tables`. A row of logits has `quads`, and ids from `limit` on do not count.
struct Arguments { tasks: u32, quads: u32, limit: u32 }
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> tables: array<u32>;
@group(0) @binding(1) var<storage> logits: array<vec4u>;
@group(0) @binding(2) var<storage, read_write> answers: array<u32>;

var<private> row_start: u32;

fn all_keys(bits: vec4u) -> vec4u {
    return select(bits | vec4(0x80000000u), ~bits, bits > vec4(0x80000000u));
}

// Ids beyond the limit get the lowest key of all.
fn keys_of(bits: vec4u, quad: u32) -> vec4u {
    return select(vec4u(), all_keys(bits), vec4(0u, 1u, 2u, 3u) + 4u * quad < vec4(arguments.limit));
}

fn logits_of(keys: vec4u) -> vec4f {
    return bitcast<vec4f>(select(~keys, keys & vec4(0x7FFFFFFFu), keys >= vec4(0x80000000u)));
}

fn ties_of(quad: u32) -> vec4u {
    return ~(vec4(0u, 1u, 2u, 3u) + 4u * quad) << vec4(8u);
}

fn reach(keys: vec4u, quad: u32, edge: vec2u) -> vec4<bool> {
    return select(keys > vec4(edge.x), ties_of(quad) >= vec4(edge.y), keys == vec4(edge.x));
}

// Returns the softmax weights of the tokens that reach `edge`. With a scale of zero each weighs one, so sums count them.
fn weights_of(keys: vec4u, quad: u32, edge: vec2u, peak: f32, scale: f32) -> vec4f {
    let weights = select(exp(max((logits_of(keys) - peak) * scale, vec4(-200.0))), vec4(1.0), scale == 0.0);
    return select(vec4f(), weights, reach(keys, quad, edge));
}

struct Survey {
    // This id is `NOT_FINITE` if the row has a fault, or nothing but minus infinity.
    likeliest: u32,
    peak: f32,
    // The largest key among this thread's quads.
    own_key: u32,
}

// Finds the likeliest token of the row, and its logit.
fn survey(thread: u32) -> Survey {
    var best = 0u;
    var best_id = 0u;
    var has_fault = false;
    {% call scan(8) %}
    has_fault |= any(all_keys(bits) - (LOWEST - 1u) >= vec4(INFINITE - (LOWEST - 1u)));
    let keys = keys_of(bits, quad);
    {% for lane in range(4) %}
    best_id = select(best_id, 4u * quad + {{ lane }}u, keys[{{ lane }}] > best);
    best = max(best, keys[{{ lane }}]);
    {% endfor %}{% endcall %}
    let peak = largest(thread, select(best, INFINITE, has_fault));
    let id = ~largest(thread, select(0u, ~best_id, best == peak));
    return Survey(select(NOT_FINITE, id, peak >= LOWEST && peak < INFINITE), logits_of(vec4(peak)).x, best);
}

// Returns the total weight of the tokens that reach `edge`.
fn mass(thread: u32, edge: vec2u, peak: f32, scale: f32) -> f32 {
    var sums = vec4f();
    {% call scan(4) %}
    sums += weights_of(keys_of(bits, quad), quad, edge, peak, scale);
    {% endcall %}
    return sum_and_peak(thread, vec2((sums.x + sums.y) + (sums.z + sums.w))).x;
}

fn raised(edge: vec2u, key: u32) -> vec2u {
    return select(edge, vec2(key, 0u), key > edge.x);
}

// A bin adds weights in fixed point, which gives the same sum in any order. Each weight is split into 13 coarse bits
// and 13 fine ones, which are summed separately.
const UNIT = 8192.0;
struct Bin { members: atomic<u32>, coarse: atomic<u32>, fine: atomic<u32> }
var<workgroup> bins: array<Bin, THREADS>;

struct Choice { bin: u32, left: f32, is_final: u32 }
var<workgroup> choice: Choice;

// Returns the bin in which the weights, from the likeliest down, reach `wanted`, and how much is left to find within it.
fn choose_bin(wanted: f32) -> Choice {
    var chosen = Choice(0u, wanted, 1u);
    var left = max(wanted, 1e-30);
    for (var bin = THREADS; bin > 0u && left > 0.0; bin--) {
        let members = atomicLoad(&bins[bin - 1u].members);
        let weight = (f32(atomicLoad(&bins[bin - 1u].coarse)) + f32(atomicLoad(&bins[bin - 1u].fine)) / UNIT) / UNIT;
        if members > 0u {
            chosen = Choice(bin - 1u, left, u32(members == 1u || weight <= left));
            left -= weight;
        }
    }
    return chosen;
}

// Raises `edge` so that it keeps the fewest tokens whose weights reach `wanted`. Each pass over the row finds one byte of it.
fn narrow(thread: u32, edge: vec2u, peak: f32, scale: f32, wanted: f32) -> vec2u {
    var found = vec2u();
    var known = vec2u();
    var left = wanted;
    for (var byte = 0u; byte < 7u; byte++) {
        let shift = 24u - byte % 4u * 8u;
        atomicStore(&bins[thread].members, 0u);
        atomicStore(&bins[thread].coarse, 0u);
        atomicStore(&bins[thread].fine, 0u);
        workgroupBarrier();
        {% call scan(4) %}
        let keys = keys_of(bits, quad);
        let differences = ((keys & vec4(known.x)) ^ vec4(found.x)) | ((ties_of(quad) & vec4(known.y)) ^ vec4(found.y));
        let is_member = select(vec4(false), reach(keys, quad, edge), differences == vec4u());
        if any(is_member) {
            let weights = vec4u(round(weights_of(keys, quad, edge, peak, scale) * (UNIT * UNIT)));
            let digits = (select(keys, ties_of(quad), byte >= 4u) >> vec4(shift)) & vec4(255u);
            for (var lane = 0u; lane < 4u; lane++) {
                if is_member[lane] {
                    atomicAdd(&bins[digits[lane]].members, 1u);
                    atomicAdd(&bins[digits[lane]].coarse, weights[lane] / u32(UNIT));
                    atomicAdd(&bins[digits[lane]].fine, weights[lane] % u32(UNIT));
                }
            }
        }
        {% endcall %}
        workgroupBarrier();
        if thread == 0u {
            choice = choose_bin(left);
        }
        let chosen = workgroupUniformLoad(&choice);
        let in_word = select(vec2(1u, 0u), vec2(0u, 1u), byte >= 4u);
        found |= in_word * (chosen.bin << shift);
        known |= in_word * (255u << shift);
        left = chosen.left;
        if chosen.is_final == 1u {
            break;
        }
    }
    return select(edge, found, found.x > edge.x || (found.x == edge.x && found.y > edge.y));
}

// Raises `edge` so that it keeps the `count` likeliest tokens.
fn narrow_to_count(thread: u32, edge: vec2u, seen: Survey, count: u32) -> vec2u {
    // Every thread has a token that reaches this key, so it is a bound that leaves few tokens to count.
    let least = ~largest(thread, ~seen.own_key);
    return narrow(thread, raised(edge, select(0u, least, count <= THREADS)), seen.peak, 0.0, f32(count));
}
