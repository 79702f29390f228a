//! Records a step's kernels and copies, and sends them to the GPU in order.
//!
//! A run of kernels that has been seen before, with the same grids and arguments, is replayed as one CUDA graph.
//! Kernels therefore find all that changes from one decode step to the next in *tables*, which are uploaded before
//! them.

mod graphs;
mod joint;
mod run;
mod staging;
mod tables;

use std::io;
use std::sync::Arc;

use bytemuck::Pod;
use flowrig_device::meter;

use self::graphs::Graphs;
use self::joint::{JointGraphs, Share};
pub(crate) use self::run::Branch;
use self::run::{Call, Launch, Queues, Run};
use self::staging::{Staged, Staging};
use self::tables::Tables;
use crate::driver::{Address, Context, Event, Queue};
use crate::gpu::Gpu;
use crate::kernel::{Kernel, Kernels};

/// The least work that a launch has to do, which its time is compared with.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cost {
    pub bytes: usize,
    /// The multiplications and additions on tensor cores.
    pub operations: usize,
    pub is_integer: bool,
    /// A product gives its numbers of inputs and outputs, so that each shape is timed by itself.
    pub shape: Option<[usize; 2]>,
}

impl Cost {
    pub fn moving(bytes: usize) -> Self {
        Self { bytes, ..Self::default() }
    }
}

enum Command {
    Run(Run),
    Call(Call),
    Upload(Address, Staged),
    Download(Address, Staged),
}

/// Bytes that are on their way to the host. They have arrived once the step that asked for them has ended.
pub(crate) struct Readback(Option<Staged>);

impl Readback {
    pub fn values<T: Pod>(&self) -> Vec<T> {
        self.0.as_ref().map(Staged::values).unwrap_or_default()
    }
}

/// A point on one branch that others can wait for.
#[derive(Clone, Copy)]
pub(crate) struct Signal {
    run: u64,
    number: u32,
}

pub(crate) struct Stream {
    /// This comes first, since dropping it waits for the GPU.
    queues: Queues,
    pub context: Arc<Context>,
    pub gpu: Gpu,
    pub kernels: Kernels,
    commands: Vec<Command>,
    /// Kernels are recorded on this branch.
    branch: Branch,
    /// If they share the GPU with another branch's, they take only so many multiprocessors.
    share: Option<usize>,
    /// This counts the runs that have begun.
    runs: u64,
    tables: Tables,
    lists: Tables,
    staging: Staging,
    graphs: Graphs,
    joint_graphs: Option<JointGraphs>,
    /// Recording cannot fail, so the first error waits here for the next flush.
    failure: Option<io::Error>,
}

impl Stream {
    pub fn open(gpu: &Gpu) -> io::Result<Self> {
        let context = Context::open(&gpu.properties)?;
        context.watch(gpu.timeout)?;
        Ok(Self {
            queues: Queues::new(&context)?,
            gpu: gpu.clone(),
            kernels: Kernels::new(&context, gpu),
            commands: Vec::new(),
            branch: Branch::Main,
            share: None,
            runs: 0,
            tables: Tables::default(),
            lists: Tables::default(),
            staging: Staging::default(),
            graphs: Graphs::default(),
            joint_graphs: None,
            failure: None,
            context,
        })
    }

    fn defer<T>(&mut self, result: io::Result<T>) -> Option<T> {
        result.map_err(|error| _ = self.failure.get_or_insert(error)).ok()
    }

    /// Records a launch of so many CTAs, unless there are none.
    pub fn launch<A: Pod>(&mut self, kernel: Kernel<A>, ctas: usize, arguments: &A, cost: Cost) {
        if ctas == 0 {
            return;
        }
        // A kernel that starts early holds multiprocessors while it waits, which the other branch could use.
        let may_start_early = self.gpu.overlaps_kernels() && self.share.is_none();
        let launch =
            Launch { kernel: kernel.index, ctas, arguments: bytemuck::bytes_of(arguments), may_start_early, cost };
        self.record(|run, branch| run.add_launch(branch, launch));
    }

    /// Records a call that makes a library put work into a queue. A graph replays that work without the call, so the
    /// `key` must hold all that the work depends on.
    pub fn call(&mut self, key: &[u8], call: impl Fn(&Queue) -> io::Result<()> + Send + 'static) {
        self.record(|run, branch| run.add_call(branch, key, Box::new(call)));
    }

    /// Records a call that no graph may hold. It ends a run of kernels.
    pub fn call_between_runs(&mut self, call: impl Fn(&Queue) -> io::Result<()> + Send + 'static) {
        self.commands.push(Command::Call(Box::new(call)));
    }

    /// From now on, a run with calls is launched together with those of other ranks, which must all end their runs
    /// between the same calls.
    pub fn agree_on_graphs(&mut self, share: Share) {
        self.joint_graphs = Some(JointGraphs::new(share));
    }

    fn record<T>(&mut self, add: impl FnOnce(&mut Run, Branch) -> T) -> T {
        if !matches!(self.commands.last(), Some(Command::Run(_))) {
            self.commands.push(Command::Run(Run::default()));
            self.runs += 1;
        }
        let Some(Command::Run(run)) = self.commands.last_mut() else { unreachable!("it was just pushed") };
        add(run, self.branch)
    }

    pub fn branch(&self) -> Branch {
        self.branch
    }

    /// Records what follows on this branch. Copies belong to none: they come after all that was recorded before them.
    pub fn switch_to(&mut self, branch: Branch) {
        self.branch = branch;
    }

