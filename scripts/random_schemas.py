"""Random JSON schemas over a few keys and values, so that their keywords often bear on each other."""

from random import Random
from typing import Any

Schema = dict[str, Any]

KEYS = ["a", "b", "ab", "x1"]
NUMBERS = [-7, -1.5, 0, 0.25, 1, 2, 3, 10, 99.99, 2**53 + 1]
CONSTANTS = [*NUMBERS, None, True, False, "", "a", "ab", 'q"\n', "é", [], [1, "a"], {}, {"a": 1, "b": [None]}]
PATTERNS = [
    "^a",
    "b$",
    r"\d",
    r"^\w{2,4}$",
    r"^(?!0)\d{1,3}$",
    r"^(?=.*\d)(?=.*[a-z]).{3,6}$",
    r"^((?!ab).)*$",
    r"^[a-c-]{1,5}(?<!-)$",
    r"\ba\b",
    r'^[^\s"]{0,3}\\$',
    r"(^|,)x(,|$)",
]
FORMATS = ["date", "date-time", "time", "email", "ipv4", "ipv6", "uuid"]


def random_schema(random: Random) -> Schema:
    return _schema(random, 3) | {"$defs": {"shared": _schema(random, 1)}}


def _schema(random: Random, depth: int) -> Schema:
    kind = random.choice(["number", "integer", "string", "constant"] + ["array", "object", "object"] * (depth > 0))
    if kind == "constant":
        return random.choice([{"enum": random.sample(CONSTANTS, 4)}, {"const": random.choice(CONSTANTS)}])
    types: list[Schema] = [{"type": kind}, {"type": [kind, "null"]}, {}]
    return random.choices(types, weights=[8, 1, 1])[0] | _demands(random, kind, depth)


def _demands(random: Random, kind: str, depth: int) -> Schema:
    """Returns random keywords for one kind of value. Combinators keep to that kind, or they would seldom matter."""

    def value() -> Any:
        if depth > 1 and random.random() < 0.2:
            return random.choice([{"$ref": "#/$defs/shared"}, {"anyOf": [{"$ref": "#"}, {"type": "null"}]}, True])
        return _schema(random, depth - 1)

    def part() -> Schema:
        return _demands(random, kind, depth - 1)

    numeric = {
        "minimum": lambda: random.choice(NUMBERS[:6]),
        "maximum": lambda: random.choice(NUMBERS[3:]),
        "exclusiveMinimum": lambda: random.choice(NUMBERS[:6]),
        "exclusiveMaximum": lambda: random.choice(NUMBERS[3:]),
        "multipleOf": lambda: random.choice([0.01, 0.25, 1.5, 2, 7, 100, 65536]),
    }
    makers: dict[str, dict[str, Any]] = {
        "number": numeric,
        "integer": numeric,
        "string": {
            "minLength": lambda: random.randint(0, 3),
            "maxLength": lambda: random.randint(2, 40),
            "pattern": lambda: random.choice(PATTERNS),
            "format": lambda: random.choice(FORMATS),
        },
        "array": {
            "items": value,
            "prefixItems": lambda: [value(), value()],
            "minItems": lambda: random.randint(0, 3),
            "maxItems": lambda: random.randint(2, 6),
            "uniqueItems": lambda: True,
            "contains": value,
            "maxContains": lambda: random.randint(1, 2),
            "unevaluatedItems": lambda: random.choice([False, value()]),
        },
        "object": {
            "properties": lambda: {key: value() for key in random.sample(KEYS, random.randint(1, 3))},
            "required": lambda: random.sample(KEYS, random.randint(1, 2)),
            "additionalProperties": lambda: random.choice([False, value(), value()]),
            "patternProperties": lambda: {pattern: value() for pattern in random.sample(PATTERNS[:4], 2)},
            "propertyNames": lambda: random.choice([{"enum": KEYS}, {"maxLength": 2}, {"pattern": "^[abx]"}]),
            "minProperties": lambda: random.randint(1, 3),
            "maxProperties": lambda: random.randint(1, 4),
            "dependentRequired": lambda: {random.choice(KEYS): [random.choice(KEYS)]},
            "unevaluatedProperties": lambda: random.choice([False, value()]),
        },
    }
    demands = {keyword: make() for keyword, make in makers[kind].items() if random.random() < 0.27}
    if depth > 0 and random.random() < 0.5:
        keyword = random.choice(["allOf", "anyOf", "oneOf", "not", "if", "dependentSchemas", "excluded"])
        if keyword == "if":
            demands |= {"if": part(), "then": part(), "else": part()}
        elif keyword == "dependentSchemas":
            demands[keyword] = {random.choice(KEYS): part()}
        elif keyword == "excluded":
            demands["not"] = {"enum": random.sample(CONSTANTS, 8)}
        else:
            demands[keyword] = part() if keyword == "not" else [part() for _ in range(random.randint(2, 3))]
    return demands
