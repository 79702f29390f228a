//! The order in which requests start: priorities, fairness between clients, and pauses.

use flowrig_scheduler::{Claim, Pause, Request, RequestId, Want};

use crate::harness::{Harness, capacity};

fn add(harness: &mut Harness, claim: Claim, max_tokens: usize) -> RequestId {
    let cache_salt = harness.records.len().to_string();
    harness.add(Request { prompt: vec![0; 6], max_tokens, cache_salt, claim, ..Request::default() }).unwrap()
}

fn claim(client: u32, priority: i64) -> Claim {
    Claim { client, priority, sibling: 0 }
}

/// Runs to the end. Returns the claims in the order in which their requests started.
fn starts(mut harness: Harness) -> Vec<Claim> {
    let earlier = harness.steps.len();
    harness.run_to_end();
    let spans = harness.steps[earlier..].iter().flat_map(|step| &step.spans).filter(|span| span.start == 0);
    spans.map(|span| harness.records[&span.request].request.claim).collect()
}

#[test]
fn clients_take_turns_whatever_priority_they_claim_and_however_long_they_were_idle() {
    let mut harness = Harness::new(capacity(100, 4, 64), 1);
    (0..30).for_each(|_| _ = add(&mut harness, claim(0, -9), 1));
    (0..20).for_each(|_| _ = harness.turn());
    (0..3).for_each(|_| _ = add(&mut harness, claim(1, 0), 1));
    assert_eq!(starts(harness).iter().map(|claim| claim.client).take(7).collect::<Vec<_>>(), [1, 0, 1, 0, 1, 0, 0]);
}

#[test]
fn a_lower_priority_number_goes_first_and_a_high_one_gives_way_to_every_client() {
    let mut harness = Harness::new(capacity(100, 4, 64), 1);
    for claim in [claim(1, 5), claim(0, 0), claim(0, 0), claim(0, -1)] {
        add(&mut harness, claim, 1);
    }
    assert_eq!(starts(harness), [claim(0, -1), claim(0, 0), claim(0, 0), claim(1, 5)]);
}

#[test]
fn an_urgent_request_takes_the_place_of_a_background_one() {
    for (blocks, max_running) in [(100, 2), (6, 8)] {
        let mut harness = Harness::new(capacity(blocks, 4, 64), max_running);
        let background = [0; 2].map(|_| add(&mut harness, claim(0, 1), 15));
        harness.turn();
        let urgent = add(&mut harness, claim(0, 0), 1);
        harness.turn();
        assert!(harness.records[&urgent].finish.is_some());
        harness.run_to_end();
        assert!(background.iter().all(|id| harness.records[id].output == harness.records[id].expected().0));
    }
}

#[test]
fn a_client_with_long_requests_in_every_place_gives_up_half_of_them() {
    let mut harness = Harness::new(capacity(500, 4, 64), 4);
    (0..4).for_each(|_| _ = add(&mut harness, claim(0, 0), 90));
    (0..20).for_each(|_| _ = harness.turn());
    (0..4).for_each(|_| _ = add(&mut harness, claim(1, 0), 90));
    (0..40).for_each(|_| _ = harness.turn());
    let clients =
        harness.steps.last().unwrap().spans.iter().map(|span| harness.records[&span.request].request.claim.client);
    assert_eq!((Vec::from_iter(clients), harness.scheduler.load().preemptions), (vec![0, 0, 1, 1], 2));
}

#[test]
fn a_request_does_not_wait_for_all_the_choices_of_an_earlier_one() {
    let mut harness = Harness::new(capacity(100, 4, 64), 1);
    (1..100).for_each(|sibling| _ = add(&mut harness, Claim { sibling, ..Claim::default() }, 1));
    add(&mut harness, Claim::default(), 1);
    assert_eq!(starts(harness).iter().position(|claim| claim.sibling == 0), Some(15));
}

#[test]
fn a_paused_request_gives_up_its_place_only_when_another_needs_it() {
    let mut harness = Harness::new(capacity(100, 4, 64), 1);
    let paused = add(&mut harness, Claim::default(), 9);
    harness.turn();
    harness.set_pause(paused, Some(Pause::Indefinite));
    assert!(!harness.turn() && harness.scheduler.load().running == 1);
    let other = add(&mut harness, Claim::default(), 2);
    harness.set_pause(paused, Some(Pause::Brief));
    assert!(!harness.turn());
    harness.set_pause(paused, Some(Pause::Indefinite));
    while harness.turn() {}
    assert_eq!([paused, other].map(|id| harness.records[&id].output.len()), [1, 2]);
    assert_eq!(harness.scheduler.load().held_blocks, 0);
    harness.set_pause(paused, None);
    harness.run_to_end();
}

#[test]
fn stop_tokens_are_banned_up_to_the_minimum_and_runs_at_their_last_token() {
    let mut harness = Harness::new(capacity(100, 4, 64), 8);
    let banned_runs = std::sync::Arc::new([vec![0, 8], vec![1, 0, 9]].into_iter().collect());
    let base = Request { prompt: vec![1], max_tokens: 5, min_tokens: 2, stop_tokens: vec![7], ..Request::default() };
    for generated in [vec![], vec![0], vec![1, 0]] {
        harness.add(Request { generated, banned_runs: Clone::clone(&banned_runs), ..base.clone() }).unwrap();
    }
    harness.turn();
    let banned = harness.steps[0].spans.iter().map(|span| match &span.queries[0].want {
        Want::Sample(draw) => draw.banned.clone(),
        Want::Score(_) => unreachable!(),
    });
    // Those that have begun elsewhere go first.
    assert_eq!(banned.collect::<Vec<_>>(), [vec![8, 7], vec![8, 9], vec![7]]);
}
