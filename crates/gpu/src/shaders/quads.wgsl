// Four channels, in the form that the products multiply.
{% if cooperative %}
enable f16;
enable wgpu_cooperative_matrix;
// The operations need only the subgroup to be uniform, which the validator cannot see.
diagnostic(off, derivative_uniformity);

alias Quad = vec4<f16>;
alias StoredQuad = vec4<f16>;
alias Left = coop_mat{{ cooperative.side }}x{{ cooperative.side }}<f16, A>;
alias Right = coop_mat{{ cooperative.side }}x{{ cooperative.side }}<f16, B>;
alias Sums = coop_mat{{ cooperative.side }}x{{ cooperative.side }}<f32, C>;
const SIDE = {{ cooperative.side }}u;
const SUBGROUP_SIZE = {{ cooperative.subgroup_size }}u;

fn quad_from_halves(halves: vec2u) -> Quad {
    return bitcast<Quad>(halves);
}
{% else %}
alias Quad = vec4f;
alias StoredQuad = vec2u;

fn quad_from_halves(halves: vec2u) -> Quad {
    return Quad(unpack2x16float(halves.x), unpack2x16float(halves.y));
}

// Explicit, so that no compiler orders the terms differently in two kernels.
fn add_dot(sum: f32, a: vec4f, b: vec4f) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}
{% endif %}

// Four int8 codes, stored plus 128 in the order 0, 2, 1, 3. A byte under the exponent of 1024 is an exact f16.
fn quad_from_codes(codes: u32) -> Quad {
    return quad_from_halves((vec2(codes, codes >> 8u) & vec2(0x00FF00FFu)) | vec2(0x64006400u)) - Quad(1152.0);
}
