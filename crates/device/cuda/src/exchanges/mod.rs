//! Carries out a program's exchanges from GPU to GPU. They are recorded like kernels, so the host does not wait.
//!
//! All transfers go through one communicator, and all ranks enqueue them in one order. Ranks therefore cannot wait for
//! each other in a circle, even where a host waits for its GPU, as the driver may do in any allocation.

mod kernels;
mod logits;
mod pipeline;
mod shuffle;
mod stage;
mod start;
mod sums;

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flowrig_device::Hosts;
use flowrig_program::{BufferId, Exchange, Operation, Program, Store};

use self::kernels::RowKernels;
use self::pipeline::Pipeline;
pub(crate) use self::shuffle::Mixer;
use self::stage::{Inboxes, Stage};
use self::sums::Sum;
use crate::model::Model;
use crate::stream::{Branch, Signal, Stream};

/// With this many rows for each multiprocessor, half a step's products are still bound by arithmetic, and its transfers
/// by bandwidth. It follows from the data sheets, and has not been measured.
const LARGE_STEP_ROWS: usize = 8;
/// When a rank stops, its GPU has this long to finish before its transfers are aborted.
const GRACE: Duration = Duration::from_secs(1);

/// What exchanges need on the GPU. It is made before the caches take the memory, and so before the ranks have met.
pub(crate) struct Resources {
    kernels: RowKernels,
    inboxes: Inboxes,
    pipeline: Pipeline,
}

impl Resources {
    pub fn bytes(program: &Program, step_tokens: usize) -> usize {
        2 * Inboxes::bytes_of_each(program, step_tokens) + Pipeline::bytes(program, step_tokens)
    }

    /// Returns `None` for a program without exchanges.
    pub fn new(stream: &mut Stream, program: &Program, step_tokens: usize) -> io::Result<Option<Self>> {
        if program.layout.ranks() == 1 {
            return Ok(None);
        }
        Ok(Some(Self {
            kernels: RowKernels::new(stream),
            inboxes: Inboxes::new(stream, program, step_tokens)?,
            pipeline: Pipeline::new(stream, program, step_tokens)?,
        }))
    }
}

/// A sum whose term has been recorded.
struct Started {
    term: BufferId,
    scatters: bool,
    is_computed: Signal,
    /// Whether the other microbatch's sum was open when this one was started.
    follows_another: bool,
}

pub(crate) struct Exchanges {
    stage: Stage,
    pipeline: Pipeline,
    /// These are the sums that have been started, oldest first.
    started: VecDeque<Started>,
    /// Whether large steps take their rows to the experts.
    shuffles: bool,
    /// Whether the last sum has left each rank with only its share of the rows.
    is_scattered: bool,
    pub large_step_rows: usize,
}

impl Exchanges {
    /// Connects the ranks, or returns `None` on all of them.
    pub fn open(
        stream: &mut Stream,
        program: &Program,
        Resources { kernels, inboxes, pipeline }: Resources,
        hosts: Arc<dyn Hosts>,
    ) -> io::Result<Option<Self>> {
        let Some(communicator) = start::connect(stream, program.layout, &*hosts)? else { return Ok(None) };
        let stage = Stage::new(program.layout, communicator, Arc::clone(&hosts), kernels, inboxes);
        let (ranks, voters) = (stage.ranks.clone(), Arc::clone(&hosts));
        stream.agree_on_graphs(Box::new(move |own| voters.share(ranks.clone(), own)));
        stream
            .context
            .wait_with(Box::new(move |is_done| hosts.wait(&mut || communicator.poll().and_then(|()| is_done()))));
        Ok(Some(Self {
            large_step_rows: (LARGE_STEP_ROWS * stream.gpu.properties.multiprocessors).max(stage.parts()),
            stage,
            pipeline,
            started: VecDeque::new(),
            shuffles: shuffle::saves_traffic(program),
            is_scattered: false,
        }))
    }

    pub fn run(
        &mut self,
        stream: &mut Stream,
        model: &Model,
        mixer: &mut Mixer,
        exchange: &Exchange,
        rows: Range<usize>,
    ) -> io::Result<()> {
        let buffers = &model.buffers;
        match *exchange {
            Exchange::StartSum { term, scatters } => {
                let follows_another = !self.started.is_empty();
                self.started.push_back(Started { term, scatters, is_computed: stream.signal(), follows_another });
            }
            Exchange::FinishSum { output, store } => self.finish_sum(stream, model, output, store, rows),
            Exchange::SpreadExperts { ref operations, ref owners } => {
                let [Operation::Project(router), Operation::Experts(experts)] = &**operations else {
                    unreachable!("the experts follow their router")
                };
                let shuffle = shuffle::Shuffle { stage: &self.stage, model, router, experts, owners };
                if std::mem::take(&mut self.is_scattered) {
                    return shuffle.run(stream, mixer, rows);
                }
                shuffle.mix(stream, mixer, rows.clone());
                let [term, output] = [experts.output, experts.input].map(|id| &buffers[id]);
                Sum { term, output, store: Store::Add, rows, scatters: false }.run(stream, &self.stage);
            }
            Exchange::Send(buffer) => self.pipeline.send(stream, &self.stage, &buffers[buffer], rows.end),
            Exchange::Receive(buffer) => self.pipeline.receive(stream, &self.stage, &buffers[buffer], rows.end),
            Exchange::GatherLogits { own, all } => {
                let all = all.map(|all| &buffers[all]);
                logits::gather(stream, &self.stage, &buffers[own], all, model.program.vocab_size, rows);
                // Only rank 0 samples, and its copies would end its run at other points than the other ranks'.
                stream.flush()?;
            }
        }
        Ok(())
    }

    /// With two microbatches, the sum runs on a branch of its own as soon as its term is there, and so beside the other
    /// microbatch's kernels, which have been recorded since.
    fn finish_sum(&mut self, stream: &mut Stream, model: &Model, output: BufferId, store: Store, rows: Range<usize>) {
        let started = self.started.pop_front().expect("a program starts each sum that it finishes");
        self.is_scattered = started.scatters && self.shuffles && rows.len() >= self.large_step_rows;
        let [term, output] = [started.term, output].map(|id| &model.buffers[id]);
        let sum = Sum { term, output, store, rows, scatters: self.is_scattered };
        if self.started.is_empty() && !started.follows_another {
            return sum.run(stream, &self.stage);
        }
        stream.switch_to(Branch::Exchanges);
        stream.wait_for(started.is_computed);
        sum.run(stream, &self.stage);
        let is_summed = stream.signal();
        stream.switch_to(Branch::Main);
        stream.wait_for(is_summed);
    }

    /// Receives all rows that the last stage has yet to send back, since its GPU can do nothing else before that.
    pub fn release_last_stage(&mut self, stream: &mut Stream) {
        self.pipeline.hold_all(stream, &self.stage);
    }

    pub fn poll(&self, stream: &mut Stream) -> io::Result<()> {
        stream.is_idle().and_then(|_| self.stage.communicator.poll())
    }

    /// Sees to it that the GPU comes to an end, even if it waits for a rank that has died.
    pub fn close(&self, stream: &mut Stream) {
        let start = Instant::now();
        while stream.is_idle().is_ok_and(|is_idle| !is_idle) {
            if start.elapsed() > GRACE {
                return self.stage.communicator.abort();
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
