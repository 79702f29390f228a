//! Tests of the routing policies, request by request and on simulated fleets.

mod fleet;
mod retention;

use std::time::Duration;

use fleet::{Arrival, BLOCK_TOKENS, Fleet, ids};
use flowrig_router::routing::{Balancer, Policy, Prompt, PromptHasher, WorkerId};
use rand::prelude::*;

const DUAL_MAP: Policy = Policy::DualMap { first_token_target: Duration::from_secs(5) };
const FLEET: Fleet = Fleet { workers: 8, routers: 1, cache_blocks: 2000, tokens_per_second: 4000.0 };

fn arrival(index: usize, blocks: Vec<u32>) -> Arrival {
    Arrival { seconds: index as f64 / 4.0, tokens: blocks.len() * BLOCK_TOKENS, blocks, output_tokens: 200 }
}

fn prompt(blocks: &[u32]) -> Prompt {
    arrival(0, blocks.into()).prompt()
}

/// Routes a request that ends before the next one comes, and returns its worker.
fn visit(balancer: &mut Balancer, prompt: &Prompt, workers: &[WorkerId]) -> WorkerId {
    let ticket = balancer.choose(prompt, workers).unwrap();
    let worker = ticket.worker;
    balancer.end(ticket);
    worker
}

/// Returns interleaved conversations. Each begins with one of the system prompts, and has about `turns` turns.
fn conversations(system_prompts: u32, turns: u32) -> Vec<Arrival> {
    let mut rng = StdRng::seed_from_u64(1);
    let mut open = vec![Vec::new(); 150];
    let next = |index: usize| {
        let blocks: &mut Vec<u32> = open.choose_mut(&mut rng).unwrap();
        if blocks.is_empty() || rng.random_ratio(1, turns) {
            *blocks = vec![rng.random_range(0..system_prompts)];
        }
        blocks.extend((0..rng.random_range(1..5)).map(|_| rng.random::<u32>()));
        arrival(index, blocks.clone())
    };
    (0..2000).map(next).collect()
}

#[test]
fn conversations_keep_their_cache_and_all_workers_have_a_like_load() {
    for (system_prompts, routers) in [(1, 1), (3, 1), (40, 1), (1, 2)] {
        let arrivals = conversations(system_prompts, 3);
        let fleet = Fleet { routers, ..FLEET };
        let blind = fleet.run(Policy::RoundRobin, &arrivals);
        let aware = fleet.run(DUAL_MAP, &arrivals);
        let best = Fleet { workers: 1, cache_blocks: usize::MAX, ..FLEET }.run(Policy::RoundRobin, &arrivals).hit_rate;
        let gained = (aware.hit_rate - blind.hit_rate) / (best - blind.hit_rate);
        assert!(gained > if routers == 1 { 0.85 } else { 0.6 }, "{system_prompts}: {aware:?}, {blind:?}, {best}");
        assert!(aware.peak_loads.iter().all(|&load| load < 1.3), "{system_prompts}: {aware:?}");
        assert!(aware.p90_first_token_seconds < blind.p90_first_token_seconds);
    }
}

#[test]
fn unrelated_prompts_and_those_behind_a_hot_prefix_reach_all_workers_alike() {
    let kinds: [fn(u32) -> Vec<u32>; 3] = [|own| vec![own], |own| vec![0, 1, 2, own + 3], |_| vec![0, 1, 2]];
    for (workers, blocks) in [2, 8].into_iter().flat_map(|workers| kinds.map(|kind| (workers, kind))) {
        let arrivals = Vec::from_iter((0..100 * workers).map(|index| arrival(index, blocks(index as u32))));
        // Without output, the fleet is idle whenever a request comes, so its load tells nothing. One repeated prompt
        // may then stay on its worker.
        for output_tokens in [0, 200].into_iter().filter(|&output| output > 0 || blocks(0) != blocks(1)) {
            let arrivals = Vec::from_iter(arrivals.iter().map(|one| Arrival {
                output_tokens,
                blocks: one.blocks.clone(),
                ..*one
            }));
            let figures = Fleet { workers, tokens_per_second: 1e5, ..FLEET }.run(DUAL_MAP, &arrivals);
            assert!(figures.peak_loads[0] < 1.2, "{workers}: {figures:?}");
        }
    }
}

#[test]
fn a_lone_conversation_stays_where_it_is_though_it_is_all_the_traffic() {
    let mut balancer = Balancer::new(DUAL_MAP);
    let workers = ids(8);
    let first = visit(&mut balancer, &prompt(&[0]), &workers);
    for turns in 2..20 {
        assert_eq!(visit(&mut balancer, &prompt(&Vec::from_iter(0..turns)), &workers), first);
    }
}

