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

/// Each id in `Call::blocks` stands for this many tokens, as in Mooncake's traces.
pub const BLOCK_TOKENS: usize = 512;

/// One request of a trace.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Call {
    /// The time in seconds after the first call.
    pub arrival: f64,
    /// The lengths of the prompt and of the reply in tokens, each of which is at least 1.
    pub input: u32,
    pub output: u32,
    /// Prompts share KV where they have equal ids. There is at most one for each block of the prompt, and may be none.
    pub blocks: Vec<u64>,
}

#[derive(Clone, Debug)]
pub struct Trace {
    /// There is at least one call. They are sorted by arrival, and then by their other fields.
    pub calls: Vec<Call>,
    /// These tell the user what was left out and what was inferred.
    pub notes: Vec<String>,
}

/// Reads a trace. The file is read only once, so it may be a pipe.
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
