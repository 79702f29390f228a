// The frame of a recurrence, for one span, one value head and some of its columns in each workgroup. The state stays in
// registers while the span's rows pass in order. The threads that share a column are its *lanes*, and each has a run of
// the key's channels. The block `rows` takes in the rows from `token` to `end`, and advances `token`.
{% include "parts/sigmoid" %}
{% include "parts/spans" %}
const KEY_SIZE = {{ key_size }}u;
const RUN = {{ run }}u;
const COLUMNS = {{ columns }}u;
const LANES = {{ lanes }}u;
const THREADS = COLUMNS * LANES;

struct Arguments {
    // From this index on, `tables` lists where each span is described.
    spans: u32,
    key_heads: u32,
    value_heads: u32,
    value_size: u32,
    // From this column on, `input` has the rates.
    first_rate: u32,
    input_stride: u32,
    filtered_stride: u32,
    output_stride: u32,
    epsilon: f32,
}
var<immediate> arguments: Arguments;
@group(0) @binding(1) var<storage> input: array<f32>;
@group(0) @binding(2) var<storage> filtered: array<f32>;
@group(0) @binding(3) var<storage> a_log: array<f32>;
@group(0) @binding(4) var<storage> dt_bias: array<f32>;
// Only Mamba-2 has these.
@group(0) @binding(5) var<storage> skips: array<f32>;
@group(0) @binding(6) var<storage, read_write> states: array<f32>;
@group(0) @binding(7) var<storage, read_write> output: array<f32>;

{% block memory %}{% endblock %}

// Returns `ln(1 + exp(value))`. A GPU's `log` is too coarse near one for the heads that forget slowly, so this sums the
// series of `2 * atanh(ratio)`.
fn softplus(value: f32) -> f32 {
    let small = exp(-abs(value));
    let ratio = small / (2.0 + small);
    var series = 0.0;
    {% for power in [13, 11, 9, 7, 5, 3, 1] %}
    series = fma(series, ratio * ratio, 2.0 / {{ power }}.0);
    {% endfor %}
    return keeping_fault(fma(series, ratio, max(value, 0.0)), value);
}

// Returns a channel of the query or the key at `start`, or zero beyond its last.
fn channel_of(start: u32, channel: u32) -> f32 {
    {% if key_size % lanes == 0 %}
    return filtered[start + channel];
    {% else %}
    return select(0.0, filtered[start + min(channel, KEY_SIZE - 1u)], channel < KEY_SIZE);
    {% endif %}
}

fn in_state(slot: u32, head: u32, channel: u32, column: u32) -> u32 {
    return ((slot * arguments.value_heads + head) * KEY_SIZE + channel) * arguments.value_size + column;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let span = span_at(tables[arguments.spans + group.x]);
    let head = group.y;
    let lane = thread / COLUMNS;
    let first = lane * RUN;
    // Threads beyond the head's last column store nothing, but must reach the barriers.
    let is_real = group.z * COLUMNS + thread % COLUMNS < arguments.value_size;
    let column = min(group.z * COLUMNS + thread % COLUMNS, arguments.value_size - 1u);
    let in_heads = head * arguments.value_size + column;
    let all_keys = arguments.key_heads * KEY_SIZE;
    let first_query = head / (arguments.value_heads / arguments.key_heads) * KEY_SIZE;
    let rate = -exp(a_log[head]);

    {% for own in range(run) %}
    var state{{ own }} = 0.0;
    if span.read_slot != NO_SLOT && first + {{ own }}u < KEY_SIZE {
        state{{ own }} = states[in_state(span.read_slot, head, first + {{ own }}u, column)];
    }
    {% endfor %}
    var token = 0u;
    while token < span.len {
        var end = span.len;
        for (var index = 0u; index < span.write_count; index++) {
            let tokens = write_of(span, index).tokens;
            end = select(end, min(end, tokens), tokens > token);
        }
        {% block rows %}{% endblock %}
        for (var index = 0u; index < span.write_count; index++) {
            let saved = write_of(span, index);
            if is_real && saved.tokens == end {
                {% for own in range(run) %}
                if first + {{ own }}u < KEY_SIZE {
                    states[in_state(saved.slot, head, first + {{ own }}u, column)] = state{{ own }};
                }
                {% endfor %}
            }
        }
    }
}
