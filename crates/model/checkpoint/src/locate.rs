//! Finds a model's files from what the user named: a folder, a file or a hub id.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::{Error, Folder, Gguf, Hub, files, hub, read_text};

const CONFIG_REMEDY: &str = "pass a config.json, its folder, or a hub id such as OWNER/NAME";

impl Hub {
    /// Finds a local folder, a GGUF file or a hub id. From a safetensors repository, only the small files are
    /// downloaded yet, so that an unsupported model is refused cheaply.
    pub fn locate(&self, model: &str, revision: Option<&str>) -> Result<Folder, Error> {
        let (path, revision) = (Path::new(model), revision.unwrap_or(hub::DEFAULT_REVISION));
        let is_gguf = path.extension().is_some_and(|extension| extension == "gguf") || Gguf::has_magic(path);
        if path.is_dir() {
            let entries = path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
            if !path.join(files::CONFIG).exists()
                && let Some(file) = entries.filter(|file| Gguf::has_magic(file)).min()
            {
                return Err(Error::new(
                    model,
                    "it holds GGUF files",
                    format!("give the path of one, such as {file:?}"),
                ));
            }
            require_config_format(model, |name| path.join(name).exists())?;
            Ok(Folder::local(path.into()))
        } else if let Some((id, wanted)) = model.split_once(':').filter(|(id, _)| hub::is_id(id) && !path.exists()) {
            Folder::of_gguf(&hub::locate_gguf(self, id, wanted, revision)?)
        } else if is_gguf {
            Folder::of_gguf(path)
        } else if path.exists() {
            Err(Error::new(model, "this is a file", "pass the folder that holds config.json, a .gguf file or a hub id"))
        } else if hub::is_id(model) {
            hub::locate(self, model, revision, Folder::is_complete)
        } else {
            Err(Error::new(model, "no such folder", "pass a model's folder, or a hub id such as OWNER/NAME"))
        }
    }

    /// Finds a checkpoint that need not have a tokenizer, such as a drafter's.
    pub fn locate_weights(&self, model: &str, revision: Option<&str>) -> Result<Folder, Error> {
        match hub::is_id(model) && !model.ends_with(".gguf") && !Path::new(model).exists() {
            true => hub::locate(self, model, revision.unwrap_or(hub::DEFAULT_REVISION), Folder::has_weights),
            false => self.locate(model, revision),
        }
    }

    /// Finds a model whose weights will not be read, which may be just a config file of any name.
    pub fn locate_config(&self, model: &str, revision: Option<&str>) -> Result<Folder, Error> {
        let path = Path::new(model);
        if Gguf::has_magic(path) || model.contains(':') && !path.exists() {
            Err(Error::new(model, "a GGUF file has no config", CONFIG_REMEDY))
        } else if let Some(folder) = path.parent().filter(|_| path.ends_with(files::CONFIG) && path.is_file()) {
            Ok(Folder::local(folder.into()))
        } else if path.is_file() {
            let mut folder = Folder::local(path.into());
            folder.derive(files::CONFIG, read_text(path)?);
            Ok(folder)
        } else if model.ends_with(".json") && !path.exists() {
            Err(Error::new(model, "no such file or folder", CONFIG_REMEDY))
        } else {
            self.locate(model, revision)
        }
    }

    /// Reads the config of a folder or a hub id, or a config file itself. No weights are downloaded.
    pub fn read_config(&self, model: &str, revision: Option<&str>) -> Result<Value, Error> {
        let path = Path::new(model);
        if Gguf::has_magic(path) {
            Err(Error::new(model, "a GGUF file has no config", CONFIG_REMEDY))
        } else if path.is_dir() {
            Folder::local(path.into()).config()
        } else if let Some(folder) = path.parent().filter(|_| path.ends_with(files::CONFIG) && path.exists()) {
            Folder::local(folder.into()).config()
        } else if path.exists() {
            Folder::local(PathBuf::new()).json(model)
        } else if hub::is_id(model) && !model.ends_with(".json") {
            Folder::local(hub::locate_config(self, model, revision.unwrap_or(hub::DEFAULT_REVISION))?).config()
        } else {
            Err(Error::new(model, "no such file or folder", CONFIG_REMEDY))
        }
    }

    /// Finds a folder or a hub id that has a tokenizer, and need not have a model.
    pub fn locate_tokenizer(&self, name: &str, revision: Option<&str>) -> Result<Folder, Error> {
        let path = Path::new(name);
        let folder = if path.is_dir() {
            Folder::local(path.into())
        } else if hub::is_id(name) && !path.exists() {
            hub::locate_tokenizer(self, name, revision.unwrap_or(hub::DEFAULT_REVISION))?
        } else {
            return Err(Error::new(name, "it is not a folder", "pass a tokenizer's folder, or a hub id"));
        };
        let missing = || Error::new(name, "it has no tokenizer", format!("use one with a {}", files::TOKENIZER));
        folder.has_tokenizer().then_some(folder).ok_or_else(missing)
    }
}

/// Reads a config as [`Hub::read_config`] does, with the cache and the token of the environment.
pub fn read_config(model: &str, revision: Option<&str>) -> Result<Value, Error> {
    Hub::default().read_config(model, revision)
}

/// Refuses a model that `has` a config only in Mistral's own format.
pub(crate) fn require_config_format(model: &str, has: impl Fn(&str) -> bool) -> Result<(), Error> {
    if has("params.json") && !has(files::CONFIG) {
        let problem = "its only config is params.json, but --config-format mistral is not supported";
        return Err(Error::new(model, problem, "use the model in Hugging Face's format, which has a config.json"));
    }
    Ok(())
}
