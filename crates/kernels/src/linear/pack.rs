//! Into the panel layout at load, and back out of it for embeddings.

use std::io;
use std::ops::Range;
use std::sync::OnceLock;

use bytemuck::cast_slice_mut;
use flowrig_quant::{WeightFormat, int8};

use super::Linear;
use super::quantize::{RowScale, quantize};
use crate::format::{FloatOperand, Operand, with_float_operand};
use crate::integer::Int8Operand;
use crate::isa::with_simd;
use crate::matrix::padded;
use crate::memory::with_scratch;
use crate::pool::Pool;
use crate::simd::{Simd, vectorized};
use crate::{Kernels, Matrix};

/// Fills the slice with these rows, one after the other.
type ReadRows<'a> = dyn Fn(Range<usize>, &mut [f32]) -> io::Result<()> + Sync + 'a;

/// A weight matrix with one row for each output. It is read a few rows at a time, so it is never in memory twice.
pub struct LinearSource<'a> {
    pub inputs: usize,
    pub outputs: usize,
    /// A gated layer has `2 * outputs` rows, gates first, and gives `silu(gate) * value`.
    pub gated: bool,
    pub read_rows: &'a ReadRows<'a>,
    /// One for each row.
    pub bias: Option<&'a [f32]>,
}

impl LinearSource<'_> {
    /// The runs of rows that a panel of `width` columns holds, each with its first column there.
    fn runs(&self, width: usize, panel: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (halves, outputs) = (if self.gated { 2 } else { 1 }, self.outputs);
        let len = width / halves;
        let (start, end) = ((panel * len).min(outputs), ((panel + 1) * len).min(outputs));
        (0..halves).map(move |half| (half * len, half * outputs + start..half * outputs + end))
    }
}

impl Kernels {
    pub fn pack(&mut self, source: &LinearSource, format: WeightFormat) -> io::Result<Linear> {
        let LinearSource { inputs, outputs, gated, .. } = *source;
        if format == WeightFormat::Int8 && inputs > int8::MAX_ROW_LEN {
            return Err(io::Error::other(format!("int8 takes at most {} inputs, not {inputs}", int8::MAX_ROW_LEN)));
        }
        let columns = padded(outputs) * if gated { 2 } else { 1 };
        let panels = self.arena.allocate(columns * padded(inputs) * format.bytes_per_weight())?;
        let (scales, starts) = (vec![0.0; columns], vec![0; columns]);
        let mut linear = Linear { isa: self.isa, format, inputs, outputs, gated, panels, scales, starts, bias: None };
        with_simd!(self.isa, |simd| pack(simd, &mut self.pool, source, &mut linear))?;
        Ok(linear)
    }

    /// Copies the weights of the outputs `indices` to the rows of `output`, starting at `first_row`.
    pub fn look_up(&mut self, table: &Linear, indices: &[u32], output: &mut Matrix, first_row: usize) {
        assert!(!table.gated && table.inputs == output.columns() && first_row + indices.len() <= output.rows());
        assert!(indices.iter().all(|&index| (index as usize) < table.outputs));
        let output = output.share();
        self.pool.run(indices.len(), &|task| {
            // SAFETY: each row belongs to one task.
            let row = unsafe { output.part(first_row + task, 0, padded(table.inputs)) };
            with_simd!(table.isa, |simd| unpack(simd, table, indices[task] as usize, row));
            row[table.inputs..].fill(0.0);
        });
    }
}

