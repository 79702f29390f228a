@group(0) @binding(1) var<storage> qkv: array<f32>;
@group(0) @binding(2) var<storage> rotations: array<f32>;

// Four channels of a head of `qkv`, where keys and values count as further heads. Only values are not rotated.
fn head_quad(row: u32, head: u32, quad: u32) -> vec4f {
    let start = (arguments.first_row + row) * QKV_STRIDE + head * HEAD_SIZE;
    let angles = (arguments.first_row + row) * arguments.rotation_stride;
    let half = arguments.rotary_size / 2u;
    var values = vec4f();
    {% for lane in range(4) %}
    {
        let channel = 4u * quad + {{ lane }}u;
        if channel < HEAD_SIZE {
            values[{{ lane }}] = qkv[start + channel];
        }
        if channel < arguments.rotary_size && head < HEADS + KV_HEADS {
            let is_low = channel < half;
            let pair = select(channel - half, channel, is_low);
            let partner = qkv[start + select(pair, pair + half, is_low)] * select(1.0, -1.0, is_low);
            values[{{ lane }}] = fma(values[{{ lane }}], rotations[angles + pair], partner * rotations[angles + half + pair]);
        }
    }
    {% endfor %}
    return values;
}
