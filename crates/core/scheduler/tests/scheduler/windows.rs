//! Block tables with sliding windows.

use flowrig_scheduler::{Capacity, Refusal, Request};

use crate::harness::{Harness, capacity};

fn with_windows(blocks: usize, windows: &[Option<usize>]) -> Capacity {
    Capacity { windows: windows.to_vec(), ..capacity(blocks, 2, 4) }
}

fn request(prompt: Vec<u32>, max_tokens: usize) -> Request {
    Request { prompt, max_tokens, ..Request::default() }
}

#[test]
fn a_window_lets_a_sequence_outgrow_the_pool() {
    let mut harness = Harness::new(with_windows(6, &[Some(6)]), 1);
    let id = harness.add(request(vec![1; 60], 40)).unwrap();
    harness.run_to_end();
    assert_eq!(harness.records[&id].output, harness.records[&id].expected().0);
    assert_eq!(harness.tokens_computed(), 99);
}

#[test]
fn full_layers_get_the_blocks_that_windows_do_not_need() {
    let mut harness = Harness::new(with_windows(32, &[Some(6), None, Some(6)]), 1);
    assert_eq!(harness.add(request(vec![1; 30], 11)), Err(Refusal::CacheSize { prompt: 30, output: 11, limit: 40 }));
    harness.add(request(vec![1; 30], 10)).unwrap();
    harness.run_to_end();
    assert_eq!(harness.scheduler.load().preemptions, 0);
}

#[test]
fn a_prefix_is_reused_although_its_first_window_blocks_are_gone() {
    // The pool holds 20 full blocks, and only half as many for the window.
    let mut harness = Harness::new(with_windows(32, &[None, Some(6)]), 1);
    let prompt = |len: u32| (0..len).map(|index| index % 3 % 2).collect();
    let mut cached_tokens = |prompt| harness.complete(request(prompt, 1)).cached_tokens.unwrap();
    assert_eq!(cached_tokens(prompt(40)), 0);
    assert_eq!(cached_tokens(prompt(43)), 40);
    assert_eq!(cached_tokens(prompt(9)), 0, "the window's blocks at that place were evicted");
}

#[test]
fn what_a_long_prompts_windows_pass_does_not_push_out_other_prefixes() {
    // The long prompt fills 160 blocks, but holds only about 60 at its end.
    let mut harness = Harness::new(with_windows(100, &[None, Some(6), Some(6), Some(6)]), 1);
    let cached_tokens = [vec![0; 11], vec![1; 80], vec![0; 11]]
        .map(|prompt| harness.complete(request(prompt, 1)).cached_tokens.unwrap());
    assert_eq!(cached_tokens, [0, 0, 10]);
}
