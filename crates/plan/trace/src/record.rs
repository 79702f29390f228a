//! The cells of one row that matter, from a table or from JSON.

use std::borrow::Cow;
use std::fmt::Display;

use crate::error::{Fault, quote};

#[derive(Default)]
pub(crate) struct Cell<'a> {
    /// Trimmed, and empty where the row has no such value.
    pub text: Cow<'a, str>,
    pub column: &'a str,
    pub at: usize,
}

impl Cell<'_> {
    /// `complaint` goes on from the value.
    pub fn fault(&self, complaint: impl Display) -> Fault {
        Fault::at(self.at, format!("{} {complaint}", quote(&self.text))).in_column(self.column)
    }
}

pub(crate) struct Record<'a> {
    pub time: Cell<'a>,
    /// Where the date has a column of its own.
    pub date: Cell<'a>,
    pub input: Cell<'a>,
    pub output: Cell<'a>,
    pub blocks: Cell<'a>,
}
