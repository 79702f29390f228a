//! Checks how decimal marks and thousands separators are read.

use crate::{arrivals, assert_refused, call, read, timed};

#[test]
fn spellings_of_a_count_are_the_same_number() {
    for count in ["1234", "1234.0", "1234,00", "1.234E+03", "1,234", "1.234", "1\u{a0}234", "1'234", "1.234,0", "+1234"]
    {
        assert_eq!(read(format!("ts;isl;osl\n0;{count};1")).calls, [call(0.0, 1234, 1)], "{count}");
    }
}

#[test]
fn other_counts_are_refused() {
    for count in ["12.5", "-3", "NaN", "inf", "n/a", "about 12", "1,23,4", "1e99", "16777217", "."] {
        assert_refused(format!("ts;isl;osl\n0;{count};1"), &[&format!(r#"line 2, column "isl": "{count}""#)]);
    }
    assert_refused("ts,isl,osl\n0,1.234,1", &["not a whole number"]);
    assert_refused("ts;isl;osl\n0.5;1.234;1", &["not a whole number"]);
}

#[test]
fn other_values_decide_the_decimal_mark() {
    assert_eq!(arrivals(&read(timed("ts", &["1,500", "0,5"]))), [0.0, 1.0]);
    assert_eq!(arrivals(&read(timed("ts", &["1,500", "0.5"]))), [0.0, 1499.5]);
    assert_eq!(arrivals(&read(timed("ts", &["1,500", "1 001,500"]))), [0.0, 1000.0]);
    assert_eq!(read("ts;isl;osl\n0;1.000;1\n1.500;2.345;1").calls, [call(0.0, 1000, 1), call(1500.0, 2345, 1)]);
    assert_eq!(read("ts,isl,osl\n0,1.000,1\n1.500,\"2,000\",1").calls, [call(0.0, 1, 1), call(1.5, 2000, 1)]);
}

#[test]
fn an_undecided_decimal_mark_is_refused() {
    assert_refused(timed("ts", &["5", "1.234"]), &[r#"line 3, column "ts": "1.234""#, "no other row tells"]);
    assert_refused("ts;isl;osl\n0;1,000;1", &[r#"line 2, column "isl": "1,000""#, "thousands"]);
    assert_refused(timed("ts", &["1.234", "0.5", "0,5"]), &["lines 3 and 4 disagree"]);
}
