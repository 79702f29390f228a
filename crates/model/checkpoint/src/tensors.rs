//! Reads named tensors from safetensors or GGUF files.
//!
//! Callers read a few weight rows at a time with `pread`, and pack them at once. Unlike a mapping, this leaves no page
//! of the file resident, needs no alignment, and gives an error instead of a signal if the file shrinks.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flowrig_quant::FloatFormat;
use flowrig_quant::ggml::BlockType;
use flowrig_quant::groups::{Row, UNIT};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::Error;
use crate::dummy::Generator;
use crate::folder::{is_lfs_pointer, lfs_pointer_error};
use crate::gguf::Tiling;

/// This is the safetensors format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// Reads are this small so that the bytes stay in the CPU's cache until they are converted to `f32`.
const READ_BYTES: usize = 64 << 10;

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
}

impl TensorFile {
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
        Ok(Self { path, source: Source::File(file), entries: metadata.tensors().into_iter().map(entry).collect() })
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

/// The place of a tensor's bytes in a file. Nothing has been read yet.
#[derive(Clone, Copy)]
pub struct Bytes<'a> {
    file: &'a TensorFile,
    start: u64,
    len: usize,
}

impl Bytes<'_> {
    /// Cuts the bytes into `count` equal parts, and returns part `index`.
    pub fn part(self, index: usize, count: usize) -> Self {
        assert!(index < count && self.len.is_multiple_of(count));
        let len = self.len / count;
        Self { start: self.start + (index * len) as u64, len, ..self }
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        (self.file.read(self.start + offset as u64, bytes))
            .map_err(|error| io::Error::other(Error::damaged(&self.file.path, error)))
    }

    pub fn to_vec(&self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.len];
        self.read(0, &mut bytes)?;
        Ok(bytes)
    }
}

/// A weight matrix in a file, which can be read by rows. A vector counts as one row.
#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    bytes: Bytes<'a>,
    /// The float format that holds its values exactly, which is `F32` for a quantized tensor.
    pub format: FloatFormat,
    /// Its GGUF type, if it is quantized.
    pub blocks: Option<&'static BlockType>,
    pub rows: usize,
    pub columns: usize,
    /// The size of a head, if the file interleaves the rows of each head's two halves.
    paired_head: Option<usize>,
    tiled_columns: Option<Tiling>,
}

impl Tensor<'_> {
    /// Cuts the rows into `count` equal ranges, and returns range `index`, such as one expert of a stacked tensor.
    pub fn part(self, index: usize, count: usize) -> Self {
        assert!(self.rows.is_multiple_of(count));
        Self { bytes: self.bytes.part(index, count), rows: self.rows / count, ..self }
    }

    /// Undoes llama.cpp's permutation of query and key weights, which makes the channels of a RoPE pair neighbours.
    pub fn with_paired_heads(self, head_size: usize) -> Self {
        // A bias has its channels in one row.
        let (rows, columns) = if self.rows == 1 { (self.columns, 1) } else { (self.rows, self.columns) };
        assert!(rows.is_multiple_of(head_size) && head_size.is_multiple_of(2));
        Self { rows, columns, paired_head: Some(head_size), ..self }
    }

    /// Undoes a tiling of the columns. Quantized groups move whole with their codes, so this returns `None` if one
    /// reaches over two heads.
    pub fn with_tiled_columns(self, tiling: Tiling) -> Option<Self> {
        let head_size = self.columns / tiling.value_heads;
        let keeps_groups = self.blocks.is_none_or(|blocks| head_size.is_multiple_of(blocks.layout.group));
        keeps_groups.then_some(Self { tiled_columns: Some(tiling), ..self })
    }

    fn stored_row(&self, row: usize) -> usize {
        self.paired_head.map_or(row, |size| row / size * size + row % (size / 2) * 2 + row % size / (size / 2))
    }

    /// Reads one weight row as small integers with a scale for each group. A quantized row keeps its integers, and a
    /// row of floats is quantized to 8 bits.
    pub fn read_groups(&self, index: usize, row: &mut Row) -> io::Result<()> {
        match self.blocks {
            Some(blocks) => {
                blocks.to_row(&self.bytes.part(self.stored_row(index), self.rows).to_vec()?, row);
                if let Some(tiling) = self.tiled_columns {
                    tiling.undo(&mut row.levels[..self.columns]);
                    tiling.undo(&mut row.scales[..self.columns / UNIT]);
                    tiling.undo(&mut row.minima[..self.columns / UNIT]);
                }
            }
            None => {
                let mut values = vec![0.0; self.columns];
                self.read_rows(index..index + 1, &mut values)?;
                *row = Row::of_floats(&values);
            }
        }
        Ok(())
    }

    pub fn read_rows(&self, rows: Range<usize>, values: &mut [f32]) -> io::Result<()> {
        assert!(rows.end <= self.rows && values.len() == rows.len() * self.columns);
        if self.is_plain() {
            return self.read_from(rows.start, 0, values);
        }
        let mut row = Row::default();
        rows.zip(values.chunks_exact_mut(self.columns)).try_for_each(|(index, values)| match self.blocks {
            Some(_) => {
                self.read_groups(index, &mut row).map(|()| values.copy_from_slice(&row.values()[..self.columns]))
            }
            None => {
                self.read_from(self.stored_row(index), 0, values)?;
                self.tiled_columns.into_iter().for_each(|tiling| tiling.undo(values));
                Ok(())
            }
        })
    }

    /// Whether the file has its values as floats, in their own order.
    pub fn is_plain(&self) -> bool {
        self.blocks.is_none() && self.paired_head.is_none() && self.tiled_columns.is_none()
    }

    /// Reads consecutive floats from this row and column on, in the file's order. The tensor must not be quantized.
    pub fn read_from(&self, row: usize, column: usize, values: &mut [f32]) -> io::Result<()> {
        let width = self.format.bytes();
        let mut offset = (row * self.columns + column) * width;
        if let Source::Dummy(generator) = &self.bytes.file.source {
            generator.floats((self.bytes.start as usize + offset) / width, values);
            return Ok(());
        }
        let mut buffer = [0; READ_BYTES];
        for values in values.chunks_mut(READ_BYTES / width) {
            let bytes = &mut buffer[..values.len() * width];
            self.bytes.read(offset, bytes)?;
            self.format.decode(bytes, values);
            offset += bytes.len();
        }
        Ok(())
    }

    /// Whether both tensors hold the same values. They must have the same shape.
    pub fn equals(&self, other: &Self) -> Result<bool, Error> {
        let step = READ_BYTES.div_ceil(self.columns);
        let (mut own, mut others) = (Vec::new(), Vec::new());
        for rows in (0..self.rows).step_by(step).map(|start| start..self.rows.min(start + step)) {
            [&mut own, &mut others].into_iter().for_each(|values| values.resize(rows.len() * self.columns, 0.0));
            (self.read_rows(rows.clone(), &mut own).and_then(|()| other.read_rows(rows, &mut others)))
                .map_err(|error| Error::unreadable(&self.bytes.file.path, &error))?;
            if own != others {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn to_vec(&self) -> io::Result<Vec<f32>> {
        let mut values = vec![0.0; self.rows * self.columns];
        self.read_rows(0..self.rows, &mut values)?;
        Ok(values)
    }
}
