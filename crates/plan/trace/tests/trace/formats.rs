//! Checks the file formats and the names of columns that are recognised.

use flowrig_trace::{Call, Options};

use crate::{arrivals, assert_refused, call, read, read_with};

const PLAIN: &str = "time_s,prompt_tokens,completion_tokens\n3,100,7\n4.5,2000,8\n";

#[test]
fn reads_azure() {
    let header = "TIMESTAMP,ContextTokens,GeneratedTokens\r\n";
    for rows in [
        "2023-03-01 23:59:59.0000000,30,4\r\n2023-03-02 00:00:00.0099300,50,6\r\n",
        "2024-05-09 23:59:59+00:00,30,4\n2024-05-10 00:00:00.009930+00:00,50,6\n",
    ] {
        let trace = read(format!("{header}{rows}"));
        assert_eq!((trace.calls, trace.notes), (vec![call(0.0, 30, 4), call(1.00993, 50, 6)], vec![]));
    }
}

#[test]
fn reads_burstgpt_without_its_failed_requests() {
    let trace = read(
        "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n\
         1,,2,A,9,0,9,API log\n7,x,3,A,20,5,25,API log\n8,,1,A,0,0,0,API log\n19,x,4,B,30,6,36,API log\n",
    );
    assert_eq!(trace.calls, [call(0.0, 20, 5), call(12.0, 30, 6)]);
    assert_eq!(
        trace.notes,
        ["left out 2 rows with 0 input or output tokens, as failed requests have (first on line 2)"]
    );
}

#[test]
fn reads_mooncake_in_any_container() {
    let expected = [call(0.0, 5, 2), Call { blocks: vec![7, u64::MAX], ..call(0.25, 600, 3) }];
    let first = r#"{"timestamp": 0, "input_length": 5, "output_length": 2}"#;
    let second =
        r#"{"timestamp": 250, "input_length": 600, "output_length": 3, "hash_ids": [7, 18446744073709551615]}"#;
    for content in [
        format!("{first}\n{second}"),
        format!("// A title\r{second}\r  \r{first}\r"),
        format!("[\n{first},\n{second}\n]").replace(", ", ",\n"),
        "timestamp,input_length,output_length,hash_ids\n0,5,2,\n250,600,3,\"[7.0, -1]\"".into(),
    ] {
        let trace = read(content);
        assert_eq!((&trace.calls[..], trace.notes.len()), (&expected[..], 0));
    }
}

#[test]
fn ignores_ids_of_smaller_blocks() {
    let trace = read("ts_s,isl,osl,hash_ids\n0,9,1,4\n1,40,1,5 6 7\n");
    assert_eq!(trace.calls, [call(0.0, 9, 1), call(1.0, 40, 1)]);
    assert!(trace.notes[0].contains("hash_ids: line 3"));
}

