//! Groups neighbouring threads into *teams*, so that no thread has to deal with all others in a job.
//!
//! A team counts its finished tasks in one word. A thread steals from its own team, and then from one member of each
//! other team. Stolen tasks can be stolen again, so they reach any thread in two moves.

use std::ops::Range;

use crate::tile::even_part;
use crate::topology::Seat;

/// This is the usual number of cores with one L3 cache, and about the square root of a large machine's cores.
const MAX_TEAM_THREADS: usize = 8;

pub(super) struct Teams {
    pub count: usize,
    members: Box<[Member]>,
}

struct Member {
    team: usize,
    /// These are the threads that it steals from, the nearest first.
    victims: Box<[usize]>,
}

impl Teams {
    pub fn new(seats: &[Seat]) -> Self {
        let teams = divide(seats);
        let member = |team: usize, me: usize| {
            let own = &teams[team];
            let others = teams[team + 1..].iter().chain(&teams[..team]);
            let mut far = Vec::from_iter(others.map(|other| other.start + (me - own.start) % other.len()));
            far.sort_by_key(|&other| (seats[other].node != seats[me].node, seats[other].cache != seats[me].cache));
            Member { team, victims: (me + 1..own.end).chain(own.start..me).chain(far).collect() }
        };
        let threads = teams.iter().enumerate().flat_map(|(team, own)| own.clone().map(move |me| (team, me)));
        Self { count: teams.len(), members: threads.map(|(team, me)| member(team, me)).collect() }
    }

    pub fn threads(&self) -> usize {
        self.members.len()
    }

    pub fn team(&self, thread: usize) -> usize {
        self.members[thread].team
    }

    pub fn victims(&self, thread: usize) -> impl Iterator<Item = usize> {
        self.members[thread].victims.iter().copied()
    }
}

/// Splits the threads of a large cache into equal teams, and joins those of small caches on one node.
fn divide(seats: &[Seat]) -> Vec<Range<usize>> {
    let mut teams: Vec<Range<usize>> = Vec::new();
    for cache in seats.chunk_by(|a, b| (a.node, a.cache) == (b.node, b.cache)) {
        let start = teams.last().map_or(0, |last| last.end);
        match teams.last_mut() {
            Some(last) if seats[last.start].node == cache[0].node && last.len() + cache.len() <= MAX_TEAM_THREADS => {
                last.end += cache.len();
            }
            _ => {
                let parts = cache.len().div_ceil(MAX_TEAM_THREADS);
                let ranges = (0..parts).map(|part| even_part(cache.len(), parts, part));
                teams.extend(ranges.map(|range| start + range.start..start + range.end));
            }
        }
    }
    teams
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_steals_from_its_cache_then_its_node_then_the_rest() {
        let seats = |per_cache: usize| {
            Vec::from_iter((0..48).map(|own| Seat { node: own / 24, cache: own / per_cache, cpus: Vec::new() }))
        };
        let victims = Vec::from_iter(Teams::new(&seats(12)).victims(20));
        assert_eq!(victims, [21, 22, 23, 18, 19, 14, 2, 8, 26, 32, 38, 44]);
        assert_eq!(divide(&seats(1)), [0..8, 8..16, 16..24, 24..32, 32..40, 40..48]);
    }
}
