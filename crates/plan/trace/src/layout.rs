//! Detects whether a file holds a table or JSON, which may start below some lines of titles.

use crate::Options;
use crate::columns::{Columns, HeaderSearch};
use crate::error::Fault;
use crate::json::Json;
use crate::limits::{self, PREAMBLE};
use crate::record::Record;
use crate::table::Table;
use crate::text::{LINE_ENDS, offset};

pub(crate) enum Layout {
    Table(Table),
    Json(Json),
}

impl Layout {
    pub fn detect(text: &str, options: &Options) -> Result<Self, Fault> {
        let mut search = HeaderSearch::new(options);
        for line in text.split(LINE_ENDS).filter(|line| !line.trim().is_empty()).take(PREAMBLE) {
            let at = offset(text, line);
            if Json::begins(&text[at..]) {
                return Json::detect(text, at, options).map(Self::Json);
            }
            limits::check_row(at, line.len())?;
            if let Some(table) = Table::with_header(line, at, &mut search)? {
                return Ok(Self::Table(table));
            }
        }
        Err(search.failure())
    }

    pub fn columns(&self) -> &Columns {
        match self {
            Self::Table(table) => &table.columns,
            Self::Json(json) => &json.columns,
        }
    }

    /// Returns whether the decimal mark must be a point, as in JSON and in a table that is separated by commas.
    pub fn implies_decimal_point(&self) -> bool {
        match self {
            Self::Table(table) => table.separator == b',',
            Self::Json(_) => true,
        }
    }

    pub fn for_each(&self, text: &str, visit: impl FnMut(&Record) -> Result<(), Fault>) -> Result<(), Fault> {
        match self {
            Self::Table(table) => table.for_each(text, visit),
            Self::Json(json) => json.for_each(text, visit),
        }
    }
}
