// Finds the best groups among some of one row's scores in each workgroup, and lists them in rising order. Radix
// selection finds the lowest score that is chosen, and of the groups that have just that score, the earliest are taken.
// index.rs defines slices and finalists.
const THREADS = 256u;

struct Arguments {
    // From this index on, every second word of `tables` is the position of one of the round's rows.
    places: u32,
    first_row: u32,
    selection_stride: u32,
    group_len: u32,
    groups: u32,
    // These describe a row of `scores`. If it has no room for finalists, the last pass is the only one.
    score_stride: u32,
    slice: u32,
    first_finalist: u32,
    finalists: u32,
    is_last: u32,
}
var<immediate> arguments: Arguments;
@group(0) @binding(0) var<storage> tables: array<u32>;
@group(0) @binding(1) var<storage, read_write> scores: array<u32>;
@group(0) @binding(2) var<storage, read_write> selection: array<f32>;

var<workgroup> bins: array<atomic<u32>, THREADS>;
var<workgroup> by_thread: array<vec2u, THREADS>;
var<workgroup> by_sixteen: array<vec2u, 16>;
// This is a byte of the threshold, and the number of groups that are still wanted among those that have it.
var<workgroup> found: vec2u;

// Returns an integer that sorts as the score does, and is the same for both zeros.
fn key_of(bits: u32) -> u32 {
    return select(bits | 0x80000000u, ~bits, bits > 0x80000000u);
}

// Returns the sum of `own` over all earlier threads.
fn sum_before(thread: u32, own: vec2u) -> vec2u {
    by_thread[thread] = own;
    workgroupBarrier();
    var sum = vec2u();
    for (var other = thread / 16u * 16u; other < thread; other++) {
        sum += by_thread[other];
    }
    if thread % 16u == 15u {
        by_sixteen[thread / 16u] = sum + own;
    }
    workgroupBarrier();
    for (var part = 0u; part < thread / 16u; part++) {
        sum += by_sixteen[part];
    }
    return sum;
}

// Returns the lowest key that is chosen among `count` scores, and how many of those that have it are.
fn threshold(thread: u32, start: u32, count: u32) -> vec2u {
    var key = 0u;
    var known = 0u;
    var wanted = arguments.groups;
    for (var byte = 0u; byte < 4u; byte++) {
        let shift = 24u - 8u * byte;
        atomicStore(&bins[thread], 0u);
        workgroupBarrier();
        for (var first = thread; first < count; first += 4u * THREADS) {
            {% for turn in range(4) %}
            let key_{{ turn }} = key_of(scores[start + min(first + {{ turn }}u * THREADS, count - 1u)]);
            {% endfor %}{% for turn in range(4) %}
            if first + {{ turn }}u * THREADS < count && (key_{{ turn }} & known) == key {
                atomicAdd(&bins[(key_{{ turn }} >> shift) & 255u], 1u);
            }
            {% endfor %}
        }
        workgroupBarrier();
        let members = atomicLoad(&bins[255u - thread]);
        let better = sum_before(thread, vec2(members)).x;
        if better < wanted && wanted <= better + members {
            found = vec2(255u - thread, wanted - better);
        }
        workgroupBarrier();
        key |= found.x << shift;
        known |= 255u << shift;
        wanted = found.y;
    }
    return vec2(key, wanted);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let groups = arguments.groups;
    let candidates = (tables[arguments.places + 2u * group.y] + 1u) / arguments.group_len;
    let row_start = group.y * arguments.score_stride;
    let output = (arguments.first_row + group.y) * arguments.selection_stride;
    let is_last = arguments.is_last == 1u;
    if candidates <= groups {
        for (var place = thread; is_last && place < groups; place += THREADS) {
            selection[output + place] = select(-1.0, f32(place), place < candidates);
        }
        return;
    }

    let first_group = group.x * arguments.slice;
    let reads_finalists = is_last && arguments.finalists > 0u;
    var start = row_start + first_group;
    var count = min(arguments.slice, candidates - min(candidates, first_group));
    if reads_finalists {
        start = row_start + arguments.first_finalist;
        count = candidates / arguments.slice * groups + min(groups, candidates % arguments.slice);
    }
    var edge = vec2(0u, count);
    if count > groups {
        edge = threshold(thread, start, count);
    }

    // Each thread takes a run of neighbours, so the counts of the earlier threads say where its chosen ones go.
    let run = (count + THREADS - 1u) / THREADS;
    let end = min(count, (thread + 1u) * run);
    var own = vec2u();
    for (var index = thread * run; index < end; index++) {
        let key = key_of(scores[start + index]);
        own += vec2(u32(key > edge.x), u32(key == edge.x));
    }
    var before = sum_before(thread, own);
    for (var index = thread * run; index < end; index++) {
        let bits = scores[start + index];
        let key = key_of(bits);
        if key > edge.x || (key == edge.x && before.y < edge.y) {
            let place = before.x + min(before.y, edge.y);
            var number = first_group + index;
            if reads_finalists {
                number = scores[start + arguments.finalists + index];
            }
            if is_last {
                selection[output + place] = f32(number);
            } else {
                let finalist = row_start + arguments.first_finalist + group.x * groups + place;
                scores[finalist] = bits;
                scores[finalist + arguments.finalists] = number;
            }
        }
        before += vec2(u32(key > edge.x), u32(key == edge.x));
    }
}
