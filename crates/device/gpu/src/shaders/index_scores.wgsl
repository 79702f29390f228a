{% include "parts/quads" %}
// Scores a tile of an indexer's groups against a few rows of one sequence in each workgroup. The keys stay in workgroup
// memory, while the queries of all heads of those rows pass by, sixteen at a time. A *quad* is four channels.
{% from "parts/arrays" import get, matrix, put, quads %}
{% set own_arguments %}
    round_start: u32,
    // From this index on, `tables` holds each task's first row and its number of rows.
    tasks: u32,
    group_len: u32,
    score_stride: u32,
    // A stride of zero stands for weights of one.
    weight_stride: u32,
    first_weight: u32,
{% endset %}
{% include "parts/heads" %}
@group(0) @binding(1) var<storage> queries: {{ quads("f16") if cooperative else "array<vec2u>" }};
@group(0) @binding(2) var<storage> cache: array<vec2u>;
@group(0) @binding(3) var<storage> weights: array<f32>;
@group(0) @binding(4) var<storage, read_write> scores: array<f32>;

const THREADS = 128u;
const QUERIES = {{ task_queries }}u;
const TILE = {{ index_tile }}u;
const KEY_STRIDE = KEY_QUADS + 2u;
const DOT_STRIDE = QUERIES / 4u + 1u;

var<workgroup> keys: {{ quads("f16", "TILE * KEY_STRIDE") if cooperative else "array<vec2u, TILE * KEY_STRIDE>" }};
// For each group, this has its dot products with the queries.
var<workgroup> dots: {{ quads("f32", "TILE * DOT_STRIDE") }};

{% if cooperative %}
// If the driver makes subgroups narrower, there are more of them, and those beyond this number stay idle.
const SUBGROUPS = THREADS / {{ cooperative.subgroup_size }}u;
const GROUP_FRAGMENTS = TILE / SIDE;

fn multiply(subgroup: u32, first_query: u32, count: u32) {
    for (var fragment = subgroup; subgroup < SUBGROUPS && fragment / GROUP_FRAGMENTS * SIDE < count;
        fragment += SUBGROUPS) {
        let group = fragment % GROUP_FRAGMENTS * SIDE;
        let query = fragment / GROUP_FRAGMENTS * SIDE;
        var sum = Sums();
        for (var quad = 0u; quad < KEY_QUADS; quad += SIDE / 4u) {
            sum = coopMultiplyAdd(
                coopLoadT<Left>({{ matrix("keys", "group * KEY_STRIDE + quad", "KEY_STRIDE") }}),
                coopLoad<Right>({{ matrix("queries", "(first_query + query) * KEY_QUADS + quad", "KEY_QUADS") }}),
                sum,
            );
        }
        coopStoreT(sum, {{ matrix("dots", "group * DOT_STRIDE + query / 4u", "DOT_STRIDE") }});
    }
}
{% else %}
fn multiply(thread: u32, first_query: u32, count: u32) {
    let group = thread % TILE;
    for (var query = thread / TILE * 4u; query < count; query += THREADS / TILE * 4u) {
        var sum = vec4f();
        for (var quad = 0u; quad < KEY_QUADS; quad++) {
            let key = quad_from_halves(keys[group * KEY_STRIDE + quad]);
            {% for lane in range(4) %}
            let halves_{{ lane }} = queries[(first_query + query + {{ lane }}u) * KEY_QUADS + quad];
            sum[{{ lane }}] = add_dot(sum[{{ lane }}], key, quad_from_halves(halves_{{ lane }}));
            {% endfor %}
        }
        dots[group * DOT_STRIDE + query / 4u] = sum;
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
    let first_row = tables[arguments.tasks + 2u * group.y];
    let end_row = first_row + tables[arguments.tasks + 2u * group.y + 1u];
    let candidates = (position_of(end_row - 1u) + 1u) / arguments.group_len;
    let first_group = (group.z * groups.x + group.x) * TILE;
    if first_group >= candidates {
        return;
    }
    // A group's key is at its last position. Two threads fetch it, each half of every chunk.
    let position = (min(first_group + thread / 2u, candidates - 1u) + 1u) * arguments.group_len - 1u;
    let slab = slab_start(block_table_of(first_row), position, 0u);
    for (var quad = thread % 2u * 2u; thread / 2u < TILE && quad < KEY_QUADS; quad += CHUNK_QUADS) {
        {% for next in range(2) %}
        let halves_{{ next }} = cache[slab + in_slab(position, quad + {{ next }}u)];
        {{ put("keys", "thread / 2u * KEY_STRIDE + quad + " ~ next ~ "u",
            "quad_from_halves(halves_" ~ next ~ ")" if cooperative else "halves_" ~ next) }}
        {% endfor %}
    }

    var score = 0.0;
    for (var first = first_row * HEADS; first < end_row * HEADS; first += QUERIES) {
        let count = min(QUERIES, end_row * HEADS - first);
        workgroupBarrier();
        multiply(unit, first, count);
        workgroupBarrier();
        // The heads are added in order, wherever a row's queries fall among the sixteen.
        for (var query = 0u; thread < TILE && query < count; query++) {
            let row = (first + query) / HEADS;
            let head = (first + query) % HEADS;
            var weight = 1.0;
            if arguments.weight_stride > 0u {
                weight = weights[(arguments.first_row + row) * arguments.weight_stride + arguments.first_weight + head];
            }
            let four = {{ get("dots", "thread * DOT_STRIDE + query / 4u") }};
            score = fma(weight, max(four[query % 4u], 0.0), score);
            if head == HEADS - 1u {
                scores[(row - arguments.round_start) * arguments.score_stride + first_group + thread] = score;
                score = 0.0;
            }
        }
    }
}
