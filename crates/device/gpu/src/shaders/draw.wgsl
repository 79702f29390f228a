// Samples one token in each workgroup. A greedy row takes the likeliest. Other rows take the token at which the running
// sum of the softmax weights that pass the filters crosses the *target*, a random share of their total. A *quad* is
// four logits, and an *edge* is the cut-off of the filters, as parts/ranking.wgsl defines it.
{% include "parts/ranking" %}

// The state of a walk over consecutive ranges of tokens (`part`s): the one chosen so far, the weight from its start to
// the target, and the weight from the walk's position to the target.
struct Search { chosen: u32, within: f32, left: f32 }

var<workgroup> runs: array<f32, THREADS>;
var<workgroup> found_run: Search;

// Keeps the last part with any weight that starts at or before the target, so rounding cannot choose an empty one.
fn advance(search: Search, part: u32, weight: f32) -> Search {
    let is_candidate = weight > 0.0 && search.left >= 0.0;
    return Search(select(search.chosen, part, is_candidate), select(search.within, search.left, is_candidate), search.left - weight);
}

fn weights_at(quad: u32, edge: vec2u, peak: f32, scale: f32) -> vec4f {
    return weights_of(keys_of(logits[row_start + quad], quad), quad, edge, peak, scale);
}

// Finds the target's token. Each round cuts the remaining quads into one run for each thread, and keeps the run that holds it.
fn sample(thread: u32, edge: vec2u, peak: f32, scale: f32, share: f32) -> u32 {
    var first = 0u;
    var count = arguments.quads;
    var left = 0.0;
    while count > 1u {
        let run = (count + THREADS - 1u) / THREADS;
        var sum = vec4f();
        for (var quad = thread * run; quad < min((thread + 1u) * run, count); quad++) {
            sum += weights_at(first + quad, edge, peak, scale);
        }
        runs[thread] = (sum.x + sum.y) + (sum.z + sum.w);
        workgroupBarrier();
        if thread == 0u {
            if count == arguments.quads {
                for (var other = 0u; other < THREADS; other++) {
                    left += runs[other];
                }
                left *= share;
            }
            var search = Search(0u, left, left);
            for (var other = 0u; other < THREADS; other++) {
                search = advance(search, other, runs[other]);
            }
            found_run = search;
        }
        let search = workgroupUniformLoad(&found_run);
        first += search.chosen * run;
        count = min(run, count - search.chosen * run);
        left = search.within;
    }
    let last = weights_at(first, edge, peak, scale);
    var search = Search(0u, left, left);
    {% for lane in range(4) %}
    search = advance(search, {{ lane }}u, last[{{ lane }}]);
    {% endfor %}
    return 4u * first + search.chosen;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let task = arguments.tasks + 7u * group.x;
    row_start = tables[task] * arguments.quads;
    let slot = tables[task + 1u];
    let scale = bitcast<f32>(tables[task + 2u]);
    let max_gap = bitcast<f32>(tables[task + 3u]);
    let top_k = tables[task + 4u];
    let top_p = bitcast<f32>(tables[task + 5u]);
    let share = bitcast<f32>(tables[task + 6u]);

    let seen = survey(thread);
    var token = seen.likeliest;
    if scale > 0.0 && token != NOT_FINITE {
        var edge = raised(vec2(LOWEST, 0u), key_below(seen.peak, max_gap));
        if top_k > 0u {
            edge = narrow_to_count(thread, edge, seen, top_k);
        }
        if top_p < 1.0 {
            let all = mass(thread, edge, seen.peak, scale);
            // All weights below this sum to less than what top-p leaves out.
            let least = min((1.0 - top_p) * all / f32(arguments.limit), 1.0);
            edge = narrow(thread, raised(edge, key_below(seen.peak, -log(least) / scale)), seen.peak, scale, top_p * all);
        }
        token = sample(thread, edge, seen.peak, scale, share);
    }
    if thread == 0u {
        answers[slot] = token;
    }
}

fn key_below(peak: f32, gap: f32) -> u32 {
    return all_keys(vec4(bitcast<u32>(peak - max(gap, 0.0)))).x;
}
