//! Adds whole rows in a fixed order, which is how ranks combine their partial sums and still get the same bits.

use std::ops::Range;

use crate::isa::with_simd;
use crate::memory::with_scratch;
use crate::simd::{Simd, vectorized};
use crate::{Kernels, Matrix, Store};

/// A callback that takes a row's index, and pushes the slices that are to be summed for it.
pub type Terms<'a, 'b> = dyn Fn(usize, &mut Vec<&'a [f32]>) + Sync + 'b;

impl Kernels {
    /// Sums the terms of each of `rows` from first to last, and then stores the result. No terms give zeros.
    pub fn sum_rows(&mut self, output: &mut Matrix, rows: Range<usize>, store: Store, terms: &Terms) {
        let (isa, columns) = (self.isa, output.columns());
        let output = output.share();
        self.pool.run_rows(rows, &|rows| {
            with_scratch(columns, |total| {
                let mut listed = Vec::new();
                for row in rows {
                    listed.clear();
                    terms(row, &mut listed);
                    assert!(listed.iter().all(|term| term.len() == columns));
                    // SAFETY: `run_rows` gives each row to one task.
                    let output = unsafe { output.part(row, 0, columns) };
                    with_simd!(isa, |simd| vectorized!(
                        simd,
                        match (store, &listed[..]) {
                            (Store::Overwrite, _) => sum(&listed, output),
                            (Store::Add, [first, second]) => {
                                output
                                    .iter_mut()
                                    .zip(first.iter().zip(*second))
                                    .for_each(|(sum, (a, b))| *sum += a + b);
                            }
                            (Store::Add, _) => {
                                sum(&listed, total);
                                add(total, output);
                            }
                        }
                    ));
                }
            });
        });
    }
}

#[inline(always)]
fn sum(terms: &[&[f32]], total: &mut [f32]) {
    let Some((first, rest)) = terms.split_first() else { return total.fill(0.0) };
    total.copy_from_slice(first);
    for term in rest {
        add(term, total);
    }
}

#[inline(always)]
fn add(term: &[f32], total: &mut [f32]) {
    for (sum, value) in total.iter_mut().zip(term) {
        *sum += value;
    }
}
