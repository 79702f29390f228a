"""Constraints within the limit on size, each made to be costly for one stage of the compiler or the parser."""

import json
from collections.abc import Callable
from typing import Any


def _lines(count: int, line: Callable[[int], str]) -> str:
    return "".join(line(index) + "\n" for index in range(count))


def _regexes() -> dict[str, str]:
    distinct = [chr(0x4E00 + 2 * index) for index in range(10_000)] + [chr(0x20000 + 2 * i) for i in range(60_000)]
    return {
        "folded classes": "(?i)" + r"\p{Any}" * 70_000,
        "folded ranges": "(?i)" + r"[\x00-\U0010ffff]" * 25_000,
        "classes": r"\pL" * 150_000,
        "distinct classes": "".join(
            rf"[\pL{character}\x{{{0xE000 + i:x}}}]" for i, character in enumerate(distinct[:2000])
        ),
        "long class": "[" + "".join(reversed(distinct)) + "]",
        "optional run": "a?" * 200_000,
        "mixed optional run": "".join(f"[^{chr(48 + index % 40)}]?" for index in range(690)),
        "starred run": "(a*b*)" * 300,
        "nested counts": "(" * 8 + "[a-z]{0,100}" + "){0,100}" * 8 + "!",
        "nested stars": "(" * 100 + "a" + ")*b" * 100,
        "exponential states": "[a-z ]*a[a-z ]{500}",
        "many words": "|".join(f"w{index * 7919}" for index in range(45_000)),
        "overlapping options": "|".join(f".*{index}.*" for index in range(40_000)),
        "long literal": "ab" * 250_000,
    }


def _grammars() -> dict[str, str]:
    return {
        "optional run": "root ::= " + '"a"? ' * 40_000,
        "recursive optional run": "root ::= " + '"a"? ' * 40_000 + "root?",
        "doubling": "root ::= r0\n" + _lines(60, lambda i: f"r{i} ::= r{i + 1} r{i + 1}") + 'r60 ::= "ab"',
        "long chain": "root ::= r0\n" + _lines(20_000, lambda i: f'r{i} ::= r{i + 1} "a"') + 'r20000 ::= "b" root?',
        "nullable chain": "root ::= r0\n" + _lines(25_000, lambda i: f"r{i} ::= r{i + 1}?") + 'r25000 ::= "b" root',
        "many options": "root ::= " + " | ".join(f'"{index}" root' for index in range(30_000)) + ' | "x"',
        "many equal options": "root ::= " + '"a" root | ' * 45_000 + '"x"',
        "shared heads": 'root ::= r0 root | "x"\n'
        + _lines(60, lambda i: f"r{i} ::= r{i + 1} [a-m] | r{i + 1} [h-z]")
        + 'r60 ::= "a"?',
        "shorter chain": "root ::= r0\n" + _lines(6000, lambda i: f"r{i} ::= r{i + 1}?") + 'r6000 ::= "b" root',
        "ambiguous": "root ::= e [.]{4000}\ne ::= e e | e e e | [a-z ]",
        "large counts": 'root ::= ("a" root?){1000000,4000000000}',
        "lark ambiguous": "start: e /!{4000}/\ne: e e | e e e | /[a-z ]/",
        "lark ambiguous and endless": "start: e~4000..4000\ne: e e | e e e | /[a-z ]/",
        "lark optional run": "start: A\nA: " + '"a"? ' * 40_000,
        "lark optional rules": "start: " + '"a"? ' * 19_000,
        "lark doubling": "start: T0\n" + _lines(60, lambda i: f"T{i}: T{i + 1} T{i + 1}") + 'T60: "ab"',
        "lark wide copies": "start: A\nA: " + "B " * 100_000 + '\nB: "' + "b" * 200_000 + '"',
        "lark folded classes": "start: /" + r"\p{Any}" * 70_000 + "/i",
        "lark many lexemes": "start: " + " | ".join(f'"w{index}"' for index in range(19_000)),
        "lark many options": "start: " + " | ".join(f'"w{index % 100}" "x"' for index in range(13_000)),
        "lark nullable chain": "start: r0\n" + _lines(7_900, lambda i: f'r{i}: r{i + 1} | "a"') + 'r7900: "b"?',
        "lark large counts": "start: " + " ".join(f'"a"{{{index},2000000000}}' for index in range(1500)),
        "lark nested stars": "start: T0\n" + _lines(2000, lambda i: f'T{i}: T{i + 1}* "b"') + 'T2000: "a"',
        "lark intersection": "start: A\nA: " + " & ".join(f"/.*{i}.{{{i}}}/" for i in range(60)),
        "lark wide intersection": "start: A\nA: " + " & ".join(f"/.*{i}.*/" for i in range(200)),
        "lark substrings": "start: A\nA: %regex " + json.dumps({"substring_chars": "".join(map(str, range(20_000)))}),
        "lark many schemas": "start: " + "%json {} " * 15_000,
        "lark many grammars": "start: " + '%lark {\nstart: "a"\n} ' * 4000,
        "lark parameters": "start: p::0\np::_: "
        + "\n | ".join(f"p::set_bit({i}) %if bit_clear({i})" for i in range(64))
        + '\n | "a"',
    }


