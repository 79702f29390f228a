//! Reads a table of separated values, such as CSV.

use csv::{Reader, ReaderBuilder, StringRecord};

use crate::columns::{Column, Columns, HeaderSearch};
use crate::error::{Fault, quote};
use crate::limits;
use crate::record::{Cell, Record};
use crate::text::{LINE_ENDS, offset};

const SEPARATORS: [u8; 5] = *b",;\t| ";

pub(crate) struct Table {
    pub columns: Columns,
    pub separator: u8,
    width: usize,
    /// The offset at which the header ends.
    body: usize,
}

impl Table {
    /// Returns `None` if `line` is not a header, with any of the separators.
    pub fn with_header(line: &str, at: usize, search: &mut HeaderSearch) -> Result<Option<Self>, Fault> {
        for separator in SEPARATORS {
            // The words of a title are not columns.
            let is_prose = || line.starts_with('#') || line.contains([',', ';', '\t', '|', ':']);
            if separator != b',' && !line.as_bytes().contains(&separator) || separator == b' ' && is_prose() {
                continue;
            }
            let mut header = StringRecord::new();
            next_row(&mut reader(line, separator), separator, &mut header).map_err(|error| Fault::at(at, error))?;
            limits::check_columns(at, header.len())?;
            let names: Vec<_> = header.iter().map(|name| clean(name).to_owned()).collect();
            if let Some(columns) = search.try_names(at, &names)? {
                return Ok(Some(Self { columns, separator, width: names.len(), body: at + line.len() }));
            }
        }
        Ok(None)
    }

    pub fn for_each(&self, text: &str, mut visit: impl FnMut(&Record) -> Result<(), Fault>) -> Result<(), Fault> {
        let body = &text[self.body..];
        let mut reader = reader(body, self.separator);
        let mut row = StringRecord::new();
        let mut start = 0;
        while next_row(&mut reader, self.separator, &mut row).map_err(|error| Fault::at(self.body + start, error))? {
            let end = reader.position().byte() as usize;
            let source = body[start..end].trim_start_matches(LINE_ENDS);
            let at = offset(text, source);
            start = end;
            limits::check_row(at, source.len())?;
            if end == body.len() && has_open_quote(source) {
                return Err(Fault::at(at, format!("a quote in {} is never closed; close it", quote(source))));
            }
            if row.iter().all(|value| clean(value).is_empty()) {
                continue;
            }
            if let Some((index, value)) = row.iter().enumerate().skip(self.width).find(|cell| !clean(cell.1).is_empty())
            {
                let surplus = format!("{} is in column {}, but the header has {}", quote(value), index + 1, self.width);
                return Err(Fault::at(at, surplus).and("; put values that contain the separator in quotes"));
            }
            let Columns { time, date, input, output, blocks } = &self.columns;
            visit(&Record {
                time: cell(&row, time, at),
                date: date.as_ref().map(|date| cell(&row, date, at)).unwrap_or_default(),
                input: cell(&row, input, at),
                output: cell(&row, output, at),
                blocks: blocks.as_ref().map(|blocks| cell(&row, blocks, at)).unwrap_or_default(),
            })?;
        }
        Ok(())
    }
}

fn reader(text: &str, separator: u8) -> Reader<&[u8]> {
    ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text.as_bytes())
}

fn next_row(reader: &mut Reader<&[u8]>, separator: u8, row: &mut StringRecord) -> csv::Result<bool> {
    let is_read = reader.read_record(row)?;
    if separator == b' ' {
        *row = row.iter().filter(|value| !value.is_empty()).collect();
    }
    Ok(is_read)
}

/// Whether an unclosed quote has swallowed later lines. The `csv` crate takes the rest of the file as its value.
fn has_open_quote(source: &str) -> bool {
    source.trim_end().contains(LINE_ENDS) && source.matches('"').count() % 2 == 1
}

fn cell<'a>(row: &'a StringRecord, column: &'a Column, at: usize) -> Cell<'a> {
    Cell { text: clean(row.get(column.index).unwrap_or_default()).into(), column: &column.name, at }
}

/// Trims spaces and quotes. The `csv` crate leaves a quote in a value when a space comes before it.
fn clean(value: &str) -> &str {
    value.trim_matches(|c: char| c.is_whitespace() || c == '"')
}
