//! Makes one pass over a file, keeping the rows that are requests and counting the others by their reason.

use crate::error::Fault;
use crate::layout::Layout;
use crate::limits::ROWS;
use crate::record::Record;
use crate::spelling::Spelling;
use crate::text::line_number;
use crate::values::ValueReader;
use crate::{BLOCK_TOKENS, TimeUnit, names};

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Row {
    /// The time in billionths of the file's unit, which is the second for dates.
    pub time: i128,
    pub input: u32,
    pub output: u32,
    pub blocks: Vec<u64>,
    pub at: usize,
}

/// Counts the rows that were left out for one reason, and remembers the offset of the first.
#[derive(Default)]
struct Omitted {
    count: usize,
    first: Option<usize>,
}

#[derive(Default)]
pub(crate) struct Rows {
    pub kept: Vec<Row>,
    pub values: ValueReader,
    /// The unit of time, if a row of units below the header states it.
    pub stated_unit: Option<TimeUnit>,
    failed: Omitted,
    incomplete: Omitted,
    without_numbers: Omitted,
}

impl Rows {
    pub fn read(text: &str, layout: &Layout, spelling: Spelling) -> Result<Self, Fault> {
        let mut rows = Self { values: ValueReader::new(spelling), ..Self::default() };
        layout.for_each(text, |record| rows.add(record))?;
        if rows.values.smaller_blocks.is_some() {
            rows.kept.iter_mut().for_each(|row| row.blocks = Vec::new());
        }
        Ok(rows)
    }

    pub fn notes(&self, text: &str) -> Vec<String> {
        let omissions = [
            (&self.failed, "with 0 input or output tokens, as failed requests have"),
            (&self.incomplete, "without an input or output length"),
            (&self.without_numbers, "with no time and no lengths"),
        ];
        let omissions = omissions.into_iter().filter_map(|(&Omitted { count, first }, reason)| {
            let (rows, place) = if count == 1 { ("row", "line") } else { ("rows", "first on line") };
            Some(format!("left out {count} {rows} {reason} ({place} {})", line_number(text, first?)))
        });
        let blocks = self.values.smaller_blocks.map(|at| {
            let line = line_number(text, at);
            format!("ignored all hash_ids: line {line} has more than one for each {BLOCK_TOKENS} input tokens")
        });
        omissions.chain(blocks).collect()
    }

    fn add(&mut self, record: &Record) -> Result<(), Fault> {
        let at = record.time.at;
        if self.kept.len() + self.failed.count + self.incomplete.count + self.without_numbers.count == ROWS {
            return Err(Fault::at(at, format!("there are more than {ROWS} rows; use a shorter period")));
        }
        if ![&record.time, &record.input, &record.output].iter().any(|cell| cell.text.contains(char::is_numeric)) {
            self.stated_unit = self.stated_unit.or(names::unit_word(&names::key(&record.time.text)));
            self.without_numbers.add(at);
            return Ok(());
        }
        let time = self.values.time(record)?;
        match (self.values.count(&record.input)?, self.values.count(&record.output)?) {
            (Some(0), _) | (_, Some(0)) => self.failed.add(at),
            (None, _) | (_, None) => self.incomplete.add(at),
            (Some(input), Some(output)) => {
                let blocks = self.values.blocks(&record.blocks, input)?;
                self.kept.push(Row { time, input, output, blocks, at });
            }
        }
        Ok(())
    }
}

impl Omitted {
    fn add(&mut self, at: usize) {
        self.count += 1;
        self.first.get_or_insert(at);
    }
}
