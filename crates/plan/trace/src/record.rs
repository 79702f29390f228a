//! A record holds the cells of one row that a trace needs, whether they come from a table or from JSON.

use std::borrow::Cow;
use std::fmt::Display;

use crate::error::{Fault, quote};

#[derive(Default)]
pub(crate) struct Cell<'a> {
    /// The text is trimmed, and empty if the row has no such value.
    pub text: Cow<'a, str>,
    pub column: &'a str,
    /// The offset in the file's text, which is what `at` means throughout this crate.
    pub at: usize,
}

impl Cell<'_> {
    /// Returns a fault whose message quotes the value and goes on with `complaint`.
    pub fn fault(&self, complaint: impl Display) -> Fault {
        Fault::at(self.at, format!("{} {complaint}", quote(&self.text))).in_column(self.column)
    }
}

pub(crate) struct Record<'a> {
    pub time: Cell<'a>,
    /// This is empty unless the date has a column of its own.
    pub date: Cell<'a>,
    pub input: Cell<'a>,
    pub output: Cell<'a>,
    pub blocks: Cell<'a>,
}
