// Holds one slice of a tile's inputs and weights in workgroup memory as int8, in vectors of 16 bytes. product.wgsl
// includes it. A *quad* is four inputs or weights, and a *piece* is 32.
const INPUT_QUADS = 4u;
// Rows are padded, which avoids bank conflicts.
const STRIDE = 2u * PIECES + 1u;

struct Input { codes: vec4u, scales: vec2u }
var<workgroup> input_tile: array<vec4u, ROWS * STRIDE>;
var<workgroup> input_tile_scales: array<vec2u, ROWS * STRIDE>;
var<workgroup> weight_tile: array<vec4u, COLUMNS * STRIDE>;
var<workgroup> weight_tile_factors: array<vec2f, COLUMNS * STRIDE>;

fn read_input(row: u32, quad: u32) -> Input {
    let at = row * arguments.quads + quad;
    return Input(inputs[at / 4u], input_scales[at / 8u]);
}

fn put_input(row: u32, quad: u32, input: Input) {
    input_tile[row * STRIDE + quad / 4u] = input.codes;
    input_tile_scales[row * STRIDE + quad / 4u] = input.scales;
}

fn put_weights(row: u32, quad: u32, fetched: Fetched) {
    {% for unit in range(fetch_quads // 4) %}
    weight_tile[row * STRIDE + quad / 4u + {{ unit }}u] = sixteen_levels(fetched, {{ 4 * unit }}u);
    {% if format.group %}weight_tile_factors[row * STRIDE + quad / 4u + {{ unit }}u] = weight_factors(fetched, {{ 4 * unit }}u);{% endif %}
    {% endfor %}
}

fn input_piece(row: u32, piece: u32) -> InputPiece {
    let at = row * STRIDE + 2u * piece;
    return InputPiece(input_tile[at], input_tile[at + 1u], input_tile_scales[at]);
}

fn weight_piece(row: u32, piece: u32) -> WeightPiece {
    let at = row * STRIDE + 2u * piece;
    let factors = {{ "vec4(weight_tile_factors[at], weight_tile_factors[at + 1u]).xzyw" if format.group else "vec4f()" }};
    return WeightPiece(weight_tile[at], weight_tile[at + 1u], factors);
}
