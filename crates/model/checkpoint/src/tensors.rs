//! Finds named tensors in safetensors or GGUF files.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flowrig_quant::FloatFormat;
use flowrig_quant::ggml::BlockType;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::Error;
use crate::checksums::Checksums;
use crate::dummy::Generator;
use crate::folder::{is_lfs_pointer, lfs_pointer_error};
use crate::tensor::{Bytes, Tensor};

/// This is the safetensors format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// A tensor's element type: floats, one of ggml's quantized types, or anything else that safetensors can hold.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Floats(FloatFormat),
    Blocks(&'static BlockType),
    Other(Dtype),
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Floats(format) => f.write_str(&format.to_string().to_uppercase()),
            Self::Blocks(blocks) => f.write_str(&blocks.name.to_uppercase()),
            Self::Other(dtype) => dtype.fmt(f),
        }
    }
}

/// A tensor's description in a header. It takes `len` bytes from the file position `start`.
pub(crate) struct Entry {
    pub kind: Kind,
    pub shape: Vec<usize>,
    pub start: u64,
    pub len: usize,
}

pub(crate) enum Source {
    File(File),
    /// A dummy tensor counts as a file of its own.
    Dummy(Generator),
}

pub(crate) struct TensorFile {
    pub path: PathBuf,
    pub source: Source,
    pub entries: Vec<(String, Entry)>,
    pub checksums: Checksums,
}

impl TensorFile {
    pub fn new(path: PathBuf, source: Source, entries: Vec<(String, Entry)>) -> Self {
        Self { path, source, entries, checksums: Checksums::default() }
    }

    pub fn read(&self, start: u64, bytes: &mut [u8]) -> io::Result<()> {
        match &self.source {
            Source::File(file) => file.read_exact_at(bytes, start)?,
            Source::Dummy(generator) => generator.bytes(start as usize, bytes),
        }
        Ok(())
    }

    fn open_safetensors(path: PathBuf) -> Result<Self, Error> {
        let unreadable = |error| Error::unreadable(&path, &error);
        let file = File::open(&path).map_err(unreadable)?;
        let size = file.metadata().map_err(unreadable)?.len();
        let require = |needed: u64| match size < needed {
            true => Err(Error::damaged(&path, format!("it is truncated: {size} bytes of at least {needed}"))),
            false => Ok(()),
        };
        let mut prefix = [0; 8];
        require(8)?;
        file.read_exact_at(&mut prefix, 0).map_err(unreadable)?;
        let header_len = u64::from_le_bytes(prefix);
        if is_lfs_pointer(&prefix) {
            return Err(lfs_pointer_error(&path));
        } else if header_len > MAX_HEADER_BYTES {
            return Err(Error::damaged(&path, "it is not a safetensors file"));
        }
        let data_start = 8 + header_len;
        require(data_start)?;
        let mut header = vec![0; header_len as usize];
        file.read_exact_at(&mut header, 8).map_err(unreadable)?;
        let metadata: Metadata = serde_json::from_slice(&header)
            .map_err(|error| Error::damaged(&path, format!("its header is invalid ({error})")))?;
        require(data_start.saturating_add(metadata.data_len() as u64))?;
        let entry = |(name, info): (String, &TensorInfo)| {
            let kind = match info.dtype {
                Dtype::BF16 => Kind::Floats(FloatFormat::Bf16),
                Dtype::F16 => Kind::Floats(FloatFormat::F16),
                Dtype::F32 => Kind::Floats(FloatFormat::F32),
                other => Kind::Other(other),
            };
            let (start, end) = info.data_offsets;
            (name, Entry { kind, shape: info.shape.clone(), start: data_start + start as u64, len: end - start })
        };
        Ok(Self::new(path, Source::File(file), metadata.tensors().into_iter().map(entry).collect()))
    }
}

/// All tensors of a model, by name, whichever of its files they are in.
#[derive(Clone)]
pub struct Tensors {
    model: PathBuf,
    /// What the expected shapes come from, as an error names it.
    description: &'static str,
    pub(crate) files: Arc<[TensorFile]>,
    /// For each name, the index of its file and of its entry in that file.
    pub(crate) places: HashMap<String, (usize, usize)>,
}

