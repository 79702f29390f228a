//! The first byte picks the route and the tool format, and the rest is the body.

#![no_main]

#[allow(dead_code)]
#[path = "../../crates/serve/server/tests/server/properties.rs"]
mod properties;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let [variant, body @ ..] = input {
        properties::request_is_accepted(usize::from(*variant), body);
    }
});
