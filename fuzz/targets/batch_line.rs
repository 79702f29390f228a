//! The input is a batch file.

#![no_main]

#[allow(dead_code)]
#[path = "../../crates/serve/server/tests/server/properties.rs"]
mod properties;

libfuzzer_sys::fuzz_target!(|file: &[u8]| drop(properties::batch_lines(file)));
