//! Checks what each keyword of a JSON schema accepts. `scripts/check_constraints.py` tries random combinations.

use flowrig_text::Constraint::Json;
use serde_json::{Value, json};

use crate::grammars::{Model, answer};

/// Checks schemas, each with its valid and invalid texts. Those are JSON with `'` for quotes, two spaces apart.
fn check(cases: &[(Value, &str, &str)]) {
    let model = Model::new(&[]);
    for (schema, good, bad) in cases {
        let [good, bad] = [good, bad].map(|texts| texts.replace('\'', "\""));
        let [good, bad] = [&good, &bad].map(|texts| Vec::from_iter(texts.split("  ")));
        model.check(&Json(schema.clone()), &good, &bad);
    }
}

#[test]
fn numbers_are_exact() {
    check(&[
        (
            json!({"type": "integer", "enum": [1234567890123456789u64, 0.5]}),
            "1234567890123456789",
            "1234567890123456768  0.5",
        ),
        (json!({"const": {"id": [u64::MAX]}}), "{'id':[18446744073709551615]}", "{'id':[18446744073709551616]}  {}"),
        (json!({"type": "integer", "maximum": i64::MAX}), "9223372036854775807  -5", "9223372036854775808  -0  1.0"),
        (json!({"exclusiveMinimum": -1.5, "maximum": 0.25}), "-1.49  0  0.250  0.1", "-1.5  -1.50  0.251  1  00"),
        (json!({"minimum": 1, "exclusiveMinimum": true}), "1.01  20", "1  1.0  1.00000000000000000001"),
        (json!({"minimum": 0}), "0  1e-07  2.5E+30", "-1  1e999"),
        (json!({"multipleOf": 0.25}), "0.5  0.50  -1.75  3", "0.3  0.125  1."),
        (json!({"multipleOf": 0.01}), "0.07  19.99", "0.001"),
        (json!({"multipleOf": 3600}), "0  7200", "360  3700"),
        (json!({"multipleOf": 1048576, "minimum": 1}), "1048576  4294967296", "0  1048575"),
        (json!({"type": "number", "not": {"type": "integer"}}), "0.5", "1  1.0  1e2"),
    ]);
}

#[test]
fn a_model_that_loves_digits_comes_to_the_end_of_a_multiple() {
    let schema = Json(json!({"type": "integer", "multipleOf": 7}));
    let text = Model::new(&[]).generate(answer(&schema), 0, |token| token == b"0" || token == b"1");
    assert!(text.len() <= 25 && text.parse::<i128>().unwrap() % 7 == 0, "{text}");
}

