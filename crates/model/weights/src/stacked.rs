//! Reads several matrices with the same inputs as one layer, such as the queries, keys and values of attention.

use std::io;
use std::ops::Range;

use flowrig_checkpoint::{Error, Tensor};
use flowrig_quant::FloatFormat;
use flowrig_quant::groups::{Part, Row, Scheme};

use crate::fp8::{Fp8Row, Fp8Rows, Fp8Scaling};
use crate::rows::Rows;
use crate::scaled::{Contents, Scaled};

pub(crate) enum Matrix<'a> {
    Tensor(Tensor<'a>),
    /// The matrix is quantized by GPTQ, AWQ, FP8, compressed-tensors or ModelOpt.
    Scaled(Box<Scaled<'a>>),
}

impl<'a> Matrix<'a> {
    fn rows(&self) -> usize {
        match self {
            Self::Tensor(tensor) => tensor.rows,
            Self::Scaled(scaled) => scaled.rows(),
        }
    }

    /// Returns the matrix's float format, or else the name of its quantization.
    fn float_format(&self) -> Result<FloatFormat, &'static str> {
        match self {
            Self::Tensor(tensor) => tensor.blocks.map_or(Ok(tensor.format), |blocks| Err(blocks.name)),
            Self::Scaled(scaled) => Err(scaled.name()),
        }
    }

    pub fn tensor_mut(&mut self) -> Option<&mut Tensor<'a>> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    pub fn equals(&self, other: &Self) -> Result<bool, Error> {
        match (self, other) {
            (Self::Tensor(own), Self::Tensor(other)) => own.equals(other),
            _ => Ok(false),
        }
    }

    fn order(&self) -> Option<Vec<u32>> {
        if let Self::Scaled(scaled) = self { scaled.order() } else { None }
    }

    /// Undoes any permutation of the inputs (GPTQ's act-order). Permuted weights are then quantized again, to 8 bits.
    pub fn give_up_order(&mut self) {
        if let Self::Scaled(scaled) = self {
            scaled.give_up_order();
        }
    }

    /// Makes matrices that read the same activations agree on the order of their inputs. If their permutations differ,
    /// all of them fall back to the unpermuted order.
    pub fn agree_on_order<'b>(matrices: impl IntoIterator<Item = &'b mut Self>)
    where
        'a: 'b,
    {
        let matrices = Vec::from_iter(matrices);
        if matrices.windows(2).any(|pair| pair[0].order() != pair[1].order()) {
            matrices.into_iter().for_each(Matrix::give_up_order);
        }
    }
}

/// Returns the float format that loses nothing of any of them, or else the name of the first quantization among them.
pub(crate) fn float_format(matrices: &[Matrix]) -> Result<FloatFormat, &'static str> {
    let first = matrices[0].float_format()?;
    matrices.iter().try_fold(first, |format, matrix| Ok(format.covering(matrix.float_format()?)))
}

pub(crate) fn scheme(matrices: &[Matrix], inputs: usize) -> Scheme {
    let part = |matrix: &Matrix| {
        let own = match matrix {
            Matrix::Tensor(tensor) => tensor.blocks.map(|blocks| blocks.layout),
            Matrix::Scaled(scaled) => scaled.layout(),
        };
        Part::uniform(matrix.rows(), inputs, own.unwrap_or(Row::LAYOUT_OF_FLOATS))
    };
    Scheme { is_rotated: false, order: matrices[0].order(), parts: matrices.iter().map(part).collect() }
}

/// Returns the finest of the matrices' scalings, if all can keep their FP8 codes.
pub(crate) fn fp8_scaling(matrices: &[Matrix]) -> Option<Fp8Scaling> {
    matrices.iter().try_fold(Fp8Scaling::Rows, |finest, matrix| match matrix {
        Matrix::Tensor(_) => None,
        Matrix::Scaled(scaled) => Some(finest.max(scaled.fp8_scaling()?)),
    })
}

/// A matrix whose weight rows can be read.
enum OpenMatrix<'a> {
    Tensor(&'a Tensor<'a>),
    Scaled(Box<Contents<'a>>),
}

/// Each matrix comes with the weight rows of the layer that it holds.
struct OpenMatrices<'a>(Vec<(OpenMatrix<'a>, Range<usize>)>);

impl<'a> OpenMatrices<'a> {
    fn open(matrices: &'a [Matrix]) -> io::Result<Self> {
        let mut end = 0;
        let open = |matrix: &'a Matrix| {
            let open_matrix = match matrix {
                Matrix::Tensor(tensor) => OpenMatrix::Tensor(tensor),
                Matrix::Scaled(scaled) => OpenMatrix::Scaled(Box::new(scaled.read()?)),
            };
            end += matrix.rows();
            Ok((open_matrix, end - matrix.rows()..end))
        };
        Ok(Self(matrices.iter().map(open).collect::<io::Result<_>>()?))
    }

    /// Calls `read` for each matrix that has some of `rows`, with their numbers within it and their part of `values`.
    fn read<T>(
        &self,
        rows: Range<usize>,
        values: &mut [T],
        read: impl Fn(&OpenMatrix, Range<usize>, &mut [T]) -> io::Result<()>,
    ) -> io::Result<()> {
        let row_len = values.len() / rows.len().max(1);
        for (open_matrix, own) in &self.0 {
            let (start, end) = (rows.start.max(own.start), rows.end.min(own.end));
            if start < end {
                let values = &mut values[(start - rows.start) * row_len..(end - rows.start) * row_len];
                read(open_matrix, start - own.start..end - own.start, values)?;
            }
        }
        Ok(())
    }
}

pub(crate) fn fp8_rows<'a>(matrices: &'a [Matrix], scaling: Fp8Scaling) -> io::Result<Fp8Rows<'a>> {
    let opened = OpenMatrices::open(matrices)?;
    let read = move |open_matrix: &OpenMatrix, range: Range<usize>, rows: &mut [Fp8Row]| {
        let OpenMatrix::Scaled(contents) = open_matrix else { unreachable!("floats have no scaling") };
        range.zip(rows).for_each(|(index, row)| *row = contents.read_fp8(index, scaling));
        Ok(())
    };
    Ok(Box::new(move |range, rows| opened.read(range, rows, read)))
}

pub(crate) fn rows<'a>(matrices: &'a [Matrix], inputs: usize, in_groups: bool) -> io::Result<Rows<'a>> {
    let opened = OpenMatrices::open(matrices)?;
    let read_groups = |open_matrix: &OpenMatrix, range: Range<usize>, rows: &mut [Row]| {
        for (index, row) in range.zip(rows) {
            match open_matrix {
                OpenMatrix::Tensor(tensor) => tensor.read_groups(index, row)?,
                OpenMatrix::Scaled(contents) => contents.read_groups(index, row),
            }
        }
        Ok(())
    };
    let read_floats = move |open_matrix: &OpenMatrix, range: Range<usize>, values: &mut [f32]| match open_matrix {
        OpenMatrix::Tensor(tensor) => tensor.read_rows(range, values),
        OpenMatrix::Scaled(contents) => {
            range.zip(values.chunks_exact_mut(inputs)).for_each(|(row, values)| contents.read_floats(row, values));
            Ok(())
        }
    };
    Ok(match in_groups {
        true => {
            Rows::Groups(scheme(matrices, inputs), Box::new(move |range, rows| opened.read(range, rows, read_groups)))
        }
        false => Rows::Floats(Box::new(move |range, values| opened.read(range, values, read_floats))),
    })
}