impl Tensors {
    /// Opens the model's `own` files, and `further` ones, each of which has a prefix for the names of its tensors.
    pub(crate) fn open(folder: &Path, own: Vec<PathBuf>, further: Vec<(PathBuf, String)>) -> Result<Self, Error> {
        let mut files = own.into_iter().map(TensorFile::open_safetensors).collect::<Result<Vec<_>, _>>()?;
        for (path, prefix) in further {
            let mut file = TensorFile::open_safetensors(path)?;
            file.entries.iter_mut().for_each(|(name, _)| name.insert_str(0, &prefix));
            files.push(file);
        }
        Self::new(folder, crate::files::CONFIG, files)
    }

    pub(crate) fn new(model: &Path, description: &'static str, files: Vec<TensorFile>) -> Result<Self, Error> {
        let mut places = HashMap::new();
        for (index, file) in files.iter().enumerate() {
            for (entry, (name, _)) in file.entries.iter().enumerate() {
                if let Some((other, _)) = places.insert(name.clone(), (index, entry)) {
                    let holder = if other == index { "its header" } else { "another file" };
                    return Err(Error::damaged(&file.path, format!("{holder} also holds the tensor `{name}`")));
                }
            }
        }
        Ok(Self { model: model.into(), description, files: files.into(), places })
    }

    /// Returns the model's folder, or its first GGUF file.
    pub fn path(&self) -> &Path {
        &self.model
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.places.keys().map(String::as_str)
    }

    pub fn has(&self, name: &str) -> bool {
        self.places.contains_key(name)
    }

    pub(crate) fn entry(&self, name: &str) -> Option<(&TensorFile, &Entry)> {
        self.places.get(name).map(|&(file, entry)| (&self.files[file], &self.files[file].entries[entry].1))
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.entry(name).map(|(_, entry)| &entry.shape[..])
    }

    /// Returns the bytes and the type of the tensor `name`, which must have this shape and a type that `accept` takes.
    pub(crate) fn find<T>(
        &self,
        name: &str,
        shape: &[usize],
        types: &str,
        accept: impl Fn(Kind) -> Option<T>,
    ) -> Result<(Bytes<'_>, T), Error> {
        let description = self.description;
        let mismatch = |path: &Path, problem| {
            let remedy = format!("check that {description} and the weights come from the same model");
            Error::new(path.display(), problem, remedy)
        };
        let (file, entry) =
            self.entry(name).ok_or_else(|| mismatch(&self.model, format!("the weights have no tensor `{name}`")))?;
        let format = accept(entry.kind).ok_or_else(|| {
            let problem = format!("the tensor `{name}` has the type {}, which is not supported", entry.kind);
            Error::new(file.path.display(), problem, format!("use weights that have it in {types}"))
        })?;
        if entry.shape != shape {
            let problem =
                format!("the tensor `{name}` has the shape {:?}, but {description} implies {shape:?}", entry.shape);
            return Err(mismatch(&file.path, problem));
        }
        Ok((Bytes { file, start: entry.start, len: entry.len }, format))
    }

    /// Returns the tensor `name`, which must have this shape. It must hold floats, or be a matrix in a GGUF type.
    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Tensor<'_>, Error> {
        let (bytes, (format, blocks)) = self.find(name, shape, "bf16, f16 or f32", |kind| match kind {
            Kind::Floats(format) => Some((format, None)),
            Kind::Blocks(blocks) if shape.len() > 1 => Some((FloatFormat::F32, Some(blocks))),
            _ => None,
        })?;
        let (rows, columns) = (shape.iter().rev().skip(1).product(), shape.last().copied().unwrap_or(1));
        Ok(Tensor { bytes, format, blocks, rows, columns, paired_head: None, tiled_columns: None })
    }

    /// Returns the bytes of a tensor of packed integers or FP8, which must have this type and shape.
    pub fn raw(&self, name: &str, dtype: Dtype, shape: &[usize]) -> Result<Bytes<'_>, Error> {
        let accept = |kind| matches!(kind, Kind::Other(own) if own == dtype).then_some(());
        Ok(self.find(name, shape, &dtype.to_string(), accept)?.0)
    }

    /// Returns the type of a tensor that [`Self::raw`] can give, and `None` for any other.
    pub fn dtype(&self, name: &str) -> Option<Dtype> {
        if let Kind::Other(dtype) = self.entry(name)?.1.kind { Some(dtype) } else { None }
    }
}
