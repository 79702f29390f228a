// A fault is a NaN or an infinity. It must reach the logits, where it ends the request, instead of giving a wrong token.
// Compilers may assume that floats are finite, so this function looks at the bits.
fn is_finite(value: f32) -> bool {
    return (bitcast<u32>(value) & 0x7F800000u) != 0x7F800000u;
}

fn is_nan(value: f32) -> bool {
    return (bitcast<u32>(value) & 0x7FFFFFFFu) > 0x7F800000u;
}

// Returns `result` unless its `source` is a fault, which a clamp would have turned into a plausible number.
fn keeping_fault(result: f32, source: f32) -> f32 {
    return select(source, result, is_finite(source));
}

// The clamp is there because some GPUs overflow in `tanh` on the way to a result of one.
fn soft_cap(value: f32, cap: f32) -> f32 {
    return keeping_fault(cap * tanh(clamp(value / cap, -15.0, 15.0)), value);
}
