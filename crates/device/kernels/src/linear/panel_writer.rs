//! Turns weight rows into the columns of a panel, which is a transposition.
//!
//! A column has one *lane* of a few bytes in each step of its panel. Writing one column at a time would touch a cache
//! line for each lane, so a *band* of columns is staged as rows first, and then written a whole line at a time.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::Isa;
use crate::isa::with_whole_simd;
use crate::memory::CACHE_LINE;
use crate::simd::{MAX_LANES, Simd, math, vectorized};

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub isa: Isa,
    /// The number of columns in a panel.
    pub width: usize,
    /// The size of an encoded weight row, which is a whole number of cache lines.
    pub row_bytes: usize,
    pub lane_bytes: usize,
}

impl Shape {
    fn band_columns(self) -> usize {
        self.width.min(MAX_LANES)
    }

    /// Staged rows are an odd number of cache lines apart, so that they do not compete for the same sets.
    fn stride_bytes(self) -> usize {
        ((self.row_bytes / CACHE_LINE) | 1) * CACHE_LINE
    }

    pub fn staging_words(self) -> usize {
        self.band_columns() * self.stride_bytes() / size_of::<f32>()
    }
}

pub(super) struct PanelWriter<'a> {
    shape: Shape,
    /// This starts as zeros, which stay in the columns that get no weight row.
    panel: &'a mut [u8],
    staging: &'a mut [u8],
    /// The first column of the band that is being staged.
    first: usize,
    is_staged: [bool; MAX_LANES],
}

impl<'a> PanelWriter<'a> {
    pub fn new(shape: Shape, panel: &'a mut [u8], staging: &'a mut [f32]) -> Self {
        Self { shape, panel, staging: cast_slice_mut(staging), first: 0, is_staged: [false; _] }
    }

    /// Returns the place for the weight row of a column. Columns must come in rising order.
    pub fn column(&mut self, column: usize) -> &mut [u8] {
        let place = column % self.shape.band_columns();
        if column - place != self.first {
            self.flush();
            self.first = column - place;
        }
        self.is_staged[place] = true;
        &mut self.staging[place * self.shape.stride_bytes()..][..self.shape.row_bytes]
    }

    /// Writes the staged band to the panel.
    pub fn flush(&mut self) {
        let rows = self.staging.chunks_exact_mut(self.shape.stride_bytes()).zip(std::mem::take(&mut self.is_staged));
        rows.filter(|(_, is_staged)| !is_staged).for_each(|(row, _)| row.fill(0));
        match self.shape.lane_bytes {
            2 => self.write_lanes::<u16>(),
            4 => with_whole_simd!(self.shape.isa, |simd| self.write_squares(simd)),
            8 => self.write_lanes::<u64>(),
            bytes => unreachable!("no lane has {bytes} bytes"),
        }
    }

    fn write_lanes<Lane: Pod>(&mut self) {
        let stride = self.shape.stride_bytes() / size_of::<Lane>();
        let staged: &[Lane] = cast_slice(self.staging);
        for (step, lanes) in cast_slice_mut(self.panel).chunks_exact_mut(self.shape.width).enumerate() {
            lanes[self.first..].iter_mut().zip(staged.chunks_exact(stride)).for_each(|(lane, row)| *lane = row[step]);
        }
    }

    fn write_squares<S: Simd>(&mut self, simd: S) {
        let stride = self.shape.stride_bytes() / size_of::<f32>();
        let staged: &[f32] = cast_slice(self.staging);
        let panel: &mut [f32] = cast_slice_mut(self.panel);
        let first = self.first;
        vectorized!(simd, {
            for (index, steps) in panel.chunks_exact_mut(S::LANES * S::TILE_COLUMNS).enumerate() {
                for column in (0..S::TILE_COLUMNS.min(MAX_LANES)).step_by(S::LANES) {
                    let mut square = [simd.zero(); MAX_LANES];
                    for row in 0..S::LANES {
                        square[row] = simd.load(&staged[(column + row) * stride + index * S::LANES..]);
                    }
                    math::transpose(simd, &mut square);
                    for step in 0..S::LANES {
                        simd.store(square[step], &mut steps[step * S::TILE_COLUMNS + first + column..]);
                    }
                }
            }
        });
    }
}
