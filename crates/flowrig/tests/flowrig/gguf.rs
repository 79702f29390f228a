//! What users see of GGUF files. `decoder` checks each architecture's arithmetic.

use std::fs;
use std::path::Path;

use flowrig_checkpoint::Folder;
use flowrig_model::{Weights, read_spec};
use flowrig_quant::ggml;
use rand::prelude::*;
use serde_json::json;

use crate::support::*;

pub const PARTS: [&str; 2] = ["mixtral-quantized-00001-of-00002.gguf", "mixtral-quantized-00002-of-00002.gguf"];

fn refusal(model: &Path) -> String {
    Server::start(&mut flowrig("serve", model)).err().expect("the start fails")
}

#[test]
fn every_type_has_the_values_that_llama_cpp_gives_it_in_little_more_memory() {
    let tensors = Folder::locate(fixture("gguf/blocks.gguf").to_str().unwrap(), None).unwrap().tensors().unwrap();
    for blocks in &ggml::TYPES {
        let values = |name: &str| tensors.get(name, &[2, 2 * blocks.len]).unwrap().to_vec().unwrap();
        let (own, expected) = (values(blocks.name), values(&format!("{}.values", blocks.name)));
        let peak = expected.iter().fold(0.0, |peak: f32, value| peak.max(value.abs()));
        assert!(own.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1e-6 * peak), "{}", blocks.name);

        let growth = (blocks.len / blocks.layout.group * blocks.layout.group_bytes()) as f32 / blocks.bytes as f32;
        assert!(growth <= if blocks.name.contains(['2', '3', '5']) { 1.7 } else { 1.3 }, "{}", blocks.name);
    }
}

#[test]
fn any_part_of_a_split_file_serves_with_the_original_tokenizer_and_template() {
    let original = Server::of(fixture("chat-bf16"), &[]);
    for part in PARTS {
        let server = Server::of(fixture("gguf").join(part), &[]);
        for body in [json!({"messages": hello()}), json!({"prompt": " Ünïcode 🙂, 1234\n\n  isn't<|im_end|>"})] {
            assert_eq!(server.post("/tokenize", &body)["tokens"], original.post("/tokenize", &body)["tokens"]);
        }
        server.post(CHAT, &json!({"messages": hello(), "max_tokens": 3}));
    }
}

#[test]
fn a_folder_of_them_names_one() {
    assert!(refusal(&fixture("gguf")).contains("blocks.gguf"));
}

#[test]
fn a_missing_part_a_cut_file_and_an_unsupported_type_are_named() {
    let folder = copy_of("gguf");
    let [first, second] = PARTS.map(|name| folder.path().join(name));
    let bytes = fs::read(&second).unwrap();
    for len in [0, 3, 30, bytes.len() - 40] {
        fs::write(&second, &bytes[..len]).unwrap();
        assert!(refusal(&first).contains(PARTS[1]));
    }
    fs::remove_file(&second).unwrap();
    assert!(refusal(&first).contains(PARTS[1]));

    const IQ2_XXS: u8 = 16;
    let (path, name) = (folder.path().join("qwen2.gguf"), b"token_embd.weight");
    let mut bytes = fs::read(&path).unwrap();
    let shape = bytes.windows(name.len()).position(|window| window == name).unwrap() + name.len();
    bytes[shape + 4 + 2 * 8] = IQ2_XXS;
    fs::write(&path, bytes).unwrap();
    assert!(refusal(&path).contains("IQ2_XXS"));
}

/// `fuzz/run` goes much further.
#[test]
fn a_damaged_header_is_an_error_or_another_model() {
    let (original, folder) = (fs::read(fixture("gguf/gpt_oss-mxfp4.gguf")).unwrap(), tempfile::tempdir().unwrap());
    let (path, random) = (folder.path().join("a.gguf"), &mut StdRng::seed_from_u64(1));
    let is_accepted = |_: &usize| {
        let (mut bytes, len) = (original.clone(), *[1, 4, 8].choose(random).unwrap());
        bytes[random.random_range(0..3000)..][..len].fill(*[0, 1, 0x7F, 0xFF].choose(random).unwrap());
        fs::write(&path, bytes).unwrap();
        let Ok(folder) = Folder::locate(path.to_str().unwrap(), None) else { return false };
        read_spec(&folder).is_ok_and(|spec| Weights::find(&spec, &folder.tensors().unwrap()).is_ok())
    };
    assert!((1..1000).contains(&(0..2000).filter(is_accepted).count()));
}
