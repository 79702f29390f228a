//! Opens a model that is in one GGUF file, or split over several, and gives its metadata keys and its tensors.

mod header;
pub(crate) mod names;
mod tiling;

use std::fs::File;
use std::io::BufReader;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

pub use header::{Header, HeaderError};
use serde_json::{Map, Value};
pub use tiling::Tiling;

use crate::folder::{is_lfs_pointer, lfs_pointer_error};
use crate::tensors::{Source, TensorFile};
use crate::{Error, Tensors};

pub struct Gguf {
    /// The metadata keys of the first file, which has all those that describe the model.
    pub keys: Map<String, Value>,
    pub tensors: Tensors,
    pub(crate) paths: Vec<PathBuf>,
}

impl Gguf {
    /// Whether a file starts with GGUF's magic bytes. Its name need not say so, since in a cache it is only a hash.
    pub(crate) fn has_magic(path: &Path) -> bool {
        let mut start = [0; 4];
        path.is_file()
            && File::open(path).and_then(|file| file.read_exact_at(&mut start, 0)).is_ok()
            && start == *b"GGUF"
    }

    /// Opens all parts of the model that the file at `path` belongs to.
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        let paths = match path.file_name().and_then(|name| name.to_str()) {
            Some(name) => names::parts(name).iter().map(|name| path.with_file_name(name)).collect(),
            None => vec![path.to_owned()],
        };
        let mut first_keys = None;
        let mut files = Vec::new();
        for (index, path) in paths.iter().enumerate() {
            let (keys, file) = open_part(path)?;
            let number = |key| keys.get(key).and_then(Value::as_u64).unwrap_or(0);
            let (own, count) = (number("split.no"), number("split.count").max(1));
            if (own, count) != (index as u64, paths.len() as u64) {
                let problem = format!("it is part {} of {count}, but its name says otherwise", own.saturating_add(1));
                return Err(Error::new(path.display(), problem, "name the parts as in NAME-00001-of-00002.gguf"));
            }
            first_keys.get_or_insert(keys);
            files.push(file);
        }
        let tensors = Tensors::new(&paths[0], "its header", files)?;
        Ok(Self { keys: first_keys.unwrap_or_default(), tensors, paths })
    }
}

fn open_part(path: &Path) -> Result<(Map<String, Value>, TensorFile), Error> {
    let unreadable = |error| Error::unreadable(path, &error);
    let file = File::open(path).map_err(unreadable)?;
    let size = file.metadata().map_err(unreadable)?.len();
    let mut start = [0; 8];
    if file.read_exact_at(&mut start, 0).is_ok() && is_lfs_pointer(&start) {
        return Err(lfs_pointer_error(path));
    }
    let Header { keys, tensors } = Header::read(BufReader::new(&file), size).map_err(|error| match error {
        HeaderError::Damaged(problem) => Error::damaged(path, problem),
        HeaderError::Unsupported { problem, remedy } => Error::new(path.display(), problem, remedy),
    })?;
    Ok((keys, TensorFile::new(path.into(), Source::File(file), tensors)))
}
