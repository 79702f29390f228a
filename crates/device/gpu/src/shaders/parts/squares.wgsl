{% include "parts/reduce" %}
{% set source = "output" if is_in_place else "input" %}

// Returns four of the `len` values from `start` on, with zeros in the place of those beyond them.
fn quad_at(start: u32, len: u32, column: u32) -> vec4f {
    let columns = column + vec4(0u, 1u, 2u, 3u);
    let at = start + min(columns, vec4(len - 1u));
    let values = vec4({% for lane in range(4) %}{{ source }}[at[{{ lane }}]], {% endfor %});
    return select(vec4f(), values, columns < vec4(len));
}

// Returns the sum of the squares of `len` values. All threads of the workgroup must call it.
fn sum_of_squares(thread: u32, start: u32, len: u32) -> f32 {
    var squares = 0.0;
    for (var column = 4u * thread; column < len; column += 4u * THREADS) {
        let quad = quad_at(start, len, column);
        squares += dot(quad, quad);
    }
    return sum_and_peak(thread, vec2(squares)).x;
}
