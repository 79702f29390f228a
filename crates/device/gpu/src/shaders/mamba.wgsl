{% extends "parts/recurrence" %}
{% block memory %}
// These are each row's decay and `dt`, and each thread's share of each row's result.
var<workgroup> by_row: array<vec2f, LANES>;
var<workgroup> shares: array<f32, LANES * THREADS>;
{% endblock %}

{% block rows %}
// This is Mamba-2. No row waits for a sum over the lanes, so a round takes as many rows as there are lanes. Each lane
// works out the rates of one of them, and adds up the results of that one.
while token < end {
    let count = min(end - token, LANES);
    let own_row = span.first_row + token + min(lane, count - 1u);
    if thread % COLUMNS == 0u {
        let dt = softplus(input[own_row * arguments.input_stride + arguments.first_rate + head] + dt_bias[head]);
        by_row[lane] = vec2(exp(rate * dt), dt);
    }
    workgroupBarrier();

    for (var index = 0u; index < count; index++) {
        let start = (span.first_row + token + index) * arguments.filtered_stride;
        let rates = by_row[index];
        let value = filtered[start + 2u * all_keys + in_heads] * rates.y;
        var share = 0.0;
        {% for own in range(run) %}
        let key{{ own }} = channel_of(start + first_query + all_keys, first + {{ own }}u);
        state{{ own }} = fma(state{{ own }}, rates.x, key{{ own }} * value);
        share = fma(state{{ own }}, channel_of(start + first_query, first + {{ own }}u), share);
        {% endfor %}
        shares[index * THREADS + thread] = share;
    }
    workgroupBarrier();

    if is_real && lane < count {
        var result = skips[head] * filtered[own_row * arguments.filtered_stride + 2u * all_keys + in_heads];
        {% for other in range(lanes) %}
        result += shares[lane * THREADS + {{ other }}u * COLUMNS + thread % COLUMNS];
        {% endfor %}
        let first_gate = arguments.first_rate - arguments.value_heads * arguments.value_size;
        let gate = input[own_row * arguments.input_stride + first_gate + in_heads];
        output[own_row * arguments.output_stride + in_heads] = result * gate * sigmoid(gate);
    }
    token += count;
}
{% endblock %}
