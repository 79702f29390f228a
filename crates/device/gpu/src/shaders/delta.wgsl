{% extends "parts/recurrence" %}
{% block memory %}
// Rows take turns in the two halves of these arrays, so that no thread overwrites sums that another still reads. A
// thread has its state's products with the query and the key, and a lane has the squares of those two and their
// product.
var<workgroup> by_thread: array<vec2f, 2u * THREADS>;
var<workgroup> by_lane: array<vec4f, 2u * LANES>;
{% endblock %}

{% block rows %}
// This is the gated delta rule. A row takes one barrier, since all its sums are taken before the update: the new
// state's product with the query is `decay * dot(state, query) + error * dot(key, query)`.
for (; token < end; token++) {
    let row = span.first_row + token;
    let start = row * arguments.filtered_stride;
    var products = vec2f();
    var lengths = vec4f();
    {% for own in range(run) %}
    let query{{ own }} = channel_of(start + first_query, first + {{ own }}u);
    let key{{ own }} = channel_of(start + first_query + all_keys, first + {{ own }}u);
    products = fma(vec2(query{{ own }}, key{{ own }}), vec2(state{{ own }}), products);
    lengths = fma(vec4(query{{ own }}, key{{ own }}, key{{ own }}, 0.0), vec4(query{{ own }}, key{{ own }}, query{{ own }}, 0.0), lengths);
    {% endfor %}
    let turn = token % 2u;
    by_thread[turn * THREADS + thread] = products;
    if thread % COLUMNS == 0u {
        by_lane[turn * LANES + lane] = lengths;
    }
    let rates = row * arguments.input_stride + arguments.first_rate + head;
    let beta = sigmoid(input[rates]);
    let decay = exp(rate * softplus(input[rates + arguments.value_heads] + dt_bias[head]));
    let value = filtered[start + 2u * all_keys + in_heads];
    workgroupBarrier();

    products = vec2f();
    lengths = vec4f();
    {% for other in range(lanes) %}
    products += by_thread[turn * THREADS + {{ other }}u * COLUMNS + thread % COLUMNS];
    lengths += by_lane[turn * LANES + {{ other }}u];
    {% endfor %}
    let query_scale = inverseSqrt((lengths.x + arguments.epsilon) * f32(KEY_SIZE));
    let key_scale = inverseSqrt(lengths.y + arguments.epsilon);
    let error = fma(products.y, -decay * key_scale, value) * (beta * key_scale);
    {% for own in range(run) %}
    state{{ own }} = fma(state{{ own }}, decay, key{{ own }} * error);
    {% endfor %}
    if is_real && lane == 0u {
        output[row * arguments.output_stride + in_heads] = fma(products.x, decay, lengths.z * error) * query_scale;
    }
}
{% endblock %}
