//! Files of each kind against Pillow, and files that are damaged or too large.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flowrig_media::{MediaError, Processor, limits};
use flowrig_step::Crop;
use serde_json::{Value, json};

use crate::{assert_refused, fixture, header, processor};

/// With a token for each pixel, this resizes nothing.
fn plain() -> Processor {
    let class = "Qwen2VLImageProcessor";
    processor(json!({"image_processor_type": class, "patch_size": 1, "merge_size": 1, "min_pixels": 1}))
}

fn decode(file: &[u8]) -> Result<Arc<Crop>, MediaError> {
    Ok(plain().open(file.into())?.crops()?.remove(0))
}

fn bytes(text: &Value) -> Vec<u8> {
    STANDARD.decode(text.as_str().unwrap()).unwrap()
}

#[test]
fn pictures_have_pillows_pixels() {
    for case in fixture("decoding.json") {
        let name = case["name"].as_str().unwrap();
        let crop = decode(&bytes(&case["file"])).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_eq!(json!([crop.width, crop.height]), case["size"], "{name}");
        assert_eq!(crop.pixels, bytes(&case["pixels"]), "{name}");
    }
}

#[test]
fn a_truncated_file_is_refused_unless_all_its_pixels_are_there() {
    let mut faults = Vec::new();
    for case in fixture("decoding.json") {
        let name = case["name"].as_str().unwrap();
        let file = bytes(&case["file"]);
        let whole = decode(&file).unwrap();
        let is_wrong = |file: &[u8]| decode(file).is_ok_and(|crop| crop != whole);
        faults
            .extend((0..file.len()).step_by(7).find(|&len| is_wrong(&file[..len])).map(|len| format!("{name} {len}")));
        // An end marker does not make up for the blocks that are missing before it.
        if name.ends_with(".jpg") && is_wrong(&[&file[..file.len() - 40], &[0xff, 0xd9]].concat()) {
            faults.push(format!("{name} with an end marker"));
        }
    }
    assert_eq!(faults, [""; 0]);
}

#[test]
fn limits_and_tokens_need_only_the_header() {
    let picture = plain().open(header(30, 20)).unwrap();
    assert_eq!(picture.tokens(), 600);
    assert_refused(picture.crops(), "damaged or truncated");
    assert!(plain().open(header(8192, 8192)).is_ok() && plain().open(header(2, 400)).is_ok());
    assert_refused(plain().open(header(8193, 8192)), "8193 by 8192 pixels");
    assert_refused(plain().open(header(2, 401)), "at most 200 times");
    assert_refused(plain().open(header(0, 0)), "0 by 0");
    assert_refused(plain().open_all(vec![header(8192, 8192); 17]), "pixels together");
    assert_refused(plain().open(vec![0; limits::PICTURE_BYTES + 1]), "more than 32 MiB");
    assert_refused(plain().open(b"<svg/>".into()), "not a PNG, JPEG, WebP or GIF");
}
