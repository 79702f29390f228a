//! From rows to calls: the unit of time, the order and the origin.

use std::ops::Range;

use crate::TimeUnit::{self, Microseconds, Milliseconds, Nanoseconds, Seconds};
use crate::columns::Columns;
use crate::error::{Fault, quote};
use crate::limits::SPAN_DAYS;
use crate::names::{Fit, Name};
use crate::number::ONE;
use crate::rows::{Row, Rows};
use crate::text::line_number;
use crate::values::TimeKind;
use crate::{Call, Options, Trace};

const DAY: i128 = 86_400 * ONE;
/// The years 2001 to 2096, in nanoseconds.
const EPOCHS: Range<i128> = 1_000_000_000 * ONE..4_000_000_000 * ONE;

pub(crate) fn arrange(text: &str, rows: Rows, columns: &Columns, options: &Options) -> Result<Trace, Fault> {
    let mut notes = rows.notes(text);
    if rows.kept.is_empty() {
        let reasons: String = notes.iter().map(|note| format!("; {note}")).collect();
        return Err(Fault::of_file(format!("it has no request with a time and both lengths{reasons}")));
    }
    let (column, name) = (quote(&columns.time.name), Name::new(&columns.time.name));
    let is_numeric = rows.values.time_kind == Some(TimeKind::Number);
    // Beside a column of dates, numbers under a name such as "time" may be durations.
    if let Some(date) = &columns.date
        && is_numeric
        && options.time_column.is_none()
        && name.as_time() < Some(Fit::Clear)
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

    let (first, last) = (&kept[0], &kept[kept.len() - 1]);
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

/// With a reason for the user, unless the format is known. `rows` is not empty.
fn infer_unit(rows: &[Row], columns: &Columns) -> Result<(TimeUnit, Option<&'static str>), Fault> {
    let earliest = rows.iter().min_by_key(|row| row.time).unwrap_or(&rows[0]);
    let units = [Seconds, Milliseconds, Microseconds, Nanoseconds];
    if let Some(unit) = units.into_iter().find(|&unit| EPOCHS.contains(&nanoseconds(earliest.time, unit))) {
        return Ok((unit, Some("since its values have the size of Unix times in that unit")));
    }
    match [&columns.time, &columns.input].map(|column| Name::new(&column.name).leaf).each_ref().map(String::as_str) {
        ["timestamp", "inputlength"] => {
            let is_mooncake = rows.iter().any(|row| !row.blocks.is_empty());
            Ok((Milliseconds, (!is_mooncake).then_some("since the columns are named as Mooncake's are")))
        }
        ["timestamp", "requesttokens"] => Ok((Seconds, None)),
        _ if earliest.time < EPOCHS.end => Ok((Seconds, Some("since nothing gives its unit"))),
        _ => {
            let message = format!("{} is too large for seconds and is no Unix time", earliest.time / ONE);
            Err(Fault::at(earliest.at, message).and("; give --time-unit").in_column(&columns.time.name))
        }
    }
}

fn nanoseconds(billionths: i128, unit: TimeUnit) -> i128 {
    let per_second = match unit {
        Seconds => 1,
        Milliseconds => 1_000,
        Microseconds => 1_000_000,
        Nanoseconds => ONE,
    };
    (billionths + per_second / 2).div_euclid(per_second)
}
