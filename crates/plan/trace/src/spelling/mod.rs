//! Settles values with two readings, such as 01/02/2024 and 1.234, by the other rows of their file.
//!
//! A first pass gathers the evidence. If it met a value whose reading matters, a second pass reads with the verdict.

mod dates;
mod numbers;

use dates::Dates;
use numbers::Numbers;

use crate::DateOrder;
use crate::error::Fault;
use crate::text::line_number;

pub(crate) struct Spelling {
    pub dates: Dates,
    pub numbers: Numbers,
}

impl Default for Spelling {
    fn default() -> Self {
        Self::new(None)
    }
}

impl Spelling {
    pub fn new(order: Option<DateOrder>) -> Self {
        Self { dates: Dates::new(order), numbers: Numbers::new(None) }
    }

    /// Returns the spelling for a second pass, or `None` if the first pass has read everything rightly.
    pub fn settle(&self, text: &str, implies_decimal_point: bool) -> Result<Option<Self>, Fault> {
        let order = self.dates.verdict(text)?;
        let mark = self.numbers.verdict(text, implies_decimal_point)?;
        let settled = Self { dates: Dates::new(order.or(self.dates.order)), numbers: Numbers::new(mark) };
        Ok((order.is_some() || mark.is_some()).then_some(settled))
    }
}

/// Remembers the first value that allows only one of two conventions, and the first that allows only the other.
struct Evidence<C> {
    first: Option<(C, usize)>,
    dissent: Option<usize>,
}

impl<C: Copy + PartialEq> Evidence<C> {
    const NONE: Self = Self { first: None, dissent: None };

    fn add(&mut self, convention: C, at: usize) {
        if self.first.get_or_insert((convention, at)).0 != convention {
            self.dissent.get_or_insert(at);
        }
    }

    fn verdict(&self, text: &str, doubt: &Fault, fix: &str) -> Result<Option<C>, Fault> {
        let Some((convention, at)) = self.first else { return Ok(None) };
        let Some(dissent) = self.dissent else { return Ok(Some(convention)) };
        let [one, other] = [at, dissent].map(|at| line_number(text, at));
        Err(doubt.clone().and(format!(", and lines {one} and {other} disagree; {fix}")))
    }
}
