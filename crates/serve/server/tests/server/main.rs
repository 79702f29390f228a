//! Property tests of the parsers for requests and batch files.

mod properties;

use properties::{batch_lines, request_is_accepted};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};

/// Returns a valid body for each route, with most of its fields. They are the fuzzer's seeds too.
fn bodies() -> Vec<Value> {
    include_str!("requests.jsonl").lines().map(|line| line.parse().unwrap()).collect()
}

fn any_json() -> impl Strategy<Value = Value> {
    let words = || select(&["type", "text", "name", "function", "content", "role", "tool", "$ref", "#", "", "é\n"][..]);
    let numbers = select(&[0.0, -1.0, 0.5, 447.0, 1e19, -1e300][..]);
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i8>().prop_map(Value::from),
        numbers.prop_map(Value::from),
        words().prop_map(Value::from),
        ".{0,8}".prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 12, 3, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec((words(), inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

/// Adds the JSON pointer of every value inside `value` to `all`.
fn pointers(value: &Value, path: &str, all: &mut Vec<String>) {
    let fields = value.as_object().into_iter().flatten().map(|(name, value)| (name.clone(), value));
    let items = value.as_array().into_iter().flatten().enumerate().map(|(index, value)| (index.to_string(), value));
    for (step, value) in fields.chain(items) {
        all.push(format!("{path}/{step}"));
        pointers(value, &format!("{path}/{step}"), all);
    }
}

#[test]
fn the_unchanged_bodies_are_accepted() {
    assert!((0..28).all(|variant| request_is_accepted(variant, bodies()[variant % 4].to_string().as_bytes())));
}

/// The bytes decide a result's id, so they must stay the same for old outputs to resume.
#[test]
fn a_joined_file_loses_its_inner_marks_and_a_bad_byte_spoils_only_its_line() {
    let lines = batch_lines(b"\xef\xbb\xbf{}\n\xef\xbb\xbf{}\ncaf\xe9 \n{}\x1a").unwrap();
    assert_eq!(Vec::from_iter(lines.iter().map(|line| &line.bytes[..])), [&b"{}"[..], b"{}", b"caf\xe9 ", b"{}"]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 800, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_body_with_any_value_in_any_place_is_a_job_or_an_error(variant in 0..28usize, place: Index, value in any_json()) {
        let mut body = bodies().swap_remove(variant % 4);
let mut places = Vec::new();
        pointers(&body, "", &mut places);
        *body.pointer_mut(place.get::<String>(&places)).unwrap() = value;
        request_is_accepted(variant, body.to_string().as_bytes());
    }

    #[test]
    fn a_body_that_is_cut_is_an_error(variant in 0..4usize, cut: Index) {
        let body = bodies()[variant].to_string();
        prop_assert!(!request_is_accepted(variant, &body.as_bytes()[..cut.index(body.len())]));
    }

    #[test]
    fn any_bytes_are_lines_or_refused(file in prop::collection::vec(select(&b"{}\":,a\n\r \0\xff\xfe\xef\xbb\xbf"[..]), 0..40)) {
        batch_lines(&file);
    }

    #[test]
    fn a_batch_file_reads_the_same_however_it_was_saved(
        lines in prop::collection::vec((any_json(), 0..3usize), 1..6),
        ending in select(&["\n", "\r\n", "\r"][..]),
        mark in select(&["", "\u{feff}"][..]),
        encoding in 0..3,
    ) {
        let request = |value| json!({"custom_id": "a", "url": "/v1/completions", "body": {"prompt": value}}).to_string();
        let text: String = lines.iter().map(|(value, blanks)| ending.repeat(*blanks) + &request(value) + ending).collect();
        let text = format!("{mark}{text}");
        let file: Vec<u8> = match encoding {
            0 => text.into_bytes(),
            1 => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            _ => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        };
        if mark.is_empty() && encoding > 0 {
            prop_assert!(batch_lines(&file).is_none());
            return Ok(());
        }
        let read = batch_lines(&file).unwrap();
        let mut number = 0;
        prop_assert_eq!(read.len(), lines.len());
        for (line, (value, blanks)) in read.iter().zip(&lines) {
            number += 1 + *blanks as u64;
            prop_assert_eq!((line.number, &line.bytes), (number, &request(value).into_bytes()));
            prop_assert!(line.entry().request.is_ok());
        }
    }
}
