//! Checks what users see of GGUF files. The tests of `flowrig-interpreter` check each architecture's arithmetic.

use std::fs;
use std::path::Path;

use flowrig_checkpoint::Folder;
use flowrig_quant::ggml;
use flowrig_weights::{Weights, read_spec};
use rand::prelude::*;
use serde_json::{Value, json};

use crate::support::*;

pub const PARTS: [&str; 2] = ["mixtral-quantized-00001-of-00002.gguf", "mixtral-quantized-00002-of-00002.gguf"];

fn refusal(model: &Path) -> String {
    Server::start(&mut flowrig("serve", model)).err().expect("the start fails")
}

/// Returns the number of a value's type, and its bytes, as a GGUF header has them.
fn encoded(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::Number(number) if number.is_u64() => (10, number.as_u64().unwrap().to_le_bytes().into()),
        Value::Number(number) => (12, number.as_f64().unwrap().to_le_bytes().into()),
        Value::String(text) => (8, [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()),
        Value::Array(items) => {
            let head = [&encoded(&items[0]).0.to_le_bytes()[..], &(items.len() as u64).to_le_bytes()].concat();
            (9, head.into_iter().chain(items.iter().flat_map(|item| encoded(item).1)).collect())
        }
        _ => panic!("GGUF has no type for {value}"),
    }
}

/// Copies the fixtures, and sets `keys` in the header of the file `name`.
fn with_keys(name: &str, keys: Value) -> tempfile::TempDir {
    const KEY_COUNT: usize = 16;
    const FIRST_KEY: usize = 24;
    const ALIGNMENT: usize = 32;
    let entry = |key: &str, value: &Value| {
        let (kind, bytes) = encoded(value);
        [encoded(&key.into()).1, kind.to_le_bytes().into(), bytes].concat()
    };
    let folder = copy_of("gguf");
    let mut bytes = fs::read(folder.path().join(name)).unwrap();
    let mut added = Vec::new();
    for (key, value) in keys.as_object().unwrap() {
        // An entry that is already there gets a name that nothing reads.
        let written = encoded(&key.as_str().into()).1;
        if let Some(start) = bytes.windows(written.len()).position(|window| window == written) {
            bytes[start + size_of::<u64>()] = b'_';
        }
        added.extend(entry(key, value));
    }
    // The tensors must stay aligned.
    let unpadded = added.len() + entry("padding", &"".into()).len();
    added.extend(entry("padding", &" ".repeat(unpadded.next_multiple_of(ALIGNMENT) - unpadded).into()));
    bytes[KEY_COUNT] += keys.as_object().unwrap().len() as u8 + 1;
    bytes.splice(FIRST_KEY..FIRST_KEY, added);
    fs::write(folder.path().join(name), bytes).unwrap();
    folder
}

#[test]
fn chat_begins_with_exactly_one_bos_if_the_file_adds_one() {
    let bos = Server::of(fixture("chat-bf16"), &[]).tokenize("<|im_start|>")[0].take();
    for (adds_bos, opening, expected_places) in [
        (true, "", vec![0]),
        (true, "{{ bos_token }}", vec![0]),
        (true, "{{ '\\n' + bos_token }}", vec![1]),
        (false, "", vec![]),
    ] {
        let template = format!("{opening}{{% for message in messages %}}[{{{{ message.content }}}}]{{% endfor %}}");
        let keys = json!({"tokenizer.ggml.add_bos_token": adds_bos, "tokenizer.chat_template": template});
        let folder = with_keys(PARTS[0], keys);
        let server = Server::of(folder.path().join(PARTS[0]), &[]);
        let tokens = server.post("/tokenize", &json!({"messages": hello()}))["tokens"].take();
        let places = Vec::from_iter((0..items(&tokens).len()).filter(|&place| tokens[place] == bos));
        assert_eq!(places, expected_places, "{template}");

        let body = json!({"model": server.get("/v1/models").json::<Value>().unwrap()["data"][0]["id"]});
        for (route, fields, count) in [
            (CHAT, json!({"messages": hello(), "max_tokens": 1}), "prompt_tokens"),
            (RESPONSES, json!({"input": "Hi", "max_output_tokens": 16}), "input_tokens"),
        ] {
            assert_eq!(server.post(route, &with(&body, fields))["usage"][count], items(&tokens).len(), "{route}");
        }
    }
}

/// A result's id covers the file's fingerprint, and a stored output is resumed only if its ids are the same.
#[test]
fn a_batch_result_has_the_id_that_the_first_release_gave_it() {
    const LINE: &str =
        r#"{"custom_id":"a","method":"POST","url":"/v1/completions","body":{"prompt":"Hi","max_tokens":1}}"#;
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("in.jsonl"), format!("{LINE}\n")).unwrap();
    let mut command = flowrig("run-batch", fixture("gguf").join(PARTS[0]));
    let output = command.current_dir(&folder).args(["-i", "in.jsonl", "-o", "-"]).output().unwrap();
    let result: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    assert_eq!(result["id"], "batch_req_181346d37d35c6925bdabd58f61fe4a4");
}

