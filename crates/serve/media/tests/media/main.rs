mod decoding;
mod processors;
mod sources;

use std::io::Cursor;

use flowrig_media::{Processor, ProcessorFiles};
use image::{ImageFormat, RgbImage};
use serde_json::Value;

/// Reads a file that `scripts/make_media_fixtures.py` has written.
fn fixture(name: &str) -> Vec<Value> {
    let path = format!("{}/../../../fixtures/media/{name}", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn processor(preprocessor: Value) -> Processor {
    Processor::read(&ProcessorFiles { preprocessor, ..Default::default() }).unwrap()
}

fn png(picture: &RgbImage) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    picture.write_to(&mut file, ImageFormat::Png).unwrap();
    file.into_inner()
}

/// Draws what the script draws.
fn draw(width: u32, height: u32) -> Vec<u8> {
    let colours = |x: u32, y: u32| [x * 7 + y * 3, (x / 5 + y / 3) % 2 * 255, x * y].map(|value| value as u8).into();
    png(&RgbImage::from_fn(width, height, colours))
}

/// Returns the start of a GIF file, which has a size and no pixels.
fn header(width: u16, height: u16) -> Vec<u8> {
    let size = [width.to_le_bytes(), height.to_le_bytes()].concat();
    [b"GIF89a", &size[..], &[0x80, 0, 0], &[0; 6], &[b',', 0, 0, 0, 0], &size, &[0, 2]].concat()
}

#[track_caller]
fn assert_refused<T>(result: Result<T, flowrig_media::MediaError>, words: &str) {
    let message = result.err().expect("it is refused").to_string();
    assert!(message.contains(words), "{message}");
}
