//! The part of a linear layer that one rank holds: some of its weight rows, or some of its inputs.
//!
//! The cut is made while the weights are read, so a rank never holds a whole layer. *Codes* are the integers of
//! quantized weights, and a *stored order* is a permutation of the inputs that quantization has made, such as GPTQ's
//! act-order.

use std::io;
use std::iter::repeat_n;
use std::ops::Range;
use std::sync::Arc;

use flowrig_quant::groups::{BLOCK, Part, Row, Scheme, UNIT};
use flowrig_quant::{WeightFormat, int8, mxfp4};

use super::{LinearWeights, Storage};
use crate::fp8::{FP8_BLOCK, Fp8Row, Fp8Rows, Fp8Scaling};
use crate::rows::{ReadRows, Rows};
use crate::stacked::Matrix;

pub(crate) struct Slice<'a> {
    pub whole: Arc<LinearWeights<'a>>,
    /// The whole layer's weight row for each of the slice's own.
    rows: Vec<u32>,
    /// The columns that are kept. They count in the stored order, unless `codes` undoes that.
    inputs: Range<usize>,
    codes: Codes,
    has_bias: bool,
}

/// What becomes of the codes of quantized weights.
enum Codes {
    /// They stay as they are. The inputs that are left may have a stored order.
    Kept(Option<Vec<u32>>),
    /// The cut goes through their groups, so they are rounded again, to eight bits. Any stored order is undone first.
    Widened(Option<Vec<u32>>),
}

impl<'a> LinearWeights<'a> {
    pub(crate) fn keep_outputs(self: Arc<Self>, outputs: impl IntoIterator<Item = usize>) -> Self {
        let outputs = Vec::from_iter(outputs);
        let halves = (0..self.activation.rows_per_output()).map(|half| half * self.outputs);
        let rows = halves.flat_map(|first| outputs.iter().map(move |output| (first + output) as u32)).collect();
        let codes = Codes::Kept(self.order());
        Slice { inputs: 0..self.inputs, whole: self, rows, codes, has_bias: true }.into_weights()
    }

    /// Keeps a range of the inputs. Their codes survive if the range is whole rotation blocks, also in the stored
    /// order.
    pub(crate) fn keep_inputs(self: Arc<Self>, inputs: Range<usize>, has_bias: bool) -> Self {
        let within_range = |order: Vec<u32>| {
            let own = order[inputs.clone()].iter().map(|&input| input as usize);
            own.map(|input| inputs.contains(&input).then(|| (input - inputs.start) as u32)).collect::<Option<_>>()
        };
        let codes = match self.order().map(within_range) {
            Some(None) => Codes::Widened(self.order()),
            _ if !self.is_whole_blocks(&inputs) => Codes::Widened(self.order()),
            order => Codes::Kept(order.flatten()),
        };
        self.slice_inputs(inputs, codes, has_bias)
    }

    /// Returns the inputs that these columns of the stored weight rows belong to.
    pub(crate) fn stored_inputs(&self, columns: Range<usize>) -> Vec<usize> {
        let order = self.order();
        columns.map(|column| order.as_ref().map_or(column, |order| order[column] as usize)).collect()
    }

    /// Keeps a range of the stored columns, for a layer that is given just their [`Self::stored_inputs`], in that
    /// order.
    pub(crate) fn keep_stored_inputs(self: Arc<Self>, columns: Range<usize>, has_bias: bool) -> Self {
        let codes = if self.is_whole_blocks(&columns) { Codes::Kept(None) } else { Codes::Widened(None) };
        self.slice_inputs(columns, codes, has_bias)
    }

    fn slice_inputs(self: Arc<Self>, inputs: Range<usize>, codes: Codes, has_bias: bool) -> Self {
        Slice { rows: (0..self.row_count() as u32).collect(), whole: self, inputs, codes, has_bias }.into_weights()
    }

    fn is_whole_blocks(&self, inputs: &Range<usize>) -> bool {
        inputs.start.is_multiple_of(BLOCK) && (inputs.end.is_multiple_of(BLOCK) || inputs.end == self.inputs)
    }

    /// Returns the input of each stored column, if quantization has reordered them.
    fn order(&self) -> Option<Vec<u32>> {
        matches!(self.format(None), WeightFormat::Groups(_)).then(|| self.scheme().order).flatten()
    }
}

