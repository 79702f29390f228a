//! The limits that bound the time and the memory that reading a trace takes.

use crate::error::Fault;

/// The most rows in a trace, which leaves room for a week of Azure's public trace of conversations.
pub(crate) const ROWS: usize = 30_000_000;
pub(crate) const BLOCKS: usize = 100_000_000;
pub(crate) const TOKENS: u32 = 1 << 24;
pub(crate) const SPAN_DAYS: i128 = 1000;
/// At most this many lines or objects are searched for the columns' names.
pub(crate) const PREAMBLE: usize = 1000;
pub(crate) const COLUMNS: usize = 10_000;
pub(crate) const NAME_BYTES: usize = 256;
pub(crate) const NESTING: usize = 4;
const ROW_BYTES: usize = 16 << 20;

pub(crate) fn check_row(at: usize, bytes: usize) -> Result<(), Fault> {
    if bytes > ROW_BYTES {
        return Err(Fault::at(at, format!("the row is longer than {} MiB; remove its long texts", ROW_BYTES >> 20)));
    }
    Ok(())
}

pub(crate) fn check_columns(at: usize, columns: usize) -> Result<(), Fault> {
    if columns > COLUMNS {
        return Err(Fault::at(at, format!("there are more than {COLUMNS} columns; keep the times and lengths")));
    }
    Ok(())
}
