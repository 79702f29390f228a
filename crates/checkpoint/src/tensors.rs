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

    /// The tensor `name`, which must have this shape.
    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Tensor<'_>, Error> {
        const REMEDY: &str = "check that config.json and the weights come from the same model";
        let (shard, info) = (self.shard_by_name.get(name).map(|&index| &self.shards[index]))
            .and_then(|shard| Some((shard, shard.metadata.info(name)?)))
            .ok_or_else(|| Error::new(self.folder.display(), format!("the weights have no tensor `{name}`"), REMEDY))?;
        let format = match info.dtype {
            Dtype::BF16 => FloatFormat::Bf16,
            Dtype::F16 => FloatFormat::F16,
            Dtype::F32 => FloatFormat::F32,
            other => {
                let problem = format!("the tensor `{name}` has the type {other}, which is not supported");
                return Err(Error::new(shard.path.display(), problem, "use weights in bf16, f16 or f32"));
            }
        };
        if info.shape != shape {
            let problem =
                format!("the tensor `{name}` has the shape {:?}, but config.json implies {shape:?}", info.shape);
            return Err(Error::new(shard.path.display(), problem, REMEDY));
        }
        let (rows, columns) = (shape.iter().rev().skip(1).product(), shape.last().copied().unwrap_or(1));
        Ok(Tensor { shard, start: shard.data_start + info.data_offsets.0 as u64, format, rows, columns })
    }
}

/// A matrix in a file. A vector is one row.
#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    shard: &'a Shard,
    start: u64,
    pub format: FloatFormat,
    pub rows: usize,
    pub columns: usize,
}

impl Tensor<'_> {
    pub fn read_rows(&self, rows: Range<usize>, values: &mut [f32]) -> io::Result<()> {
        assert!(rows.end <= self.rows && values.len() == rows.len() * self.columns);
        let width = self.format.bytes();
        let (mut offset, mut buffer) = (self.start + (rows.start * self.columns * width) as u64, [0; READ_BYTES]);
        for values in values.chunks_mut(READ_BYTES / width) {
            let bytes = &mut buffer[..values.len() * width];
            (self.shard.file.read_exact_at(bytes, offset))
                .map_err(|error| io::Error::other(Error::damaged(&self.shard.path, error)))?;
            self.format.decode(bytes, values);
            offset += bytes.len() as u64;
        }
        Ok(())
    }

    /// `other` has the same shape.
    pub fn equals(&self, other: &Self) -> Result<bool, Error> {
        let (mut own, mut others) = (vec![0.0; self.columns], vec![0.0; self.columns]);
        for row in 0..self.rows {
            (self.read_rows(row..row + 1, &mut own).and_then(|()| other.read_rows(row..row + 1, &mut others)))
                .map_err(|error| Error::unreadable(&self.shard.path, &error))?;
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
