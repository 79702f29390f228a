//! Packs float and int8 weights into panels at load time, and reads single weight rows back for embedding look-ups. A
//! *panel* holds the weight rows of one register tile's outputs, each as one *column*.

use std::io;
use std::ops::Range;

use bytemuck::cast_slice_mut;
use flowrig_quant::{Activation, WeightFormat, int8};

use super::panel_writer::{PanelWriter, Shape};
use super::quantize::{RowScale, quantize};
use super::units::with_int8_packing;
use super::{Linear, Packing, Store, groups};
use crate::format::{FloatOperand, Operand, with_float_operand};
use crate::integer::Int8Operand;
use crate::isa::with_whole_simd;
use crate::matrix::padded;
use crate::memory::with_scratch;
use crate::pool::Pool;
use crate::simd::{Simd, vectorized};
use crate::{Kernels, Matrix};

/// So many weights are read at a time. They stay in the L2 cache until they are encoded, and a system call costs little
/// beside them.
const READ_VALUES: usize = 64 << 10;

/// A callback that fills the slice with the given weight rows, one after the other.
pub type ReadRows<'a, T> = dyn Fn(Range<usize>, &mut [T]) -> io::Result<()> + Sync + 'a;

/// An unpacked weight matrix. It is read a few weight rows at a time, so that it is never in memory twice.
pub struct LinearSource<'a, T = f32> {
    pub inputs: usize,
    pub outputs: usize,
    pub activation: Activation,
    pub read_rows: &'a ReadRows<'a, T>,
    /// The bias of each weight row.
    pub bias: Option<&'a [f32]>,
}

impl<T> LinearSource<'_, T> {
    pub(super) fn packed_columns(&self) -> usize {
        padded(self.outputs) * self.activation.rows_per_output()
    }

    /// Returns the ranges of weight rows in a panel (two if the layer is gated), each with the column where it starts.
    pub(super) fn runs(&self, width: usize, panel: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (halves, outputs) = (self.activation.rows_per_output(), self.outputs);
        let len = width / halves;
        let (start, end) = ((panel * len).min(outputs), ((panel + 1) * len).min(outputs));
        (0..halves).map(move |half| (half * len, half * outputs + start..half * outputs + end))
    }

    /// Reads the weight rows of a panel, as many at a time as `buffer` holds, and gives each to `take` with its column.
    pub(super) fn read_panel(
        &self,
        width: usize,
        panel: usize,
        row_len: usize,
        buffer: &mut [T],
        mut take: impl FnMut(usize, &[T]),
    ) -> io::Result<()> {
        let at_once = buffer.len() / row_len;
        for (first_column, rows) in self.runs(width, panel) {
            for (first, column) in rows.clone().zip(first_column..).step_by(at_once) {
                let end = rows.end.min(first + at_once);
                let buffer = &mut buffer[..(end - first) * row_len];
                (self.read_rows)(first..end, buffer)?;
                (column..).zip(buffer.chunks_exact(row_len)).for_each(|(column, row)| take(column, row));
            }
        }
        Ok(())
    }
}

impl Kernels {
    /// Allocates a layer with the source's shape and bias, whose weights are still zero.
    pub(super) fn empty_linear<T>(
        &mut self,
        source: &LinearSource<T>,
        packing: Packing,
        bytes: usize,
    ) -> io::Result<Linear> {
        let &LinearSource { inputs, outputs, activation, .. } = source;
        let (width, columns) = (self.isa.tile_columns(), source.packed_columns());
        let panels = self.arena.allocate(bytes)?;
        panels.stripe(self.pool.nodes());
        let bias = source.bias.map(|bias| {
            let mut packed = vec![0.0; columns];
            for (panel, packed) in packed.chunks_exact_mut(width).enumerate() {
                for (column, rows) in source.runs(width, panel) {
                    packed[column..][..rows.len()].copy_from_slice(&bias[rows]);
                }
            }
            packed
        });
        Ok(Linear {
            isa: self.isa,
            packing,
            inputs,
            outputs,
            activation,
            panels,
            panel_count: columns / width,
            panel_bytes: bytes / (columns / width),
            scales: vec![0.0; columns],
            corrections: vec![0; columns],
            bias,
        })
    }

    /// Converts float weights to `format`, and packs them.
    pub fn pack(&mut self, source: &LinearSource, format: WeightFormat) -> io::Result<Linear> {
        if format == WeightFormat::Int8 && source.inputs > int8::MAX_ROW_LEN {
            let message = format!("int8 takes at most {} inputs, not {}", int8::MAX_ROW_LEN, source.inputs);
            return Err(io::Error::other(message));
        }
        let (packing, weight_bytes) = match format {
            WeightFormat::Float(format) => (Packing::Float(format), format.bytes()),
            WeightFormat::Int8 => (Packing::Int8, 1),
            WeightFormat::Int4 | WeightFormat::Mxfp4 | WeightFormat::Groups(_) => {
                return Err(io::Error::other(format!("floats cannot be packed as {format}")));
            }
        };
        let bytes = source.packed_columns() * padded(source.inputs) * weight_bytes;
        let mut linear = self.empty_linear(source, packing, bytes)?;
        with_whole_simd!(self.isa, |simd| pack(simd, &mut self.pool, source, &mut linear))?;
        Ok(linear)
    }

