//! The kernels that add up or move the rows which ranks have exchanged.

use std::io;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use flowrig_program::Store;

use crate::driver::Address;
use crate::gpu::Gpu;
use crate::kernel::{Kernel, KernelText, Variant, source};
use crate::matrix::{Matrix, ROW_MULTIPLE};
use crate::rows::{VECTOR_THREADS, vector_ctas};
use crate::stream::{Cost, Stream};

const VALUES_PER_THREAD: usize = 8;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct SumArguments {
    own: Address,
    others: Address,
    places: Address,
    output: Address,
    vectors: u32,
    rows: u32,
    own_part: u32,
    parts: u32,
    adds: u32,
    unused: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct CopyArguments {
    input: Address,
    output: Address,
    columns: u32,
    input_stride: u32,
    output_stride: u32,
    unused: u32,
}

/// Where the terms of some rows are. sum_terms.cu explains the fields.
pub(super) struct Terms {
    pub own: Address,
    pub others: Address,
    pub places: Address,
    pub own_part: usize,
    pub parts: usize,
}

impl Terms {
    /// Returns a single term, whose sum is a copy. With `places`, it is a copy of the rows that they list.
    pub fn single(rows: Address, places: Address) -> Self {
        Self { own: 0, others: rows, places, own_part: 1, parts: 1 }
    }
}

pub(super) struct RowKernels {
    sum: Kernel<SumArguments>,
    copy: Kernel<CopyArguments>,
}

impl Gpu {
    /// Returns the source of each kernel that only ranks have.
    pub fn exchange_kernel_texts(&self) -> io::Result<Vec<KernelText>> {
        let mut stream = Stream::open(self)?;
        RowKernels::new(&mut stream);
        Ok(stream.kernels.texts())
    }
}

impl RowKernels {
    pub fn new(stream: &mut Stream) -> Self {
        let variant = |source, constants| Variant { source, constants, threads: VECTOR_THREADS, shared_bytes: 0 };
        Self {
            sum: stream.kernels.declare(variant(source!("sum_terms"), Vec::new())),
            copy: stream.kernels.declare(variant(source!("copy_columns"), vec![("PER_THREAD", VALUES_PER_THREAD)])),
        }
    }

    /// Stores the sums of so many rows from `output` on. They are as wide as those of `like`.
    pub fn sum(&self, stream: &mut Stream, terms: Terms, like: &Matrix, rows: usize, output: Address, store: Store) {
        let arguments = SumArguments {
            own: terms.own,
            others: terms.others,
            places: terms.places,
            output,
            vectors: (like.stride() / 4) as u32,
            rows: rows as u32,
            own_part: terms.own_part as u32,
            parts: terms.parts as u32,
            adds: (store == Store::Add).into(),
            unused: 0,
        };
        let cost = Cost::moving(Matrix::bytes(rows * (terms.parts + 2), like.columns));
        stream.launch(self.sum, vector_ctas(like, rows), &arguments, cost);
    }

    /// Fills some rows and columns of `output` from rows that are padded as those of a matrix are.
    pub fn copy(
        &self,
        stream: &mut Stream,
        input: Address,
        output: &Matrix,
        rows: Range<usize>,
        columns: Range<usize>,
    ) {
        let arguments = CopyArguments {
            input,
            output: output.at(rows.start, columns.start),
            columns: columns.len() as u32,
            input_stride: columns.len().next_multiple_of(ROW_MULTIPLE) as u32,
            output_stride: output.stride() as u32,
            unused: 0,
        };
        let ctas = rows.len() * columns.len().div_ceil(VECTOR_THREADS * VALUES_PER_THREAD);
        stream.launch(self.copy, ctas, &arguments, Cost::moving(2 * Matrix::bytes(rows.len(), columns.len())));
    }
}
