{# These macros declare and access arrays of quads that cooperative matrices are loaded from. Metal loads only from arrays of
   scalars, so there they are flattened. #}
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

{# Gives the address and the stride that a load or a store of a matrix takes. #}
{% macro matrix(array, at, stride) -%}
{% if flat %}&{{ array }}[4u * ({{ at }})], 4u * {{ stride }}{% else %}&{{ array }}[{{ at }}], {{ stride }}{% endif %}
{%- endmacro %}
