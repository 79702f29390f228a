//! Named tensors in safetensors or GGUF files.
//!
//! Rows are read, not mapped. The checkpoint then never counts as resident memory, needs no alignment, and a file that
//! shrinks meanwhile gives an error instead of a crash.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flowrig_quant::FloatFormat;
use flowrig_quant::ggml::BlockType;
use flowrig_quant::groups::Row;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::folder::{is_lfs_pointer, lfs_pointer_error};
use crate::{Error, files};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// Small enough to stay in the CPU's cache between reading and widening.
const READ_BYTES: usize = 64 << 10;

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

/// What a header says of a tensor.
pub(crate) struct Entry {
    pub kind: Kind,
    pub shape: Vec<usize>,
    pub start: u64,
    pub len: usize,
}

pub(crate) struct Shard {
    pub path: PathBuf,
    pub file: File,
    pub entries: Vec<(String, Entry)>,
}

impl Shard {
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
        Ok(Self { path, file, entries: metadata.tensors().into_iter().map(entry).collect() })
    }
}

#[derive(Clone)]
pub struct Tensors {
    model: PathBuf,
    /// What the shapes follow from.
    description: &'static str,
    shards: Arc<[Shard]>,
    /// The shard, and the entry in it.
    places: HashMap<String, (usize, usize)>,
}

impl Tensors {
    pub(crate) fn open(folder: &Path, paths: impl Iterator<Item = PathBuf>) -> Result<Self, Error> {
        Self::new(folder, files::CONFIG, paths.map(Shard::open_safetensors).collect::<Result<_, _>>()?)
    }

    pub(crate) fn new(model: &Path, description: &'static str, shards: Vec<Shard>) -> Result<Self, Error> {
        let mut places = HashMap::new();
        for (index, shard) in shards.iter().enumerate() {
            for (entry, (name, _)) in shard.entries.iter().enumerate() {
                if let Some((other, _)) = places.insert(name.clone(), (index, entry)) {
                    let holder = if other == index { "its header" } else { "another file" };
                    return Err(Error::damaged(&shard.path, format!("{holder} also holds the tensor `{name}`")));
                }
            }
        }
        Ok(Self { model: model.into(), description, shards: shards.into(), places })
    }

    /// The folder, or the first GGUF file.
    pub fn path(&self) -> &Path {
        &self.model
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.places.keys().map(String::as_str)
    }

    pub fn has(&self, name: &str) -> bool {
        self.places.contains_key(name)
    }

    pub(crate) fn entry(&self, name: &str) -> Option<(&Shard, &Entry)> {
        self.places.get(name).map(|&(shard, entry)| (&self.shards[shard], &self.shards[shard].entries[entry].1))
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.entry(name).map(|(_, entry)| &entry.shape[..])
    }

    /// The bytes and the type of the tensor `name`, which must have this shape and a type that `accept` knows.
    fn find<T>(
        &self,
        name: &str,
        shape: &[usize],
        types: &str,
        accept: impl Fn(Kind) -> Option<T>,
    ) -> Result<(Bytes<'_>, T), Error> {
        let description = self.description;
        let mismatch = |path: &Path, problem| {
            Error::new(
                path.display(),
                problem,
                format!("check that {description} and the weights come from the same model"),
            )
        };
        let (shard, entry) =
            self.entry(name).ok_or_else(|| mismatch(&self.model, format!("the weights have no tensor `{name}`")))?;
        let format = accept(entry.kind).ok_or_else(|| {
            let problem = format!("the tensor `{name}` has the type {}, which is not supported", entry.kind);
            Error::new(shard.path.display(), problem, format!("use weights that have it in {types}"))
        })?;
        if entry.shape != shape {
            let problem =
                format!("the tensor `{name}` has the shape {:?}, but {description} implies {shape:?}", entry.shape);
            return Err(mismatch(&shard.path, problem));
        }
        Ok((Bytes { shard, start: entry.start, len: entry.len }, format))
    }

