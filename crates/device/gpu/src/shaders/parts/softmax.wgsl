// Runs an online softmax in each workgroup, for up to 16 queries of one KV head. For each tile of positions it
// multiplies the queries by the keys, turns the scores into weights, and multiplies those by the values. A *quad* is
// four channels, and geometry.rs defines slabs. A latent query is as wide as a key and a value together, which follow
// each other in a slab.
//
// The kernel that includes this has the arguments `tasks` and `task_count`, and defines `seen_by`, `tile_after`,
// `adjusted` and `finish`.
{% from "parts/arrays" import get, matrix, put, quads %}
@group(0) @binding(1) var<storage> all_queries: array<vec2u>;
@group(0) @binding(2) var<storage> cache: {{ quads("f16") if cooperative else "array<vec2u>" }};

// This is what a query has besides its weighted values, after the tiles from `first_start` on.
struct Folded { row: u32, head: u32, first_start: u32, peak: f32, weight_sum: f32 }

const QUERIES = {{ task_queries }}u;
const TILE = {{ tile_positions }}u;
// Each query gets this many threads. Each of them has eight of its scores, and every eighth quad of its output.
const LANES = 8u;
const THREADS = QUERIES * LANES;
const QUERY_STRIDE = QUERY_QUADS + 2u;
const WEIGHT_STRIDE = TILE / 4u + 2u;
const NO_SCORE = -1e30;
// Wide heads take their values in several *passes* of this many quads, so that the sums fit beside the queries. Their
// matrices are too many to be fetched ahead into registers.
{% set is_wide = query_quads > 64 or value_quads > 64 %}
{% set pass_quads = 32 if is_wide else value_quads %}
const SUM_STRIDE = max(TILE / 4u, {{ pass_quads }}u) + 1u;
{% set own_quads = (value_quads + 7) // 8 %}

var<workgroup> queries: {{ quads("f16", "QUERIES * QUERY_STRIDE") if cooperative else "array<vec2u, QUERIES * QUERY_STRIDE>" }};
var<workgroup> weights: {{ quads("Channel", "QUERIES * WEIGHT_STRIDE") }};
// This holds the result of each product in turn: first the tile's scores, and then its weighted values.
var<workgroup> sums: {{ quads("f32", "QUERIES * SUM_STRIDE") }};
var<workgroup> lane_values: array<f32, THREADS>;
var<private> slabs: array<u32, TILE / SLAB>;

// Returns where the slabs of the tile at `start` are in the cache. `seen` is the first and the last position that any
// of the queries attends to. A slab outside that range gets no weight, so the nearest one inside is read instead.
fn tile_slabs(block_table: u32, start: u32, seen: vec2u, bound_head: u32) -> array<u32, TILE / SLAB> {
    return array({% for slab in range(4) %}slab_start(block_table, clamp(start + {{ slab }}u * SLAB, seen.x, seen.y), bound_head),{% endfor %});
}

fn sum_at(at: u32) -> vec4f {
    return {{ get("sums", "at") }};
}

{% if cooperative %}
// If the driver makes subgroups narrower, there are more of them, and those beyond this number stay idle.
const SUBGROUPS = THREADS / {{ cooperative.subgroup_size }}u;
// A fragment is one cooperative matrix of a result. The queries take this many fragments.
const QUERY_FRAGMENTS = QUERIES / SIDE;

fn in_tile(position: u32, quad: u32) -> u32 {
    let slab = position / SLAB;
    let start = select(select(slabs[0], slabs[1], slab == 1u), select(slabs[2], slabs[3], slab == 3u), slab > 1u);
    return start + in_slab(position, quad);
}

fn score(subgroup: u32, count: u32) {
    for (var fragment = subgroup; subgroup < SUBGROUPS && fragment < QUERY_FRAGMENTS * TILE / SIDE; fragment += SUBGROUPS) {
        let query = fragment % QUERY_FRAGMENTS * SIDE;
        let position = fragment / QUERY_FRAGMENTS * SIDE;
        {% if is_wide %}
        var sum = Sums();
        for (var quad = 0u; quad < QUERY_QUADS; quad += SIDE / 4u) {
            sum = coopMultiplyAdd(
                coopLoadT<Left>({{ matrix("queries", "query * QUERY_STRIDE + quad", "QUERY_STRIDE") }}),
                coopLoad<Right>({{ matrix("cache", "in_tile(position, quad)", "CHUNK_QUADS") }}),
                sum,
            );
        }
        {% else %}
        {% for quad in range(0, query_quads, cooperative.side // 4) %}
        let keys_{{ quad }} = coopLoad<Right>({{ matrix("cache", "in_tile(position, " ~ quad ~ "u)", "CHUNK_QUADS") }});
        {% endfor %}
        var sum = Sums();
        {% for quad in range(0, query_quads, cooperative.side // 4) %}
        sum = coopMultiplyAdd(
            coopLoadT<Left>({{ matrix("queries", "query * QUERY_STRIDE + " ~ quad ~ "u", "QUERY_STRIDE") }}),
            keys_{{ quad }},
            sum,
        );
        {% endfor %}{% endif %}
        coopStoreT(sum, {{ matrix("sums", "query * SUM_STRIDE + position / 4u", "SUM_STRIDE") }});
    }
}

fn weigh_values(subgroup: u32, count: u32, first_quad: u32, quads: u32) {
    for (var fragment = subgroup; subgroup < SUBGROUPS && fragment < QUERY_FRAGMENTS * quads * 4u / SIDE;
        fragment += SUBGROUPS) {
        let query = fragment % QUERY_FRAGMENTS * SIDE;
        let quad = fragment / QUERY_FRAGMENTS * SIDE / 4u;
        var sum = Sums();
        for (var position = 0u; position < TILE; position += SIDE) {
            sum = coopMultiplyAdd(
                coopLoadT<Left>({{ matrix("weights", "query * WEIGHT_STRIDE + position / 4u", "WEIGHT_STRIDE") }}),
                coopLoadT<Right>(
                    {{ matrix("cache", "SLAB_VALUES + in_tile(position, first_quad + quad)", "CHUNK_QUADS") }}
                ),
                sum,
            );
        }
        coopStoreT(sum, {{ matrix("sums", "query * SUM_STRIDE + quad", "SUM_STRIDE") }});
    }
}
{% else %}
fn score(thread: u32, count: u32) {
    for (var index = thread; index < count * TILE / 4u; index += THREADS) {
        let query = index / (TILE / 4u);
        let position = index % (TILE / 4u) * 4u;
        let keys = slabs[position / SLAB];
        var sum = vec4f();
        for (var quad = 0u; quad < QUERY_QUADS; quad++) {
            let left = quad_from_halves(queries[query * QUERY_STRIDE + quad]);
            {% for lane in range(4) %}
            sum[{{ lane }}] = add_dot(sum[{{ lane }}], left, quad_from_halves(cache[keys + in_slab(position + {{ lane }}u, quad)]));
            {% endfor %}
        }
        sums[query * SUM_STRIDE + position / 4u] = sum;
    }
}

fn weigh_values(thread: u32, count: u32, first_quad: u32, quads: u32) {
    for (var index = thread; index < count * quads; index += THREADS) {
        let query = index / quads;
        var sum = vec4f();
        for (var position = 0u; position < TILE; position += 4u) {
            let left = vec4f(weights[query * WEIGHT_STRIDE + position / 4u]);
            let values = slabs[position / SLAB] + SLAB_VALUES + in_slab(position, first_quad + index % quads);
            {% for lane in range(4) %}
            sum = fma(vec4(left[{{ lane }}]), vec4f(quad_from_halves(cache[values + {{ lane }}u * CHUNK_QUADS])), sum);
            {% endfor %}
        }
        sums[query * SUM_STRIDE + index % quads] = sum;
    }
}
{% endif %}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(num_workgroups) groups: vec3u,
    @builtin(local_invocation_index) thread: u32,
    {% if cooperative %}@builtin(subgroup_id) unit: u32,{% endif %}
) {
    {% if not cooperative %}let unit = thread;{% endif %}
    let task = group.z * groups.x + group.x;
    if task >= arguments.task_count {
        return;
    }
    // Queries are numbered by row, and within a row by their place in the KV head's group.
    let first_query = tables[arguments.tasks + 3u * task];
    let count = tables[arguments.tasks + 3u * task + 1u];
    let first_start = tables[arguments.tasks + 3u * task + 2u];
    let seen = vec2(seen_by(first_query / GROUP).x, seen_by((first_query + count - 1u) / GROUP).y);

    let query = thread / LANES;
    let lane = thread % LANES;
    let row = (first_query + min(query, count - 1u)) / GROUP;
    let head = (arguments.first_kv_head + group.y) * GROUP + (first_query + query) % GROUP;
    let position = position_of(row);
    let window = seen_by(row);
    let block_table = block_table_of(row);
    for (var quad = lane; quad < QUERY_QUADS; quad += LANES) {
        let halves = all_queries[(row * HEADS + head) * QUERY_QUADS + quad];
        {{ put("queries", "query * QUERY_STRIDE + quad", "quad_from_halves(halves)" if cooperative else "halves") }}
    }

    var peak = NO_SCORE;
    var weight_sum = 0.0;
    {% for own in range(own_quads) %}
    var weighted_{{ own }} = vec4f();
    {% endfor %}
    var next_slabs = tile_slabs(block_table, first_start, seen, group.y);
    for (var start = first_start; start <= seen.y;) {
        let next = tile_after(start);
        slabs = next_slabs;
        next_slabs = tile_slabs(block_table, next, seen, group.y);
        {% if cooperative and not is_wide %}
        {% set value_fragments = 16 // cooperative.side * value_quads * 4 // cooperative.side %}
        {% set turns = (value_fragments * cooperative.subgroup_size + 127) // 128 %}
        // The values are fetched first, so that they arrive while the weights are computed.
        {% for turn in range(turns) %}
        let fragment_{{ turn }} = min(unit + {{ turn }}u * SUBGROUPS, {{ value_fragments - 1 }}u);
        {% for position in range(0, 64, cooperative.side) %}
        let values_{{ turn }}_{{ position }} = coopLoadT<Right>({{ matrix("cache", "SLAB_VALUES + in_tile(" ~ position ~ "u, fragment_" ~ turn ~ " / QUERY_FRAGMENTS * SIDE / 4u)", "CHUNK_QUADS") }});
        {% endfor %}{% endfor %}{% endif %}
        workgroupBarrier();
        score(unit, count);
        workgroupBarrier();

        // Positions before the window wrap round to large numbers.
        let into_window = vec4(0u, 1u, 2u, 3u) + start + 8u * lane - window.x;
        let last_in_window = vec4(window.y - window.x);
        let is_seen = array(into_window <= last_in_window, into_window + 4u <= last_in_window);
        let distance = i32(start + 8u * lane) - i32(position);
        let scores = query * SUM_STRIDE + 2u * lane;
        let low = select(vec4(NO_SCORE), adjusted(sum_at(scores), head, distance), is_seen[0]);
        let high = select(vec4(NO_SCORE), adjusted(sum_at(scores + 1u), head, distance + 4), is_seen[1]);
        let larger = max(low, high);
        lane_values[thread] = max(max(larger.x, larger.y), max(larger.z, larger.w));
        workgroupBarrier();

        let earlier_peak = peak;
        for (var other = 0u; other < LANES; other++) {
            peak = max(peak, lane_values[query * LANES + other]);
        }
        let shrink = select(exp2(earlier_peak - peak), 1.0, earlier_peak == peak);
        let low_weights = Quad(select(vec4f(), exp2(low - peak), is_seen[0]));
        let high_weights = Quad(select(vec4f(), exp2(high - peak), is_seen[1]));
        {{ put("weights", "query * WEIGHT_STRIDE + 2u * lane", "low_weights") }}
        {{ put("weights", "query * WEIGHT_STRIDE + 2u * lane + 1u", "high_weights") }}
        let both = vec4f(low_weights) + vec4f(high_weights);
        weight_sum = fma(weight_sum, shrink, (both.x + both.y) + (both.z + both.w));

        {% for first in range(0, value_quads, pass_quads) %}
        {% set len = [pass_quads, value_quads - first] | min %}
        workgroupBarrier();
        {% if cooperative and not is_wide %}{% for turn in range(turns) %}
        if unit < SUBGROUPS && fragment_{{ turn }} == unit + {{ turn }}u * SUBGROUPS {
            let first_of_fragment = fragment_{{ turn }} % QUERY_FRAGMENTS * SIDE;
            var sum = Sums();
            {% for position in range(0, 64, cooperative.side) %}
            sum = coopMultiplyAdd(
                coopLoadT<Left>({{ matrix("weights", "first_of_fragment * WEIGHT_STRIDE + " ~ (position // 4) ~ "u", "WEIGHT_STRIDE") }}),
                values_{{ turn }}_{{ position }},
                sum,
            );
            {% endfor %}
            coopStoreT(sum, {{ matrix("sums", "first_of_fragment * SUM_STRIDE + fragment_" ~ turn ~ " / QUERY_FRAGMENTS * SIDE / 4u", "SUM_STRIDE") }});
        }
        {% endfor %}{% else %}
        weigh_values(unit, count, {{ first }}u, {{ len }}u);
        {% endif %}
        workgroupBarrier();
        {% for quad in range(0, len, 8) %}
        {% set weighted = "weighted_" ~ ((first + quad) // 8) %}
        {{ weighted }} = fma({{ weighted }}, vec4(shrink),
            sum_at(query * SUM_STRIDE + min(lane + {{ quad }}u, {{ len - 1 }}u)));
        {% endfor %}{% endfor %}
        start = next;
    }

    lane_values[thread] = weight_sum;
    workgroupBarrier();
    if query < count {
        var folded = Folded(row, head, first_start, peak, lane_values[query * LANES]);
        for (var other = 1u; other < LANES; other++) {
            folded.weight_sum += lane_values[query * LANES + other];
        }
        {% for own in range(own_quads) %}
        if lane + {{ own }}u * LANES < VALUE_QUADS {
            finish(folded, lane + {{ own }}u * LANES, weighted_{{ own }});
        }
        {% endfor %}
    }
}
