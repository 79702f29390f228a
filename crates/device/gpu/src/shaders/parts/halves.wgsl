// Clamps to the range of f16, NaN included. Values must be finite, since a later owner of the block multiplies what is
// left there by zero.
fn saturated(values: vec4f) -> vec4f {
    let bits = bitcast<vec4u>(values);
    return bitcast<vec4f>((bits & vec4(0x80000000u)) | min(bits & vec4(0x7FFFFFFFu), vec4(0x477FE000u)));
}

fn halves(values: vec4f) -> vec2u {
    return vec2(pack2x16float(values.xy), pack2x16float(values.zw));
}