    /// Returns the point that the current branch has come to.
    pub fn signal(&mut self) -> Signal {
        let number = self.record(Run::add_signal);
        Signal { run: self.runs, number }
    }

    /// Makes the current branch wait for a signal. That of an earlier run has already been given.
    pub fn wait_for(&mut self, signal: Signal) {
        if signal.run == self.runs && matches!(self.commands.last(), Some(Command::Run(_))) {
            self.record(|run, branch| run.add_wait(branch, signal.number));
        }
    }

    /// Limits the kernels that follow to so many multiprocessors, so that another branch has the rest.
    pub fn set_share(&mut self, multiprocessors: Option<usize>) {
        self.share = multiprocessors;
    }

    /// Returns how many multiprocessors a grid should be made for.
    pub fn multiprocessors(&self) -> usize {
        self.share.unwrap_or(self.gpu.properties.multiprocessors)
    }

    /// Returns where kernels find `values` until the step ends. The address goes into their arguments, so the table's
    /// length should be the same in all decode steps with equally many rows, or later tables move and no graph is
    /// reused.
    pub fn table<T: Pod>(&mut self, values: &[T]) -> Address {
        let added = self.tables.add(&self.context, bytemuck::cast_slice(values));
        self.defer(added).unwrap_or_default()
    }

    /// Does the same for values of any length, such as a block table. The address goes into a table, and not into a
    /// kernel's arguments.
    pub fn list<T: Pod>(&mut self, values: &[T]) -> Address {
        let added = self.lists.add(&self.context, bytemuck::cast_slice(values));
        self.defer(added).unwrap_or_default()
    }

    /// Returns a table with the address and the number of some tasks, which is a `List` to a kernel.
    pub fn tasks<T: Pod>(&mut self, tasks: &[T]) -> Address {
        let first = self.list(tasks);
        self.table(&[first, tasks.len() as u64])
    }

    /// Records a copy to the GPU. It ends a run of kernels, so it belongs before a step's first.
    pub fn write<T: Pod>(&mut self, to: Address, values: &[T]) {
        let staged = self.staging.copy_of(&self.context, bytemuck::cast_slice(values));
        let command = self.defer(staged).map(|staged| Command::Upload(to, staged));
        self.commands.extend(command.filter(|_| !values.is_empty()));
    }

    /// Records a copy to the host. It ends a run of kernels, so it belongs after a step's last.
    pub fn request(&mut self, from: Address, bytes: usize) -> Readback {
        let staged = self.staging.reserve(&self.context, bytes);
        let staged = self.defer(staged).filter(|_| bytes > 0);
        self.commands.extend(staged.clone().map(|staged| Command::Download(from, staged)));
        Readback(staged)
    }

    /// Waits for everything so far, and returns `len` values from the GPU.
    pub fn read<T: Pod>(&mut self, from: Address, len: usize) -> io::Result<Vec<T>> {
        let readback = self.request(from, len * size_of::<T>());
        self.flush()?.wait().map(|()| readback.values())
    }

    /// Says whether the GPU has finished all that it was sent.
    pub fn is_idle(&mut self) -> io::Result<bool> {
        self.staging.reclaim()
    }

    /// Sends what has been recorded, and returns the event of its end.
    pub fn flush(&mut self) -> io::Result<Arc<Event>> {
        self.upload_tables()?;
        let queue = self.queues.main();
        for command in std::mem::take(&mut self.commands) {
            match command {
                Command::Run(run) if run.calls() > 0 => {
                    let joint = self.joint_graphs.as_mut().expect("only ranks record calls");
                    joint.run(&self.queues, &mut self.kernels, run)?
                }
                Command::Call(call) => call(queue)?,
                Command::Run(run) if meter::is_timing() => run.time_each(queue, &mut self.kernels)?,
                Command::Run(run) => self.graphs.run(&self.queues, &mut self.kernels, run)?,
                Command::Upload(to, from) => queue.upload(to, &from.page, from.offset, from.bytes)?,
                Command::Download(from, to) => queue.download(from, &to.page, to.offset, to.bytes)?,
            }
        }
        let end = Arc::new(queue.mark()?);
        self.staging.retire(Arc::clone(&end)).map(|()| end)
    }

    /// Flushes, and lets the next step overwrite the tables.
    pub fn end_step(&mut self) -> io::Result<Arc<Event>> {
        let end = self.flush();
        self.tables.clear();
        self.lists.clear();
        end
    }

    /// Runs the kernels that `record` launches as a graph, once to warm up and then again, and returns the seconds that
    /// the second run takes.
    pub fn time(&mut self, record: impl FnOnce(&mut Self)) -> io::Result<f64> {
        self.flush()?;
        record(self);
        self.time_recorded()
    }

    /// Does the same for the kernels that have been recorded since the last flush.
    pub fn time_recorded(&mut self) -> io::Result<f64> {
        self.upload_tables()?;
        let Some(Command::Run(run)) = self.commands.pop() else { unreachable!("kernels were launched") };
        let graph = run.capture(&self.queues, &mut self.kernels)?;
        let queue = self.queues.main();
        queue.launch_graph(&graph)?;
        let start = queue.mark()?;
        queue.launch_graph(&graph)?;
        queue.mark()?.seconds_since(&start)
    }

    fn upload_tables(&mut self) -> io::Result<()> {
        self.failure.take().map_or(Ok(()), Err)?;
        for (to, bytes) in self.tables.take_new().chain(self.lists.take_new()) {
            let from = self.staging.copy_of(&self.context, bytes)?;
            self.queues.main().upload(to, &from.page, from.offset, from.bytes)?;
        }
        Ok(())
    }
}
