{# Arrays of quads that cooperative matrices are loaded from. Metal takes only those of scalars. #}
{% set flat = cooperative and cooperative.needs_scalars %}

{% macro quads(scalar, count=none) -%}
array<{{ scalar if flat else "vec4<" ~ scalar ~ ">" }}{% if count %}, {{ "4u * " if flat else "" }}{{ count }}{% endif %}>
{%- endmacro %}

{% macro get(array, at) -%}
{% if flat %}vec4({% for lane in range(4) %}{{ array }}[4u * ({{ at }}) + {{ lane }}u], {% endfor %}){% else %}{{ array }}[{{ at }}]{% endif %}
{%- endmacro %}

{% macro put(array, at, value) -%}
{% if flat %}{
    let put_value = {{ value }};
    {% for lane in range(4) %}{{ array }}[4u * ({{ at }}) + {{ lane }}u] = put_value[{{ lane }}];{% endfor %}
}{% else %}{{ array }}[{{ at }}] = {{ value }};{% endif %}
{%- endmacro %}

{# The address and the stride of a matrix. #}
{% macro matrix(array, at, stride) -%}
{% if flat %}&{{ array }}[4u * ({{ at }})], 4u * {{ stride }}{% else %}&{{ array }}[{{ at }}], {{ stride }}{% endif %}
{%- endmacro %}
