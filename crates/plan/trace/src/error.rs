//! Errors are messages of one line, which name the file, the line and the column.

use std::fmt::Display;
use std::path::Path;

use crate::text::line_number;

const QUOTED_CHARS: usize = 48;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

/// An error that has not been located yet. It holds an offset, so that lines are counted only for a message.
#[derive(Clone)]
pub(crate) struct Fault {
    at: Option<usize>,
    column: Option<String>,
    message: String,
}

impl Fault {
    pub fn of_file(message: impl Display) -> Self {
        Self { at: None, column: None, message: message.to_string() }
    }

    pub fn at(at: usize, message: impl Display) -> Self {
        Self { at: Some(at), ..Self::of_file(message) }
    }

    pub fn in_column(self, name: &str) -> Self {
        Self { column: Some(quote(name)), ..self }
    }

    pub fn and(self, more: impl Display) -> Self {
        Self { message: format!("{}{more}", self.message), ..self }
    }

    pub fn locate(self, path: &Path, text: &str) -> Error {
        let file = path.to_string_lossy().replace(char::is_control, "\u{fffd}");
        let line = self.at.map(|at| format!(", line {}", line_number(text, at))).unwrap_or_default();
        let column = self.column.map(|name| format!(", column {name}")).unwrap_or_default();
        Error(format!("{file}{line}{column}: {}", self.message))
    }
}

/// Quotes a value for a message, shortened and escaped.
pub(crate) fn quote(value: &str) -> String {
    match value.char_indices().nth(QUOTED_CHARS) {
        Some((end, _)) => format!("{:?}...", &value[..end]),
        None => format!("{value:?}"),
    }
}
