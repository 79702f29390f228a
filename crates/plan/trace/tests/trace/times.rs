//! Checks how dates are read, and how the unit of numeric times is found.

use flowrig_trace::{Options, TimeUnit};

use crate::{arrivals, assert_refused, read, read_with, timed};

#[test]
fn spellings_of_a_date_are_the_same_time() {
    let local = [
        "2024-01-31T13:05:09.25",
        "2024/1/31 13:05:09,250",
        "31/01/2024 13:05:09.25",
        "1/31/24 1:05:09.25 PM",
        "31.01.2024, 13:05:09.25",
        "31-JAN-24 13:05:09.25",
        "Wednesday, January 31, 2024 1:05:09.25pm",
        "20240131T130509.25",
    ];
    let zoned = [
        "2024-01-31t13:05:09.25z",
        "2024-01-31 18:35:09.25+05:30",
        "2024-01-31 08:05:09.25-05",
        "2024-01-31 13:05:09.25 +0000 UTC",
        "Wed, 31 Jan 2024 13:05:09.25 GMT",
        "31/Jan/2024:14:05:09.25 +0100",
    ];
    for (origin, times) in [("2024-01-30 13:05", &local[..]), ("2024-01-30 13:05Z", &zoned[..])] {
        for time in times {
            assert_eq!(arrivals(&read(timed("time", &[time, origin]))), [0.0, 86_409.25], "{time}");
        }
    }
}

#[test]
fn other_rows_decide_the_order_of_a_date() {
    for times in [["12/02/2024 0:00", "13/02/2024 0:00"], ["02/12/2024 12:00 AM", "02/13/2024 12:00 AM"]] {
        assert_eq!(arrivals(&read(timed("time", &times))), [0.0, 86_400.0]);
    }
    let mixed = timed("time", &["01/02/2024 0:00", "13/02/2024 0:00", "02/14/2024 0:00"]);
    assert_refused(mixed, &["line 2", "lines 3 and 4 disagree"]);
}

#[test]
fn the_order_does_not_matter_within_one_day() {
    assert_eq!(arrivals(&read(timed("time", &["01/02/2024 10:00", "01/02/2024 10:01"]))), [0.0, 60.0]);
}