#[test]
fn a_key_that_would_change_the_arithmetic_is_refused_by_name() {
    for (key, value) in [
        ("prism.hadamard.version", json!(1)),
        ("qwen2.attention.rope_pattern", json!([true, false])),
        ("qwen2.attention.head_count_kv", json!([2, 0])),
        ("qwen2.attention.causal", json!(false)),
        ("qwen2.attention.temperature_scale", json!(0.1)),
        ("qwen2.rope.dimension_sections", json!([1, 1, 2, 0])),
        ("qwen2.rope.scaling.yarn_log_multiplier", json!(1.0)),
        ("qwen2.rope.scaling.attn_factor", json!(1.3)),
        ("qwen2.nextn_predict_layers", json!(1)),
    ] {
        let error = refusal(&with_keys("qwen2.gguf", json!({key: value})).path().join("qwen2.gguf"));
        assert!(error.contains(key), "{error}");
    }
}

#[test]
fn a_hybrid_with_impossible_layers_is_refused_by_name() {
    for (name, key, value) in [
        ("qwen3_5.gguf", "qwen35.nextn_predict_layers", json!(3)),
        ("qwen3_5.gguf", "qwen35.attention.recurrent_layers", json!([true, false])),
        ("qwen3_5.gguf", "qwen35.ssm.inner_size", json!(49)),
        ("nemotron_h.gguf", "nemotron_h.feed_forward_length", json!([0, 8, 24])),
        ("granitemoehybrid-dense.gguf", "granitehybrid.ssm.inner_size", json!(72)),
        ("lfm2.gguf", "lfm2.attention.head_count_kv", json!([0, 1, 2, 0])),
        ("lfm2.gguf", "lfm2.attention.head_count_kv", json!(0)),
        ("gemma4.gguf", "gemma4.attention.head_count_kv", json!([2, 1, 1, 1])),
        ("gemma4.gguf", "gemma4.feed_forward_length", json!([24, 24, 72, 72])),
    ] {
        let error = refusal(&with_keys(name, json!({key: value})).path().join(name));
        assert!(error.contains(key), "{error}");
    }
}

#[test]
fn every_type_has_the_values_that_llama_cpp_gives_it_in_little_more_memory() {
    let tensors = Folder::locate(fixture("gguf/blocks.gguf").to_str().unwrap(), None).unwrap().tensors().unwrap();
    for blocks in &ggml::TYPES {
        let values = |name: &str| tensors.get(name, &[2, 2 * blocks.len]).unwrap().to_vec().unwrap();
        let expected = values(&format!("{}.values", blocks.name));
        let peak = expected.iter().fold(0.0, |peak: f32, value| peak.max(value.abs()));
        let agrees = |own: &[f32]| own.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= 1e-6 * peak);
        let mut own = values(blocks.name);
        assert!(agrees(&own), "{}", blocks.name);
        // The bound must notice if the two halves of each group's codes are read in the wrong order.
        own.chunks_mut(blocks.layout.group).for_each(|group| group.rotate_left(blocks.layout.group / 2));
        assert!(!agrees(&own), "{}", blocks.name);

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
    let path = folder.path().join("qwen2.gguf");
    let name = b"token_embd.weight";
    let mut bytes = fs::read(&path).unwrap();
    let shape = bytes.windows(name.len()).position(|window| window == name).unwrap() + name.len();
    bytes[shape + 4 + 2 * 8] = IQ2_XXS;
    fs::write(&path, bytes).unwrap();
    assert!(refusal(&path).contains("IQ2_XXS"));
}

/// This is a short form of what `fuzz/run` does: no header may make the reader panic.
#[test]
fn a_damaged_header_is_an_error_or_another_model() {
    let original = fs::read(fixture("gguf/gpt_oss-mxfp4.gguf")).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.gguf");
    let random = &mut StdRng::seed_from_u64(1);
    let is_accepted = |_: &usize| {
        let mut bytes = original.clone();
        let len = *[1, 4, 8].choose(random).unwrap();
        bytes[random.random_range(0..3000)..][..len].fill(*[0, 1, 0x7F, 0xFF].choose(random).unwrap());
        fs::write(&path, bytes).unwrap();
        let Ok(folder) = Folder::locate(path.to_str().unwrap(), None) else { return false };
        read_spec(&folder).is_ok_and(|spec| Weights::find(&spec, &folder.tensors().unwrap()).is_ok())
    };
    assert!((1..1000).contains(&(0..2000).filter(is_accepted).count()));
}
