{# Runs the caller's body for each `quad` of a row of logits that belongs to this thread, with its `bits`. There are `ahead`
   loads under way at once. Quads past the end repeat the bits of the last one. #}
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
