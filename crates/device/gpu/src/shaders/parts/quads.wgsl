// Declares `Quad`: four channels in the precision that products multiply, which is f16 if the GPU has it.
{% if features.f16 %}
enable f16;
{% if cooperative %}
enable wgpu_cooperative_matrix;
// The operations need only the subgroup to be uniform, which the validator cannot see.
diagnostic(off, derivative_uniformity);

alias Left = coop_mat{{ cooperative.side }}x{{ cooperative.side }}<f16, A>;
alias Right = coop_mat{{ cooperative.side }}x{{ cooperative.side }}<f16, B>;
alias Sums = coop_mat{{ cooperative.side }}x{{ cooperative.side }}<f32, C>;
const SIDE = {{ cooperative.side }}u;
{% endif %}
alias Channel = f16;
alias Quad = vec4<f16>;

fn quad_from_halves(halves: vec2u) -> Quad {
    return bitcast<Quad>(halves);
}
{% else %}
alias Channel = f32;
alias Quad = vec4f;

fn quad_from_halves(halves: vec2u) -> Quad {
    return Quad(unpack2x16float(halves.x), unpack2x16float(halves.y));
}
{% endif %}

// The dot product is written out, so that no compiler orders its terms differently in two kernels.
fn add_dot(sum: f32, left: Quad, right: Quad) -> f32 {
    let a = vec4f(left);
    let b = vec4f(right);
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}
