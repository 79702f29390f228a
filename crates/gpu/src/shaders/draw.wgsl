// One workgroup draws one token: the likeliest, or the one whose share of the total weight holds a uniform number.
const THREADS = 256u;
const NOT_FINITE = 0xFFFFFFFFu;

struct Arguments { draws: u32, quads: u32, drawable: u32 }
var<immediate> arguments: Arguments;
// For each draw: its row, its inverse temperature or zero, and its uniform number.
@group(0) @binding(0) var<storage> tables: array<u32>;
@group(0) @binding(1) var<storage> logits: array<vec4f>;
@group(0) @binding(2) var<storage, read_write> tokens: array<u32>;

var<workgroup> values: array<f32, THREADS>;
var<workgroup> ids: array<u32, THREADS>;
var<workgroup> faults: array<u32, THREADS>;

fn weights(start: u32, quad: u32, peak: f32, scale: f32) -> vec4f {
    let is_drawable = vec4(0u, 1u, 2u, 3u) + 4u * quad < vec4(arguments.drawable);
    return select(vec4f(), exp(max((logits[start + quad] - peak) * scale, vec4(-200.0))), is_drawable);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let start = tables[arguments.draws + 3u * group.x] * arguments.quads;
    let scale = bitcast<f32>(tables[arguments.draws + 3u * group.x + 1u]);
    let share = bitcast<f32>(tables[arguments.draws + 3u * group.x + 2u]);

    var best = -3e38;
    var best_id = NOT_FINITE;
    // Compilers may assume that floats are finite, so this looks at the bits.
    var magnitude = 0u;
    for (var first = thread; first < arguments.quads; first += 8u * THREADS) {
        {% for ahead in range(8) %}
        let quad_{{ ahead }} = min(first + {{ ahead }}u * THREADS, arguments.quads - 1u);
        let logits_{{ ahead }} = logits[start + quad_{{ ahead }}];
        {% endfor %}{% for ahead in range(8) %}{% for lane in range(4) %}
        {
            let logit = logits_{{ ahead }}[{{ lane }}];
            magnitude = max(magnitude, bitcast<u32>(logit) & 0x7FFFFFFFu);
            if logit > best && 4u * quad_{{ ahead }} + {{ lane }}u < arguments.drawable {
                best = logit;
                best_id = 4u * quad_{{ ahead }} + {{ lane }}u;
            }
        }
        {% endfor %}{% endfor %}
    }
    values[thread] = best;
    ids[thread] = best_id;
    faults[thread] = u32(magnitude >= 0x7F800000u);
    for (var distance = THREADS / 2u; distance > 0u; distance /= 2u) {
        workgroupBarrier();
        if thread < distance {
            let other = thread + distance;
            faults[thread] |= faults[other];
            if values[other] > values[thread] || (values[other] == values[thread] && ids[other] < ids[thread]) {
                values[thread] = values[other];
                ids[thread] = ids[other];
            }
        }
    }
    let peak = workgroupUniformLoad(&values[0]);
    var token = select(workgroupUniformLoad(&ids[0]), NOT_FINITE, workgroupUniformLoad(&faults[0]) == 1u);

    if scale > 0.0 && token != NOT_FINITE {
        // Each round cuts the quads in question into one run for each thread, and keeps the run that holds the target.
        var first = 0u;
        var count = arguments.quads;
        var left = -1.0;
        while count > 1u {
            let run = (count + THREADS - 1u) / THREADS;
            var sum = vec4f();
            for (var quad = thread * run; quad < min((thread + 1u) * run, count); quad++) {
                sum += weights(start, first + quad, peak, scale);
            }
            workgroupBarrier();
            values[thread] = (sum.x + sum.y) + (sum.z + sum.w);
            workgroupBarrier();
            if left < 0.0 {
                var total = 0.0;
                for (var other = 0u; other < THREADS; other++) {
                    total += values[other];
                }
                left = share * total;
            }
            var search = Search(0u, left, left);
            for (var other = 0u; other < THREADS; other++) {
                search = advance(search, other, values[other]);
            }
            ids[thread] = search.chosen;
            let chosen = workgroupUniformLoad(&ids[0]);
            first += chosen * run;
            count = min(run, count - chosen * run);
            left = search.within;
        }
        let last = weights(start, first, peak, scale);
        var search = Search(0u, left, left);
        {% for lane in range(4) %}
        search = advance(search, {{ lane }}u, last[{{ lane }}]);
        {% endfor %}
        token = 4u * first + search.chosen;
    }
    if thread == 0u {
        tokens[group.x] = token;
    }
}

struct Search { chosen: u32, within: f32, left: f32 }

// Keeps the last part with any weight that starts at or before the target, so rounding cannot choose an empty one.
fn advance(search: Search, part: u32, weight: f32) -> Search {
    let is_candidate = weight > 0.0 && search.left >= 0.0;
    return Search(select(search.chosen, part, is_candidate), select(search.within, search.left, is_candidate), search.left - weight);
}