#[test]
fn an_undecided_order_needs_the_option() {
    let ordered = |order: &str| Options { date_order: Some(order.parse().unwrap()), ..Options::default() };
    for times in [["01/02/2024 0:00", "02/02/2024 0:00"], ["01/02/24 0:00", "02/02/24 0:00"]] {
        let table = timed("time", &times);
        assert_refused(&table, &[r#"line 2, column "time": "01/02/2"#, "--date-order"]);
        assert_eq!(arrivals(&read_with(&table, &ordered("dmy")).unwrap()), [0.0, 86_400.0]);
        assert_eq!(arrivals(&read_with(&table, &ordered("mdy")).unwrap()), [0.0, 31.0 * 86_400.0]);
    }
    let message = read_with(timed("time", &["13/02/2024 0:00"]), &ordered("mdy")).unwrap_err();
    assert!(message.contains("correct --date-order"));
}

#[test]
fn a_time_of_day_takes_its_date_from_another_column() {
    assert_eq!(arrivals(&read("Date,Time,isl,osl\n2024-01-31,23:59:59,1,1\n2024-02-01,0:00:01,1,1")), [0.0, 2.0]);
    assert_eq!(arrivals(&read(timed("time", &["10:00:00", "10:00:03"]))), [0.0, 3.0]);
    assert_refused(timed("time", &["23:59:59", "0:00:01"]), &["line 2", "midnight"]);
    assert_refused("date,time_ms,isl,osl\n2024-01-31 10:00,250,1,1", &["could both be", "--time-column"]);
}

#[test]
fn unclear_times_are_refused() {
    for time in ["2024-02-30 10:00", "2024-01-31", "2024-01-31 10:00 CST", "2024-01-31 10:00Z", "17"] {
        assert_refused(timed("time", &["2024-01-31 09:00", time]), &[&format!(r#"line 3, column "time": "{time}""#)]);
    }
    assert_refused(timed("time", &["1", ""]), &["line 3", "missing"]);
    assert_refused(timed("time", &["20240131090000"]), &["line 2", "--time-unit"]);
    assert_refused(timed("time", &["1700000000", "1700000000000"]), &["line 3", "line 2", "1000 days"]);
}

#[test]
fn a_name_gives_the_unit() {
    for (name, time) in
        [("t_s", "2"), ("time_ms", "2000"), ("TIMEMS", "2000"), ("Time (µs)", "2e6"), ("tsNanos", "2e9")]
    {
        let trace = read(timed(name, &["0", time]));
        assert_eq!((arrivals(&trace), trace.notes.len()), (vec![0.0, 2.0], 0), "{name}");
    }
}

#[test]
fn epochs_are_told_apart_and_stay_exact() {
    for (unit, times) in [
        ("as seconds", ["1700000000", "1700000000.001000001"]),
        ("milliseconds", ["1700000000000", "1700000000001.000001"]),
        ("microseconds", ["1.7e15", "1700000000001000.001"]),
        ("nanoseconds", ["1700000000000000000", "1700000000001000001"]),
    ] {
        let trace = read(timed("timestamp", &times).replace("isl", "input_length"));
        assert_eq!(arrivals(&trace), [0.0, 0.001000001]);
        assert!(trace.notes[0].contains(unit));
    }
}

#[test]
fn seconds_are_assumed_aloud_and_the_option_wins() {
    let trace = read(timed("timestamps", &["-1", "499"]));
    assert_eq!(arrivals(&trace), [0.0, 500.0]);
    assert!(trace.notes[0].contains("as seconds") && trace.notes[0].contains("--time-unit"));
    let options = Options { time_unit: Some("ms".parse().unwrap()), ..Options::default() };
    let trace = read_with(timed("time_s", &["0", "500"]), &options).unwrap();
    assert_eq!((arrivals(&trace), trace.notes.len()), (vec![0.0, 0.5], 0));
    assert!("h".parse::<TimeUnit>().unwrap_err().contains("s, ms, us and ns"));
}

#[test]
fn serial_dates_of_spreadsheets_are_dates() {
    let written = ["2024-01-31 23:59:58.250", "2024-02-01 00:00:00", "2024-02-01 00:10:00.004"];
    let expected = arrivals(&read(timed("timestamp", &written)));
    assert_eq!(expected, [0.0, 1.75, 601.754]);
    for serial in [["45322.9999797454", "45323", "45323.0069444907"], ["45322,9999797454", "45323", "45323,0069444907"]]
    {
        let table = timed("timestamp", &serial);
        for table in [table.replace("isl", "input_length"), table.replace("isl", "Request tokens"), table] {
            let trace = read(&table);
            assert_eq!(arrivals(&trace), expected, "{table}");
            assert!(trace.notes[0].contains("serial dates"));
        }
    }
    assert_eq!(arrivals(&read(timed("Date/Time", &["45322.5", "45324.75"]))), [0.0, 194_400.0]);
}

#[test]
fn numbers_that_could_be_serial_dates_or_seconds_need_the_option() {
    for times in [["45322.5", "45324.75"], ["45322", "45323"], ["45322.1", "45322.3"]] {
        assert_refused(timed("time", &times), &[r#"line 2, column "time": 45322"#, "serial date", "--time-unit d"]);
    }
    for (unit, expected) in [("d", 194_400.0), ("s", 2.25)] {
        let options = Options { time_unit: Some(unit.parse().unwrap()), ..Options::default() };
        assert_eq!(arrivals(&read_with(timed("time", &["45322.5", "45324.75"]), &options).unwrap()), [0.0, expected]);
    }
    let burst_gpt = timed("Timestamp", &["45322", "45330"]).replace("isl", "Request tokens");
    for (table, expected) in [
        (burst_gpt, 8.0),
        (timed("time_s", &["45322.5", "45323"]), 0.5),
        (timed("time", &["45322.5", "48922.5"]), 3600.0),
    ] {
        assert_eq!(arrivals(&read(table)), [0.0, expected]);
    }
}
