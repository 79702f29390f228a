//! Decides where each thread may run.
//!
//! Processes in different containers cannot tell each other which cores they have taken. So a pool always loads all its
//! cores evenly, and any number of pools then do too. With a thread for each core, each is pinned. With fewer, the
//! threads are spread over the NUMA nodes in proportion, and the system finds each a free core of its node.

use super::{Core, CoreShare, Topology, system};

/// Where one thread runs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Seat {
    /// Threads with the same node and cache are near each other.
    pub node: usize,
    pub cache: usize,
    /// If this is empty, the thread may run anywhere.
    pub cpus: Vec<usize>,
}

impl Seat {
    /// Moves the calling thread here.
    pub fn take(&self) {
        if !self.cpus.is_empty() {
            system::pin(&self.cpus);
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Seating {
    pub seats: Vec<Seat>,
    /// The nodes in the order of their seats, or none unless each has a thread that keeps to it.
    pub nodes: Vec<usize>,
}

impl Seating {
    pub fn anywhere(threads: usize) -> Self {
        Self { seats: vec![Seat::default(); threads], nodes: Vec::new() }
    }

    /// Seats `threads` on a share of the `allowed` cores.
    pub fn new(threads: usize, allowed: &[Core], share: CoreShare) -> Self {
        let cores = share.of(allowed);
        if threads > cores.iter().map(|core| core.cpus.len()).sum() {
            return Self::anywhere(threads);
        }
        let nodes = Vec::from_iter(cores.chunk_by(|a, b| a.node == b.node));
        let mut has_thread = vec![false; nodes.len()];
        let mut seat = |thread: usize| {
            let part = &cores[thread * cores.len() / threads..((thread + 1) * cores.len()).div_ceil(threads)];
            let node = nodes.iter().position(|node| part.iter().all(|core| core.node == node[0].node));
            node.inspect(|&node| has_thread[node] = true);
            let (own, cache) = match node {
                _ if threads.is_multiple_of(cores.len()) => (part, part[0].cache),
                Some(node) => (nodes[node], 0),
                // A thread that falls between two nodes goes wherever a core is free.
                None => (cores, 0),
            };
            let cpus = own.iter().filter(|_| own.len() < allowed.len()).flat_map(|core| core.cpus.clone());
            Seat { node: part[0].node, cache, cpus: cpus.collect() }
        };
        let seats = (0..threads).map(&mut seat).collect();
        let is_spread = !has_thread.contains(&false);
        Self { seats, nodes: nodes.iter().filter(|_| is_spread).map(|node| node[0].node).collect() }
    }
}

impl CoreShare {
    /// Moves the calling thread to the seat that a pool of `threads` leaves free for the thread that runs its jobs.
    /// Threads that it starts later inherit that seat.
    pub fn enter(self, threads: usize) {
        Seating::new(threads, &Topology::detect().cores, self).seats[0].take();
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::two_sockets;
    use super::*;

    /// Returns each thread's lowest CPU and its number of CPUs, and the nodes that memory is placed on.
    fn seated(threads: usize, share: CoreShare) -> (Vec<(usize, usize)>, Vec<usize>) {
        let cores = Topology::read(two_sockets().path(), &Vec::from_iter(0..16)).cores;
        let Seating { seats, nodes } = Seating::new(threads, &cores, share);
        let describe = |seat: Seat| (seat.cpus.first().copied().unwrap_or(0), seat.cpus.len());
        (seats.into_iter().map(describe).collect(), nodes)
    }

    #[test]
    fn threads_are_pinned_if_they_fill_the_cores_and_else_keep_to_nodes() {
        let pinned = [0, 2, 4, 6, 1, 3, 5, 7].map(|cpu| (cpu, 2));
        assert_eq!(seated(8, CoreShare::ALL), (pinned.into(), vec![0, 1]));
        assert_eq!(seated(16, CoreShare::ALL).0, pinned.map(|seat| [seat; 2]).concat());
        assert_eq!(seated(4, CoreShare::ALL), (vec![(0, 8), (0, 8), (1, 8), (1, 8)], vec![0, 1]));
        assert_eq!(seated(3, CoreShare::ALL), (vec![(0, 8), (0, 0), (1, 8)], vec![0, 1]));
        // Many servers with one thread each must not all take the first node.
        assert_eq!(seated(1, CoreShare::ALL), (vec![(0, 0)], vec![]));
        assert_eq!(seated(17, CoreShare::ALL), (vec![(0, 0); 17], vec![]));
    }

    #[test]
    fn ranks_keep_to_their_own_cores() {
        assert_eq!(seated(3, CoreShare { index: 1, count: 2 }), (vec![(1, 8); 3], vec![1]));
        assert_eq!(seated(2, CoreShare { index: 1, count: 4 }), (vec![(4, 2), (6, 2)], vec![0]));
        assert_eq!(seated(1, CoreShare { index: 8, count: 9 }), (vec![(0, 0)], vec![]));
    }
}
