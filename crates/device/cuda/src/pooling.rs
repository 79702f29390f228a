//! Makes one row from each of some segments.

use std::collections::HashMap;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use flowrig_program::{Pool, Reduction};

use crate::driver::Address;
use crate::kernel::{Kernel, Variant, source};
use crate::matrix::Matrix;
use crate::model::Model;
use crate::stream::{Cost, Stream};

const CTA_COLUMNS: usize = 128;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Arguments {
    segments: Address,
    input: Address,
    output: Address,
    input_stride: u32,
    output_stride: u32,
    columns: u32,
    unused: u32,
}

#[derive(Default)]
pub(crate) struct Pools(HashMap<Reduction, Kernel<Arguments>>);

impl Pools {
    pub fn declare(&mut self, stream: &mut Stream, reduction: Reduction) -> Kernel<Arguments> {
        *self.0.entry(reduction).or_insert_with(|| {
            // As few as four rows are joined.
            let (number, threads) = match reduction {
                Reduction::Mean => (0, 256),
                Reduction::Max => (1, 256),
                Reduction::Join => (2, 128),
            };
            let constants = vec![("REDUCTION", number)];
            let shared_bytes = threads * size_of::<[f32; 4]>();
            stream.kernels.declare(Variant { source: source!("pool"), constants, threads, shared_bytes })
        })
    }

    /// Each of the `rows` has one of the `segments`.
    pub fn run(
        &mut self,
        stream: &mut Stream,
        model: &Model,
        pool: &Pool,
        rows: Range<usize>,
        segments: &[Range<usize>],
    ) {
        let [input, output] = [pool.input, pool.output].map(|id| &model.buffers[id]);
        let parts = |segment: &Range<usize>| if pool.reduction == Reduction::Join { segment.len() } else { 1 };
        assert!(
            segments.len() == rows.len() && segments.iter().all(|own| parts(own) * input.columns == output.columns)
        );
        let bounds = Vec::from_iter(segments.iter().map(|segment| [segment.start as u32, segment.end as u32]));
        let arguments = Arguments {
            segments: stream.table(&bounds),
            input: input.row(0),
            output: output.row(rows.start),
            input_stride: input.stride() as u32,
            output_stride: output.stride() as u32,
            columns: input.columns as u32,
            unused: 0,
        };
        let read_bytes = Matrix::bytes(segments.iter().map(Range::len).sum(), input.columns);
        let cost = Cost::moving(read_bytes + Matrix::bytes(rows.len(), output.columns));
        let kernel = self.declare(stream, pool.reduction);
        stream.launch(kernel, rows.len() * input.columns.div_ceil(CTA_COLUMNS), &arguments, cost);
    }
}
