//! A *run* is what a step records between two copies: kernels and calls of libraries, on one or more *branches*.
//!
//! Each branch is a CUDA stream. All of them start after what came before the run, and have ended before what follows
//! it. In between, only signals order them.

use std::io;
use std::sync::Arc;

use flowrig_device::meter::{self, TimedLaunch, Unit};

use super::Cost;
use crate::driver::{Context, Graph, Queue};
use crate::kernel::Kernels;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Branch {
    #[default]
    Main,
    /// The second nano-batch of a step runs here.
    Second,
    /// Rows travel between ranks here.
    Exchanges,
}

/// Has the queue of each branch.
pub(super) struct Queues([Queue; 3]);

impl Queues {
    pub fn new(context: &Arc<Context>) -> io::Result<Self> {
        Ok(Self([Queue::new(context)?, Queue::new(context)?, Queue::new(context)?]))
    }

    pub fn main(&self) -> &Queue {
        self.of(Branch::Main)
    }

    fn of(&self, branch: Branch) -> &Queue {
        &self.0[branch as usize]
    }
}

/// Makes a library put its work into a queue.
pub(super) type Call = Box<dyn Fn(&Queue) -> io::Result<()> + Send>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Node {
    Launch {
        kernel: u32,
        ctas: u32,
        argument_bytes: u32,
        may_start_early: bool,
    },
    Call {
        key_bytes: u32,
    },
    Signal,
    /// This waits for the signal with so many others before it.
    Wait(u32),
}

/// All that tells one run from another.
#[derive(Default, PartialEq, Eq, Hash)]
pub(super) struct Key {
    nodes: Vec<(Branch, Node)>,
    /// The arguments of the launches and the keys of the calls, in their order.
    bytes: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Run {
    pub key: Key,
    costs: Vec<Cost>,
    calls: Vec<Call>,
    signals: u32,
    /// These are the branches beside the main one that have a node.
    forks: Vec<Branch>,
}

/// One launch of a kernel.
pub(super) struct Launch<'a> {
    pub kernel: usize,
    pub ctas: usize,
    pub arguments: &'a [u8],
    /// Whether it may start while the kernel before it on its branch runs (programmatic dependent launch).
    pub may_start_early: bool,
    pub cost: Cost,
}

impl Run {
    fn push(&mut self, branch: Branch, node: Node, bytes: &[u8]) {
        if branch != Branch::Main && !self.forks.contains(&branch) {
            self.forks.push(branch);
        }
        self.key.nodes.push((branch, node));
        self.key.bytes.extend_from_slice(bytes);
    }

    pub fn add_launch(&mut self, branch: Branch, Launch { kernel, ctas, arguments, may_start_early, cost }: Launch) {
        let [kernel, ctas, argument_bytes] = [kernel, ctas, arguments.len()].map(|number| number as u32);
        self.push(branch, Node::Launch { kernel, ctas, argument_bytes, may_start_early }, arguments);
        self.costs.push(cost);
    }

    pub fn add_call(&mut self, branch: Branch, key: &[u8], call: Call) {
        self.push(branch, Node::Call { key_bytes: key.len() as u32 }, key);
        self.calls.push(call);
    }

    /// Returns the number of the signal.
    pub fn add_signal(&mut self, branch: Branch) -> u32 {
        self.push(branch, Node::Signal, &[]);
        self.signals += 1;
        self.signals - 1
    }

    pub fn add_wait(&mut self, branch: Branch, signal: u32) {
        self.push(branch, Node::Wait(signal), &[]);
    }

    pub fn calls(&self) -> usize {
        self.calls.len()
    }

    /// Makes this run differ from one with the same nodes and other `bytes`.
    pub fn extend_key(&mut self, bytes: &[u8]) {
        self.key.bytes.extend_from_slice(bytes);
    }

    fn kernels(&self) -> impl Iterator<Item = usize> {
        self.key.nodes.iter().filter_map(|(_, node)| match *node {
            Node::Launch { kernel, .. } => Some(kernel as usize),
            _ => None,
        })
    }

    /// Sends each node to the queue of its branch, and calls `after` when it has.
    fn send_nodes<'a>(
        &self,
        queue_of: impl Fn(Branch) -> &'a Queue,
        kernels: &Kernels,
        mut after: impl FnMut() -> io::Result<()>,
    ) -> io::Result<()> {
        let mut bytes = &self.key.bytes[..];
        let mut take = |len: u32| bytes.split_off(..len as usize).expect("they were pushed");
        let mut calls = self.calls.iter();
        let mut signals = Vec::new();
        for &(branch, node) in &self.key.nodes {
            let queue = queue_of(branch);
            match node {
                Node::Launch { kernel, ctas, argument_bytes, may_start_early } => {
                    let function = kernels.function(kernel as usize);
                    queue.launch(function, ctas as usize, take(argument_bytes), may_start_early)?;
                }
                Node::Call { key_bytes } => {
                    take(key_bytes);
                    calls.next().expect("it was pushed")(queue)?;
                }
                Node::Signal => signals.push(queue.signal()?),
                Node::Wait(signal) => queue.wait_for(&signals[signal as usize])?,
            }
            after()?;
        }
        Ok(())
    }

    fn fork_and_join(&self, queues: &Queues, kernels: &Kernels) -> io::Result<()> {
        let main = queues.main();
        let mut forks = self.forks.iter().map(|&branch| queues.of(branch));
        forks.clone().try_for_each(|fork| fork.wait_for(&main.signal()?))?;
        // The branches are joined after a failure too, or the end of a capture would fail and hide the cause.
        let sent = self.send_nodes(|branch| queues.of(branch), kernels, || Ok(()));
        sent.and(forks.try_for_each(|fork| main.wait_for(&fork.signal()?)))
    }

    pub fn send(&self, queues: &Queues, kernels: &mut Kernels) -> io::Result<()> {
        kernels.load(self.kernels())?;
        self.fork_and_join(queues, kernels)
    }

    pub fn capture(&self, queues: &Queues, kernels: &mut Kernels) -> io::Result<Graph> {
        kernels.load(self.kernels())?;
        queues.main().capture(|| self.fork_and_join(queues, kernels))
    }

    /// Sends all nodes to one queue with an event on both sides of each, waits for them, and notes the kernels' times.
    pub fn time_each(&self, queue: &Queue, kernels: &mut Kernels) -> io::Result<()> {
        kernels.load(self.kernels())?;
        // The events are made first, so that the host stays ahead of the GPU. Its delays would count as the kernels'.
        let mut unused = self.key.nodes.iter().map(|_| queue.new_event()).collect::<io::Result<Vec<_>>>()?;
        let mut events = vec![queue.mark()?];
        let mark = || queue.record(unused.pop().expect("each node has an event")).map(|event| events.push(event));
        self.send_nodes(|_| queue, kernels, mark)?;

        let launches = events.windows(2).zip(&self.key.nodes).filter(|(_, own)| matches!(own.1, Node::Launch { .. }));
        let mut timed = Vec::new();
        for (((around, _), kernel), cost) in launches.zip(self.kernels()).zip(&self.costs) {
            let &Cost { bytes, operations, is_integer, shape } = cost;
            let seconds = around[1].seconds_since(&around[0])?;
            let unit = if is_integer { Unit::Integers } else { Unit::Matrices };
            timed.push(TimedLaunch { kernel: kernels.label(kernel), shape, seconds, bytes, operations, unit });
        }
        meter::note(timed);
        Ok(())
    }
}
