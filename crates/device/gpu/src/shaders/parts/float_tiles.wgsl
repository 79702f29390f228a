// Holds one slice of a tile's inputs and weights in workgroup memory as floats, for product.wgsl. Quantized weights are
// dequantized on the way. A *quad* is four neighbouring inputs or weights.
{% from "parts/arrays" import quads, put %}
const INPUT_QUADS = 2u;
// Rows are padded, which avoids bank conflicts.
const STRIDE = QUADS + {{ 2 if cooperative else 1 }}u;

alias Input = vec4u;
var<workgroup> input_tile: {{ quads("Channel", "ROWS * STRIDE") }};
var<workgroup> weight_tile: {{ quads("Channel", "COLUMNS * STRIDE") }};

fn read_input(row: u32, quad: u32) -> Input {
    return inputs[(row * arguments.quads + quad) / INPUT_QUADS];
}

fn put_input(row: u32, quad: u32, halves: Input) {
    {{ put("input_tile", "row * STRIDE + quad", "quad_from_halves(halves.xy)") }}
    {{ put("input_tile", "row * STRIDE + quad + 1u", "quad_from_halves(halves.zw)") }}
}

fn put_weights(row: u32, quad: u32, fetched: Fetched) {
    {% for own in range(fetch_quads) %}
    {{ put("weight_tile", "row * STRIDE + quad + " ~ own ~ "u", "weight_quad(fetched, " ~ own ~ "u)") }}
    {% endfor %}
}