#[test]
fn one_user_with_a_long_prompt_keeps_one_worker_through_short_turns_and_edits() {
    let mut balancer = Balancer::new(DUAL_MAP);
    let workers = ids(8);
    let mut visit_with = |tail: Vec<u32>| {
        let mut hasher = PromptHasher::new("");
        hasher.push_tokens((0..16_000).chain(tail));
        visit(&mut balancer, &hasher.finish(), &workers)
    };
    let first = visit_with(Vec::new());
    assert!((1..60).all(|turn| visit_with(vec![0; 50 * turn]) == first));
    assert!((1..60).all(|edit| visit_with(vec![edit; 2000]) == first));
}

#[test]
fn the_cached_worker_is_left_only_when_it_would_miss_the_target() {
    for (backlog_blocks, stays) in [(4, true), (40, false)] {
        let mut balancer = Balancer::new(DUAL_MAP);
        let workers = ids(2);
        let mut ticket = balancer.choose(&prompt(&[1, 2]), &workers).unwrap();
        let cached = ticket.worker;
        balancer.start(&mut ticket, Some(Duration::from_secs(1)));
        let _backlog = balancer.choose(&prompt(&Vec::from_iter(100..100 + backlog_blocks)), &[cached]);
        assert_eq!(visit(&mut balancer, &prompt(&[1, 2, 3]), &workers) == cached, stays);
    }
}

#[test]
fn a_worker_that_comes_or_goes_moves_only_its_own_prefixes() {
    let workers = ids(9);
    let mut moved = 0;
    for key in 0..900 {
        let fresh_router = |workers| visit(&mut Balancer::new(DUAL_MAP), &prompt(&[key]), workers);
        let before = fresh_router(&workers[..8]);
        let after = fresh_router(&workers);
        assert!(after == before || after == workers[8]);
        moved += usize::from(after != before);
    }
    assert!((70..130).contains(&moved), "{moved}");
}

#[test]
fn a_new_worker_gets_its_share_and_no_more() {
    let mut balancer = Balancer::new(DUAL_MAP);
    let workers = ids(4);
    (0..600).for_each(|key| _ = visit(&mut balancer, &prompt(&[key]), &workers[..3]));
    let share = (600..700).filter(|&key| visit(&mut balancer, &prompt(&[key]), &workers) == workers[3]).count();
    assert!((15..40).contains(&share), "{share}");
}

#[test]
fn a_restarted_worker_has_no_cache_and_no_load() {
    let mut balancer = Balancer::new(DUAL_MAP);
    let [old, other] = ids(2).try_into().unwrap();
    visit(&mut balancer, &prompt(&[1]), &[other]);
    let ticket = balancer.choose(&prompt(&[1, 2]), &[old]).unwrap();
    balancer.retire(old);
    balancer.end(ticket);
    assert_eq!(visit(&mut balancer, &prompt(&[1, 2, 3]), &[WorkerId::new("worker 0", 2), other]), other);
    assert!(balancer.choose(&prompt(&[1]), &[]).is_none());
}

#[test]
fn the_plain_policies_take_turns_and_avoid_the_busy() {
    let workers = ids(3);
    let same = prompt(&[1]);
    let mut balancer = Balancer::new(Policy::RoundRobin);
    assert_eq!([(); 4].map(|()| visit(&mut balancer, &same, &workers)), [0, 1, 2, 0].map(|index| workers[index]));
    let mut balancer = Balancer::new(Policy::LeastLoaded);
    let _busy = [0, 2].map(|index| balancer.choose(&same, &[workers[index]]));
    assert_eq!([(); 4].map(|()| visit(&mut balancer, &same, &workers)), [workers[1]; 4]);
}

#[test]
fn a_prompt_depends_on_its_salt_and_not_on_how_its_text_is_cut() {
    let text = Vec::from_iter((0..9000).map(|byte| byte as u8));
    let hash = |salt, text: &[u8], cut| {
        let mut hasher = PromptHasher::new(salt);
        text.chunks(cut).for_each(|part| hasher.push_text(part));
        hasher.finish()
    };
    assert_eq!(hash("", &text, 7), hash("", &text, 9000));
    assert_ne!(hash("", &text, 7), hash("tenant", &text, 7));
}

#[test]
fn ids_in_json_are_hashed_by_their_values_however_they_are_spaced() {
    let mixed = Vec::from_iter((0..8192).map(|index| (index * 3001) >> (index % 24)).chain([u32::MAX]));
    for ids in [mixed, vec![7; 8192], Vec::new()] {
        let mut expected = PromptHasher::new("");
        expected.push_tokens(ids.iter().copied());
        let expected = expected.finish();
        for json in [format!("[{ids:?}]"), format!("{ids:#?}"), format!("{ids:?}").replace(' ', "")] {
            let mut hasher = PromptHasher::new("");
            hasher.push_json_tokens(&json);
            assert_eq!(hasher.finish(), expected);
        }
    }
}
