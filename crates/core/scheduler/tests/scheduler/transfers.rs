//! Requests that have begun elsewhere, or whose KV comes from there.

use flowrig_scheduler::{Request, RequestId, Transfer, TransferMeter};

use crate::executor::{BLOCK_BYTES, STATE_BYTES};
use crate::harness::{Harness, capacity, with_states};

fn importing(harness: &mut Harness, salt: usize) -> RequestId {
    let transfer = Transfer::Import { min_tokens: 8 };
    let cache_salt = salt.to_string();
    harness.add(Request { prompt: vec![0; 41], max_tokens: 2, transfer, cache_salt, ..Request::default() }).unwrap()
}

fn short(harness: &mut Harness, generated: Vec<u32>, max_tokens: usize) -> RequestId {
    harness.add(Request { prompt: vec![1], generated, max_tokens, ..Request::default() }).unwrap()
}

#[test]
fn imports_leave_half_of_the_places_and_of_the_blocks_to_others() {
    for (blocks, places) in [(1000, 4), (45, 100)] {
        let mut harness = Harness::new(capacity(blocks, 4, 64), places);
        let importers = Vec::from_iter((0..6).map(|salt| importing(&mut harness, salt)));
        let late = short(&mut harness, vec![], 3);
        while harness.turn() {}
        assert!(harness.records[&late].finish.is_some());
        assert_eq!((harness.scheduler.load().running, harness.scheduler.load().waiting), (2, 0));
        for id in importers {
            harness.import(id, 10 * BLOCK_BYTES);
            while harness.turn() {}
            assert_eq!(harness.records[&id].output, harness.records[&id].expected().0);
        }
        assert_eq!(harness.tokens_computed(), 3 + 6 * 2);
    }
}

#[test]
fn a_failed_import_keeps_its_blocks_and_does_not_hold_up_streams() {
    let mut harness = Harness::new(capacity(100, 4, 8), 4);
    let importer = importing(&mut harness, 0);
    let stream = short(&mut harness, vec![], 20);
    harness.turn();
    harness.import(importer, 2 * BLOCK_BYTES);
    harness.import(importer, 0);
    harness.run_to_end();
    assert!(harness.steps.iter().all(|step| step.spans.iter().any(|span| span.request == stream)));
    assert_eq!(harness.tokens_computed(), 20 + 42 - 8);
}

#[test]
fn a_request_that_has_begun_elsewhere_goes_first() {
    let mut harness = Harness::new(capacity(100, 4, 8), 1);
    short(&mut harness, vec![], 5);
    let begun = short(&mut harness, vec![0], 5);
    harness.turn();
    assert_eq!(harness.steps[0].spans[0].request, begun);
}

#[test]
fn a_meter_counts_the_tokens_of_whole_blocks_wherever_the_pieces_are_cut() {
    let mut meter = TransferMeter::new(&with_states(2, capacity(100, 4, 8)), 8, 21);
    assert_eq!(meter.bytes_left(), 3 * BLOCK_BYTES + STATE_BYTES);
    assert_eq!([1, BLOCK_BYTES, 2 * BLOCK_BYTES, STATE_BYTES - 1].map(|bytes| meter.count(bytes)), [0, 4, 8, 0]);
    assert_eq!(meter.bytes_left(), 0);
}
