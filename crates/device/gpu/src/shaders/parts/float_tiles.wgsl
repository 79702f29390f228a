// A slice of a tile's inputs and weights as floats, to which quantized weights are widened on the way.
{% from "parts/arrays" import quads, put %}
const INPUT_QUADS = 2u;
// Padded, so that the rows start in different banks.
const STRIDE = QUADS + {{ 2 if cooperative else 1 }}u;

alias Input = vec4u;
var<workgroup> input_tile: {{ quads("Channel", "ROWS * STRIDE") }};
var<workgroup> weight_tile: {{ quads("Channel", "COLUMNS * STRIDE") }};

fn read_input(row: u32, quad: u32) -> Input {
    return inputs[(row * arguments.quads + quad) / INPUT_QUADS];
}

fn put_input(line: u32, quad: u32, halves: Input) {
    {{ put("input_tile", "line * STRIDE + quad", "quad_from_halves(halves.xy)") }}
    {{ put("input_tile", "line * STRIDE + quad + 1u", "quad_from_halves(halves.zw)") }}
}

fn put_weights(line: u32, quad: u32, fetched: Fetched) {
    {% for own in range(fetch_quads) %}
    {{ put("weight_tile", "line * STRIDE + quad + " ~ own ~ "u", "weight_quad(fetched, " ~ own ~ "u)") }}
    {% endfor %}
}
