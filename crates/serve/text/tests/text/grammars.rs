//! Checks what grammars for constraints and tool calls accept, and that costly ones are refused.

use std::collections::HashSet;
use std::sync::Arc;

use flowrig_text::Constraint::{Choice, Grammar, Json, Regex};
use flowrig_text::*;
use rand::prelude::*;
use serde_json::{Value, json};

use crate::{parse, tokenizer_with, tool};

const END: u32 = 2;
const THINK: ReasoningFormat = ReasoningFormat::THINK;

/// A tokenizer and its grammar compiler, which stand in for a model: tests feed it texts, or let it write at random.
pub struct Model(pub Tokenizer, Grammars);

impl Model {
    pub fn new(special_markers: &[&str]) -> Self {
        let tokenizer = tokenizer_with(special_markers);
        let grammars = Grammars::new(&tokenizer, 448, &[END, 447]).unwrap();
        Self(tokenizer, grammars)
    }

    pub fn compile(&self, shape: Shape) -> Result<Matcher, String> {
        self.1.compile(&self.0, shape, &false.into())
    }

    pub fn accepts(&self, shape: Shape, text: &str) -> bool {
        self.matches(self.compile(shape).unwrap(), text)
    }

    /// Asserts that the constraint takes the `good` texts and none of the `bad` ones.
    pub fn check(&self, constraint: &Constraint, good: &[&str], bad: &[&str]) {
        let matcher = self.compile(answer(constraint)).unwrap_or_else(|error| panic!("{constraint:?}: {error}"));
        for (text, is_good) in good.iter().map(|text| (text, true)).chain(bad.iter().map(|text| (text, false))) {
            assert_eq!(self.matches(matcher.fork(), text), is_good, "{text:?} under {constraint:?}");
        }
    }

    /// Whether the masks allow `text` and then the end. It panics at a dead end, since no mask may lead into one.
    fn matches(&self, mut matcher: Matcher, text: &str) -> bool {
        let mut last = None;
        self.0.encode(text, false).unwrap().into_iter().chain([END]).all(|id| {
            let mask = matcher.advance(last.replace(id).as_slice()).unwrap();
            mask[id as usize / 32] >> (id % 32) & 1 == 1
        })
    }

    /// Writes a reply from random allowed tokens, preferring those that `likes` accepts.
    pub fn generate(&self, shape: Shape, seed: u64, likes: impl Fn(&[u8]) -> bool) -> String {
        let mut matcher = self.compile(shape).unwrap();
        let mut random = StdRng::seed_from_u64(seed);
        let mut ids = Vec::new();
        while ids.last() != Some(&END) {
            assert!(ids.len() < 20_000, "it does not end: {}", self.0.decode(&ids[..300]));
            let mask = matcher.advance(ids.last().copied().as_slice()).unwrap();
            let allowed = (0..self.0.id_count() as u32).filter(|id| mask[*id as usize / 32] >> (id % 32) & 1 == 1);
            let mut allowed: Vec<u32> = allowed.collect();
            allowed.shuffle(&mut random);
            ids.push(allowed.iter().copied().find(|&id| likes(self.0.bytes(id))).unwrap_or(allowed[0]));
        }
        self.0.decode(&ids[..ids.len() - 1])
    }
}

pub fn answer(constraint: &Constraint) -> Shape<'_> {
    Shape { thought: Thought::None, format: ToolFormat::Hermes, answer: Some(constraint), calls: None }
}

