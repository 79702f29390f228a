//! The processors against Transformers', their files and options, and the cache of crops.

use std::sync::Arc;

use flowrig_media::{MediaSettings, Pictures, Processor, ProcessorFiles, expand};
use flowrig_step::Grid;
use image::RgbImage;
use serde_json::{Value, json};

use crate::{assert_refused, draw, fixture, header, png, processor};

#[test]
fn crops_and_texts_are_those_of_transformers() {
    for case in fixture("processors.json") {
        let [preprocessor, processor] = ["preprocessor", "processor"].map(|name| case[name].clone());
        let processor = Processor::read(&ProcessorFiles { preprocessor, processor, tokenizer: Value::Null }).unwrap();
        let processor = processor.with_options(case["options"].as_object().unwrap()).unwrap();
        for expected in case["pictures"].as_array().unwrap() {
            let [width, height] = serde_json::from_value(expected[0].clone()).unwrap();
            let picture = processor.open(draw(width, height)).unwrap();
            let crops = picture.crops().unwrap();
            assert!(crops.iter().map(|crop| crop.grid).eq(picture.grids()));
            let tokens: Vec<_> = crops.iter().map(|crop| crop.grid.tokens()).collect();
            let shape = [crops.len(), crops[0].height, crops[0].width, 3];
            let checksum = crc32fast::hash(&crops.iter().map(|crop| &crop.pixels[..]).collect::<Vec<_>>().concat());
            let found = json!([[width, height], picture.text(), tokens, shape, checksum]);
            assert_eq!(&found, expected, "{} {}", case["preprocessor"], case["options"]);
        }
        let flat = processor.open(png(&RgbImage::from_pixel(9, 9, [10, 100, 250].into()))).unwrap().crops().unwrap();
        for (colour, [scale, shift]) in flat[0].normalisation.into_iter().enumerate() {
            let value = f64::from(f32::from(flat[0].pixels[colour]) * scale + shift);
            assert!((value - case["flat"][colour].as_f64().unwrap()).abs() < 1e-6, "{}", case["preprocessor"]);
        }
    }
}

#[test]
fn older_and_newer_files_are_read_alike() {
    let class = "Qwen2VLImageProcessorFast";
    let size = json!({"shortest_edge": 784, "longest_edge": 7840});
    let newer = ProcessorFiles {
        preprocessor: json!({"image_processor_type": "StaleImageProcessor"}),
        processor: json!({"image_processor": {"image_processor_type": class, "size": size, "max_pixels": null}}),
        tokenizer: json!({"extra_special_tokens": {"image_token": "<picture>"}}),
    };
    assert_eq!(Processor::read(&newer).unwrap().placeholder(), "<picture>");
    let processors = [
        Processor::read(&newer).unwrap(),
        processor(json!({"image_processor_type": class, "size": {"min_pixels": 784, "max_pixels": 7840}})),
        processor(json!({"processor_class": "Qwen2_5_VLProcessor", "max_pixels": 7840, "size": {"longest_edge": 9}})),
    ];
    for processor in processors {
        assert_eq!(processor.open(header(900, 900)).unwrap().grids(), [Grid { height: 3, width: 3 }]);
    }
    assert_refused(Processor::read(&ProcessorFiles { processor: Value::Null, ..newer }), "StaleImageProcessor");
}

fn served(class: &str) -> Pictures {
    let settings = MediaSettings { max_pictures: 2, ..MediaSettings::default() };
    Pictures::new(processor(json!({"image_processor_type": format!("{class}ImageProcessor")})), 9, settings)
}

#[test]
fn unknown_and_unsafe_options_are_refused_by_name() {
    for (class, options, words) in [
        ("Qwen2VL", json!({"fps": 2}), "`fps` cannot be set"),
        ("Qwen2VL", json!({"images_kwargs": {"patch_size": 1}}), "`patch_size` cannot be set"),
        ("Qwen2VL", json!({"max_pixels": -1}), "`max_pixels`"),
        ("Qwen2VL", json!({"min_pixels": 2_000_000}), "above `max_pixels`"),
        ("Qwen2VL", json!({"size": 5, "max_pixels": 5000}), "`size."),
        ("Qwen2VL", json!({"max_pixels": 4_000_000}), "--mm-processor-kwargs can raise"),
        ("SmolVLM", json!({"size": {"longest_edge": 100_000}}), "`size.longest_edge`"),
        ("SmolVLM", json!({"size": {"height": 100, "width": 100}}), "`size.height` cannot be set"),
        ("SmolVLM", json!({"do_image_splitting": "no"}), "`do_image_splitting`"),
        ("Gemma3", json!({"pan_and_scan_max_num_crops": 0}), "`pan_and_scan_max_num_crops`"),
        ("Gemma3", json!({"image_token": "x"}), "`image_token` cannot be set"),
        ("Gemma4", json!({"max_soft_tokens": 100}), "`max_soft_tokens` must be one of"),
        ("Gemma4", json!({"max_soft_tokens": 560}), "--mm-processor-kwargs can raise"),
    ] {
        let processor = served(class).processor(options.as_object());
        assert_refused(processor.and_then(|processor| processor.open(header(2000, 2000))), words);
    }
    assert!(served("Qwen2VL").processor(json!({"do_rescale": true, "patch_size": 14}).as_object()).is_ok());
    assert!(served("Gemma4").check_count(2).is_ok());
    assert_refused(served("Gemma4").check_count(3), "--limit-mm-per-prompt");
}

#[test]
fn the_cache_is_apart_for_each_salt_picture_and_option() {
    let pictures = served("Qwen2VL");
    let crop = |width, options: Value, salt: &str| {
        let picture = pictures.processor(options.as_object()).unwrap().open(draw(width, 90)).unwrap();
        pictures.crops(&picture, salt.as_bytes()).unwrap().remove(0)
    };
    let first = crop(90, Value::Null, "a");
    assert!(Arc::ptr_eq(&first, &crop(90, json!({}), "a")));
    let salted = crop(90, Value::Null, "b");
    assert!(!Arc::ptr_eq(&first, &salted) && first == salted);
    assert_ne!(first.hash, crop(91, Value::Null, "a").hash);
    assert_ne!(first.hash, crop(90, json!({"max_pixels": 3136}), "a").hash);
}

#[test]
fn placeholders_are_repeated_and_counted() {
    let grids = [Grid { height: 1, width: 2 }, Grid { height: 3, width: 1 }];
    assert_eq!(expand(&[1, 9, 9, 2], 9, &grids), Ok((vec![1, 9, 9, 9, 9, 9, 2], vec![1, 3])));
    assert_refused(expand(&[9, 9, 9], 9, &grids), "has 3 image tokens");
}
