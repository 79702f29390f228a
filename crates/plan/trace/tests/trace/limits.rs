//! Checks that files that are too large or damaged are refused.

use flowrig_trace::{BLOCK_TOKENS, Options};
use rand::prelude::*;

use crate::{assert_refused, read_with};

#[test]
fn what_is_too_large_is_refused() {
    assert_refused(format!("ts,isl,osl,note\n1,2,3,{}", "x".repeat(16 << 20)), &["line 2", "16 MiB"]);
    assert_refused(",".repeat(10_000), &["10000 columns"]);
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(3 << 30).unwrap();
    assert!(flowrig_trace::read(file.path(), &Options::default()).unwrap_err().to_string().contains("2 GiB"));
}

#[test]
fn deep_nesting_does_not_overflow_the_stack() {
    assert_refused(format!("{}1{}", "{\"a\":".repeat(100_000), "}".repeat(100_000)), &["a.a.a.a", "--time-column"]);
}

#[test]
fn quoted_values_are_short_and_escaped() {
    let message = read_with(format!("ts,isl,osl\n1,\"\x1b[2J\n{}\",3", "é".repeat(5000)), &Options::default());
    let message = message.unwrap_err();
    assert!(message.contains(r#""\u{1b}[2J\néé"#) && message.len() < 400, "{message}");
}

#[test]
fn damaged_files_give_sound_calls_or_a_message() {
    let samples = [
        "Title\nDate;Time;isl;osl\n12/02/2024;1:00:00,5 PM;1.234;5\n13/02/2024;2:00:00 PM;7;8,0\n",
        "ts,isl,osl\n2024-01-31T10:00:00.5+01:00,\"1,200\",3\n31 Jan 2024 10:00 UTC,1e2,4\n",
        r#"[{"timestamp":1.5e3,"u":{"input_length":600,"osl":"2"},"hash_ids":[1,2]},{"timestamp":7}]"#,
    ];
    let splinters: Vec<_> = r#"" , ; : . - / [ ] { } \ é 0 e9 e-32768 99999999999999999999 T"#.split(' ').collect();
    let splinters = [&splinters[..], &["\n", "\r", " ", "", "\u{feff}", "\0"]].concat();
    let mut rng = StdRng::seed_from_u64(1);
    let mut accepted = 0;
    for _ in 0..3000 {
        let mut bytes = samples.choose(&mut rng).unwrap().as_bytes().to_vec();
        for _ in 0..rng.random_range(1..4) {
            let start = rng.random_range(0..bytes.len());
            bytes.splice(start..start + rng.random_range(0..2), splinters.choose(&mut rng).unwrap().bytes());
        }
        let Ok(trace) = read_with(&bytes, &Options::default()) else { continue };
        accepted += 1;
        assert!(trace.calls[0].arrival == 0.0 && trace.calls.is_sorted_by_key(|call| call.arrival));
        for call in trace.calls {
            assert!(call.input.min(call.output) >= 1);
            assert!(call.blocks.len() <= (call.input as usize).div_ceil(BLOCK_TOKENS));
        }
    }
    assert!(accepted > 100, "{accepted}");
}