#[test]
fn each_kind_of_constraint_takes_its_texts_and_no_others() {
    let model = Model::new(&[]);
    let gbnf = r#"# Sums
        root ::= term ("+" term)* ws
        term ::= [0-9]{1, 2} | "(" root ")" |
            "\x41" [^\]a-z-]?
        ws ::= | " ""#;
    let cases: [(Constraint, &[&str], &[&str]); 6] = [
        (Regex(r"^\d{2}/[a-c]+$".into()), &["12/abc"], &["1/a", "12/", "١٢/a"]),
        (Choice(vec!["a".into(), "a \"b\"\n\x7f é".into(), "".into()]), &["a", "a \"b\"\n\x7f é", ""], &["a ", "b"]),
        (Grammar("start: \"a\" start \"b\" | \"::=\"".into()), &["aa::=bb"], &["a::=bb"]),
        (Grammar(gbnf.into()), &["1+(22+A) ", "AZ"], &["123", "Az", "A-", "(1"]),
        (Json(json!({"type": "object"})), &["{}", "{\n  \"a\": [1, null]\n}"], &["[]", "{} ", "{\n\n\n}"]),
        (Json(json!({"properties": {"a": {"maxLength": 50_000}}})), &[r#"{"a":"text"}"#], &[r#"{"b":1}"#]),
    ];
    for (constraint, good, bad) in cases {
        model.check(&constraint, good, bad);
    }
}

#[test]
fn schemas_from_common_generators_are_taken_and_closed_only_where_that_keeps_their_meaning() {
    let model = Model::new(&[]);
    let only = |name: &str| json!({"type": "object", "properties": {name: {"type": "integer"}}, "required": [name]});
    let tagged = |tag: &str| json!({"type": "object", "properties": {"t": {"const": tag}}, "required": ["t"]});
    let optional = Value::from_iter((0..600).map(|index| (format!("p{index}"), json!({"type": "null"}))));
    for (schema, good, bad) in [
        (json!({"oneOf": [only("x"), only("y")]}), r#"{"x":1}"#, r#"{"x":1,"y":1}"#),
        (
            json!({"oneOf": [{"$ref": "#/$defs/a"}, tagged("b")], "$defs": {"a": tagged("a")}}),
            r#"{"t":"a"}"#,
            r#"{"t":"a","u":1}"#,
        ),
        (
            json!({"allOf": [{"$ref": "#/$defs/x"}, only("y")], "$defs": {"x": only("x")}}),
            r#"{"x":1,"y":1}"#,
            r#"{"x":1}"#,
        ),
        (only("oneOf"), r#"{"oneOf":1}"#, r#"{"oneOf":1,"u":1}"#),
        (json!({"type": "object", "propertyNames": {"type": "string"}}), r#"{"a":1}"#, "1"),
        (json!({"type": "string", "format": "path"}), r#""a""#, "1"),
        (json!({"type": "string", "format": "uuid4"}), r#""01234567-0123-4123-8123-0123456789ab""#, r#""a""#),
        (json!({"anyOf": [{"not": {}}, {"type": "null"}]}), "null", "1"),
        (json!({"type": "number", "minimum": 0, "maximum": f64::MAX}), "1.5", "-1"),
        (json!({"type": "object", "properties": optional}), r#"{"p0":null,"p599":null}"#, r#"{"q":null}"#),
    ] {
        let schema = Json(schema);
        assert!(model.accepts(answer(&schema), good) && !model.accepts(answer(&schema), bad), "{good}");
    }
}

#[test]
fn a_model_that_loves_white_space_or_digits_still_comes_to_an_end() {
    let properties =
        json!({"a": {"type": "number"}, "b": {"type": "integer"}, "c": {"type": "string", "pattern": "^[0-9]{40}$"}});
    let schema = Json(json!({"type": "object", "properties": properties, "required": ["a", "b", "c"]}));
    for likes in [u8::is_ascii_whitespace, |byte: &u8| *byte == b'1'] {
        let text = Model::new(&[]).generate(answer(&schema), 0, |token| token.iter().all(likes));
        assert!(text.len() < 700 && text.parse::<Value>().unwrap()["c"].as_str().unwrap().len() == 40, "{text}");
    }
}

#[test]
fn what_cannot_be_compiled_is_refused_with_its_cause() {
    let model = Model::new(&[]);
    let deep = (0..70).fold(json!({}), |items, _| json!({"items": items}));
    let chain: String = (0..20_000).map(|index| format!("r{index} ::= r{}\n", index + 1)).collect();
    for (constraint, words) in [
        (Json(deep), "64 levels"),
        (
            Json(json!({"properties": {"a/b": {"pattern": r"(a)\1"}}})),
            "`#/properties/a~1b/pattern` in the schema is a pattern that has a back-reference",
        ),
        (Json(json!({"items": {"enum": [1, 1e30]}})), "`#/items/enum/1` in the schema is a number beyond 64 bits"),
        (Json(json!({"items": {"type": "text"}})), "`#/items/type`"),
        (Json(json!({"allOf": [{"$ref": "#"}]})), "applies to itself"),
        (
            Json(
                json!({"type": "object", "properties": {"a": false, "b": {"type": "string", "pattern": "^a$", "minLength": 2}}, "required": ["b"]}),
            ),
            "`#/properties/b` in the schema is unsatisfiable",
        ),
        (Json(json!({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]})), "nsatisfiable"),
        (
            Json(json!({"type": "array", "items": {"type": "boolean"}, "uniqueItems": true, "minItems": 3})),
            "nsatisfiable",
        ),
        (Grammar(r#"root ::= "a" root"#.into()), "nsatisfiable"),
        (Json(json!({"type": "integer", "minimum": 2, "maximum": 1})), "nsatisfiable"),
        (Json(json!({"$ref": "file:///schema.json"})), "schema.json"),
        (Regex("(".into()), "regex"),
        (Regex("a".repeat(1 << 20)), "512 KiB"),
        (Grammar("root ::= \"a\"\nb ::= [".into()), "line 2"),
        (Grammar(format!("root ::= r0\n{chain}")), "no rule `r20000`"),
    ] {
        let error = model.compile(answer(&constraint)).err().unwrap();
        assert!(error.contains(words), "{words} is not in {error}");
    }
}

#[test]
fn a_grammar_that_would_be_costly_is_refused() {
    let model = Model::new(&[]);
    let doubling = |rule: fn(usize) -> String| (0..60).map(rule).collect::<String>();
    let (long, copies) = (format!("B: /{}/\n", "[ab]".repeat(2000)), "B ".repeat(2000));
    let look_aheads: String = (0..200).map(|index| format!("(?=.*{index})")).collect();
    for (constraint, words) in [
        (Grammar(format!("root ::= {}", r#""a"? "#.repeat(40_000))), "too many optional parts"),
        (Grammar(format!("start: A\nA: {}", r#""a"? "#.repeat(2000))), "too many optional parts"),
        (Regex(format!("(?i){}", r"\p{Any}".repeat(70_000))), "too complex"),
        (Grammar(format!("start: /{}/i", r"\p{Any}".repeat(1000))), "too complex"),
        (
            Grammar(format!("root ::= r0\nr60 ::= \"ab\"\n{}", doubling(|i| format!("r{i} ::= r{0} r{0}\n", i + 1)))),
            "too complex",
        ),
        (
            Grammar(format!("start: T0\nT60: \"ab\"\n{}", doubling(|i| format!("T{i}: T{0} T{0}\n", i + 1)))),
            "too complex",
        ),
        (Regex(format!("{}{}{}", "(".repeat(100), "[ab]".repeat(20_000), ")x".repeat(100))), "too complex"),
        (Grammar(format!("{long}start: a\na[lazy]: {copies}")), "too complex"),
        (Grammar(format!("{long}start: a\na[suffix=B]: {copies}")), "too complex"),
        (Grammar(format!("{long}start: ~({copies})")), "too complex"),
        (Grammar(format!("{long}start: \"a\"\n%ignore {copies}")), "too complex"),
        (Grammar(format!("start: {}", "%lark {\nstart: \"a\"\n} ".repeat(300))), "250 nested grammars"),
        (Json(json!({"type": "string", "pattern": format!("^{look_aheads}"), "maxLength": 300})), "too complex"),
    ] {
        let error = model.compile(answer(&constraint)).err().unwrap();
        assert!(error.contains(words), "{words} is not in {error}");
    }
}

#[test]
fn too_many_parameters_in_tags_are_refused() {
    let properties = Value::from_iter((0..40_000).map(|index| (format!("{index}"), json!({}))));
    let tools = [tool("f", json!({"properties": properties}))];
    let calls = Some(Calls { tools: &tools, max_calls: 1, are_required: true });
    let shape = Shape { thought: Thought::None, format: ToolFormat::Qwen3Coder, answer: None, calls };
    assert!(Model::new(&[]).compile(shape).err().unwrap().contains("too complex"));
}

#[test]
fn compiling_ends_once_it_is_cancelled() {
    let (Model(tokenizer, grammars), schema) = (Model::new(&[]), Json(json!({"type": "object"})));
    assert_eq!(grammars.compile(&tokenizer, answer(&schema), &true.into()).err().unwrap(), "the client has gone");
}

#[test]
fn a_reply_ends_with_an_error_once_its_masks_become_too_costly() {
    let (model, grammar) = (Model::new(&[]), Grammar("start: e\ne: e e | e e e | /[a-z ]/".into()));
    let (mut matcher, letter) = (model.compile(answer(&grammar)).unwrap(), model.0.id("a").unwrap());
    let error = matcher.advance(&[letter; 2000]).unwrap_err();
    assert!(error.contains("took more than"), "{error}");
}

#[test]
fn gbnf_takes_every_text_that_it_describes_however_its_parts_overlap() {
    let model = Model::new(&[]);
    let cases: [(&str, &[&str], &[&str]); 5] = [
        (r#"root ::= [a-z]+ "x" root?"#, &["ax", "xx", "axbx"], &["x", "axb"]),
        (r#"root ::= "(" root ")" | [a-z)]* "end""#, &["(end)", "()end)", "endend"], &["(end", "en"]),
        (r#"root ::= "a" "bc" root | "ab" "d" | "abce""#, &["abd", "abcabd", "abce"], &["abc", "abe"]),
        (r#"root ::= [0-9]{1,3} [0-9] "." root?"#, &["12.", "1234.12."], &["1.", "12345."]),
        (r#"root ::= "é" ("éa" | "è") root? | "éè" "!""#, &["éè", "éè!", "ééaéè"], &["éé", "é!"]),
    ];
    for (grammar, good, bad) in cases {
        model.check(&Grammar(grammar.into()), good, bad);
    }
}

#[test]
fn a_long_text_in_a_recursive_loop_stays_within_the_limits_of_a_mask() {
    let (model, text) = (Model::new(&[]), "a long text ".repeat(100));
    for grammar in [
        r#"root ::= ([^<]+ | "<a>" root "</a>")*"#,
        "root ::= item+\nitem ::= text | \"<a>\" root \"</a>\"\ntext ::= [^<]+",
        r#"root ::= [^<]+ root | "<a>" root "</a>" root | """#,
        r#"root ::= ([^<]+ | "<a>" root "</a>") root?"#,
        r#"root ::= root [^<]+ | root "<a>" root "</a>" | """#,
    ] {
        model.check(&Grammar(grammar.into()), &[&format!("{text}<a>b<a>{text}</a></a>c")], &["<a>b", "a</a>"]);
    }
}

#[test]
fn random_gbnf_takes_the_same_texts_as_its_rules_derive() {
    const MAX_LEN: usize = 5;
    let (model, mut random) = (Model::new(&[]), StdRng::seed_from_u64(0));
    let atoms: [(&str, &[&str]); 6] = [
        (r#""a""#, &["a"]),
        (r#""ab""#, &["ab"]),
        (r#""bab""#, &["bab"]),
        ("[ab]", &["a", "b"]),
        (r#""a"*"#, &["", "a", "aa", "aaa", "aaaa", "aaaaa"]),
        (r#"("b" | "ba"){0,2}"#, &["", "b", "ba", "bb", "bba", "bab", "baba"]),
    ];
    for [open, close] in [["", ""], ["(", ")+"], ["(", ")*"]].repeat(20) {
        // An index past the atoms stands for the root. The first option has none, so the language is not empty.
        let mut option =
            |choices| Vec::from_iter((0..random.random_range(1..4)).map(|_| random.random_range(0..choices)));
        let options = [option(atoms.len()), option(atoms.len() + 3), option(atoms.len() + 3)];
        let mut texts: HashSet<String> = HashSet::from_iter((close == ")*").then(String::new));
        for option in options.iter().cycle().take(3 * (MAX_LEN + 2)) {
            let derived = option.iter().fold(HashSet::from([String::new()]), |starts, &part| {
                let ends =
                    atoms.get(part).map_or_else(|| texts.iter().map(String::as_str).collect(), |atom| atom.1.to_vec());
                let joined = starts.iter().flat_map(|start| ends.iter().map(move |end| format!("{start}{end}")));
                joined.filter(|text| text.len() <= MAX_LEN).collect()
            });
            texts.extend(derived);
            if !close.is_empty() {
                let pairs = texts.iter().flat_map(|one| texts.iter().map(move |other| format!("{one}{other}")));
                texts.extend(Vec::from_iter(pairs.filter(|text| text.len() <= MAX_LEN)));
            }
        }
        let spell = |option: Vec<usize>| {
            Vec::from_iter(option.iter().map(|&part| atoms.get(part).map_or("root", |atom| atom.0))).join(" ")
        };
        let all = Vec::from_iter(
            (1u32..2 << MAX_LEN).map(|bits| format!("{bits:b}")[1..].replace('0', "a").replace('1', "b")),
        );
        let (good, bad): (Vec<_>, Vec<_>) = all.iter().map(String::as_str).partition(|text| texts.contains(*text));
        model.check(&Grammar(format!("root ::= {open}{}{close}", options.map(spell).join(" | "))), &good, &bad);
    }
}

#[test]
fn lark_keeps_its_operators_and_its_schemas_are_compiled_like_any_other() {
    let model = Model::new(&[]);
    let words = "start: (WORD \",\")+\nWORD: /[a-z]+/ & ~(\"no\" | \"&\") & (/.{2,3}/) | \"0\" // a & b\n%ignore \" \"";
    model.check(&Grammar(words.into()), &["ab, abc,0,"], &["no,", "a,", "abcd,"]);
    let sets = r#"start: "[a]" %json {"items": {"enum": [9007199254740993, 2]}, "type": "array", "uniqueItems": true} "."
%ignore /_/"#;
    model.check(
        &Grammar(sets.into()),
        &["[a][9007199254740993, 2]_."],
        &["[a][2,2].", "[a][9007199254740992].", "[a][_2]."],
    );
}

#[test]
fn a_thought_is_free_and_the_answer_after_it_is_not() {
    for model in [Model::new(&[]), Model::new(&[THINK.open, THINK.close])] {
        let schema = Json(json!({"type": "integer"}));
        let after = |thought| Shape { thought, ..answer(&schema) };
        assert!(model.accepts(after(Thought::Open(THINK)), "Any {text}\n</think>\n\n12"));
        assert!(
            !model.accepts(after(Thought::Open(THINK)), "12")
                && !model.accepts(after(Thought::Open(THINK)), "</think>a")
        );
        assert!(["12", "<think>Hm</think>12"].iter().all(|text| model.accepts(after(Thought::Possible(THINK)), text)));
    }
}

pub fn tools() -> Vec<Tool> {
    let properties = json!({
        "city": {"type": "string", "maxLength": 5},
        "unit": {"type": "string", "enum": ["C", "F"]},
        "days": {"$ref": "#/$defs/days"},
        "note": {"type": ["string", "null"], "maxLength": 3},
    });
    let days = json!({"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 7}, "maxItems": 2});
    let weather = json!({"properties": properties, "required": ["city", "days"], "$defs": {"days": days}});
    vec![tool("get", Value::Null), tool("get_weather", weather)]
}

/// Returns a model that spells the formats' markers as text, and one in which they are special tokens.
pub fn marked_models() -> [Model; 2] {
    let markers = "<tool_call> </tool_call> <|tool_call|> <|python_tag|> [TOOL_CALLS] [CALL_ID] [ARGS] <|channel|> \
        <|constrain|> <|message|> <|start|> <|eom|> <|tool_call> <tool_call|> <|\"|> <|channel> <channel|> ｜DSML｜ \
        <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜> \
        <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_argument_begin|> \
        <|tool_call_end|> <|tool_call_start|> <arg_key> </arg_key> <arg_value> </arg_value> <minimax:tool_call> \
        </minimax:tool_call>";
    [Model::new(&[]), Model::new(&Vec::from_iter(markers.split(' ')))]
}

#[test]
fn whatever_a_model_writes_under_required_is_calls_that_fit_their_schema() {
    let (tools, mut weather_calls) = (tools(), 0);
    for (model, format) in marked_models().iter().flat_map(|model| ToolFormat::ALL.map(|format| (model, format))) {
        let calls = Some(Calls { tools: &tools, max_calls: 3, are_required: true });
        let syntax = Arc::new(Syntax { format, tools: tools.clone(), ..Syntax::default() });
        for seed in 0..3 {
            let text = model.generate(Shape { thought: Thought::None, format, answer: None, calls }, seed, |_| false);
            let parts = parse(&syntax, [text.as_str()]).0;
            assert!((2..=6).contains(&parts.len()), "{text}");
            for pair in parts.chunks(2) {
                let [Part::Call(name), Part::Arguments(json)] = pair else { panic!("{text} gives {parts:?}") };
                let arguments: Value = json.parse().unwrap();
                if name == "get" {
                    assert_eq!(arguments, json!({}));
                } else {
                    weather_calls += 1;
                    assert!(arguments["city"].as_str().unwrap().chars().count() <= 5, "{text}");
                    assert!(arguments["days"].as_array().unwrap().iter().all(|day| day.as_u64().unwrap() <= 7));
                    assert!([json!("C"), json!("F"), Value::Null].contains(&arguments["unit"]), "{text}");
                }
            }
        }
    }
    assert!(weather_calls > 20);
}

#[test]
fn a_forced_parameter_is_read_back_as_the_value_that_its_schema_allows() {
    use ToolFormat::*;
    let model = Model::new(&[]);
    let tags = "\"a\"\n</parameter>\n</parameter><parameter=b></function></tool_call></arg_value>', \\";
    for (property, value) in [
        (json!({"type": "string", "pattern": "^12$"}), json!("12")),
        (json!({"type": "string", "pattern": "^None$"}), json!("None")),
        (json!({"type": "string", "pattern": format!("^{tags}\\$")}), json!(tags)),
        (json!({"type": "string", "format": "date", "pattern": "^2024-02-29"}), json!("2024-02-29")),
        (json!({"anyOf": [{"type": "string", "pattern": "^null$"}]}), json!("null")),
        (json!({"type": "string", "enum": ["a", "bb", "ccc"], "maxLength": 1}), json!("a")),
        (json!({"enum": [2.0]}), json!(2)),
        (json!({"type": "any", "const": [1]}), json!([1])),
    ] {
        let parameters = json!({"properties": {"a": property}, "required": ["a"]});
        let tools = vec![Tool { is_strict: true, ..tool("f", parameters) }];
        let calls = Some(Calls { tools: &tools, max_calls: 1, are_required: true });
        for (seed, format) in (0..).zip([Qwen3Coder, Glm47, MiniMaxM2, Dsml, Gemma4, Lfm2]) {
            let syntax = Arc::new(Syntax { format, tools: tools.clone(), ..Syntax::default() });
            let text = model.generate(Shape { thought: Thought::None, format, answer: None, calls }, seed, |_| false);
            let parts = parse(&syntax, [text.as_str()]).0;
            let [Part::Call(_), Part::Arguments(json)] = &parts[..] else { panic!("{text} gives {parts:?}") };
            assert_eq!(json.parse::<Value>().unwrap(), json!({"a": value}), "{text}");
        }
    }
}

#[test]
fn a_strict_tool_is_held_to_its_schema_only_if_the_model_calls_it() {
    let tools: Vec<_> = tools().into_iter().map(|tool| Tool { is_strict: true, ..tool }).collect();
    for (model, format) in marked_models().iter().flat_map(|model| ToolFormat::ALL.map(|format| (model, format))) {
        let calls = Some(Calls { tools: &tools, max_calls: 9, are_required: false });
        let free = Shape { thought: Thought::None, format, answer: None, calls };
        let call = |day: u8| format.write(&[("get_weather", &json!({"city": "Oslo", "days": [day]}))]);
        let as_granite_3_1 = |day| call(day).replace("<|tool_call|>", "<tool_call>");
        assert!(model.accepts(free, &as_granite_3_1(7)) && !model.accepts(free, &as_granite_3_1(8)), "{format:?}");
        let header = match format {
            ToolFormat::Harmony => "<|channel|>final<|message|>",
            ToolFormat::Atem => " to=user<|message|>",
            _ => "",
        };
        let said = |text: &str| format!("{header}{text}");
        assert!(model.accepts(free, &said("No need.")) && model.accepts(free, &call(7)), "{format:?}");
        assert!(!model.accepts(free, &call(8)), "{format:?}");

        let schema = Json(json!({"type": "object"}));
        let either = Shape { answer: Some(&schema), ..free };
        assert!(model.accepts(either, &call(7)) && model.accepts(either, &said(r#"{"a": 1}"#)), "{format:?}");
        assert!(!model.accepts(either, &said("No need.")));
    }
}
