//! Some rows or some inputs of a linear layer.

use std::io;
use std::ops::Range;

use flowrig_quant::groups::{BLOCK, Part, Row, Scheme, UNIT};
use flowrig_quant::{WeightFormat, int8, mxfp4};

use crate::linear::{ReadRows, Storage};
use crate::stacked::Matrix;
use crate::{LinearWeights, Rows};

pub(crate) struct Cut<'a> {
    pub whole: LinearWeights<'a>,
    /// The whole layer's row for each of its own.
    rows: Vec<u32>,
    /// Unless an order is undone, these are places of a row.
    inputs: Range<usize>,
    codes: Codes,
    has_bias: bool,
}

/// What becomes of quantized weights.
enum Codes {
    /// With the order of the inputs that are left.
    Kept(Option<Vec<u32>>),
    /// The cut goes through their groups, so they are rounded again, to eight bits. The order, if any, is undone first.
    Widened(Option<Vec<u32>>),
}

impl<'a> LinearWeights<'a> {
    pub(crate) fn keep_outputs(self, outputs: &[u32]) -> Self {
        let halves = (0..self.activation.rows_per_output()).map(|half| (half * self.outputs) as u32);
        let rows = halves.flat_map(|first| outputs.iter().map(move |output| first + output)).collect();
        let (inputs, codes) = (0..self.inputs, Codes::Kept(self.order()));
        Cut { whole: self, rows, inputs, codes, has_bias: true }.into_weights()
    }

    /// Of the parts whose products are summed, only one `has_bias`.
    pub(crate) fn keep_inputs(self, inputs: Range<usize>, has_bias: bool) -> Self {
        let moved = |order: Vec<u32>| {
            let own = order[inputs.clone()].iter().map(|&input| input as usize);
            own.map(|input| inputs.contains(&input).then(|| (input - inputs.start) as u32)).collect::<Option<_>>()
        };
        let codes = match self.order().map(moved) {
            Some(None) => Codes::Widened(self.order()),
            _ if !self.is_whole_blocks(&inputs) => Codes::Widened(self.order()),
            order => Codes::Kept(order.flatten()),
        };
        self.cut_inputs(inputs, codes, has_bias)
    }

    /// For a layer whose inputs may come in any order, so that no order makes it lose its codes. Returns that order.
    pub(crate) fn keep_places(self, places: Range<usize>, has_bias: bool) -> (Self, Vec<u32>) {
        let inputs = self.order().map_or_else(|| indices(places.clone()), |order| order[places.clone()].to_vec());
        let codes = if self.is_whole_blocks(&places) { Codes::Kept(None) } else { Codes::Widened(None) };
        (self.cut_inputs(places, codes, has_bias), inputs)
    }

    fn cut_inputs(self, inputs: Range<usize>, codes: Codes, has_bias: bool) -> Self {
        Cut { rows: indices(0..self.row_count()), whole: self, inputs, codes, has_bias }.into_weights()
    }

    fn is_whole_blocks(&self, inputs: &Range<usize>) -> bool {
        inputs.start.is_multiple_of(BLOCK) && (inputs.end.is_multiple_of(BLOCK) || inputs.end == self.inputs)
    }

    fn order(&self) -> Option<Vec<u32>> {
        matches!(self.format(None), WeightFormat::Groups(_)).then(|| self.scheme().order).flatten()
    }
}

pub(crate) fn indices(range: Range<usize>) -> Vec<u32> {
    range.map(|index| index as u32).collect()
}

impl<'a> Cut<'a> {
    fn into_weights(self) -> LinearWeights<'a> {
        let LinearWeights { activation, is_table, .. } = self.whole;
        let (inputs, outputs) = (self.inputs.len(), self.rows.len() / activation.rows_per_output());
        LinearWeights { inputs, outputs, activation, is_table, biases: Vec::new(), storage: Storage::Cut(self.into()) }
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
        let (Scheme { is_rotated, parts, .. }, mut end) = (self.whole.scheme(), 0);
        // The rows of one part stay together, and the parts in their order.
        let cut = |Part { rows, layouts }| {
            end += rows;
            Part {
                rows: self.rows.iter().filter(|&&row| (end - rows..end).contains(&(row as usize))).count(),
                layouts: layouts[self.inputs.start / BLOCK..self.inputs.end.div_ceil(BLOCK)].to_vec(),
            }
        };
        Scheme { is_rotated, order: order.clone(), parts: parts.into_iter().map(cut).collect() }
    }

    pub fn bias(&self) -> io::Result<Option<Vec<f32>>> {
        let bias = self.whole.bias()?.filter(|_| self.has_bias);
        Ok(bias.map(|bias| self.rows.iter().map(|&row| bias[row as usize]).collect()))
    }

    pub fn rows(&self, format: WeightFormat) -> io::Result<Rows<'_>> {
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

    /// Keeps these `elements` of rows that have `row_len`.
    fn slices<'b, T: Copy + Default + 'b>(
        &'b self,
        read: ReadRows<'b, T>,
        row_len: usize,
        elements: Range<usize>,
    ) -> ReadRows<'b, T> {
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
