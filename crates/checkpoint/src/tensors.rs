//! Named tensors in safetensors files.
//!
//! Rows are read, not mapped. The checkpoint then never counts as resident memory, needs no alignment, and a file that
//! shrinks meanwhile gives an error instead of a crash.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use flowrig_quant::FloatFormat;
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use crate::Error;
use crate::folder::{is_lfs_pointer, lfs_pointer_error};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// Small enough to stay in the CPU's cache between reading and widening.
const READ_BYTES: usize = 64 << 10;

struct Shard {
    path: PathBuf,
    file: File,
    metadata: Metadata,
    data_start: u64,
}

impl Shard {
    fn open(path: PathBuf) -> Result<Self, Error> {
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
        Ok(Self { path, file, metadata, data_start })
    }
}

pub struct Tensors {
    folder: PathBuf,
    shards: Vec<Shard>,
    shard_by_name: HashMap<String, usize>,
}

impl Tensors {
    pub(crate) fn open(folder: &Path, paths: impl Iterator<Item = PathBuf>) -> Result<Self, Error> {
        let shards = paths.map(Shard::open).collect::<Result<Vec<_>, _>>()?;
        let mut shard_by_name = HashMap::new();
        for (index, shard) in shards.iter().enumerate() {
            for name in shard.metadata.offset_keys() {
                if shard_by_name.insert(name.clone(), index).is_some() {
                    return Err(Error::damaged(&shard.path, format!("another file also holds the tensor `{name}`")));
                }
            }
        }
        Ok(Self { folder: folder.into(), shards, shard_by_name })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.shard_by_name.keys().map(String::as_str)
    }

    pub fn has(&self, name: &str) -> bool {
        self.shard_by_name.contains_key(name)
    }

    /// The bytes and the type of the tensor `name`, which must have this shape and a type that `accept` knows.
    fn find<T>(
        &self,
        name: &str,
        shape: &[usize],
        types: &str,
        accept: impl Fn(Dtype) -> Option<T>,
    ) -> Result<(Bytes<'_>, T), Error> {
        const REMEDY: &str = "check that config.json and the weights come from the same model";
        let (shard, info) = (self.shard_by_name.get(name).map(|&index| &self.shards[index]))
            .and_then(|shard| Some((shard, shard.metadata.info(name)?)))
            .ok_or_else(|| Error::new(self.folder.display(), format!("the weights have no tensor `{name}`"), REMEDY))?;
        let format = accept(info.dtype).ok_or_else(|| {
            let problem = format!("the tensor `{name}` has the type {}, which is not supported", info.dtype);
            Error::new(shard.path.display(), problem, format!("use weights that have it in {types}"))
        })?;
        if info.shape != shape {
            let problem =
                format!("the tensor `{name}` has the shape {:?}, but config.json implies {shape:?}", info.shape);
            return Err(Error::new(shard.path.display(), problem, REMEDY));
        }
        let (start, end) = info.data_offsets;
        Ok((Bytes { shard, start: shard.data_start + start as u64, len: end - start }, format))
    }

    /// The float tensor `name`, which must have this shape.
    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Tensor<'_>, Error> {
        let (bytes, format) = self.find(name, shape, "bf16, f16 or f32", |dtype| match dtype {
            Dtype::BF16 => Some(FloatFormat::Bf16),
            Dtype::F16 => Some(FloatFormat::F16),
            Dtype::F32 => Some(FloatFormat::F32),
            _ => None,
        })?;
        let (rows, columns) = (shape.iter().rev().skip(1).product(), shape.last().copied().unwrap_or(1));
        Ok(Tensor { bytes, format, rows, columns })
    }

    /// The same for a tensor of bytes.
    pub fn bytes(&self, name: &str, shape: &[usize]) -> Result<Bytes<'_>, Error> {
        Ok(self.find(name, shape, "u8", |dtype| (dtype == Dtype::U8).then_some(()))?.0)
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
    pub format: FloatFormat,
    pub rows: usize,
    pub columns: usize,
}

impl Tensor<'_> {
    /// One of `count` equal runs of rows.
    pub fn part(self, index: usize, count: usize) -> Self {
        assert!(self.rows.is_multiple_of(count));
        Self { bytes: self.bytes.part(index, count), rows: self.rows / count, ..self }
    }

    pub fn read_rows(&self, rows: Range<usize>, values: &mut [f32]) -> io::Result<()> {
        assert!(rows.end <= self.rows && values.len() == rows.len() * self.columns);
        let width = self.format.bytes();
        let (mut offset, mut buffer) = (rows.start * self.columns * width, [0; READ_BYTES]);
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
