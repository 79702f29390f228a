{# Gives the body each `quad` of the row that is this thread's, and its `bits`. Several loads are under way at once, and
   quads past the end repeat the last one's bits. #}
{% macro scan(ahead) %}
for (var first = thread; first < arguments.quads; first += {{ ahead }}u * THREADS) {
    {% for turn in range(ahead) %}
    let bits_{{ turn }} = logits[row_start + min(first + {{ turn }}u * THREADS, arguments.quads - 1u)];
    {% endfor %}{% for turn in range(ahead) %}
    {
        let quad = first + {{ turn }}u * THREADS;
        let bits = bits_{{ turn }};
        {{ caller() }}
    }
    {% endfor %}
}
{% endmacro %}