impl<'a> Slice<'a> {
    fn into_weights(self) -> LinearWeights<'a> {
        let LinearWeights { activation, is_table, keeps_floats, .. } = *self.whole;
        let (inputs, outputs) = (self.inputs.len(), self.rows.len() / activation.rows_per_output());
        LinearWeights {
            inputs,
            outputs,
            activation,
            is_table,
            keeps_floats,
            default_format: None,
            biases: Vec::new(),
            int4_order: None,
            is_opened: false.into(),
            storage: Storage::Slice(self.into()),
        }
    }

    pub fn format(&self, wanted: Option<WeightFormat>) -> WeightFormat {
        match (self.whole.format(wanted), &self.codes) {
            (WeightFormat::Mxfp4, Codes::Widened(_)) => WeightFormat::Groups("mxfp4"),
            (format, _) => format,
        }
    }

    pub fn scheme(&self) -> Scheme {
        let Codes::Kept(order) = &self.codes else {
            let parts = vec![Part::uniform(self.rows.len(), self.inputs.len(), Row::LAYOUT_OF_FLOATS)];
            return Scheme { is_rotated: false, order: None, parts };
        };
        let Scheme { is_rotated, parts, .. } = self.whole.scheme();
        let part_of_row = Vec::from_iter(parts.iter().enumerate().flat_map(|(index, part)| repeat_n(index, part.rows)));
        let part_of = |row: &u32| part_of_row[*row as usize];
        let blocks = self.inputs.start / BLOCK..self.inputs.end.div_ceil(BLOCK);
        let cut =
            |run: &[u32]| Part { rows: run.len(), layouts: parts[part_of(&run[0])].layouts[blocks.clone()].to_vec() };
        let runs = self.rows.chunk_by(|row, next| part_of(row) == part_of(next));
        Scheme { is_rotated, order: order.clone(), parts: runs.map(cut).collect() }
    }

    pub fn bias(&self) -> io::Result<Option<Vec<f32>>> {
        let bias = self.whole.bias()?.filter(|_| self.has_bias);
        Ok(bias.map(|bias| self.rows.iter().map(|&row| bias[row as usize]).collect()))
    }

    pub fn rows(&self, format: WeightFormat) -> io::Result<Rows<'_>> {
        // A plain tensor lets a rank read only its own columns from the file.
        if let Storage::Stacked(matrices) = &self.whole.storage
            && let [Matrix::Tensor(tensor)] = &matrices[..]
            && tensor.is_plain()
            && self.inputs.len() < self.whole.inputs
        {
            return Ok(Rows::Floats(Box::new(move |rows, values| {
                let mut rows = self.rows[rows].iter().zip(values.chunks_exact_mut(self.inputs.len()));
                rows.try_for_each(|(&row, values)| tensor.read_from(row as usize, self.inputs.start, values))
            })));
        }
        let bytes = |inputs: usize| inputs / mxfp4::BLOCK_LEN * mxfp4::BLOCK_BYTES;
        Ok(match self.whole.rows(format)? {
            Rows::Floats(read) => Rows::Floats(self.slices(read, self.whole.inputs, self.inputs.clone())),
            Rows::Mxfp4(read) => Rows::Mxfp4(self.slices(
                read,
                bytes(self.whole.inputs),
                bytes(self.inputs.start)..bytes(self.inputs.end),
            )),
            Rows::Groups(scheme, read) => {
                let read = move |range: Range<usize>, rows: &mut [Row]| {
                    for (&index, row) in self.rows[range].iter().zip(rows) {
                        read(index as usize..index as usize + 1, std::slice::from_mut(row))?;
                        *row = self.cut_groups(row, &scheme);
                    }
                    Ok(())
                };
                Rows::Groups(self.scheme(), Box::new(read))
            }
        })
    }

    pub fn fp8_scaling(&self) -> Option<Fp8Scaling> {
        Some(match self.whole.fp8_scaling()? {
            Fp8Scaling::Rows => Fp8Scaling::Rows,
            Fp8Scaling::Blocks { offset } => Fp8Scaling::Blocks { offset: (offset + self.inputs.start) % FP8_BLOCK },
        })
    }

    pub fn fp8_rows(&self) -> io::Result<Fp8Rows<'_>> {
        let read = self.whole.fp8_rows()?;
        let scaling = self.whole.fp8_scaling().expect("the whole layer has FP8 rows");
        let scales = scaling.scale_of(self.inputs.start)..=scaling.scale_of(self.inputs.end - 1);
        Ok(Box::new(move |range, rows: &mut [Fp8Row]| {
            for (&index, row) in self.rows[range].iter().zip(rows) {
                read(index as usize..index as usize + 1, std::slice::from_mut(row))?;
                row.codes = row.codes[self.inputs.clone()].to_vec();
                row.scales = row.scales[scales.clone()].to_vec();
            }
            Ok(())
        }))
    }

    /// Wraps a reader of weight rows of `row_len` elements, so that it gives only these `elements` of the slice's rows.
    fn slices<'b, T: Copy + Default + 'b>(
        &'b self,
        read: ReadRows<'b, T>,
        row_len: usize,
        elements: Range<usize>,
    ) -> ReadRows<'b, T> {
        if elements.len() == row_len {
            return Box::new(move |range, mut values| {
                self.rows[range].chunk_by(|row, next| row + 1 == *next).try_for_each(|run| {
                    let own = values.split_off_mut(..run.len() * row_len).expect("there is room for each row");
                    read(run[0] as usize..run[0] as usize + run.len(), own)
                })
            });
        }
        Box::new(move |range, values| {
            let (mut whole, mut rows) = (Vec::new(), values.chunks_exact_mut(elements.len()));
            for run in self.rows[range].chunk_by(|row, next| row + 1 == *next) {
                whole.resize(run.len() * row_len, T::default());
                read(run[0] as usize..run[0] as usize + run.len(), &mut whole)?;
                for (whole, row) in whole.chunks_exact(row_len).zip(&mut rows) {
                    row.copy_from_slice(&whole[elements.clone()]);
                }
            }
            Ok(())
        })
    }

    fn cut_groups(&self, row: &Row, scheme: &Scheme) -> Row {
        let Codes::Widened(order) = &self.codes else {
            let (start, end) = (self.inputs.start, self.inputs.end.next_multiple_of(BLOCK));
            let units = |values: &[f32]| values[start / UNIT..end / UNIT].to_vec();
            return Row {
                levels: row.levels[start..end].to_vec(),
                scales: units(&row.scales),
                minima: units(&row.minima),
            };
        };
        let mut values = row.values();
        if scheme.is_rotated {
            int8::rotate(&mut values);
        }
        if let Some(order) = order {
            order.iter().zip(values.clone()).for_each(|(&input, value)| values[input as usize] = value);
        }
        Row::of_floats(&values[self.inputs.clone()])
    }
}
