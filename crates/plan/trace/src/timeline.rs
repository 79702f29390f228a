//! Turns rows into calls: it settles the unit of time, sorts them, and counts time from the first.

use std::ops::Range;

use crate::TimeUnit::{self, Days, Microseconds, Milliseconds, Nanoseconds, Seconds};
use crate::columns::Columns;
use crate::error::{Fault, quote};
use crate::limits::SPAN_DAYS;
use crate::names::{Certainty, Name};
use crate::number::ONE;
use crate::rows::{Row, Rows};
use crate::text::line_number;
use crate::values::TimeKind;
use crate::{Call, Options, Trace};

const DAY: i128 = 86_400 * ONE;
/// The years 2001 to 2096, in nanoseconds.
const EPOCHS: Range<i128> = 1_000_000_000 * ONE..4_000_000_000 * ONE;
/// The years 2000 to 2049 as spreadsheets count them, in billionths of a day.
const SERIAL_DATES: Range<i128> = 36_526 * ONE..54_789 * ONE;
const THOUSANDTH: i128 = ONE / 1000;

pub(crate) fn arrange(text: &str, rows: Rows, columns: &Columns, options: &Options) -> Result<Trace, Fault> {
    let mut notes = rows.notes(text);
    if rows.kept.is_empty() {
        let reasons: String = notes.iter().map(|note| format!("; {note}")).collect();
        return Err(Fault::of_file(format!("it has no request with a time and both lengths{reasons}")));
    }
    let column = quote(&columns.time.name);
    let name = Name::new(&columns.time.name);
    let is_numeric = rows.values.time_kind == Some(TimeKind::Number);
    // Beside a column of dates, numbers under a name such as "time" may be durations.
    if let Some(date) = &columns.date
        && is_numeric
        && options.time_column.is_none()
        && name.as_time() < Some(Certainty::Clear)
    {
        let rivals = format!("columns {column} and {} could both be the arrival time", quote(&date.name));
        return Err(Fault::at(rows.kept[0].at, rivals).and("; choose with --time-column"));
    }
    let unit = match options.time_unit.or(name.unit).or(rows.stated_unit) {
        _ if !is_numeric => Seconds,
        Some(unit) => unit,
        None => {
            let (unit, reason) = infer_unit(&rows.kept, columns)?;
            let word = format!("{unit:?}").to_lowercase();
            notes.extend(reason.map(|reason| format!("read {column} as {word}, {reason}; --time-unit overrides this")));
            unit
        }
    };
    let mut kept = rows.kept;
    if unit != Seconds {
        kept.iter_mut().for_each(|row| row.time = nanoseconds(row.time, unit));
    }
    kept.sort_unstable();

    let first = &kept[0];
    let last = &kept[kept.len() - 1];
    let too_late = |complaint: &str| {
        let message = format!("the time is after that on line {} by {complaint}", line_number(text, first.at));
        Err(Fault::at(last.at, message).in_column(&columns.time.name))
    };
    if last.time - first.time > SPAN_DAYS * DAY {
        return too_late(&format!("more than {SPAN_DAYS} days; correct one of them, or give --time-unit"));
    }
    if rows.values.time_kind == Some(TimeKind::TimeOfDay) {
        if last.time - first.time > DAY / 2 {
            return too_late("more than 12 hours, or before it across midnight; add the dates");
        }
        notes.push(format!("read {column} as hours and minutes of one day, since it has no dates"));
    }
    let origin = first.time;
    let call = |Row { time, input, output, blocks, .. }| {
        let arrival = (time - origin) as i64 as f64 / 1e9;
        Call { arrival, input, output, blocks }
    };
    Ok(Trace { calls: kept.into_iter().map(call).collect(), notes })
}

/// Returns the unit of numeric times, with a reason for the user unless the format is known. `rows` must not be empty.
fn infer_unit(rows: &[Row], columns: &Columns) -> Result<(TimeUnit, Option<&'static str>), Fault> {
    let earliest = rows.iter().min_by_key(|row| row.time).unwrap_or(&rows[0]);
    let units = [Seconds, Milliseconds, Microseconds, Nanoseconds];
    if let Some(unit) = units.into_iter().find(|&unit| EPOCHS.contains(&nanoseconds(earliest.time, unit))) {
        return Ok((unit, Some("since its values have the size of Unix times in that unit")));
    }
    let names = [&columns.time, &columns.input].map(|column| Name::new(&column.name).leaf);
    let known_format = match names.each_ref().map(String::as_str) {
        ["timestamp", "inputlength"] => {
            let is_mooncake = rows.iter().any(|row| !row.blocks.is_empty());
            Some((Milliseconds, (!is_mooncake).then_some("since the columns are named as Mooncake's are")))
        }
        ["timestamp", "requesttokens"] => Some((Seconds, None)),
        _ => None,
    };
    // The known formats have whole numbers, which a slice of such a trace may have at any size.
    let is_as_published = known_format.is_some() && rows.iter().all(|row| row.time % ONE == 0);
    if !is_as_published && are_serial_dates(rows, earliest, &columns.time.name)? {
        return Ok((Days, Some("since its values are the serial dates of a spreadsheet")));
    }
    match known_format {
        Some(known) => Ok(known),
        _ if earliest.time < EPOCHS.end => Ok((Seconds, Some("since nothing gives its unit"))),
        _ => {
            let message = format!("{} is too large for seconds and is no Unix time", earliest.time / ONE);
            Err(Fault::at(earliest.at, message).and("; give --time-unit").in_column(&columns.time.name))
        }
    }
}

/// Returns whether the times are a spreadsheet's serial dates. A value such as 45322.375 could also be seconds since
/// midnight or since a machine started. The column's name or the span of its values may decide, and otherwise the user
/// must.
fn are_serial_dates(rows: &[Row], earliest: &Row, column: &str) -> Result<bool, Fault> {
    let span = rows.iter().map(|row| row.time - earliest.time).max().unwrap_or(0);
    if !SERIAL_DATES.contains(&earliest.time) || span == 0 || span > SPAN_DAYS * ONE {
        return Ok(false);
    }
    // As seconds, the whole trace would be over within one. A time of day also needs more than three decimals.
    let is_too_brief = span < ONE && rows.iter().any(|row| row.time % THOUSANDTH != 0);
    if is_too_brief || Name::new(column).leaf.starts_with("date") {
        return Ok(true);
    }
    let [first, span] = [earliest.time, span].map(|number| number as f64 / ONE as f64);
    let message = format!(
        "{first} could be a spreadsheet's serial date or a count of seconds, so the trace lasts {span} days or {span} \
         seconds; give --time-unit d or --time-unit s"
    );
    Err(Fault::at(earliest.at, message).in_column(column))
}

fn nanoseconds(billionths: i128, unit: TimeUnit) -> i128 {
    let per_second = match unit {
        // Spreadsheets keep milliseconds, so the digits beyond them are only rounding.
        Days => return (billionths * 86_400 + THOUSANDTH / 2).div_euclid(THOUSANDTH) * THOUSANDTH,
        Seconds => 1,
        Milliseconds => 1_000,
        Microseconds => 1_000_000,
        Nanoseconds => ONE,
    };
    (billionths + per_second / 2).div_euclid(per_second)
}
