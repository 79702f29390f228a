//! Fills the buffer of a table that stays on disk. The operating system's page cache keeps the rows that are common.

use std::{io, thread};

use flowrig_program::{DiskTable, RowIds};
use flowrig_spec::NgramHash;
use flowrig_step::{Preceding, Span};
use flowrig_weights::{RowScratch, TableFiles};

use crate::batch::Batch;
use crate::executable::Executable;

/// A row that is not cached takes a disk's latency, so a large step has several reads in flight. Starting a thread
/// costs about as much as reading this many cached rows.
const ROWS_PER_READER: usize = 32;
const MAX_READERS: usize = 16;

pub(crate) struct DiskRows {
    table: DiskTable,
    files: TableFiles,
    values: Vec<f32>,
}

impl DiskRows {
    pub fn new(table: &DiskTable, files: &TableFiles) -> Self {
        Self { table: table.clone(), files: files.clone(), values: Vec::new() }
    }

    /// Returns the weight rows that the tokens of `spans` take, token after token.
    fn ids(&self, spans: &[Span]) -> Vec<usize> {
        match &self.table.ids {
            &RowIds::Token { in_crops } => {
                let mut ids = Vec::new();
                for span in spans {
                    let is_in_crop = |position| span.crops.iter().any(|crop| crop.positions().contains(&position));
                    let id = |(position, &token)| if is_in_crop(position) { in_crops } else { token as usize };
                    ids.extend(span.positions().zip(&span.tokens).map(id));
                }
                ids
            }
            RowIds::Ngrams(hash) => {
                const { assert!(NgramHash::MAX_LEN <= Preceding::LEN + 1) };
                let mut ids = Vec::new();
                for span in spans {
                    for (index, &token) in span.tokens.iter().enumerate() {
                        let earlier = span.tokens[..index].iter().rev().chain(&span.preceding.0);
                        hash.rows(token, earlier.copied().take(span.start + index), &mut ids);
                    }
                }
                ids
            }
        }
    }

    pub fn write(&mut self, executable: &mut dyn Executable, spans: &[Span]) -> io::Result<()> {
        let ids = self.ids(spans);
        let Self { table: DiskTable { kept, scale, buffer, .. }, files, values } = self;
        values.resize(ids.len() * kept.len(), 0.0);
        let read = |(ids, values): (&[usize], &mut [f32])| {
            let mut scratch = RowScratch::default();
            let mut rows = ids.iter().zip(values.chunks_exact_mut(kept.len()));
            rows.try_for_each(|(&id, values)| files.read(id, kept.start, *scale, values, &mut scratch))
        };
        let share = ids.len().div_ceil(MAX_READERS).max(ROWS_PER_READER);
        let mut shares = ids.chunks(share).zip(values.chunks_mut(share * kept.len()));
        thread::scope(|scope| {
            let own = shares.next();
            let start = |share| thread::Builder::new().spawn_scoped(scope, move || read(share));
            let readers = shares.map(start).collect::<io::Result<Vec<_>>>()?;
            own.map_or(Ok(()), read)?;
            readers.into_iter().try_for_each(|reader| reader.join().expect("a read does not panic"))
        })?;
        executable.write_rows(*buffer, Batch::of_spans(0, spans).rows, values);
        Ok(())
    }
}
