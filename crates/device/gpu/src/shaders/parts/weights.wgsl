// Reads packed weights in any of the formats that format.rs describes. One fetch loads 16 bytes of codes, or 32 in a
// *wide* block, which has 8-bit codes where the rest of its weight row has 4-bit ones. A *quad* is four weights, and a
// *level* is the integer that a code stands for.
const FETCH_QUADS = {{ fetch_quads }}u;
{% set groups = 0 if not format.group else 2 if format.group < 4 * fetch_quads else 1 %}

@group(0) @binding(0) var<storage> weights: array<vec4u>;
@group(0) @binding(1) var<storage> scales_and_biases: array<vec4f>;
@group(0) @binding(2) var<storage> group_scales: array<u32>;
@group(0) @binding(3) var<storage> block_places: array<u32>;

// This holds words just as they were loaded. Computing anything from them would make the thread wait for the loads.
struct Fetched {
    codes: vec4u,
    {% if format.is_mixed %}more_codes: vec4u, is_wide: bool,{% endif %}
    {% if groups %}scale_words: vec2u, scale_shifts: vec2u,{% endif %}
}

fn fetch_weights(expert: u32, column: u32, quad: u32) -> Fetched {
    let weight_row = expert * arguments.columns + column;
    var fetched = Fetched();
    {% if format.is_mixed %}
    let place = block_places[(expert * arguments.quads + quad) / 16u];
    fetched.is_wide = (place & 1u) == 1u;
    let at = weight_row * arguments.row_vectors + (place >> 1u) + ((quad / 8u % 2u) << (place & 1u));
    fetched.codes = weights[at];
    fetched.more_codes = weights[at + (place & 1u)];
    {% else %}
    fetched.codes = weights[weight_row * arguments.row_vectors + quad / FETCH_QUADS];
    {% endif %}
    {% for group in range(groups) %}
    {
        let group = weight_row * (arguments.quads / {{ format.group // 4 }}u) + quad / {{ format.group // 4 }}u + {{ group }}u;
        fetched.scale_words[{{ group }}] = group_scales[group{{ "" if format.has_minima else " / 2u" }}];
        fetched.scale_shifts[{{ group }}] = {{ "0u" if format.has_minima else "group % 2u * 16u" }};
    }
    {% endfor %}
    return fetched;
}

// Returns the scale and the minimum of the group that one of a fetch's quads belongs to.
fn weight_factors(fetched: Fetched, quad: u32) -> vec2f {
    {% if groups %}
    let group = {{ "quad / 4u" if groups == 2 else "0u" }};
    let halves = unpack2x16float(fetched.scale_words[group] >> fetched.scale_shifts[group]);
    return vec2(halves.x, {{ "halves.y" if format.has_minima else "0.0" }});
    {% else %}
    return vec2(1.0, 0.0);
    {% endif %}
}

{% if has_table %}
// This table turns a byte of two codes into two bytes of levels.
var<workgroup> level_pairs: array<u32, 256>;

fn level(code: u32) -> u32 {
    const WORDS = vec4u({% for word in level_words %}{{ word }}u, {% endfor %});
    let word = select(select(WORDS.x, WORDS.y, code >= 4u), select(WORDS.z, WORDS.w, code >= 12u), code >= 8u);
    return (word >> (code % 4u * 8u)) & 255u;
}
{% endif %}

// All threads must call this before they use any weights.
fn prepare_weights(thread: u32) {
    {% if has_table %}
    for (var byte = thread; byte < 256u; byte += THREADS) {
        level_pairs[byte] = level(byte & 15u) | (level(byte >> 4u) << 8u);
    }
    workgroupBarrier();
    {% endif %}
}

{% if format.bits == 16 %}
fn weight_quad(fetched: Fetched, quad: u32) -> Quad {
    return quad_from_halves(select(fetched.codes.xy, fetched.codes.zw, quad == 1u));
}
{% else %}
// Returns the levels of one of a fetch's quads as four signed bytes, in the order 0, 2, 1, 3.
fn weight_levels(fetched: Fetched, quad: u32) -> u32 {
    {% if format.bits == 8 %}
    return fetched.codes[quad];
    {% else %}
    {% if has_table %}
    let codes = fetched.codes[quad / 2u] >> (quad % 2u * 16u);
    let levels = level_pairs[codes & 255u] | (level_pairs[(codes >> 8u) & 255u] << 16u);
    {% else %}
    let codes = (fetched.codes[quad / 2u] >> (quad % 2u * 4u)) & 0x0F0F0F0Fu;
    let levels = (codes + {{ 128 + format.levels[0] }}u * 0x01010101u) ^ 0x80808080u;
    {% endif %}
    return {{ "select(levels, select(fetched.codes, fetched.more_codes, quad >= 4u)[quad % 4u], fetched.is_wide)" if format.is_mixed else "levels" }};
    {% endif %}
}

// Widens a quad without converting integers: with the exponent of 1024 above it, a byte is the f16 1024 + byte.
fn weight_quad(fetched: Fetched, quad: u32) -> Quad {
    let bytes = weight_levels(fetched, quad);
    let levels = quad_from_halves((vec2(bytes, bytes >> 8u) & vec2(0x00FF00FFu)) ^ vec2(0x64806480u)) - Quad(1152.0);
    {% if groups %}
    let factors = vec2<Channel>(weight_factors(fetched, quad));
    return {{ "fma(levels, Quad(factors.x), Quad(factors.y))" if format.has_minima else "levels * factors.x" }};
    {% else %}
    return levels;
    {% endif %}
}
{% endif %}