#[test]
fn other_spellings_of_a_table_give_the_same_calls() {
    let utf16 = format!("\u{feff}{PLAIN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let separated = [";", "\t", " | ", ", ", "   "].map(|separator| PLAIN.replace(',', separator));
    let others = [
        PLAIN.to_uppercase(),
        PLAIN.replace('\n', "\r"),
        PLAIN.replace('\n', ",\r\n \n,,\n"),
        format!("\u{feff}{PLAIN}"),
        format!("sep=,\n[Draft] \"Monday,,\n# time input output\n\n{PLAIN}"),
        format!("```csv\n{PLAIN}```\n"),
        "Output Len,Note,Arrived at (ms),InputLen\n8,\"a,\nb\",4500,2000\n7,,3000,100".into(),
        "t,num_prefill_tokens,num_decode_tokens\nms,tokens,tokens\n3000,100,7\n4500,2000,8".into(),
    ];
    for content in separated.into_iter().chain(others).map(String::into_bytes).chain([utf16]) {
        assert_eq!(read(&content).calls, [call(0.0, 100, 7), call(1.5, 2000, 8)], "{}", content.escape_ascii());
    }
}

#[test]
fn ties_are_ordered_by_the_other_fields() {
    let mut rows = ["5,9,1,3", "5,9,1,2", "5,9,2,1", "5,8,4,9", "1,20,20,5"];
    for _ in 0..rows.len() {
        rows.rotate_left(1);
        let calls = read(format!("ts,isl,osl,hash_ids\n{}", rows.join("\n"))).calls;
        assert_eq!(calls.iter().map(|call| call.blocks[0]).collect::<Vec<_>>(), [5, 9, 2, 3, 1]);
    }
}

#[test]
fn reads_nested_keys_after_other_events() {
    let trace = read(
        r#"{"event": "start"}
           {"created_at": 1700000000, "usage": null}
           {"created_at": 1700000001, "prompt": "Hi", "usage": {"prompt_tokens": 3, "completion_tokens": "4"}}
           {"Usage": {"completion_tokens": 6.0, "prompt_tokens": 5}, "created_\u0061t": 1700000003}"#,
    );
    assert_eq!(trace.calls, [call(0.0, 3, 4), call(2.0, 5, 6)]);
    assert!(trace.notes[0].contains("without an input or output length (line 2)"));
    assert!(trace.notes[1].contains("no time and no lengths (line 1)"));
}

#[test]
fn options_choose_columns() {
    let table = "Report\ntimestamp,created_at,a,b\n0,0,1,2\n1,9,1,2\n";
    assert_refused(table, &["line 2", r#""a", "b""#, "--input-column"]);
    let mut options = Options { input_column: Some("A".into()), output_column: Some("b".into()), ..Options::default() };
    let message = read_with(table, &options).unwrap_err();
    assert!(message.contains(r#"columns 1 ("timestamp") and 2 ("created_at")"#) && message.ends_with("--time-column"));
    options.time_column = Some("Created At".into());
    assert_eq!(arrivals(&read_with(table, &options).unwrap()), [0.0, 9.0]);
    options.time_column = Some("when".into());
    assert!(read_with(table, &options).unwrap_err().contains(r#"no column "when""#));
}

#[test]
fn broken_files_are_refused_at_their_line() {
    assert_refused("", &["empty"]);
    assert_refused("ts,isl,osl\n1,5,0\n", &["no request", "0 input or output tokens"]);
    assert_refused("ts,isl,osl\r\n\r\n1,1,234,5\r\n", &["line 3", "column 4", "quotes"]);
    assert_refused("ts,isl,osl,note\n1,2,3,\"a\n2,2,3,b\n", &["line 2", "never closed"]);
    assert_refused("ts,isl,osl\r1,2,3\rTotal,2,3\r", &["line 3", r#"column "ts": "Total""#]);
    let object = r#"{"ts": 1, "isl": 2, "osl": 3}"#;
    assert_refused(format!("{object}\n{{\"ts\": NaN}}\n"), &["line 2", "not valid JSON", "NaN"]);
    assert_refused(format!("{object}\n\noops\n"), &["line 3", "oops"]);
    assert_refused(format!("[{object},\n"), &["line 1", "never closed"]);
    assert_refused("[{\n\"ts\": 1,\n\"isl\": true,\n\"osl\": 3}]", &[r#"line 3, column "isl": "true""#]);
    assert_refused([0x1f, 0x8b, 8, 0], &["compressed"]);
    assert_refused(Vec::from_iter(PLAIN.encode_utf16().flat_map(u16::to_le_bytes)), &["without a byte order mark"]);
    assert_refused([b"Caf\xe9\n", PLAIN.as_bytes()].concat(), &["not valid UTF-8"]);
}

#[cfg(unix)]
#[test]
fn reads_a_pipe() {
    use std::{io::Write, os::fd::AsRawFd};

    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(PLAIN.as_bytes()).unwrap();
    drop(writer);
    let trace = flowrig_trace::read(format!("/dev/fd/{}", reader.as_raw_fd()).as_ref(), &Options::default());
    assert_eq!(trace.unwrap().calls, read(PLAIN).calls);
}
