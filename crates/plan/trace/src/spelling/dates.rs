//! Decides whether a file's dates begin with the day or with the month.

use super::Evidence;
use crate::DateOrder::{self, DayFirst, MonthFirst};
use crate::date::{Day, parse_day};
use crate::error::Fault;
use crate::record::Cell;

pub(crate) struct Dates {
    pub(super) order: Option<DateOrder>,
    /// The fault to report for the first ambiguous date, if nothing settles it.
    doubt: Option<Fault>,
    evidence: Evidence<DateOrder>,
    /// How far the other order would move the first date. If it moves all alike, the arrivals are the same.
    shift: Option<i128>,
    order_matters: bool,
    /// The latest date and its reading are kept, since neighbouring rows mostly share their date.
    last: Option<(String, i128)>,
}

impl Dates {
    pub(super) fn new(order: Option<DateOrder>) -> Self {
        Self { order, doubt: None, evidence: Evidence::NONE, shift: None, order_matters: false, last: None }
    }

    /// Returns the midnight of `text`, which is the date in `cell`, in nanoseconds after 1970.
    pub fn read(&mut self, text: &str, cell: &Cell) -> Result<i128, Fault> {
        if let Some((_, midnight)) = self.last.as_ref().filter(|(last, _)| last == text) {
            return Ok(*midnight);
        }
        let [midnight, otherwise] = self.readings(text, cell)?;
        self.order_matters |= *self.shift.get_or_insert(otherwise - midnight) != otherwise - midnight;
        self.last = Some((text.to_owned(), midnight));
        Ok(midnight)
    }

    fn readings(&mut self, text: &str, cell: &Cell) -> Result<[i128; 2], Fault> {
        let invalid = || cell.fault("has no valid date; write it as 2024-01-31");
        let (day_first, month_first) = match parse_day(text, self.order).ok_or_else(invalid)? {
            Day::Sure(midnight) => return Ok([midnight; 2]),
            Day::Ordered { may_be_year_first: true, .. } if self.order.is_none() => {
                return Err(
                    cell.fault("could begin or end with its year; give --date-order, or write the year in full")
                );
            }
            Day::Ordered { day_first, month_first, .. } => (day_first, month_first),
        };
        let only = match (self.order, day_first, month_first) {
            (Some(DayFirst), only, _) | (Some(MonthFirst), _, only) => only,
            (None, Some(day_first), Some(month_first)) => {
                if day_first != month_first {
                    self.doubt.get_or_insert_with(|| cell.fault("could begin with the day or with the month"));
                }
                return Ok([day_first, month_first]);
            }
            (None, ..) => {
                self.evidence.add(if day_first.is_some() { DayFirst } else { MonthFirst }, cell.at);
                day_first.or(month_first)
            }
        };
        Ok([only.ok_or_else(|| cell.fault("is not a date in the order given; correct --date-order"))?; 2])
    }

    pub(super) fn verdict(&self, text: &str) -> Result<Option<DateOrder>, Fault> {
        let Some(doubt) = self.doubt.as_ref().filter(|_| self.order_matters) else { return Ok(None) };
        let order = self.evidence.verdict(text, doubt, "write all dates as 2024-01-31")?;
        order.map(Some).ok_or_else(|| doubt.clone().and(", and no other row tells; give --date-order dmy or mdy"))
    }
}
