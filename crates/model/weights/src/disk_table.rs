//! Finds the tensors of a table that stays on disk, and reads its weight rows.

use std::io;

use flowrig_checkpoint::{Dtype, Error, RowFile, RowScratch};
use flowrig_program::DiskTable;

use crate::lookup::Lookup;

/// The weights of a [`DiskTable`], as the checkpoint has them.
#[derive(Clone)]
pub struct TableFiles {
    /// The table's weight rows are those of these tensors, one after the other. All have the same type.
    pub shards: Vec<RowFile>,
    /// For each shard, the number of weight rows in it and in those before it.
    ends: Vec<usize>,
    /// A table in FP8 has one scale for all its values.
    pub fp8_scale: Option<f32>,
}

impl TableFiles {
    /// Fills `values` from a weight row, starting at the column `first`, and multiplies them by `scale`.
    pub fn read(
        &self,
        row: usize,
        first: usize,
        scale: f32,
        values: &mut [f32],
        scratch: &mut RowScratch,
    ) -> io::Result<()> {
        let index = self.ends.partition_point(|&end| end <= row);
        let shard = self.shards.get(index).ok_or_else(|| io::Error::other(format!("a table has no row {row}")))?;
        shard.read(row + shard.rows() - self.ends[index], first, values, scratch)?;
        let factor = scale * self.fp8_scale.unwrap_or(1.0);
        values.iter_mut().for_each(|value| *value *= factor);
        Ok(())
    }
}

impl Lookup<'_> {
    /// Finds a table in `{module}.weight`, or in `{module}.shard_N.weight` for `N` from zero on.
    pub fn disk_table(&mut self, module: &str, table: &DiskTable) -> Result<TableFiles, Error> {
        let tensors = self.tensors;
        let of_shard = |index| {
            let name = format!("{module}.shard_{index}.weight");
            let rows = tensors.shape(&name)?.first().copied().unwrap_or(0);
            Some((name, rows))
        };
        let mut parts = Vec::from_iter((0..).map_while(of_shard));
        if parts.is_empty() {
            parts.push((format!("{module}.weight"), table.rows));
        }
        let unfit = |problem: String| {
            Error::new(
                format!("the table `{module}`"),
                problem,
                "check that the config and the weights belong together",
            )
        };
        let mut files = TableFiles { shards: Vec::new(), ends: Vec::new(), fp8_scale: None };
        let mut end = 0;
        for (name, rows) in parts {
            files.shards.push(tensors.row_file(&name, [rows, table.columns])?);
            end += rows;
            files.ends.push(end);
            self.pass_over(name);
        }
        if end != table.rows {
            return Err(unfit(format!("its shards have {end} rows, but the config implies {}", table.rows)));
        }
        let dtype = files.shards[0].dtype();
        if files.shards.iter().any(|shard| shard.dtype() != dtype) {
            return Err(unfit("its shards differ in their types".into()));
        }
        if dtype == Some(Dtype::F8_E4M3) {
            let name = format!("{module}.weight_scale");
            let shape = tensors.shape(&name).filter(|shape| shape.iter().all(|&size| size == 1)).unwrap_or(&[1]);
            files.fp8_scale = Some(self.tensor(name, shape)?.to_vec().map_err(|error| unfit(error.to_string()))?[0]);
        }
        Ok(files)
    }
}
