//! Spreads simple work on whole rows over the threads, for operations that take too little time to need vector code.

use std::ops::Range;

use crate::{Kernels, Matrix};

impl Kernels {
    /// Calls `work` with the number and the values of each of some `rows` of `output`.
    pub fn for_each_row(&mut self, rows: Range<usize>, output: &mut Matrix, work: &(dyn Fn(usize, &mut [f32]) + Sync)) {
        let columns = output.columns();
        let output = output.share();
        // SAFETY: `run_rows` gives each row to one task.
        self.pool.run_rows(rows, &|rows| rows.for_each(|row| work(row, unsafe { output.part(row, 0, columns) })));
    }
}
