//! How often crops are encoded and computed, and whom they hold up.

use std::time::Duration;

use flowrig_scheduler::*;

use crate::executor::time_of;
use crate::harness::{Harness, capacity};
use crate::image_encoder::{ROW_BYTES, image_encoder, place};

const GRID: Grid = Grid { height: 4, width: 5 };

fn seeing(token_cost: f64, is_bidirectional: bool, max_step_tokens: usize) -> Capacity {
    Capacity { image_encoder: Some(image_encoder(token_cost, is_bidirectional)), ..capacity(500, 4, max_step_tokens) }
}

fn text(len: usize, max_tokens: usize) -> Request {
    Request { prompt: vec![1; len], max_tokens, ..Request::default() }
}

/// The pictures follow each other from the last position of the first block.
fn showing(pictures: &[u8]) -> Request {
    let crops =
        Vec::from_iter((3..).step_by(GRID.tokens()).zip(pictures).map(|(at, &picture)| place(at, picture, GRID)));
    Request { prompt: vec![0; 3 + pictures.len() * GRID.tokens() + 6], crops, max_tokens: 1, ..Request::default() }
}

/// Returns the pictures that have been encoded, in their order.
fn encoded(harness: &Harness) -> Vec<u8> {
    let pieces = harness.steps.iter().flat_map(|step| &step.encodings);
    pieces.filter(|piece| piece.piece.start == 0).map(|piece| piece.crop.hash[0]).collect()
}

#[test]
fn a_picture_is_encoded_once_for_each_salt_and_shares_no_block_with_another() {
    let mut harness = Harness::new(seeing(3.0, false, 16), 4);
    assert_eq!(harness.complete(showing(&[1])).cached_tokens, Some(0));
    assert_eq!(harness.complete(showing(&[2])).cached_tokens, Some(0));
    assert_eq!(harness.complete(showing(&[1, 2])).cached_tokens, Some(20));
    assert_eq!(encoded(&harness), [1, 2]);
    assert_eq!(harness.complete(Request { cache_salt: "other".into(), ..showing(&[1]) }).cached_tokens, Some(0));
    assert_eq!(encoded(&harness), [1, 2, 1]);
}

#[test]
fn rows_make_way_for_others_and_are_not_needed_for_a_cached_prefix() {
    let mut harness = Harness::new(seeing(3.0, false, 64), 4);
    harness.scheduler.limit_row_bytes(GRID.tokens() * ROW_BYTES);
    harness.complete(showing(&[1, 2, 3]));
    assert_eq!(harness.complete(showing(&[1, 2, 3])).cached_tokens, Some(68));
    harness.complete(showing(&[2]));
    assert_eq!(encoded(&harness), [1, 2, 3, 2]);
}

#[test]
fn choices_share_the_encoding_and_the_prefill_of_their_pictures() {
    let mut harness = Harness::new(seeing(3.0, false, 16), 8);
    (0..5).for_each(|_| drop(harness.add(showing(&[1, 2]))));
    harness.run_to_end();
    assert_eq!(encoded(&harness), [1, 2]);
    // Each later choice computes at most the part of a block after the crops, and the text.
    assert!(harness.tokens_computed() <= 49 + 4 * 9, "{}", harness.tokens_computed());
}

#[test]
fn a_queue_of_pictures_holds_up_neither_text_nor_another_clients_picture() {
    let mut harness = Harness::new(seeing(10.0, false, 32), 4);
    (1..20).for_each(|picture| drop(harness.add(showing(&[picture]))));
    (0..3).for_each(|_| assert!(harness.turn()));
    let short = harness.add(text(10, 1)).unwrap();
    assert!(harness.turn());
    assert!(harness.records[&short].finish.is_some());
    harness.add(Request { claim: Claim { client: 1, ..Claim::default() }, ..showing(&[50]) }).unwrap();
    harness.run_to_end();
    assert_eq!(encoded(&harness)[..3], [1, 50, 2]);
}

#[test]
fn long_text_prompts_leave_the_encoder_half_of_each_step() {
    let mut harness = Harness::new(seeing(3.0, false, 32), 4);
    harness.add(showing(&[1])).unwrap();
    harness.add(text(500, 1)).unwrap();
    (0..5).for_each(|_| assert!(harness.turn()));
    assert_eq!(Vec::from_iter(harness.steps.iter().map(|step| step.work().encoded)), [0, 16, 16, 16, 13]);
}

#[test]
fn a_stream_that_passes_a_large_picture_is_in_every_step_and_keeps_its_target() {
    let target = Duration::from_millis(24);
    for target_gap in [None, Some(target)] {
        let mut harness =
            Harness::with_target(seeing(20.0, false, 16 + 48 * usize::from(target_gap.is_some())), 4, target_gap);
        let stream = harness.add(text(2, 200)).unwrap();
        assert!(harness.turn());
        let picture = harness.add(showing(&[1, 2])).unwrap();
        let later = harness.add(text(2, 200)).unwrap();
        while harness.records[&picture].finish.is_none() {
            assert!(harness.turn());
        }
        let steps = &harness.steps[4..];
        for id in [stream, later] {
            assert!(steps.iter().all(|step| step.spans.iter().any(|span| span.request == id)));
        }
        if target_gap.is_some() {
            let times = Vec::from_iter(steps.iter().map(|step| time_of(step.work())));
            assert!(times[4..].iter().all(|&time| time <= target.mul_f64(1.1)), "{times:?}");
            assert!(times.iter().sum::<Duration>() > target.mul_f64(0.8) * times.len() as u32, "{times:?}");
        }
    }
}

#[test]
fn a_bidirectional_crop_that_fills_a_step_takes_only_that_step_from_a_stream() {
    let mut harness = Harness::new(seeing(0.1, true, GRID.tokens()), 4);
    let stream = harness.add(text(2, 100)).unwrap();
    let picture = harness.add(showing(&[1, 2])).unwrap();
    (0..10).for_each(|_| assert!(harness.turn()));
    assert!(harness.records[&picture].finish.is_some());
    assert_eq!(harness.records[&stream].output.len(), 8);
}

#[test]
fn crops_that_could_never_be_computed_are_refused() {
    let refusal = |capacity, crops| Harness::new(capacity, 1).add(Request { crops, ..text(30, 1) }).unwrap_err();
    let at = |start| place(start, 0, GRID);
    assert_eq!(refusal(capacity(50, 4, 16), vec![at(0)]), Refusal::CannotSee);
    assert_eq!(refusal(seeing(1.0, true, 16), vec![at(0)]), Refusal::CropExceedsStep { tokens: 20, limit: 16 });
    let large = place(0, 0, Grid { height: 11, width: 10 });
    assert_eq!(refusal(seeing(1.0, false, 16), vec![large]), Refusal::CropSize { tokens: 110, limit: 100 });
    for crops in
        [vec![at(11)], vec![at(usize::MAX)], vec![at(0), at(10)], vec![place(0, 0, Grid { height: 0, width: 1 })]]
    {
        assert_eq!(refusal(seeing(1.0, false, 16), crops), Refusal::MisplacedCrop);
    }
}
