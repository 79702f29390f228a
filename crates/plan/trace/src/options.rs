//! The options with which a user settles what a file leaves open.

use std::str::FromStr;

use crate::error::quote;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub time_column: Option<String>,
    pub input_column: Option<String>,
    pub output_column: Option<String>,
    /// The unit of times that are written as numbers.
    pub time_unit: Option<TimeUnit>,
    /// The order of day and month in dates that end with the year.
    pub date_order: Option<DateOrder>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeUnit {
    /// Spreadsheets store a date as a number of days.
    Days,
    Seconds,
    Milliseconds,
    Microseconds,
    Nanoseconds,
}

impl FromStr for TimeUnit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "d" => Ok(Self::Days),
            "s" => Ok(Self::Seconds),
            "ms" => Ok(Self::Milliseconds),
            "us" => Ok(Self::Microseconds),
            "ns" => Ok(Self::Nanoseconds),
            _ => Err(format!("{} is not one of d, s, ms, us and ns", quote(text))),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DateOrder {
    DayFirst,
    MonthFirst,
}

impl FromStr for DateOrder {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "dmy" => Ok(Self::DayFirst),
            "mdy" => Ok(Self::MonthFirst),
            _ => Err(format!("{} is neither dmy nor mdy", quote(text))),
        }
    }
}
