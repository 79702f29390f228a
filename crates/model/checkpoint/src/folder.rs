//! Reads a model's files. A GGUF file is presented as a folder too.

use std::collections::{BTreeSet, HashMap};
use std::path::{Component, Path, PathBuf};

use flowrig_textfile::{Undecodable, decode};
use serde_json::Value;

use crate::hub::Snapshot;
use crate::{Error, Gguf, Hub, Module, Tensors};

/// The standard names of the files in a Hugging Face model's folder.
pub mod files {
    pub const CONFIG: &str = "config.json";
    pub const GENERATION_CONFIG: &str = "generation_config.json";
    pub const MODELOPT_CONFIG: &str = "hf_quant_config.json";
    pub const TOKENIZER: &str = "tokenizer.json";
    pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
    pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
    pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
    pub const PROCESSOR_TEMPLATE: &str = "chat_template.json";
    pub const PROCESSOR_CONFIG: &str = "processor_config.json";
    pub const PREPROCESSOR_CONFIG: &str = "preprocessor_config.json";
    pub const DEEPSEEK_ENCODER: &str = "encoding/encoding_dsv32.py";
    pub const TIKTOKEN: &str = "tiktoken.model";
    pub const TEKKEN: &str = "tekken.json";
    pub const VOCABULARY: &str = "vocab.json";
    pub const MERGES: &str = "merges.txt";
    pub const WORD_LIST: &str = "vocab.txt";
    /// These three are sentence-transformers' files.
    pub const MODULES: &str = "modules.json";
    pub const SENTENCE_CONFIG: &str = "config_sentence_transformers.json";
    pub const TRANSFORMER_CONFIG: &str = "sentence_bert_config.json";
    pub const WEIGHTS: &str = "model.safetensors";
    pub const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

    pub(crate) const SMALL: [&str; 14] = [
        CONFIG,
        MODELOPT_CONFIG,
        GENERATION_CONFIG,
        TOKENIZER_CONFIG,
        SPECIAL_TOKENS,
        CHAT_TEMPLATE,
        PROCESSOR_TEMPLATE,
        PROCESSOR_CONFIG,
        PREPROCESSOR_CONFIG,
        DEEPSEEK_ENCODER,
        WEIGHTS_INDEX,
        MODULES,
        SENTENCE_CONFIG,
        TRANSFORMER_CONFIG,
    ];

    /// These files belong with a tokenizer, whatever its form.
    pub(crate) const BESIDE_TOKENIZER: [&str; 5] =
        [TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE, PROCESSOR_TEMPLATE, DEEPSEEK_ENCODER];
    pub(crate) const FORMS: [&[&str]; 5] = [&[TOKENIZER], &[TIKTOKEN], &[TEKKEN], &[VOCABULARY, MERGES], &[WORD_LIST]];

    /// Returns the files that hold the tokenizer of a model which `has` these files, by default `tokenizer.json`.
    pub(crate) fn of_tokenizer(has: impl Fn(&str) -> bool) -> &'static [&'static str] {
        FORMS.into_iter().find(|form| form.iter().all(|name| has(name))).unwrap_or(FORMS[0])
    }
}

/// This is well above the largest tokenizers, and refuses a wrong file before it fills the memory.
const MAX_TEXT_BYTES: u64 = 256 << 20;

pub struct Folder {
    path: PathBuf,
    /// The commit on the hub that the weights may still have to be downloaded from.
    pub(crate) snapshot: Option<Snapshot>,
    gguf: Option<Gguf>,
    /// The contents of small files that are not on disk, such as those that a GGUF file's keys were translated into.
    derived: HashMap<&'static str, String>,
    /// These take the place of any weights that the folder has.
    dummy_tensors: Option<Tensors>,
    /// The weights of these modules are read beside the model's own.
    pub(crate) weighted_modules: Vec<Module>,
    /// This enters the model's hashes. It is empty unless the model pools.
    pub(crate) salt: String,
    /// The tokenizer, its config and the chat template are read from this folder, in place of the model's own.
    pub other_tokenizer: Option<Box<Folder>>,
}

impl Folder {
    /// Finds a model as [`Hub::locate`] does, with the cache and the token of the environment.
    pub fn locate(model: &str, revision: Option<&str>) -> Result<Self, Error> {
        Hub::default().locate(model, revision)
    }