#[test]
fn patterns_have_the_syntax_and_the_assertions_of_ecma() {
    let cases = [
        ("^[a-z[]{2}$", "'a['", "'a]'"),
        (r"^\u0041\cJ[\w-.]\/x{[^]$", r"'A\n-/x{é'", r"'A\n+/x{é'"),
        ("b+", "'abbc'", "'ac'"),
        ("^b{2}{3}$", "'bbbbbb'", "'bbbb'"),
        ("^a|b$", "'ax'  'xb'", "'xa'  'bx'"),
        ("^(?!0)[0-9]{3}$", "'100'", "'012'"),
        (r"^(?=.*\d)(?=.*[A-Z]).{3,}$", "'aB1'  '1xxZ'", "'ab1'  'B1'"),
        ("^((?!--).)*$", "'a-b-'  ''", "'a--b'"),
        (r"^((?!-)[a-z-]+(?<!-)\.)+com$", "'a-b.c.com'", "'-a.com'  'a.b-.com'"),
        (r"^.+(?<!\.exe)$", "'a.txt'", "'a.exe'"),
        (r"\bcat\b", "'a cat.'  'cat'", "'cats'  'écat'"),
        (r"^(\d+(,|$))+$", "'1,22,3'", "'1,,2'"),
        (r#"^["\\\t]+$"#, r"'\'\\\t'", "'t'"),
        (r"(?i)^(?<name>\p{Lu}k)$", "'ÉK'  'ék'", "'1k'"),
        // Validators disagree on whether this is a digit, so neither class offers it.
        (r"^\d\D$", "'1é'", "'٣a'  '1٣'"),
        (r"^([\uD800-\uDBFF][\uDC00-\uDFFF]|[\uDC00-\uE001]|\a)$", "'\u{e000}'", "'\u{d7ff}\u{d7ff}'  '\u{d7ff}'"),
        (r"^[\w\W]$", "'é'", "''"),
    ];
    check(&cases.map(|(pattern, good, bad)| (json!({"type": "string", "pattern": pattern}), good, bad)));
}

#[test]
fn a_constant_is_matched_against_a_pattern_without_a_search_of_its_states() {
    let pattern = "^(x|b(?=[ab]*a[ab]{28}$)(?![ab]*a[ab]{27}[abc]$)[ab]*$)";
    check(&[(json!({"enum": ["ba", "x"], "pattern": pattern}), "'x'", "'ba'")]);
}

#[test]
fn formats_and_lengths_hold() {
    check(&[
        (json!({"format": "date"}), "'2024-02-29'  '2000-02-29'", "'2023-02-29'  '1900-02-29'  '2024-04-31'"),
        (json!({"format": "date-time"}), "'2024-01-31T23:59:59.5+01:00'", "'2024-01-31T24:00:00Z'"),
        (json!({"format": "ipv6"}), "'::'  'fe80::1:2'  '::ffff:1.2.3.4'", "'1::2::3'  '1:2:3:4:5:6:7'"),
        (json!({"format": "uri"}), "'https://a.example:80/b?c=%20#d'  'urn:a:b'", "'a b:c'  '/path'"),
        (json!({"minLength": 2, "maxLength": 2}), r"'é\n'", r"'\n'  'abc'"),
        (json!({"enum": ["a", "bb", 1], "pattern": "b"}), "'bb'  1", "'a'"),
    ]);
}

#[test]
fn the_items_of_a_set_and_the_keys_of_an_object_are_distinct() {
    let set = |items: Value| json!({"type": "array", "uniqueItems": true, "items": items});
    check(&[
        (set(json!({"enum": ["a", "ab"]})), "['ab', 'a']  []", "['a','a']  ['a','ab',"),
        (set(json!({"type": "string"})), r"['a','a\'','a,','']", r"['a\'' ,'b','a\'']  ['','']"),
        (set(json!({"type": "number"})), "[1,12,1.5,-1]", "[1, 1]  [1,1.0]  [0,-0]  [10,1e1]  [2,2 ]"),
        (set(json!(true)), "[[1,1],[1],{'a':1},{'a':2}]", "[[1],[ 1 ]]  [{'a':1,'b':2},{'b':2,'a':1}]"),
        (set(set(json!({"type": "boolean"}))), "[[true],[true,false],[]]", "[[true,true]]  [[],[]]"),
        (json!({"type": "object", "minProperties": 2}), "{'a':{'a':1},'b':'a'}", "{'a':1,'a':2}  {'a':1}"),
        (json!({"type": "object"}), "{'a':[1,1],'ab':'{'}", "{'a':[{'b':1,'b':1}]}"),
        (json!({"anyOf": [set(json!({"type": "null"})), {"const": [1, 1]}]}), "[1,1]  [null]", "[null,null]"),
    ]);
}

#[test]
fn a_model_that_repeats_itself_still_fills_a_set() {
    let digits =
        json!({"type": "array", "uniqueItems": true, "items": {"type": "integer", "minimum": 1, "maximum": 12}});
    let keys = json!({"type": "object", "propertyNames": {"enum": ["a", "ab"]}, "additionalProperties": {"const": 1}});
    for (schema, len) in [(digits, 12), (keys, 2)] {
        let likes = |token: &[u8]| [&b","[..], b"1", b"\"", b"a"].contains(&token);
        let value: Value = Model::new(&[]).generate(answer(&Json(schema)), 0, likes).parse().unwrap();
        let items = value.as_array().map(|items| items.iter().collect::<std::collections::HashSet<_>>().len());
        assert_eq!(items.or(value.as_object().map(|keys| keys.len())), Some(len), "{value}");
    }
}

#[test]
fn objects_follow_their_keywords() {
    let abc = json!({"a": {"type": "integer"}, "b": {"type": "integer"}, "c": {"type": "integer"}});
    check(&[
        (json!({"propertyNames": {"enum": ["x", "y"]}}), "{'y':1,'x':2}", "{'z':1}  {'x':1,'x':1}"),
        (
            json!({"properties": abc, "minProperties": 1, "maxProperties": 2}),
            "{'b':1}  {'a':1,'c':1}",
            "{}  {'a':1,'b':1,'c':1}",
        ),
        (json!({"properties": abc, "dependencies": {"c": ["a"]}}), "{'a':1,'c':1}  {'a':1}", "{'c':1}"),
        (
            json!({"properties": abc, "dependentSchemas": {"a": {"maxProperties": 1}}}),
            "{'a':1}  {'b':1,'c':1}",
            "{'a':1,'b':1}",
        ),
        (json!({"properties": {"a": {"type": "null"}, "b": {"not": {}}}}), "{'a':null}", "{'b':null}"),
        (
            json!({"patternProperties": {"^x": {"minimum": 1}, "y$": {"maximum": 2}}, "additionalProperties": false}),
            "{'x':5,'y':0,'xy':2}",
            "{'xy':3}  {'z':1}",
        ),
        (
            json!({"allOf": [{"properties": abc}], "unevaluatedProperties": {"type": "null"}}),
            "{'a':1,'z':null}",
            "{'z':1}  {'a':null}",
        ),
    ]);
}

#[test]
fn arrays_follow_their_keywords() {
    check(&[
        (
            json!({"minItems": 3, "maxItems": 9}),
            "[1,2,3]  [1,2,3,4,5,6]  [1,2,3,4,5,6,7,8,9]",
            "[1,2]  [1,2,3,4,5,6,7,8,9,0]",
        ),
        (json!({"prefixItems": [{"const": 1}], "items": {"const": 2}}), "[]  [1,2,2]", "[2]  [1,1]"),
        (json!({"items": [{"const": 1}], "additionalItems": false}), "[1]", "[1,1]"),
        (json!({"contains": {"const": 1}, "maxContains": 2}), "[0,1,0]  [1,0,1,0]", "[0]  [1,1,1]"),
    ]);
}

#[test]
fn negations_and_conditions_hold() {
    let kinds = json!({"kind": {"enum": ["sail", "motor"]}, "power": {"type": "integer"}});
    let motor = json!({"properties": {"kind": {"const": "motor"}}});
    check(&[
        (json!({"type": "string", "not": {"const": "none"}}), "'non'  'nones'", "'none'"),
        (json!({"oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]}), "4  9", "6  5  'a'"),
        (json!({"oneOf": [{"items": {"type": "string"}}, {"items": {"type": "null"}}]}), "['a']  [null]", "[]"),
        (json!({"oneOf": [{"const": 1}, {"const": 1.0}, {"const": 2}]}), "2", "1"),
        (
            json!({"properties": kinds, "oneOf": [{"required": ["kind"]}, {"required": ["power"]}]}),
            "{'kind':'sail'}  {'power':1}",
            "{}  {'kind':'sail','power':1}",
        ),
        (
            json!({"properties": kinds, "required": ["kind"], "if": motor, "then": {"required": ["power"]}, "else": {"maxProperties": 1}}),
            "{'kind':'sail'}  {'kind':'motor','power':1}",
            "{'kind':'motor'}  {'kind':'sail','power':1}",
        ),
    ]);
}

#[test]
fn references_are_followed_and_idle_keywords_are_not_in_the_way() {
    let dock = json!({"type": "object", "properties": {"in": {"$ref": "#/$defs/a%20dock", "maxProperties": 1}, "n": {"type": "null"}}});
    let idle = json!({"uniqueItems": false, "if": {"const": 1}, "minContains": 2, "dependencies": {}, "contentEncoding": "base64"});
    check(&[
        (
            json!({"$ref": "#/$defs/a%20dock", "$defs": {"a dock": dock}}),
            "{'in':{'in':{}},'n':null}",
            "{'in':{'in':{},'n':null}}",
        ),
        (
            json!({"$id": "https://a.example/b/c", "items": {"$ref": "d#e"}, "$defs": {"d": {"$id": "d", "$anchor": "e", "const": 1}}}),
            "[1]",
            "[2]",
        ),
        (idle, "[1,1]  'a'", "a"),
    ]);
}
