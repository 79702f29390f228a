//! The buffers that the host fills before a program's forward section runs.

use std::io;

use flowrig_step::Span;
use flowrig_weights::Weights;

use crate::disk_rows::DiskRows;
use crate::executable::Executable;
use crate::rotations::Rotations;

/// Writes a step's RoPE rotations, and its rows of the tables that stay on disk.
pub struct HostInputs {
    pub rotations: Rotations,
    tables: Vec<DiskRows>,
}

impl HostInputs {
    pub fn new(weights: &Weights) -> Self {
        let tables = weights.program.disk_tables.iter().map(|table| DiskRows::new(table, weights.table_files(table)));
        Self { rotations: Rotations::new(&weights.program), tables: tables.collect() }
    }

    /// Whether the host has to know all of a step's tokens. If so, no step can run ahead.
    pub fn needs_tokens(&self) -> bool {
        !self.tables.is_empty()
    }

    /// Writes the inputs of `spans`, which take consecutive rows from the first.
    pub fn write(&mut self, executable: &mut dyn Executable, spans: &[Span]) -> io::Result<()> {
        self.rotations.write(executable, spans);
        self.tables.iter_mut().try_for_each(|table| table.write(executable, spans))
    }
}
