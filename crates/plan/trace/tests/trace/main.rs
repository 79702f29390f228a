//! Checks the reader on made-up traces, which are written to files.

mod formats;
mod limits;
mod numbers;
mod times;

use std::io::Write;

use flowrig_trace::{Call, Options, Trace};

fn read_with(content: impl AsRef<[u8]>, options: &Options) -> Result<Trace, String> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(content.as_ref()).unwrap();
    flowrig_trace::read(file.path(), options).map_err(|error| {
        let message = error.to_string();
        assert!(message.starts_with(file.path().to_str().unwrap()), "{message}");
        assert!(!message.contains(char::is_control), "{message:?}");
        message
    })
}

#[track_caller]
fn read(content: impl AsRef<[u8]>) -> Trace {
    read_with(content, &Options::default()).unwrap()
}

#[track_caller]
fn assert_refused(content: impl AsRef<[u8]>, parts: &[&str]) {
    let message = read_with(content, &Options::default()).unwrap_err();
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

fn call(arrival: f64, input: u32, output: u32) -> Call {
    Call { arrival, input, output, blocks: Vec::new() }
}

fn arrivals(trace: &Trace) -> Vec<f64> {
    trace.calls.iter().map(|call| call.arrival).collect()
}

/// Returns a table with these values under this name, separated by semicolons.
fn timed(name: &str, times: &[&str]) -> String {
    times.iter().fold(format!("{name};isl;osl\n"), |table, time| format!("{table}{time};10;2\n"))
}
