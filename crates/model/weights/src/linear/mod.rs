//! One linear layer's weights, in any of the ways that checkpoints store them.

mod rounding;
mod slice;

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use flowrig_checkpoint::{Bytes, Tensor};
use flowrig_program::Linear;
use flowrig_quant::groups::{Part, Scheme};
use flowrig_quant::{Activation, FloatFormat, WeightFormat, mxfp4};

pub(crate) use self::rounding::InputOrder;
use self::slice::Slice;
use crate::fp8::{Fp8Rows, Fp8Scaling};
use crate::latent::HeadMatrices;
use crate::rows::{ReadRows, Rows};
use crate::stacked::{self, Matrix};
use crate::stored::Stored;

/// Loops over a layer's floats read about this many at a time, which stay in the CPU's cache.
const READ_VALUES: usize = 64 << 10;

pub(crate) enum Storage<'a> {
    /// The weight rows of these matrices follow each other.
    Stacked(Vec<Matrix<'a>>),
    /// The tensor has a row for each input. The columns of gates and values alternate, or the gates come first.
    Transposed { tensor: Tensor<'a>, alternates: bool },
    /// The weight rows of gates and values alternate.
    Mxfp4 { codes: Bytes<'a>, exponents: Bytes<'a> },
    /// The layer comes from a folder that `flowrig quantize` wrote.
    Stored(Stored<'a>),
    /// The layer has a matrix for each head of latent attention.
    Heads(Box<HeadMatrices<'a>>),
    /// The part of another layer that a rank holds.
    Slice(Box<Slice<'a>>),
}

/// The weights of one linear layer, which are read only when a device asks for their [`rows`](Self::rows).
pub struct LinearWeights<'a> {
    pub inputs: usize,
    pub outputs: usize,
    pub activation: Activation,
    /// Without this, int4 keeps the inputs in their own order.
    pub(crate) int4_order: Option<InputOrder>,
    pub(crate) is_opened: AtomicBool,
    pub(crate) storage: Storage<'a>,
    /// The biases follow each other in the order of the stored weight rows.
    pub(crate) biases: Vec<Tensor<'a>>,
    /// Whether it has a weight row for each token, as the embeddings and the output layer do.
    pub is_table: bool,
    /// Whether it keeps the checkpoint's floats where the settings ask for integers.
    pub(crate) keeps_floats: bool,
    /// If the settings ask for no format, it is served in this one and not in its own.
    pub(crate) default_format: Option<FloatFormat>,
}

impl<'a> LinearWeights<'a> {
    pub(crate) fn new(linear: &Linear, storage: Storage<'a>, biases: Vec<Tensor<'a>>) -> Self {
        let Linear { whole_inputs: inputs, activation, name, .. } = *linear;
        Self {
            inputs,
            outputs: linear.whole_outputs(),
            activation,
            int4_order: None,
            is_opened: AtomicBool::new(false),
            storage,
            biases,
            is_table: name.is_table(),
            keeps_floats: false,
            default_format: None,
        }
    }

    /// GGUF files of some families make neighbours of the query and key channels that rotate together. This undoes it.
    pub(crate) fn unpair_heads(&mut self, head_size: usize) {
        let Storage::Stacked(matrices) = &mut self.storage else { return };
        let rotated = matrices.iter_mut().filter_map(Matrix::tensor_mut).take(2).chain(self.biases.iter_mut().take(2));
        rotated.for_each(|tensor| *tensor = tensor.with_paired_heads(head_size));
    }

    pub fn row_count(&self) -> usize {
        self.outputs * self.activation.rows_per_output()
    }

    pub fn weight_count(&self) -> usize {
        self.row_count() * self.inputs
    }

    /// Returns where the checkpoint has a weight row, given its number with all gates first.
    fn stored_row(&self, row: usize) -> usize {
        match self.storage {
            Storage::Stacked(_) | Storage::Stored(_) | Storage::Transposed { alternates: false, .. } => row,
            _ => row % self.outputs * self.activation.rows_per_output() + row / self.outputs,
        }
    }

    /// Returns the float format that loses nothing of the checkpoint's weights, or `None` if those are quantized.
    pub(crate) fn float_format(&self) -> Option<FloatFormat> {
        match &self.storage {
            Storage::Stacked(matrices) => stacked::float_format(matrices).ok(),
            Storage::Transposed { tensor, .. } => Some(tensor.format),
            Storage::Mxfp4 { .. } | Storage::Stored(_) => None,
            Storage::Heads(heads) => Some(heads.float_format()),
            Storage::Slice(slice) => slice.whole.float_format(),
        }
    }

    /// Returns the format to serve the layer in. Floats are converted to `wanted`, if it is given. Weights that the
    /// checkpoint has quantized stay quantized as they are.
    pub fn format(&self, wanted: Option<WeightFormat>) -> WeightFormat {
        let wanted = wanted.or(self.default_format.map(WeightFormat::Float));
        match &self.storage {
            Storage::Stored(stored) => return stored.format(),
            Storage::Heads(heads) => return heads.format(wanted),
            Storage::Slice(slice) => return slice.format(wanted),
            Storage::Stacked(matrices) => {
                if let Err(name) = stacked::float_format(matrices) {
                    return WeightFormat::Groups(name);
                }
            }
            _ => {}
        }
        match (self.float_format(), wanted) {
            (Some(own), Some(WeightFormat::Int8 | WeightFormat::Int4)) if self.keeps_floats => WeightFormat::Float(own),
            (Some(own), _) => wanted.unwrap_or(WeightFormat::Float(own)),
            (None, Some(WeightFormat::Float(FloatFormat::F32))) => WeightFormat::Mxfp4,
            (None, _) => WeightFormat::Groups("mxfp4"),
        }
    }

    /// Returns how the groups are laid out in weights that the checkpoint has quantized, or in floats as int4.
    pub fn scheme(&self) -> Scheme {
        match &self.storage {
            _ if self.float_format().is_some() => self.int4_scheme(),
            Storage::Stacked(matrices) => stacked::scheme(matrices, self.inputs),
            Storage::Stored(stored) => stored.scheme().expect("int8 has a size of its own"),
            Storage::Slice(slice) => slice.scheme(),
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
        let format = self.format(wanted);
        let uniform = format.bytes(self.weight_count()).filter(|_| format != WeightFormat::Int4);
        uniform.unwrap_or_else(|| self.scheme().bytes())
    }

    /// Whether anything has asked for a reader of its weight rows.
    pub(crate) fn is_opened(&self) -> bool {
        self.is_opened.load(Ordering::Relaxed)
    }

    pub(crate) fn rows_at_once(&self) -> usize {
        READ_VALUES.div_ceil(self.inputs)
    }

    /// Returns a reader of the weight rows of a layer that the checkpoint has in floats.
    pub(crate) fn floats(&self) -> io::Result<ReadRows<'_, f32>> {
        match self.rows(WeightFormat::Float(FloatFormat::F32))? {
            Rows::Floats(read) => Ok(read),
            _ => unreachable!("the layer is in floats"),
        }
    }

    /// Returns a reader of the weight rows for a layer that is served in `format`. A layer that is not stored by rows
    /// is read whole here. Only experts are stored so, and each is small.
    pub fn rows(&self, format: WeightFormat) -> io::Result<Rows<'_>> {
        self.is_opened.store(true, Ordering::Relaxed);
        Ok(match &self.storage {
            _ if format == WeightFormat::Int4 => self.int4_rows()?,
            Storage::Stacked(matrices) => {
                stacked::rows(matrices, self.inputs, matches!(format, WeightFormat::Groups(_)))?
            }
            Storage::Stored(stored) => stored.rows()?,
            Storage::Heads(heads) => heads.rows(self.inputs)?,
            Storage::Slice(slice) => slice.rows(format)?,
            Storage::Transposed { tensor, .. } => {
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

    /// Returns how the layer is scaled, if a device with FP8 products can keep its codes. Embeddings and the output
    /// layer never do, since no later layer averages out the rounding of their inputs.
    pub fn fp8_scaling(&self) -> Option<Fp8Scaling> {
        match &self.storage {
            Storage::Stacked(matrices) if !self.is_table => stacked::fp8_scaling(matrices),
            Storage::Slice(slice) => slice.fp8_scaling(),
            _ => None,
        }
    }

    /// Returns a reader of the codes and the scales. The layer must have an [`Self::fp8_scaling`].
    pub fn fp8_rows(&self) -> io::Result<Fp8Rows<'_>> {
        self.is_opened.store(true, Ordering::Relaxed);
        match (&self.storage, self.fp8_scaling()) {
            (Storage::Stacked(matrices), Some(scaling)) => stacked::fp8_rows(matrices, scaling),
            (Storage::Slice(slice), Some(_)) => slice.fp8_rows(),
            _ => unreachable!("the layer has no FP8 codes to keep"),
        }
    }

    /// Reads the bias, which has a value for each weight row.
    pub fn bias(&self) -> io::Result<Option<Vec<f32>>> {
        if let Storage::Slice(slice) = &self.storage {
            return slice.bias();
        }
        let stored = self.biases.iter().map(Tensor::to_vec).collect::<io::Result<Vec<_>>>()?.concat();
        Ok((!stored.is_empty()).then(|| (0..self.row_count()).map(|row| stored[self.stored_row(row)]).collect()))
    }
}
