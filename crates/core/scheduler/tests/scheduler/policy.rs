//! Prefix caching, chunked prefill, preemption and refusals.

use flowrig_scheduler::{Capacity, Event, Finish, NotFinite, Outcome, Pick, Refusal, Request, Step};

use crate::harness::{Harness, capacity};

fn request(prompt: Vec<u32>, max_tokens: usize) -> Request {
    Request { prompt, max_tokens, ..Request::default() }
}

#[test]
fn requests_that_arrive_together_compute_their_shared_prefix_once() {
    for budget in [7, 1000] {
        let mut harness = Harness::new(capacity(100, 4, budget), 8);
        for suffix in [[0, 0], [0, 1], [1, 0], [1, 1]] {
            harness.add(request([&[1; 40][..], &suffix].concat(), 1)).unwrap();
        }
        harness.run_to_end();
        assert_eq!(harness.tokens_computed(), 40 + 4 * 2);
    }
}

#[test]
fn a_later_turn_finds_the_earlier_prompt_and_reply_unless_its_salt_differs() {
    let mut harness = Harness::new(capacity(100, 4, 64), 8);
    let first = harness.add(request(vec![1; 10], 11)).unwrap();
    harness.run_to_end();
    let turn = request([&[1; 10][..], &harness.records[&first].output, &[0]].concat(), 1);
    let salted = harness.add(Request { cache_salt: "tenant".into(), ..turn.clone() }).unwrap();
    let plain = harness.add(turn).unwrap();
    harness.run_to_end();
    assert_eq!([plain, salted].map(|id| harness.records[&id].cached_tokens), [Some(20), Some(0)]);
}

#[test]
fn a_long_prompt_is_cut_into_chunks_that_follow_the_decodes() {
    let mut harness = Harness::new(capacity(100, 4, 8), 8);
    let decoding = harness.add(request(vec![0; 2], 20)).unwrap();
    harness.turn();
    let long = harness.add(request(vec![1; 30], 1)).unwrap();
    for _ in 0..4 {
        harness.turn();
        let spans = harness.steps.last().unwrap().spans.iter();
        assert_eq!(spans.map(|span| (span.request, span.tokens.len())).collect::<Vec<_>>(), [(decoding, 1), (long, 7)]);
    }
}

#[test]
fn two_requests_that_cannot_both_fit_need_one_preemption() {
    let mut harness = Harness::new(capacity(20, 4, 64), 8);
    for token in 0..2 {
        harness.add(request(vec![token; 10], 70)).unwrap();
    }
    harness.run_to_end();
    assert_eq!(harness.scheduler.load().preemptions, 1);
    assert!(harness.records.values().all(|record| record.output == record.expected().0));
}

#[test]
fn the_least_recently_used_prefix_is_evicted_from_its_end() {
    let mut harness = Harness::new(capacity(6, 4, 64), 8);
    let mut cached_tokens = |prompt| harness.complete(request(prompt, 1)).cached_tokens.unwrap();
    assert_eq!([vec![0; 9], vec![1; 9], [0, 1, 1].repeat(3)].map(&mut cached_tokens), [0, 0, 0]);
    assert_eq!([vec![1; 9], vec![0; 9]].map(&mut cached_tokens), [8, 4]);
}

#[test]
fn a_request_that_can_never_run_is_refused_with_the_sizes() {
    let mut harness = Harness::new(capacity(5, 4, 64), 8);
    let mut refusal = |prompt, max_tokens| harness.add(request(prompt, max_tokens)).unwrap_err();
    assert_eq!(refusal(vec![], 1), Refusal::EmptyPrompt);
    assert_eq!(refusal(vec![0, 2], 1), Refusal::UnknownToken { token: 2, vocab_size: 2 });
    assert_eq!(refusal(vec![0; 15], 6), Refusal::CacheSize { prompt: 15, output: 6, limit: 20 });
    assert_eq!(refusal(vec![0], usize::MAX), Refusal::ContextLength { prompt: 1, output: usize::MAX, limit: 1000 });
}

#[test]
fn logits_that_are_not_finite_end_only_their_own_request() {
    let mut harness = Harness::new(capacity(10, 4, 64), 8);
    let [broken, _] = [0, 1].map(|token| harness.add(request(vec![token; 3], 5)).unwrap());
    let scheduler = &mut harness.scheduler;
    scheduler.schedule(&Default::default()).unwrap();
    scheduler.apply(Outcome {
        picks: vec![Pick { request: broken, position: 3, token: Err(NotFinite) }],
        ..Outcome::default()
    });
    assert_eq!(scheduler.take_events().last(), Some((broken, Event::Finished(Finish::NotFinite))));
    assert_eq!((scheduler.load().running, scheduler.load().held_blocks), (1, 1));
}

#[test]
fn a_pipelines_steps_take_like_parts_of_the_streams_and_of_a_prompt() {
    let mut harness = Harness::new(Capacity { steps_in_flight: 2, ..capacity(1000, 4, 512) }, 16);
    (0..8).for_each(|_| _ = harness.add(request(vec![0; 2], 100)).unwrap());
    harness.turn();
    let long = harness.add(request(vec![1; 640], 1)).unwrap();
    (0..3).for_each(|_| _ = harness.turn());
    let parts = |step: &Step| {
        let prompt = step.spans.iter().find(|span| span.request == long).unwrap().tokens.len();
        (step.token_count() - prompt, prompt)
    };
    assert_eq!(Vec::from_iter(harness.steps[1..].iter().map(parts)), [(4, 80), (4, 70), (4, 62), (4, 54)]);
}