def _schemas() -> dict[str, Any]:
    def reference(index: int) -> Any:
        return {"$ref": f"#/$defs/{index}"}

    def chain(count: int, make: Callable[[Any], Any]) -> Any:
        definitions = {str(index): make(reference(index + 1)) for index in range(count)}
        return reference(0) | {"$defs": definitions | {str(count): {"type": "string"}}}

    def tagged(index: int) -> Any:
        return {"type": "object", "properties": {"t": {"const": f"{index}"}}, "required": ["t"]}

    keys = [f"k{index}" for index in range(45_000)]
    return {
        "doubling allOf": chain(60, lambda inner: {"allOf": [inner, inner]}),
        "doubling oneOf": chain(60, lambda inner: {"oneOf": [inner, {"not": inner}]}),
        "deep references": chain(8000, lambda inner: {"items": inner, "minItems": 1}),
        "product of anyOf": {"allOf": [{"anyOf": [{"required": [k]}, {"required": [k + "x"]}]} for k in keys[:60]]},
        "many conditions": {"allOf": [{"if": {"required": [k]}, "then": {"required": [k + "x"]}} for k in keys[:500]]},
        "tagged union": {"oneOf": [tagged(index) for index in range(4000)]},
        "open union": {"oneOf": [{"properties": {key: {"type": "null"}}} for key in keys[:500]]},
        "constant union": {"oneOf": [{"const": key} for key in keys[:4000]]},
        "many optional": {"type": "object", "properties": dict.fromkeys(keys[:11_000], True)},
        "many required": {"type": "object", "required": keys},
        "counted keys": {"type": "object", "properties": dict.fromkeys(keys[:3000], True), "maxProperties": 1500},
        "large enum": {"enum": keys},
        "large set": {"type": "array", "items": {"enum": keys[:500]}, "uniqueItems": True, "minItems": 500},
        "set of sets": {"type": "array", "items": {"$ref": "#"}, "uniqueItems": True, "minItems": 0, "maxItems": 3},
        "many contains": {"type": "array", "allOf": [{"contains": {"const": index}} for index in range(40)]},
        "huge counts": {"type": "array", "minItems": 10**9, "items": {"type": "string", "minLength": 10**9}},
        "many ranges": {"prefixItems": [{"minimum": -(1.1**i), "maximum": 1e300 / (i + 1)} for i in range(5000)]},
        "many divisors": {"type": "integer", "minimum": 1, "allOf": [{"multipleOf": d} for d in (997, 991, 983, 977)]},
        "look-aheads": {"type": "string", "pattern": "^" + "".join(f"(?=.*{i})" for i in range(200)), "maxLength": 300},
        "nested look-aheads": {"type": "string", "pattern": "(" * 6 + "(?!a)b" + ")*(?=c)" * 6},
        "pattern and length": {"type": "string", "pattern": "^(aa|bbb)*c$", "minLength": 10**8, "maxLength": 10**8},
        "folded pattern": {"type": "string", "pattern": "(?i)" + r"\p{Any}" * 60_000},
        "word classes": {"type": "string", "pattern": r"\W\b" * 80_000},
        "optional pattern": {"type": "string", "pattern": "a?" * 200_000},
        "stacked patterns": {"type": "string", "allOf": [{"pattern": f"{index}"} for index in range(200)]},
        "many patterns": {"type": "object", "patternProperties": {f"{i}.*x": {"const": i} for i in range(64)}},
        "patterns and keys": {
            "properties": dict.fromkeys(keys[:10_000], True),
            "patternProperties": {rf"\w.{{{index}}}$": {} for index in range(64)},
        },
        "long ids": {"$id": "http://a/" + "b" * 250_000, "allOf": [{"$id": "?", "$ref": "#/x"}] * 8000, "x": {}},
    }


def costly_constraints() -> dict[str, dict[str, Any]]:
    kinds: dict[str, dict[str, Any]] = {"regex": _regexes(), "grammar": _grammars(), "json": _schemas()}
    return {f"{kind}: {name}": {kind: case} for kind, cases in kinds.items() for name, case in cases.items()}