    pub fn local(path: PathBuf) -> Self {
        Self {
            path,
            snapshot: None,
            gguf: None,
            derived: HashMap::new(),
            dummy_tensors: None,
            weighted_modules: Vec::new(),
            salt: String::new(),
            other_tokenizer: None,
        }
    }

    pub(crate) fn downloading(path: PathBuf, snapshot: Snapshot) -> Self {
        Self { snapshot: Some(snapshot), ..Self::local(path) }
    }

    pub(crate) fn of_gguf(path: &Path) -> Result<Self, Error> {
        Ok(Self { gguf: Some(Gguf::open(path)?), ..Self::local(path.into()) })
    }

    pub fn gguf(&self) -> Option<&Gguf> {
        self.gguf.as_ref()
    }

    /// Adds a small file that the caller has made, for example from a GGUF file's keys.
    pub fn derive(&mut self, name: &'static str, text: String) {
        self.derived.insert(name, text);
    }

    pub(crate) fn derived(&self, name: &str) -> Option<&str> {
        self.derived.get(name).map(String::as_str)
    }

    pub fn use_dummy_tensors(&mut self, tensors: Tensors) {
        self.dummy_tensors = Some(tensors);
    }

    pub(crate) fn has_dummy_tensors(&self) -> bool {
        self.dummy_tensors.is_some()
    }

    /// Returns the folder that this file is read from.
    fn holder(&self, name: &str) -> &Self {
        let is_of_tokenizer =
            files::BESIDE_TOKENIZER.contains(&name) || files::FORMS.iter().any(|form| form.contains(&name));
        self.other_tokenizer.as_deref().filter(|_| is_of_tokenizer).unwrap_or(self)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        let Self { path, .. } = self.holder(name);
        if path.is_file() { path.clone() } else { path.join(name) }
    }

    pub fn text(&self, name: &str) -> Result<String, Error> {
        let Self { path, gguf, derived, .. } = self.holder(name);
        match derived.get(name) {
            Some(text) => Ok(text.clone()),
            None if gguf.is_some() => Err(Error::damaged(path, format!("it has no {name}"))),
            None => read_text(&path.join(name)),
        }
    }

    pub fn json(&self, name: &str) -> Result<Value, Error> {
        let damaged = |problem: String| Error::damaged(&self.path(name), problem);
        match crate::python_json::parse(&self.text(name)?) {
            Ok(object @ Value::Object(_)) => Ok(object),
            Ok(_) => Err(damaged("it does not hold a JSON object".into())),
            Err(error) if error.is_eof() => Err(damaged(format!("it is not valid JSON ({error})"))),
            Err(error) => Err(Error::new(
                self.path(name).display(),
                format!("it is not valid JSON ({error})"),
                "correct it there",
            )),
        }
    }

    /// Reads the config. ModelOpt describes its quantization in a file of its own, which the config may repeat only in
    /// part. This adds the rest to `quantization_config`, unless that is another method's.
    pub fn config(&self) -> Result<Value, Error> {
        let mut config = self.json(files::CONFIG)?;
        let stated = &config["quantization_config"];
        let is_modelopt = stated["quant_method"].as_str().is_none_or(|method| method.starts_with("modelopt"));
        if is_modelopt && self.has(files::MODELOPT_CONFIG) {
            let file = self.json(files::MODELOPT_CONFIG)?;
            let sources = [file.get("quantization").unwrap_or(&file), stated];
            config["quantization_config"] =
                sources.into_iter().filter_map(Value::as_object).flat_map(Clone::clone).collect();
        }
        Ok(config)
    }

    /// Whether the folder has this file. A broken link counts, so that reading it reports the fault.
    pub fn has(&self, name: &str) -> bool {
        let Self { path, derived, .. } = self.holder(name);
        derived.contains_key(name) || path.join(name).symlink_metadata().is_ok()
    }