    /// The tensor `name`, which must have this shape. Only a matrix may be in blocks.
    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Tensor<'_>, Error> {
        let (bytes, (format, blocks)) = self.find(name, shape, "bf16, f16 or f32", |kind| match kind {
            Kind::Floats(format) => Some((format, None)),
            Kind::Blocks(blocks) if shape.len() > 1 => Some((FloatFormat::F32, Some(blocks))),
            _ => None,
        })?;
        let (rows, columns) = (shape.iter().rev().skip(1).product(), shape.last().copied().unwrap_or(1));
        Ok(Tensor { bytes, format, blocks, rows, columns, paired_head: None })
    }

    /// The same for a tensor that is not in floats.
    pub fn raw(&self, name: &str, dtype: Dtype, shape: &[usize]) -> Result<Bytes<'_>, Error> {
        let accept = |kind| matches!(kind, Kind::Other(own) if own == dtype).then_some(());
        Ok(self.find(name, shape, &dtype.to_string(), accept)?.0)
    }

    /// Of a tensor that [`Self::raw`] can give.
    pub fn dtype(&self, name: &str) -> Option<Dtype> {
        if let Kind::Other(dtype) = self.entry(name)?.1.kind { Some(dtype) } else { None }
    }
}

/// A tensor's bytes in a file.
#[derive(Clone, Copy)]
pub struct Bytes<'a> {
    shard: &'a Shard,
    start: u64,
    len: usize,
}

impl Bytes<'_> {
    /// One of `count` equal parts.
    pub fn part(self, index: usize, count: usize) -> Self {
        assert!(index < count && self.len.is_multiple_of(count));
        let len = self.len / count;
        Self { start: self.start + (index * len) as u64, len, ..self }
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        (self.shard.file.read_exact_at(bytes, self.start + offset as u64))
            .map_err(|error| io::Error::other(Error::damaged(&self.shard.path, error)))
    }

    pub fn to_vec(&self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.len];
        self.read(0, &mut bytes)?;
        Ok(bytes)
    }
}

/// A matrix in a file. A vector is one row.
#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    bytes: Bytes<'a>,
    /// What holds its values exactly.
    pub format: FloatFormat,
    /// If it is quantized.
    pub blocks: Option<&'static BlockType>,
    pub rows: usize,
    pub columns: usize,
    /// The size of a head, if the file alternates between the rows of its two halves.
    paired_head: Option<usize>,
}

impl Tensor<'_> {
    /// One of `count` equal runs of rows.
    pub fn part(self, index: usize, count: usize) -> Self {
        assert!(self.rows.is_multiple_of(count));
        Self { bytes: self.bytes.part(index, count), rows: self.rows / count, ..self }
    }

    /// For queries or keys in which the channels that rotate together are neighbours. They are then read in halves.
    pub fn with_paired_heads(self, head_size: usize) -> Self {
        // A bias has its channels in one row.
        let (rows, columns) = if self.rows == 1 { (self.columns, 1) } else { (self.rows, self.columns) };
        assert!(rows.is_multiple_of(head_size) && head_size.is_multiple_of(2));
        Self { rows, columns, paired_head: Some(head_size), ..self }
    }

    fn stored_row(&self, row: usize) -> usize {
        self.paired_head.map_or(row, |size| row / size * size + row % (size / 2) * 2 + row % size / (size / 2))
    }

    /// A quantized row as it is, and one of floats in eight bits.
    pub fn read_groups(&self, index: usize, row: &mut Row) -> io::Result<()> {
        match self.blocks {
            Some(blocks) => blocks.to_row(&self.bytes.part(self.stored_row(index), self.rows).to_vec()?, row),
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
            None => self.read_from(self.stored_row(index), 0, values),
        })
    }

    /// Whether the file has its values as floats, in their own order.
    pub fn is_plain(&self) -> bool {
        self.blocks.is_none() && self.paired_head.is_none()
    }

    /// Of floats, in the order of the file.
    pub fn read_from(&self, row: usize, column: usize, values: &mut [f32]) -> io::Result<()> {
        let width = self.format.bytes();
        let (mut offset, mut buffer) = ((row * self.columns + column) * width, [0; READ_BYTES]);
        for values in values.chunks_mut(READ_BYTES / width) {
            let bytes = &mut buffer[..values.len() * width];
            self.bytes.read(offset, bytes)?;
            self.format.decode(bytes, values);
            offset += bytes.len();
        }
        Ok(())
    }

    /// `other` has the same shape.
    pub fn equals(&self, other: &Self) -> Result<bool, Error> {
        let (step, mut own, mut others) = (READ_BYTES.div_ceil(self.columns), Vec::new(), Vec::new());
        for rows in (0..self.rows).step_by(step).map(|start| start..self.rows.min(start + step)) {
            [&mut own, &mut others].into_iter().for_each(|values| values.resize(rows.len() * self.columns, 0.0));
            (self.read_rows(rows.clone(), &mut own).and_then(|()| other.read_rows(rows, &mut others)))
                .map_err(|error| Error::unreadable(&self.bytes.shard.path, &error))?;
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
