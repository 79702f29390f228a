//! Reads one tensor, as bytes or as weight rows.
//!
//! Callers read a few weight rows at a time with `pread`, and pack them at once. Unlike a mapping, this leaves no page
//! of the file resident, needs no alignment, and gives an error instead of a signal if the file shrinks.

use std::io;
use std::ops::Range;

use flowrig_quant::FloatFormat;
use flowrig_quant::ggml::BlockType;
use flowrig_quant::groups::{Row, UNIT};

use crate::Error;
use crate::gguf::Tiling;
use crate::tensors::{Source, TensorFile};

/// Reads are this small so that the bytes stay in the CPU's cache until they are converted to `f32`.
const READ_BYTES: usize = 128 << 10;

/// The place of a tensor's bytes in a file. Nothing has been read yet.
#[derive(Clone, Copy)]
pub struct Bytes<'a> {
    pub(crate) file: &'a TensorFile,
    pub(crate) start: u64,
    pub(crate) len: usize,
}

impl Bytes<'_> {
    /// Cuts the bytes into `count` equal parts, and returns part `index`.
    pub fn part(self, index: usize, count: usize) -> Self {
        assert!(index < count && self.len.is_multiple_of(count));
        let len = self.len / count;
        Self { start: self.start + (index * len) as u64, len, ..self }
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        let start = self.start + offset as u64;
        self.file.read(start, bytes).map_err(|error| io::Error::other(Error::damaged(&self.file.path, error)))?;
        if let Source::File(_) = self.file.source {
            self.file.checksums.note(start, bytes);
        }
        Ok(())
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
    pub(crate) bytes: Bytes<'a>,
    /// The float format that holds its values exactly, which is `F32` for a quantized tensor.
    pub format: FloatFormat,
    /// Its GGUF type, if it is quantized.
    pub blocks: Option<&'static BlockType>,
    pub rows: usize,
    pub columns: usize,
    /// The size of a head, if the file interleaves the rows of each head's two halves.
    pub(crate) paired_head: Option<usize>,
    pub(crate) tiled_columns: Option<Tiling>,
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
        for values in values.chunks_mut(READ_BYTES / width) {
            self.bytes.read(offset, last_bytes(values, values.len() * width))?;
            offset += values.len() * width;
            decode_in_place(self.format, values);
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

fn last_bytes(values: &mut [f32], count: usize) -> &mut [u8] {
    let bytes = bytemuck::cast_slice_mut(values);
    let start = bytes.len() - count;
    &mut bytes[start..]
}

/// Converts the floats of `format` that lie at the end of `values`, which saves a buffer and its place in the cache.
fn decode_in_place(format: FloatFormat, mut values: &mut [f32]) {
    let width = format.bytes();
    if width == size_of::<f32>() {
        return values.iter_mut().for_each(|value| *value = f32::from_le_bytes(value.to_ne_bytes()));
    }
    // The first half of the values never overlaps the bytes that are still to be converted.
    while values.len() > 1 {
        let stored_len = values.len() * width;
        let first_half = values.split_off_mut(..values.len() / 2).expect("it has a half");
        format.decode(&last_bytes(values, stored_len)[..first_half.len() * width], first_half);
    }
    if let [last] = *values {
        format.decode(&last.to_ne_bytes()[width..], values);
    }
}