    /// Looks up embeddings: copies the weight rows `indices` of `table`, times `scale`, to `output` from `first_row`
    /// on. An index beyond the table gives zeros.
    pub fn look_up(
        &mut self,
        table: &Linear,
        indices: &[u32],
        scale: f32,
        (output, store): (&mut Matrix, Store),
        first_row: usize,
    ) {
        assert!(table.activation.rows_per_output() == 1 && table.inputs == output.columns());
        let output = output.share();
        self.pool.run(indices.len(), &|task| {
            // SAFETY: Each task writes only the output row with its own index.
            let row = unsafe { output.part(first_row + task, 0, padded(table.inputs)) };
            let read = |values: &mut [f32]| {
                if indices[task] as usize >= table.outputs {
                    return values.fill(0.0);
                }
                with_whole_simd!(table.isa, |simd| unpack(simd, table, indices[task] as usize, values));
                values.iter_mut().for_each(|value| *value *= scale);
                values[table.inputs..].fill(0.0);
            };
            if store == Store::Overwrite {
                return read(row);
            }
            // The thread's scratch memory is not free, since unpacking may use it.
            let mut terms = vec![0.0; row.len()];
            read(&mut terms);
            row.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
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

    let encode_int8 = |values: &[f32], scratch: &mut [f32], codes: &mut [i8]| {
        vectorized!(simd, {
            let row =
                RowScale { scale: quantize(simd, values, scratch, codes), surplus: S::Int8::weight_surplus(codes) };
            cast_slice_mut::<_, u8>(codes).iter_mut().for_each(|code| *code ^= S::Int8::WEIGHT_OFFSET);
            row
        })
    };
    match linear.packing {
        Packing::Float(format) => with_float_operand!(format, float::<S, _>(simd, pool, source, linear)),
        Packing::Int8 => with_int8_packing!(linear.isa, fill_panels::<S, _>(pool, source, linear, &encode_int8)),
        Packing::Mxfp4 | Packing::Groups(_) => unreachable!("these have their own packers"),
    }
}

/// Encodes one weight row. The arguments are its padded values, working memory as long, and the elements to fill.
type EncodeWeights<'a, E> = dyn Fn(&[f32], &mut [f32], &mut [E]) -> RowScale + Sync + 'a;

fn fill_panels<S: Simd, F: Operand>(
    pool: &mut Pool,
    source: &LinearSource,
    linear: &mut Linear,
    encode: &EncodeWeights<F::Element>,
) -> io::Result<()> {
    let (isa, width, len) = (linear.isa, S::TILE_COLUMNS, padded(source.inputs));
    let element_bytes = size_of::<F::Element>();
    let shape = Shape { isa, width, row_bytes: len * element_bytes, lane_bytes: F::GROUP * element_bytes };
    let read_len = (READ_VALUES / source.inputs).clamp(1, width) * source.inputs;
    let panels = linear.panels.as_mut_slice().chunks_exact_mut(width * shape.row_bytes);
    let mut tasks: Vec<_> =
        panels.zip(linear.scales.chunks_exact_mut(width).zip(linear.corrections.chunks_exact_mut(width))).collect();
    pool.try_for_each(&mut tasks, |index, (panel, (scales, corrections))| {
        with_scratch(2 * len + shape.staging_words() + read_len, |memory| {
            let (row, memory) = memory.split_at_mut(len);
            let (scratch, memory) = memory.split_at_mut(len);
            let (staging, read) = memory.split_at_mut(shape.staging_words());
            let mut writer = PanelWriter::new(shape, panel, staging);
            row[source.inputs..].fill(0.0);
            source.read_panel(width, index, source.inputs, read, |column, values| {
                let values = if values.len() < len {
                    row[..values.len()].copy_from_slice(values);
                    &*row
                } else {
                    values
                };
                let RowScale { scale, surplus } = encode(values, scratch, cast_slice_mut(writer.column(column)));
                (scales[column], corrections[column]) = (scale, surplus.wrapping_neg());
            })?;
            writer.flush();
            Ok(())
        })
    })
}

fn unpack<S: Simd>(_: S, table: &Linear, output: usize, row: &mut [f32]) {
    fn float<S: Simd, F: FloatOperand>(table: &Linear, output: usize, row: &mut [f32]) {
        read_column::<S, F>(table, output, row, F::widen);
    }

    match table.packing {
        Packing::Float(format) => with_float_operand!(format, float::<S, _>(table, output, row)),
        Packing::Groups(ref own) => groups::read_column(table, own, output, row),
        Packing::Int8 => {
            let (scale, offset) = (table.scales[output], S::Int8::WEIGHT_OFFSET.cast_signed());
            let widen = |code: i8| f32::from(code ^ offset) * scale;
            with_int8_packing!(table.isa, read_column::<S, _>(table, output, row, widen));
            int8::rotate(row);
        }
        Packing::Mxfp4 => panic!("no table is in MXFP4"),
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
