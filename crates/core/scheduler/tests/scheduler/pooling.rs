//! Requests for pooled vectors.

use std::time::Duration;

use flowrig_scheduler::*;

use crate::harness::{Harness, capacity};

fn encoder(max_step_tokens: usize) -> Capacity {
    Capacity { windows: Vec::new(), pools: true, takes_whole_prompts: true, ..capacity(0, 16, max_step_tokens) }
}

fn text(len: usize, claim: Claim) -> Request {
    Request { prompt: vec![1; len], pooling: Some(Pooling::default()), claim, ..Request::default() }
}

fn lens(harness: &Harness) -> Vec<Vec<usize>> {
    harness.steps.iter().map(|step| step.spans.iter().map(|span| span.tokens.len()).collect()).collect()
}

#[test]
fn whole_texts_fill_steps_in_order_whatever_the_places_and_the_target() {
    let mut harness = Harness::with_target(encoder(16), 2, Some(Duration::from_nanos(1)));
    for (len, priority) in [(3, 0), (4, 1), (5, 1), (2, 1), (16, 1), (1, 1), (7, 1)] {
        harness.add(text(len, Claim { priority, ..Claim::default() })).unwrap();
    }
    harness.run_to_end();
    assert_eq!(lens(&harness), [vec![3, 4, 5, 2], vec![16], vec![1, 7]]);
}

#[test]
fn a_long_text_is_not_starved_by_a_call_with_many_short_ones() {
    for client in [0, 1] {
        let mut harness = Harness::new(encoder(16), 2);
        (0..200).for_each(|sibling| drop(harness.add(text(2, Claim { sibling, ..Claim::default() }))));
        assert!(harness.turn());
        let long = harness.add(text(16, Claim { client, ..Claim::default() })).unwrap();
        (0..4).for_each(|_| assert!(harness.turn()));
        assert!(harness.records[&long].pooled.is_some());
    }
}

#[test]
fn a_decoder_pools_in_chunks_and_from_the_prefix_cache() {
    let mut harness = Harness::new(Capacity { pools: true, ..capacity(20, 4, 8) }, 1);
    harness.complete(text(12, Claim::default()));
    assert_eq!(harness.complete(text(12, Claim::default())).cached_tokens, Some(8));
    assert_eq!(lens(&harness), [[8], [4], [4]]);
}

#[test]
fn a_model_is_refused_the_other_kind_of_request_and_a_text_longer_than_a_step() {
    let pooled = |len| text(len, Claim::default());
    let refusal = |capacity, request| Harness::new(capacity, 1).add(request).unwrap_err();
    assert_eq!(refusal(encoder(16), Request { pooling: None, ..pooled(2) }), Refusal::CannotGenerate);
    assert_eq!(refusal(encoder(16), Request { max_tokens: 1, ..pooled(2) }), Refusal::CannotGenerate);
    assert_eq!(refusal(capacity(20, 4, 8), pooled(2)), Refusal::CannotPool);
    assert_eq!(refusal(encoder(16), pooled(17)), Refusal::ContextLength { prompt: 17, output: 0, limit: 16 });
}