    /// Returns the names of the files that the tokenizer is read from.
    pub fn tokenizer_files(&self) -> &'static [&'static str] {
        files::of_tokenizer(|name| self.has(name))
    }

    pub(crate) fn tokenizer_text(&self) -> Result<String, Error> {
        self.tokenizer_files().iter().map(|name| self.text(name)).collect()
    }

    /// Opens the weights, after downloading those that are missing.
    pub fn tensors(&self) -> Result<Tensors, Error> {
        match self.dummy_tensors.as_ref().or(self.gguf.as_ref().map(|gguf| &gguf.tensors)) {
            Some(tensors) => Ok(tensors.clone()),
            None => Tensors::open(&self.path, self.weight_paths()?, self.module_weights()?),
        }
    }

    pub(crate) fn weight_paths(&self) -> Result<Vec<PathBuf>, Error> {
        let names = self.weight_files()?;
        if let Some(snapshot) = &self.snapshot {
            snapshot.complete(&names)?;
        }
        Ok(names.iter().map(|name| self.path(name)).collect())
    }

    pub(crate) fn has_weights(&self) -> bool {
        let exists = |name: &str| self.path(name).exists();
        exists(files::CONFIG) && self.weight_files().is_ok_and(|names| names.iter().all(|name| exists(name)))
    }

    pub(crate) fn has_tokenizer(&self) -> bool {
        self.tokenizer_files().iter().all(|name| self.path(name).exists())
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.has_weights() && self.has_tokenizer()
    }

    /// Says whether [`Folder::tensors`] may have to download weights.
    pub fn needs_download(&self) -> Result<bool, Error> {
        if self.snapshot.is_none() || self.has_dummy_tensors() {
            return Ok(false);
        }
        Ok(self.weight_files()?.iter().any(|name| !self.has(name)) || !self.weighted_modules.is_empty())
    }

    fn weight_files(&self) -> Result<BTreeSet<String>, Error> {
        if self.has(files::WEIGHTS) || self.snapshot.as_ref().is_some_and(|snapshot| snapshot.has(files::WEIGHTS)) {
            return Ok([files::WEIGHTS.into()].into());
        }
        if !self.has(files::WEIGHTS_INDEX) {
            let problem = format!("it has neither {} nor {}", files::WEIGHTS, files::WEIGHTS_INDEX);
            return Err(Error::new(
                self.path.display(),
                problem,
                "use a model whose weights are in safetensors files, or name a GGUF file",
            ));
        }
        let index = self.json(files::WEIGHTS_INDEX)?;
        let shard = |name: &Value| {
            let is_inside = |name: &&str| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
            name.as_str().filter(is_inside).map(String::from)
        };
        index["weight_map"].as_object().and_then(|map| map.values().map(shard).collect()).ok_or_else(|| {
            Error::damaged(&self.path(files::WEIGHTS_INDEX), "`weight_map` must map tensors to files in this folder")
        })
    }
}

/// Reads UTF-8, or whatever a byte order mark announces.
pub fn read_text(path: &Path) -> Result<String, Error> {
    let unreadable = |error| Error::unreadable(path, &error);
    if path.metadata().map_err(unreadable)?.len() > MAX_TEXT_BYTES {
        return Err(Error::damaged(path, format!("it is larger than {} MiB", MAX_TEXT_BYTES >> 20)));
    }
    let bytes = std::fs::read(path).map_err(unreadable)?;
    if is_lfs_pointer(&bytes) {
        return Err(lfs_pointer_error(path));
    }
    Ok(decode(&bytes).map_err(|cause| Error::new(path.display(), cause, Undecodable::REMEDY))?.into_owned())
}

/// Whether a file is a Git LFS pointer, judging by its `start`, which may be just the first eight bytes.
pub(crate) fn is_lfs_pointer(start: &[u8]) -> bool {
    start == b"version " || start.starts_with(b"version https://")
}

pub(crate) fn lfs_pointer_error(path: &Path) -> Error {
    Error::new(path.display(), "it is a Git LFS pointer, not the file itself", "run `git lfs pull` in its folder")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folder_with(name: &str, bytes: &[u8]) -> (tempfile::TempDir, Folder) {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join(name), bytes).unwrap();
        let folder = Folder::locate(directory.path().to_str().unwrap(), None).unwrap();
        (directory, folder)
    }

    #[test]
    fn json_reads_the_same_however_an_editor_saved_it() {
        let text = "\u{feff}{\r\n\"name\": \"é\"}\r\n";
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &utf16] {
            let (_directory, folder) = folder_with(files::CONFIG, bytes);
            assert_eq!(folder.json(files::CONFIG).unwrap()["name"], "é");
        }
    }

    #[test]
    fn an_index_cannot_point_outside_its_folder() {
        for shard in ["../other.safetensors", "/etc/hostname"] {
            let index = serde_json::json!({"weight_map": {"a": shard}}).to_string();
            let (_directory, folder) = folder_with(files::WEIGHTS_INDEX, index.as_bytes());
            assert!(folder.tensors().err().unwrap().to_string().contains("`weight_map`"));
        }
    }
}