fn pack<S: Simd>(simd: S, pool: &mut Pool, source: &LinearSource, linear: &mut Linear) -> io::Result<()> {
    fn float<S: Simd, F: FloatOperand>(
        simd: S,
        pool: &mut Pool,
        source: &LinearSource,
        linear: &mut Linear,
    ) -> io::Result<()> {
        fill_panels::<S, F>(pool, source, linear, &|values, _, elements| {
            vectorized!(simd, F::narrow(simd, values, elements));
            RowScale::default()
        })
    }

    linear.bias = source.bias.map(|bias| {
        let mut packed = vec![0.0; linear.packed_columns()];
        for (panel, packed) in packed.chunks_exact_mut(S::TILE_COLUMNS).enumerate() {
            for (column, rows) in source.runs(S::TILE_COLUMNS, panel) {
                packed[column..][..rows.len()].copy_from_slice(&bias[rows]);
            }
        }
        packed
    });
    match linear.format {
        WeightFormat::Float(format) => with_float_operand!(format, float::<S, _>(simd, pool, source, linear)),
        WeightFormat::Int8 => fill_panels::<S, S::Int8>(pool, source, linear, &|values, scratch, codes| {
            vectorized!(simd, {
                let row =
                    RowScale { scale: quantize(simd, values, scratch, codes), surplus: S::Int8::weight_surplus(codes) };
                cast_slice_mut::<_, u8>(codes).iter_mut().for_each(|code| *code ^= S::Int8::WEIGHT_OFFSET);
                row
            })
        }),
    }
}

/// Takes a padded row, working memory of the same length, and the elements to fill.
type EncodeWeights<'a, E> = dyn Fn(&[f32], &mut [f32], &mut [E]) -> RowScale + Sync + 'a;

fn fill_panels<S: Simd, F: Operand>(
    pool: &mut Pool,
    source: &LinearSource,
    linear: &mut Linear,
    encode: &EncodeWeights<F::Element>,
) -> io::Result<()> {
    let (width, len) = (S::TILE_COLUMNS, padded(source.inputs));
    let panels = linear.panels.as_mut_slice::<F::Element>().chunks_exact_mut(width * len);
    let mut tasks: Vec<_> =
        panels.zip(linear.scales.chunks_exact_mut(width).zip(linear.starts.chunks_exact_mut(width))).collect();
    let failure = OnceLock::new();
    pool.for_each(&mut tasks, |index, (panel, (scales, starts))| {
        with_scratch((width + 3) * len, |memory| {
            let (row, memory) = memory.split_at_mut(len);
            let (scratch, memory) = memory.split_at_mut(len);
            let (elements, read) = memory.split_at_mut(len);
            let elements = &mut cast_slice_mut(elements)[..len];
            row.fill(0.0);
            for (first_column, rows) in source.runs(width, index) {
                let read = &mut read[..rows.len() * source.inputs];
                if let Err(error) = (source.read_rows)(rows, read) {
                    failure.get_or_init(|| error);
                    return;
                }
                for (column, values) in (first_column..).zip(read.chunks_exact(source.inputs)) {
                    row[..source.inputs].copy_from_slice(values);
                    let RowScale { scale, surplus } = encode(row, scratch, elements);
                    (scales[column], starts[column]) = (scale, surplus.wrapping_neg());
                    for (step, lane) in panel.chunks_exact_mut(width * F::GROUP).zip(elements.chunks_exact(F::GROUP)) {
                        step[column * F::GROUP..][..F::GROUP].copy_from_slice(lane);
                    }
                }
            }
        });
    });
    failure.into_inner().map_or(Ok(()), Err)
}

fn unpack<S: Simd>(_: S, table: &Linear, output: usize, row: &mut [f32]) {
    fn float<S: Simd, F: FloatOperand>(table: &Linear, output: usize, row: &mut [f32]) {
        read_column::<S, F>(table, output, row, F::widen);
    }

    match table.format {
        WeightFormat::Float(format) => with_float_operand!(format, float::<S, _>(table, output, row)),
        WeightFormat::Int8 => {
            let (scale, offset) = (table.scales[output], S::Int8::WEIGHT_OFFSET.cast_signed());
            read_column::<S, S::Int8>(table, output, row, |code| f32::from(code ^ offset) * scale);
            int8::rotate(row);
        }
    }
}

fn read_column<S: Simd, F: Operand>(table: &Linear, output: usize, row: &mut [f32], widen: impl Fn(F::Element) -> f32) {
    let (width, column) = (S::TILE_COLUMNS, output % S::TILE_COLUMNS);
    let panel = &table.panels.as_slice::<F::Element>()[(output - column) * row.len()..];
    for (values, step) in row.chunks_exact_mut(F::GROUP).zip(panel.chunks_exact(width * F::GROUP)) {
        for (value, &element) in values.iter_mut().zip(&step[column * F::GROUP..]) {
            *value = widen(element);
        }
    }
}
