//! Reads a checkpoint's spec from its config or from the keys and tensors of its GGUF file.

use flowrig_checkpoint::{Folder, Tensors, files};
use flowrig_spec::{ConfigError, Fields, GgufTensors, ModelSpec};

#[derive(Debug, thiserror::Error)]
pub enum SpecError {
    #[error(transparent)]
    File(#[from] flowrig_checkpoint::Error),
    #[error("{}: {error}", path.display())]
    Config { path: std::path::PathBuf, error: ConfigError },
}

/// Reads a model that generates text.
pub fn read_spec(folder: &Folder) -> Result<ModelSpec, SpecError> {
    let spec = match folder.gguf() {
        Some(gguf) => ModelSpec::from_gguf(&gguf.keys, &InFile(&gguf.tensors)),
        None => ModelSpec::from_config(&folder.config()?),
    };
    spec.map_err(|error| SpecError::Config { path: folder.path(files::CONFIG), error })
}

/// Reads the fields of one of the model's JSON files. An error names that file.
pub fn read_fields<T>(
    folder: &Folder,
    name: &str,
    read: impl FnOnce(&Fields) -> Result<T, ConfigError>,
) -> Result<T, SpecError> {
    let read = Fields::root(&folder.json(name)?).and_then(|fields| read(&fields));
    read.map_err(|error| SpecError::Config { path: folder.path(name), error })
}

struct InFile<'a>(&'a Tensors);

impl GgufTensors for InFile<'_> {
    fn rows(&self, name: &str) -> Option<usize> {
        self.0.shape(name)?.first().copied()
    }

    fn vector(&self, name: &str) -> Option<Vec<f32>> {
        self.0.get(name, &[self.rows(name)?]).ok()?.to_vec().ok()
    }
}
