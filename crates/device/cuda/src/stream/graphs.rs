//! Replays runs of kernels as CUDA graphs. A graph is found by the very launches that it consists of, so it can never
//! be stale.

use std::collections::{HashMap, HashSet};
use std::hash::BuildHasher;
use std::io;

use super::run::{Key, Queues, Run};
use crate::driver::Graph;
use crate::kernel::Kernels;

/// A graph takes memory on the GPU, so the one that was used longest ago gives way beyond this number.
const MAX_GRAPHS: usize = 128;
/// The runs that were seen only once are forgotten when there are this many.
const MAX_SEEN: usize = 4096;

#[derive(Default)]
pub(super) struct Graphs {
    /// Each graph has the value of `clock` at its last use.
    built: HashMap<Key, (Graph, u64)>,
    clock: u64,
    /// These are the hashes of runs that have been launched kernel by kernel.
    seen: HashSet<u64>,
}

impl Graphs {
    /// Launches a run. Building a graph takes longer than launching its kernels, and most steps with a prompt never
    /// recur, so a run becomes a graph only when it comes for the second time.
    pub fn run(&mut self, queues: &Queues, kernels: &mut Kernels, run: Run) -> io::Result<()> {
        let queue = queues.main();
        self.clock += 1;
        if let Some((graph, last_use)) = self.built.get_mut(&run.key) {
            *last_use = self.clock;
            return queue.launch_graph(graph);
        }
        if self.seen.len() == MAX_SEEN {
            self.seen.clear();
        }
        if self.seen.insert(self.built.hasher().hash_one(&run.key)) {
            return run.send(queues, kernels);
        }
        if self.built.len() == MAX_GRAPHS {
            let oldest = self.built.values().map(|&(_, last_use)| last_use).min();
            self.built.retain(|_, &mut (_, last_use)| Some(last_use) != oldest);
        }
        let graph = run.capture(queues, kernels)?;
        queue.launch_graph(&graph)?;
        self.built.insert(run.key, (graph, self.clock));
        Ok(())
    }
}
