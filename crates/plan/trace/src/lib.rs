//! Reads a trace of requests from a table or from JSON. Internal to flowrig: nothing here is a stable API.
//!
//! The same requests give bit-identical calls, whatever their order and spelling. A value with two readings is settled
//! by the other rows of its file, or refused.

mod columns;
mod date;
mod error;
mod json;
mod layout;
mod limits;
mod names;
mod number;
mod options;
mod record;
mod rows;
mod spelling;
mod table;
mod text;
mod timeline;
mod values;

use std::path::Path;

pub use error::Error;
pub use options::{DateOrder, Options, TimeUnit};

use error::Fault;
use layout::Layout;
use rows::Rows;
use spelling::Spelling;

/// The tokens that one of `Call::blocks` stands for.
pub const BLOCK_TOKENS: usize = 512;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Call {
    /// Seconds after the first call.
    pub arrival: f64,
    /// At least 1.
    pub input: u32,
    /// At least 1.
    pub output: u32,
    /// Equal ids mean reusable KV. At most one for each block of the input, and none if the trace has none.
    pub blocks: Vec<u64>,
}

#[derive(Clone, Debug)]
pub struct Trace {
    /// At least one, sorted by arrival and then by the other fields.
    pub calls: Vec<Call>,
    /// For the user: what was left out, and what was inferred.
    pub notes: Vec<String>,
}

/// The path is read once, so it may be a pipe.
pub fn read(path: &Path, options: &Options) -> Result<Trace, Error> {
    let unreadable = |error: std::io::Error| Fault::of_file(error).locate(path, "");
    let bytes = text::load(path).map_err(unreadable)?;
    let text = flowrig_textfile::decode(&bytes).map_err(|cause| unreadable(cause.into()))?;
    parse(&text, options).map_err(|fault| fault.locate(path, &text))
}

fn parse(text: &str, options: &Options) -> Result<Trace, Fault> {
    let layout = Layout::detect(text, options)?;
    let mut rows = Rows::read(text, &layout, Spelling::new(options.date_order))?;
    if let Some(settled) = rows.values.spelling.settle(text, layout.implies_decimal_point())? {
        drop(rows);
        rows = Rows::read(text, &layout, settled)?;
    }
    timeline::arrange(text, rows, layout.columns(), options)
}
