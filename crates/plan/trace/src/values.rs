//! Converts cells to times, token counts and block ids, which are the `hash_ids` that mark shared prefixes.

use crate::error::Fault;
use crate::limits::{BLOCKS, TOKENS};
use crate::number::{self, DecimalMark};
use crate::record::{Cell, Record};
use crate::spelling::Spelling;
use crate::{BLOCK_TOKENS, date};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TimeKind {
    Number,
    TimeOfDay,
    Local,
    Zoned,
}

impl TimeKind {
    fn description(self) -> &'static str {
        match self {
            Self::Number => "a number",
            Self::TimeOfDay => "a time without a date",
            Self::Local => "a date without a zone",
            Self::Zoned => "a date with a zone",
        }
    }
}

#[derive(Default)]
pub(crate) struct ValueReader {
    pub spelling: Spelling,
    pub time_kind: Option<TimeKind>,
    /// The offset of the first row with too many ids for blocks of `BLOCK_TOKENS`, which shows that its blocks are
    /// smaller.
    pub smaller_blocks: Option<usize>,
    blocks: usize,
}

impl ValueReader {
    pub fn new(spelling: Spelling) -> Self {
        Self { spelling, ..Self::default() }
    }

    pub fn time(&mut self, Record { time: cell, date: date_cell, .. }: &Record) -> Result<i128, Fault> {
        if cell.text.is_empty() {
            return Err(Fault::at(cell.at, "the time is missing; fill it in or remove the row").in_column(cell.column));
        }
        let number = if cell.text.contains(':') { None } else { self.spelling.numbers.read(cell, false) };
        let (kind, time) = if let Some(number) = number {
            (TimeKind::Number, number)
        } else {
            let unknown = "is not a number, or a time such as 2024-01-31 12:00:00+01:00; correct or remove the row, \
                           or choose another --time-column";
            let (day, clock) = date::split(&cell.text).ok_or_else(|| cell.fault(unknown))?;
            let (day, cell) = if day.is_empty() { (&*date_cell.text, date_cell) } else { (day, cell) };
            if day.is_empty() {
                (TimeKind::TimeOfDay, clock.nanoseconds)
            } else {
                let kind = if clock.has_offset { TimeKind::Zoned } else { TimeKind::Local };
                (kind, self.spelling.dates.read(day, cell)? + clock.nanoseconds)
            }
        };
        let first = *self.time_kind.get_or_insert(kind);
        if kind != first {
            let kind = kind.description();
            let first = first.description();
            return Err(cell.fault(format!("is {kind}, but the first time is {first}; write all times alike")));
        }
        Ok(time)
    }

    pub fn count(&mut self, cell: &Cell) -> Result<Option<u32>, Fault> {
        if cell.text.is_empty() {
            return Ok(None);
        }
        match self.spelling.numbers.read(cell, true).and_then(number::whole) {
            Some(count) if count > TOKENS.into() => {
                Err(cell.fault(format!("is over the limit of {TOKENS} tokens; correct or remove the row")))
            }
            Some(count @ 0..) => Ok(Some(count as u32)),
            _ => Err(cell.fault(
                "is not a whole number of tokens; correct or remove the row, or choose another --input-column or \
                 --output-column",
            )),
        }
    }

    pub fn blocks(&mut self, cell: &Cell, input: u32) -> Result<Vec<u64>, Fault> {
        let id = |id: &str| {
            let spelled = || u64::try_from(number::whole(number::parse(id, DecimalMark::Point)?)?).ok();
            id.parse().ok().or_else(|| id.parse().ok().map(i64::cast_unsigned)).or_else(spelled)
        };
        let ids = cell.text.split(|c: char| c.is_whitespace() || matches!(c, '[' | ']' | ',' | ';' | '|' | '"'));
        let blocks: Option<Vec<_>> = ids.filter(|id| !id.is_empty()).map(id).collect();
        let blocks = blocks.ok_or_else(|| cell.fault("is not a list of 64-bit whole numbers; correct or remove it"))?;
        self.blocks += blocks.len();
        if self.blocks > BLOCKS {
            return Err(cell.fault(format!("takes the trace past {BLOCKS} ids; use a shorter period")));
        }
        if blocks.len() > (input as usize).div_ceil(BLOCK_TOKENS) {
            self.smaller_blocks.get_or_insert(cell.at);
        }
        Ok(blocks)
    }
}
