//! Reads dates and times of day in the spellings of logs and spreadsheets. This computer's time zone is never used.

use jiff::SignedDuration;
use jiff::civil::{Date, Time, date};
use jiff::fmt::strtime::BrokenDownTime;
use jiff::fmt::temporal::Pieces;

use crate::DateOrder;
use crate::number::is_digits;

const EPOCH: Date = date(1970, 1, 1);

/// A time of day, in nanoseconds after midnight. If it has an offset, that is midnight in UTC.
pub(crate) struct Clock {
    pub nanoseconds: i128,
    pub has_offset: bool,
}

/// A date, in nanoseconds after 1970.
pub(crate) enum Day {
    Sure(i128),
    /// The day and the month are numbers, of which either may come first.
    Ordered {
        day_first: Option<i128>,
        month_first: Option<i128>,
        may_be_year_first: bool,
    },
}

/// Splits a timestamp into the text of its date, which is empty if there is none, and its time of day.
pub(crate) fn split(text: &str) -> Option<(&str, Clock)> {
    let Some(colon) = text.find(':') else { return split_compact(text) };
    let hour = text[..colon].trim_end_matches(|c: char| c.is_ascii_digit()).len();
    // Web servers put a colon after the year.
    let (day, clock) = text.split_at(if colon - hour == 4 { colon + 1 } else { hour });
    Some((day.trim_end_matches([' ', 'T', 't', '_', ':', ',']), parse_clock(clock)?))
}

/// Splits a timestamp without colons, such as `20240131T120000Z`.
fn split_compact(text: &str) -> Option<(&str, Clock)> {
    let pieces = Pieces::parse(text).ok()?;
    let offset = pieces.to_numeric_offset().map(|offset| offset.seconds());
    Some((text.split(['T', 't', ' ']).next()?, Clock::new(pieces.time()?, offset)))
}

impl Clock {
    fn new(time: Time, offset: Option<i32>) -> Self {
        let shift = SignedDuration::from_secs(offset.unwrap_or(0).into());
        Self { nanoseconds: (time.duration_since(Time::MIN) - shift).as_nanos(), has_offset: offset.is_some() }
    }
}

fn parse_clock(text: &str) -> Option<Clock> {
    let (digits, rest) = text.split_at(text.find(|c| !matches!(c, '0'..='9' | ':' | '.' | ',')).unwrap_or(text.len()));
    let mut time: Time = if digits.find(':')? == 1 { format!("0{digits}").parse() } else { digits.parse() }.ok()?;
    let mut rest = rest.trim_start();
    for (half, hours) in [("am", 0), ("pm", 12)] {
        if let Some(zone) = strip_word(rest, half).filter(|_| (1..=12).contains(&time.hour())) {
            (time, rest) = (time.with().hour(time.hour() % 12 + hours).build().ok()?, zone);
        }
    }
    let offset = if rest.is_empty() { None } else { Some(parse_offset(rest)?) };
    Some(Clock::new(time, offset))
}

/// Returns a zone's offset in seconds. Abbreviations such as CST name several zones, so only those of UTC are read.
fn parse_offset(text: &str) -> Option<i32> {
    let offset = ["z", "utc", "gmt"].iter().find_map(|name| strip_word(text, name)).unwrap_or(text);
    let offset = offset.strip_suffix(" UTC").unwrap_or(offset);
    let format = match offset.len() {
        0 => return Some(0),
        5 => "%z",
        _ => "%:::z",
    };
    Some(BrokenDownTime::parse(format, offset).ok()?.offset()?.seconds())
}

fn strip_word<'a>(text: &'a str, word: &str) -> Option<&'a str> {
    let (start, rest) = text.split_at_checked(word.len())?;
    start.eq_ignore_ascii_case(word).then(|| rest.trim_start())
}

pub(crate) fn parse_day(text: &str, order: Option<DateOrder>) -> Option<Day> {
    if text.get(..4).is_some_and(is_digits)
        && let Ok(iso) = text.parse::<Date>()
    {
        return Some(Day::Sure(iso.duration_since(EPOCH).as_nanos()));
    }
    let mut words = text.split(['/', '-', '.', ',', ' ', '\u{a0}']).filter(|word| !word.is_empty());
    let is_weekday = |word| ["%a", "%A"].iter().any(|format| BrokenDownTime::parse(format, word).is_ok());
    let [first, second, third] = match std::array::from_fn(|_| words.next()) {
        [Some(first), Some(second), Some(third), None, None] => [first, second, third],
        [Some(weekday), Some(first), Some(second), Some(third), None] if is_weekday(weekday) => [first, second, third],
        _ => return None,
    };
    let (day_first, month_first) = match (is_digits(first), is_digits(second)) {
        (true, _) if first.len() == 4 => return midnight(first, second, third).map(Day::Sure),
        (false, _) => return midnight(third, first, second).map(Day::Sure),
        (_, false) => return midnight(third, second, first).map(Day::Sure),
        _ => (midnight(third, second, first), midnight(third, first, second)),
    };
    // Nobody who writes dates with dots puts the month first.
    if text.contains('.') && order.is_none() {
        return day_first.map(Day::Sure);
    }
    let may_be_year_first = third.len() == 2 && midnight(first, second, third).is_some();
    day_first.or(month_first).map(|_| Day::Ordered { day_first, month_first, may_be_year_first })
}

fn midnight(year: &str, month: &str, day: &str) -> Option<i128> {
    let year = match year.len() {
        2 => 2000 + year.parse::<i16>().ok()?,
        4 => year.parse().ok()?,
        _ => return None,
    };
    let named = || ["%b", "%B"].iter().find_map(|format| BrokenDownTime::parse(format, month).ok()?.month());
    let date = Date::new(year, month.parse().ok().or_else(named)?, day.parse().ok()?).ok()?;
    Some(date.duration_since(EPOCH).as_nanos())
}
