// These functions reduce a value over a whole workgroup, so all its threads must call them.
const THREADS = 256u;

var<workgroup> by_thread: array<vec2f, THREADS>;
var<workgroup> by_sixteen: array<vec2f, 16>;
var<workgroup> gathered: atomic<u32>;

fn combine(a: vec2f, b: vec2f) -> vec2f {
    return vec2(a.x + b.x, max(a.y, b.y));
}

// Returns the sum of all `own.x` and the largest `own.y`. Subgroup operations would leave the order of the terms open.
fn sum_and_peak(thread: u32, own: vec2f) -> vec2f {
    var totals = own;
    by_thread[thread] = totals;
    workgroupBarrier();
    if thread < 16u {
        for (var part = 1u; part < 16u; part++) {
            totals = combine(totals, by_thread[thread + 16u * part]);
        }
        by_sixteen[thread] = totals;
    }
    workgroupBarrier();
    totals = vec2f();
    for (var part = 0u; part < 16u; part++) {
        totals = combine(totals, by_sixteen[part]);
    }
    return totals;
}

{% for name, operation in [("largest", "Max"), ("total", "Add")] %}
fn {{ name }}(thread: u32, own: u32) -> u32 {
    workgroupBarrier();
    if thread == 0u {
        atomicStore(&gathered, 0u);
    }
    workgroupBarrier();
    {% if features.subgroups %}
    let of_subgroup = subgroup{{ operation }}(own);
    if thread == subgroupBroadcastFirst(thread) {
        atomic{{ operation }}(&gathered, of_subgroup);
    }
    {% else %}
    atomic{{ operation }}(&gathered, own);
    {% endif %}
    workgroupBarrier();
    return atomicLoad(&gathered);
}
{% endfor %}
