// Finds what the logprobs of one token need in each workgroup. It writes the token's logit, the largest logit, the sum
// of all softmax weights and the number of likelier tokens. Then come pairs of an id and a logit: first the likeliest
// tokens, in no order, and then those that the request names. parts/ranking.wgsl defines quads, keys and edges.
{% from "parts/scan" import scan %}
{% include "parts/ranking" %}
@group(0) @binding(3) var<storage, read_write> scores: array<u32>;

const SAMPLED = 0xFFFFFFFFu;
// Every id below the limit reaches this edge.
const ANY = vec2(1u, 0u);

var<workgroup> listed: atomic<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let task = arguments.tasks + 7u * group.x;
    row_start = tables[task] * arguments.quads;
    let slot = tables[task + 1u];
    let given = tables[task + 2u];
    let top = tables[task + 3u];
    let start = tables[task + 4u];
    let named_ids = tables[task + 5u];
    let named_count = tables[task + 6u];

    for (var index = thread; index < named_count; index += THREADS) {
        let named_id = tables[named_ids + index];
        scores[start + 4u + 2u * (top + index)] = named_id;
        scores[start + 5u + 2u * (top + index)] = logits[row_start + named_id / 4u][named_id % 4u];
    }

    let id = select(given, answers[slot], given == SAMPLED);
    let seen = survey(thread);
    let own = logits[row_start + min(id, arguments.limit - 1u) / 4u][id % 4u];
    let all = mass(thread, ANY, seen.peak, 1.0);
    var edge = vec2(0xFFFFFFFFu);
    if top > 0u {
        edge = narrow_to_count(thread, ANY, seen, top);
    }
    if thread == 0u {
        atomicStore(&listed, 0u);
    }
    storageBarrier();
    workgroupBarrier();

    var above = 0u;
    {% call scan(4) %}
    let keys = keys_of(bits, quad);
    above += dot(vec4u(keys > all_keys(vec4(own))), vec4(1u));
    let is_top = reach(keys, quad, edge);
    for (var lane = 0u; any(is_top) && lane < 4u; lane++) {
        if is_top[lane] {
            let place = atomicAdd(&listed, 1u);
            if place < top {
                scores[start + 4u + 2u * place] = 4u * quad + lane;
                scores[start + 5u + 2u * place] = bits[lane];
            }
        }
    }
    {% endcall %}
    above = total(thread, above);
    if thread == 0u {
        answers[slot] = select(id, NOT_FINITE, seen.likeliest == NOT_FINITE);
        scores[start] = own;
        scores[start + 1u] = bitcast<u32>(seen.peak);
        scores[start + 2u] = bitcast<u32>(all);
        scores[start + 3u] = above;
    }
}
