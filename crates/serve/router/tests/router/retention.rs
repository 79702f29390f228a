//! Checks how long the metrics of a departed worker are kept.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use flowrig_router::retention::{RETENTION, Retained};

#[test]
fn a_value_goes_away_a_while_after_its_last_user() {
    let start = Instant::now();
    let after = |periods: u32| start + RETENTION * periods;
    let mut table = Retained::<&str, AtomicU32>::default();
    let staying = table.get_or_create("staying", start);
    table.get_or_create("leaving", start).store(7, Ordering::Relaxed);
    assert_eq!(table.snapshot(start).len(), 2);
    // A worker that comes back in time goes on counting, and its retention starts anew.
    assert_eq!(table.get_or_create("leaving", start + RETENTION / 2).load(Ordering::Relaxed), 7);
    assert_eq!([5, 6].map(|periods| table.snapshot(after(periods)).len()), [2, 1]);
    drop(staying);
    assert_eq!([7, 8].map(|periods| table.snapshot(after(periods)).len()), [1, 0]);
}
