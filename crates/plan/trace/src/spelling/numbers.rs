//! Decides whether a file's decimal mark is the point or the comma.

use super::Evidence;
use crate::error::Fault;
use crate::number::DecimalMark::{self, Comma, Point};
use crate::number::{parse, whole};
use crate::record::Cell;

const FIX: &str = "write numbers without thousands separators, and decimals as in 1.5 or 1.2340";

pub(crate) struct Numbers {
    mark: Option<DecimalMark>,
    doubt: Option<Fault>,
    /// This evidence is from numbers such as 0,5 and 1.234.567, which have only one reading.
    syntax: Evidence<DecimalMark>,
    /// This evidence is from token counts such as 1.234, which are whole numbers in only one reading. It is weaker,
    /// since such a count may be a mistake.
    wholeness: Evidence<DecimalMark>,
}

impl Numbers {
    pub(super) fn new(mark: Option<DecimalMark>) -> Self {
        Self { mark, doubt: None, syntax: Evidence::NONE, wholeness: Evidence::NONE }
    }

    /// Returns a number in billionths. Until the mark is settled, an ambiguous one gets its larger reading, which is
    /// whole.
    pub fn read(&mut self, cell: &Cell, is_count: bool) -> Option<i128> {
        if !cell.text.contains(['.', ',']) {
            return parse(&cell.text, Point);
        }
        let (point, comma) = match (parse(&cell.text, Point), parse(&cell.text, Comma)) {
            (Some(point), Some(comma)) => (point, comma),
            (point, comma) => {
                let number = point.or(comma)?;
                self.syntax.add(if point.is_some() { Point } else { Comma }, cell.at);
                return Some(number);
            }
        };
        if let Some(mark) = self.mark {
            return Some(if mark == Point { point } else { comma });
        }
        self.doubt.get_or_insert_with(|| cell.fault("could have a decimal mark or a thousands separator"));
        if is_count && whole(point).and(whole(comma)).is_none() {
            self.wholeness.add(if whole(point).is_some() { Point } else { Comma }, cell.at);
        }
        Some(point.max(comma))
    }

    pub(super) fn verdict(&self, text: &str, implies_point: bool) -> Result<Option<DecimalMark>, Fault> {
        let Some(doubt) = &self.doubt else { return Ok(None) };
        let mark = match self.syntax.verdict(text, doubt, FIX)? {
            None if implies_point => Some(Point),
            None => self.wholeness.verdict(text, doubt, FIX)?,
            shown => shown,
        };
        mark.map(Some).ok_or_else(|| doubt.clone().and(format!(", and no other row tells; {FIX}")))
    }
}
