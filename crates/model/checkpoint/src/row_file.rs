//! A matrix that stays in its file while a model is served, and is read one weight row at a time.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use flowrig_quant::FloatFormat;
use flowrig_quant::groups::Row;
use flowrig_quant::packed::fp8_value;
use safetensors::Dtype;

use crate::Error;
use crate::tensors::{Entry, Kind, Source, TensorFile, Tensors};

/// Unlike a [`Tensor`](crate::Tensor), this keeps its file open by itself, so it may outlive the loading of a model.
#[derive(Clone)]
pub struct RowFile {
    files: Arc<[TensorFile]>,
    file: usize,
    entry: usize,
}

/// The memory that reads of a [`RowFile`] reuse.
#[derive(Default)]
pub struct RowScratch {
    bytes: Vec<u8>,
    row: Row,
}

impl Tensors {
    /// Returns the matrix `name`, which must have this shape. It must hold floats, FP8 or one of GGUF's types.
    pub fn row_file(&self, name: &str, shape: [usize; 2]) -> Result<RowFile, Error> {
        let accept =
            |kind| matches!(kind, Kind::Floats(_) | Kind::Blocks(_) | Kind::Other(Dtype::F8_E4M3)).then_some(());
        self.find(name, &shape, "bf16, f16, f32 or FP8", accept)?;
        let (file, entry) = self.places[name];
        Ok(RowFile { files: Arc::clone(&self.files), file, entry })
    }
}

impl RowFile {
    fn entry(&self) -> &Entry {
        &self.files[self.file].entries[self.entry].1
    }

    pub fn rows(&self) -> usize {
        self.entry().shape[0]
    }

    /// Returns the type that the file has its values in, or `None` for a type that only GGUF has.
    pub fn dtype(&self) -> Option<Dtype> {
        match self.entry().kind {
            Kind::Floats(FloatFormat::Bf16) => Some(Dtype::BF16),
            Kind::Floats(FloatFormat::F16) => Some(Dtype::F16),
            Kind::Floats(FloatFormat::F32) => Some(Dtype::F32),
            Kind::Other(dtype) => Some(dtype),
            Kind::Blocks(_) => None,
        }
    }

    /// Returns the size of the whole matrix in its file.
    pub fn size(&self) -> usize {
        self.entry().len
    }

    /// Replaces `bytes` by a range of the matrix's bytes.
    pub fn read_bytes(&self, range: Range<usize>, bytes: &mut Vec<u8>) -> io::Result<()> {
        assert!(range.end <= self.size());
        let file = &self.files[self.file];
        bytes.resize(range.len(), 0);
        let read = file.read(self.entry().start + range.start as u64, bytes);
        read.map_err(|error| io::Error::other(Error::damaged(&file.path, error)))
    }

    /// Fills `values` from a weight row, starting at the column `first`. FP8 is not yet multiplied by any scale.
    pub fn read(&self, row: usize, first: usize, values: &mut [f32], scratch: &mut RowScratch) -> io::Result<()> {
        let RowScratch { bytes, row: groups } = scratch;
        let Entry { kind, shape, len, .. } = self.entry();
        assert!(row < shape[0] && first + values.len() <= shape[1]);
        let start = row * shape[1] + first;
        let end = start + values.len();
        match (kind, &self.files[self.file].source) {
            (Kind::Floats(_), Source::Dummy(generator)) => generator.floats(start, values),
            (Kind::Floats(format), _) => {
                self.read_bytes(start * format.bytes()..end * format.bytes(), bytes)?;
                format.decode(bytes, values);
            }
            (Kind::Other(_), _) => {
                self.read_bytes(start..end, bytes)?;
                values.iter_mut().zip(bytes).for_each(|(value, byte)| *value = fp8_value(*byte));
            }
            (Kind::Blocks(blocks), _) => {
                let row_bytes = len / shape[0];
                self.read_bytes(row * row_bytes..(row + 1) * row_bytes, bytes)?;
                blocks.to_row(bytes, groups);
                values.copy_from_slice(&groups.values()[first..][..values.len()]);
            }
        }
        Ok(())
    }
}
