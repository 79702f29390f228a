//! Lists and opens the checkpoints in `fixtures/`. No family is named here, so a new fixture is tested without an edit.

use std::path::{Path, PathBuf};

use flowrig_checkpoint::{Folder, Tensors};
use flowrig_spec::ModelSpec;
use flowrig_weights::{Weights, read_spec};
use serde_json::{Value, from_value};

/// These Llama models are larger than those of the families, and each is saved in another float format.
pub const LLAMAS: [&str; 3] = ["chat-bf16", "base-f16", "base-f32"];
/// The folders that the first version of `flowrig quantize` wrote.
pub const STORED: [&str; 2] = ["stored/int4-v1", "stored/int8-v1"];
const QUANTIZED_GGUF: [&str; 2] = ["gguf/mixtral-quantized-00001-of-00002.gguf", "gguf/qwen3_5-quantized.gguf"];

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../fixtures").join(name)
}

/// To work on one family, set `FLOWRIG_FIXTURES` to a part of its fixtures' paths, or to several with commas between.
pub fn fixtures_in(parent: &str) -> Vec<String> {
    let entries = path(parent).read_dir().unwrap();
    let mut names = Vec::from_iter(entries.map(|entry| format!("{parent}/{}", entry.unwrap().file_name().display())));
    if let Ok(wanted) = std::env::var("FLOWRIG_FIXTURES") {
        names.retain(|name| wanted.split(',').any(|part| name.contains(part)));
    }
    names.sort();
    names
}

/// Returns the checkpoints that this major version of Transformers wrote.
pub fn written_by(version: u32) -> Vec<String> {
    fixtures_in(&format!("families/transformers-{version}"))
}

/// Returns one checkpoint of every case of every family. It is from this version of Transformers if that has the
/// family.
pub fn families(version: u32) -> Vec<String> {
    let from_version = |newest: String| {
        let preferred = newest.replace("transformers-5", &format!("transformers-{version}"));
        if path(&preferred).exists() { preferred } else { newest }
    };
    written_by(5).into_iter().map(from_version).collect()
}

/// Returns the checkpoints that take pictures.
pub fn with_pictures() -> Vec<String> {
    fixtures_in("pictures")
}

/// Returns the GGUF files in floats, of which each architecture has at least one.
pub fn gguf_files() -> Vec<String> {
    let is_model = |name: &String| name.ends_with(".gguf") && !name.contains("blocks") && !name.contains("quantized");
    fixtures_in("gguf").into_iter().filter(is_model).collect()
}

/// Returns the checkpoints that other people's tools have quantized.
pub fn quantized_checkpoints() -> Vec<String> {
    [fixtures_in("quantized"), QUANTIZED_GGUF.map(String::from).into()].concat()
}

pub fn folder(name: &str) -> Folder {
    Folder::locate(path(name).to_str().unwrap(), None).unwrap()
}

/// An open checkpoint.
pub struct Model {
    pub name: String,
    pub spec: ModelSpec,
    pub tensors: Tensors,
}

impl Model {
    pub fn open(name: impl AsRef<str>) -> Self {
        let folder = folder(name.as_ref());
        Self { name: name.as_ref().into(), spec: read_spec(&folder).unwrap(), tensors: folder.tensors().unwrap() }
    }

    pub fn weights(&self) -> Weights<'_> {
        let weights = Weights::find(&self.spec, &self.tensors).unwrap();
        assert_eq!(weights.unused(), [""; 0], "in {}", self.name);
        weights
    }

    /// Returns a text, and the logprobs that float32 Transformers gives each of its tokens after the first.
    pub fn expected(&self) -> (Vec<u32>, Vec<f32>) {
        let name = match self.name.strip_suffix(".gguf") {
            Some(stem) => format!("{}.json", stem.split("-0000").next().unwrap()),
            None => format!("{}/expected.json", self.name),
        };
        let mut file: Value = std::fs::read_to_string(path(&name)).unwrap().parse().unwrap();
        (from_value(file["tokens"].take()).unwrap(), from_value(file["logprobs"].take()).unwrap())
    }
}
