//! One linear layer's weights, in any of the ways that checkpoints store them.

use std::io;
use std::ops::Range;

use flowrig_checkpoint::{Bytes, Tensor};
use flowrig_quant::groups::{Part, Row, Scheme};
use flowrig_quant::{Activation, FloatFormat, WeightFormat, mxfp4};

use crate::cut::Cut;
use crate::stacked::{self, Matrix};
use crate::stored::Stored;

pub(crate) enum Storage<'a> {
    Stacked(Vec<Matrix<'a>>),
    /// A row for each input. The columns of gates and values alternate.
    Transposed(Tensor<'a>),
    /// The rows of gates and values alternate.
    Mxfp4 {
        codes: Bytes<'a>,
        exponents: Bytes<'a>,
    },
    Stored(Stored<'a>),
    Cut(Box<Cut<'a>>),
}

/// Fills the slice with these rows, one after the other.
pub(crate) type ReadRows<'a, T> = Box<dyn Fn(Range<usize>, &mut [T]) -> io::Result<()> + Sync + 'a>;

/// A layer's rows, with any gates first.
pub enum Rows<'a> {
    Floats(ReadRows<'a, f32>),
    /// In blocks as in [`mxfp4`].
    Mxfp4(ReadRows<'a, u8>),
    Groups(Scheme, ReadRows<'a, Row>),
}

pub struct LinearWeights<'a> {
    pub inputs: usize,
    pub outputs: usize,
    pub activation: Activation,
    pub(crate) storage: Storage<'a>,
    /// In the order of the stored rows.
    pub(crate) biases: Vec<Tensor<'a>>,
    /// Whether it has a row for each token.
    pub is_table: bool,
}

impl<'a> LinearWeights<'a> {
    pub fn row_count(&self) -> usize {
        self.outputs * self.activation.rows_per_output()
    }

    pub fn weight_count(&self) -> usize {
        self.row_count() * self.inputs
    }

    fn stored_row(&self, row: usize) -> usize {
        match self.storage {
            Storage::Stacked(_) | Storage::Stored(_) => row,
            _ => row % self.outputs * self.activation.rows_per_output() + row / self.outputs,
        }
    }

    /// The float format that loses nothing of the checkpoint's, unless that is quantized.
    pub(crate) fn float_format(&self) -> Option<FloatFormat> {
        match &self.storage {
            Storage::Stacked(matrices) => stacked::float_format(matrices).ok(),
            Storage::Transposed(tensor) => Some(tensor.format),
            Storage::Mxfp4 { .. } | Storage::Stored(_) => None,
            Storage::Cut(cut) => cut.whole.float_format(),
        }
    }

    /// Floats are served as `wanted`, or else as they are. What the checkpoint has quantized stays so.
    pub fn format(&self, wanted: Option<WeightFormat>) -> WeightFormat {
        match &self.storage {
            Storage::Stored(stored) => return stored.format(),
            Storage::Cut(cut) => return cut.format(wanted),
            Storage::Stacked(matrices) => {
                if let Err(name) = stacked::float_format(matrices) {
                    return WeightFormat::Groups(name);
                }
            }
            _ => {}
        }
        match (self.float_format(), wanted) {
            // No later layer averages out a table's errors.
            (Some(_), Some(WeightFormat::Int4)) if self.is_table => WeightFormat::Int8,
            (Some(own), _) => wanted.unwrap_or(WeightFormat::Float(own)),
            (None, Some(WeightFormat::Int8 | WeightFormat::Int4)) => WeightFormat::Groups("mxfp4"),
            (None, _) => WeightFormat::Mxfp4,
        }
    }

    /// Of weights that the checkpoint has quantized.
    pub fn scheme(&self) -> Scheme {
        match &self.storage {
            Storage::Stacked(matrices) => stacked::scheme(matrices, self.inputs),
            Storage::Stored(stored) => stored.scheme().expect("int8 has a size of its own"),
            Storage::Cut(cut) => cut.scheme(),
            _ => {
                let parts = vec![Part::uniform(self.row_count(), self.inputs, mxfp4::LAYOUT)];
                Scheme { is_rotated: false, order: None, parts }
            }
        }
    }

    pub(crate) fn matrices(&mut self) -> &mut [Matrix<'a>] {
        if let Storage::Stacked(matrices) = &mut self.storage { matrices } else { &mut [] }
    }

    pub fn bytes(&self, wanted: Option<WeightFormat>) -> usize {
        self.format(wanted).bytes(self.weight_count()).unwrap_or_else(|| self.scheme().bytes())
    }

    /// Layers whose rows are not stored as such are read whole. Only experts are stored so, and each is small.
    pub fn rows(&self, format: WeightFormat) -> io::Result<Rows<'_>> {
        Ok(match &self.storage {
            Storage::Stacked(matrices) => {
                stacked::rows(matrices, self.inputs, matches!(format, WeightFormat::Groups(_)))?
            }
            Storage::Stored(stored) => stored.rows()?,
            Storage::Cut(cut) => cut.rows(format)?,
            Storage::Transposed(tensor) => {
                let stored = tensor.to_vec()?;
                Rows::Floats(Box::new(move |rows, values| {
                    let columns: Vec<_> = rows.map(|row| self.stored_row(row)).collect();
                    for (input, stored) in stored.chunks_exact(tensor.columns).enumerate() {
                        let rows = values.chunks_exact_mut(self.inputs).zip(&columns);
                        rows.for_each(|(row, &column)| row[input] = stored[column]);
                    }
                    Ok(())
                }))
            }
            Storage::Mxfp4 { codes, exponents } => {
                let (codes, exponents, row_blocks) =
                    (codes.to_vec()?, exponents.to_vec()?, self.inputs / mxfp4::BLOCK_LEN);
                let read = move |rows: Range<usize>, bytes: &mut [u8]| {
                    let stored = rows.flat_map(|row| (self.stored_row(row) * row_blocks..).take(row_blocks));
                    for (block, index) in bytes.chunks_exact_mut(mxfp4::BLOCK_BYTES).zip(stored) {
                        block[0] = exponents[index];
                        block[1..].copy_from_slice(&codes[index * mxfp4::CODE_BYTES..][..mxfp4::CODE_BYTES]);
                    }
                };
                match format {
                    WeightFormat::Mxfp4 => Rows::Mxfp4(Box::new(move |rows, bytes| {
                        read(rows, bytes);
                        Ok(())
                    })),
                    _ => Rows::Groups(
                        self.scheme(),
                        Box::new(move |range, rows| {
                            let mut blocks = vec![0; row_blocks * mxfp4::BLOCK_BYTES];
                            for (index, row) in range.zip(rows) {
                                read(index..index + 1, &mut blocks);
                                mxfp4::to_row(&blocks, row);
                            }
                            Ok(())
                        }),
                    ),
                }
            }
        })
    }

    /// One value for each row.
    pub fn bias(&self) -> io::Result<Option<Vec<f32>>> {
        if let Storage::Cut(cut) = &self.storage {
            return cut.bias();
        }
        let stored = self.biases.iter().map(Tensor::to_vec).collect::<io::Result<Vec<_>>>()?.concat();
        Ok((!stored.is_empty()).then(|| (0..self.row_count()).map(|row| stored[self.stored_row(row)]).collect()))
    }
}
