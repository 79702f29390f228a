var<workgroup> unrotated: array<vec4f, THREADS>;

// Applies the Hadamard rotation of quantized weights. Sixteen neighbouring threads hold one rotation block, and all threads
// must call this.
fn rotate(thread: u32, quad: vec4f) -> vec4f {
    let pairs = vec4(quad.x + quad.y, quad.x - quad.y, quad.z + quad.w, quad.z - quad.w);
    workgroupBarrier();
    unrotated[thread] = vec4(pairs.xy + pairs.zw, pairs.xy - pairs.zw);
    workgroupBarrier();
    var sum = vec4f();
    for (var other = 0u; other < 16u; other++) {
        let is_negated = (countOneBits(other & thread) & 1u) == 1u;
        sum += unrotated[(thread & ~15u) + other] * select(0.125, -0.125, is_negated);
    }
    return sum;
}
