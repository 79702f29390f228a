//! The files of sentence-transformers. They list *modules*, such as a pooling or a dense layer, each in a subfolder.

use std::path::{Component, Path, PathBuf};

use serde_json::Value;

use crate::{Error, Folder, files};

/// No published model has more than a handful.
const MAX_MODULES: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Module {
    /// The name of its class. The package that has the class changes between versions, and so is left out. A class from
    /// outside sentence-transformers keeps its whole path.
    pub kind: String,
    /// This is empty for the model's own folder.
    pub folder: String,
}

impl Module {
    /// Returns the name of one of its files within the model's folder.
    pub fn file(&self, name: &str) -> String {
        Path::new(&self.folder).join(name).display().to_string()
    }

    fn read(entry: &Value) -> Option<Self> {
        let class = entry["type"].as_str()?;
        let kind = class.strip_prefix("sentence_transformers.").and_then(|path| path.rsplit('.').next());
        let folder = entry["path"].as_str()?;
        let is_inside = Path::new(folder).components().all(|part| matches!(part, Component::Normal(_)));
        is_inside.then(|| Self { kind: kind.unwrap_or(class).into(), folder: folder.into() })
    }
}

impl Folder {
    /// Returns the modules in the order in which they run, or none if the model lacks these files.
    pub fn modules(&self) -> Result<Vec<Module>, Error> {
        if !self.has(files::MODULES) {
            return Ok(Vec::new());
        }
        let entries = serde_json::from_str::<Vec<Value>>(&self.text(files::MODULES)?).ok();
        let entries = entries.filter(|entries| (1..=MAX_MODULES).contains(&entries.len()));
        entries.and_then(|entries| entries.iter().map(Module::read).collect()).ok_or_else(|| {
            let problem =
                format!("it must list 1 to {MAX_MODULES} modules, each with a `type` and a `path` in this folder");
            Error::damaged(&self.path(files::MODULES), problem)
        })
    }

    /// Returns the names that the modules' configs have if they exist. A damaged list is no error here, since a model
    /// that generates text never reads it.
    pub(crate) fn module_configs(&self) -> Vec<String> {
        self.modules().unwrap_or_default().iter().map(|module| module.file(files::CONFIG)).collect()
    }

    /// Makes the weights of a module part of the model's. Their names then start as those of the module's files do.
    pub fn add_weights_of(&mut self, module: &Module) {
        self.weighted_modules.push(module.clone());
    }

    /// Downloads the weights of those modules, and returns each file's path with the prefix of its tensors' names.
    pub(crate) fn module_weights(&self) -> Result<Vec<(PathBuf, String)>, Error> {
        let of_module = |module: &Module| {
            let name = module.file(files::WEIGHTS);
            if let Some(snapshot) = self.snapshot.as_ref().filter(|snapshot| snapshot.has(&name)) {
                snapshot.complete(&[name.clone()].into())?;
            }
            if !self.has(&name) {
                let problem = format!("this {} module has no {}", module.kind, files::WEIGHTS);
                let remedy = "save the model again with a version of sentence-transformers that writes safetensors";
                return Err(Error::new(self.path(&module.folder).display(), problem, remedy));
            }
            Ok((self.path(&name), module.file("")))
        };
        self.weighted_modules.iter().map(of_module).collect()
    }

    /// Makes the model's hashes differ from those that it has when it generates or pools in another `way`, or when its
    /// files of sentence-transformers change.
    pub fn hash_as_pooling(&mut self, way: &str) -> Result<(), Error> {
        let own = [files::MODULES, files::SENTENCE_CONFIG, files::TRANSFORMER_CONFIG].map(String::from);
        let names = own.into_iter().chain(self.module_configs()).filter(|name| self.has(name));
        self.salt = names.map(|name| self.text(&name)).chain([Ok(way.into())]).collect::<Result<_, _>>()?;
        Ok(())
    }
}
