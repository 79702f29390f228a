//! Builds the graphs of runs that exchange rows with other ranks.
//!
//! NCCL requires all ranks to capture a transfer together, and to replay only what they have captured together. A run
//! may recur on one rank and not on another, since they have different heads. So the hosts tell each other the hashes
//! of their runs, and a graph is found by all of those. That takes one short message, and waits for no GPU.

use std::hash::{BuildHasher, RandomState};
use std::io;

use super::graphs::Graphs;
use super::run::{Queues, Run};
use crate::kernel::Kernels;

/// Returns the bytes of all ranks, given this one's.
pub(super) type Share = Box<dyn Fn(&[u8]) -> io::Result<Vec<u8>> + Send>;

pub(super) struct JointGraphs {
    /// These have no other runs, so all ranks build and drop the same graphs.
    graphs: Graphs,
    hasher: RandomState,
    share: Share,
}

impl JointGraphs {
    pub fn new(share: Share) -> Self {
        Self { graphs: Graphs::default(), hasher: RandomState::new(), share }
    }

    pub fn run(&mut self, queues: &Queues, kernels: &mut Kernels, mut run: Run) -> io::Result<()> {
        let own = [run.calls() as u64, self.hasher.hash_one(&run.key)];
        let all = (self.share)(bytemuck::bytes_of(&own))?;
        if !all.chunks(size_of_val(&own)).all(|other| other.starts_with(bytemuck::bytes_of(&own[0]))) {
            return Err(io::Error::other("the ranks have recorded different exchanges, which is a bug in flowrig"));
        }
        run.extend_key(&all);
        self.graphs.run(queues, kernels, run)
    }
}
