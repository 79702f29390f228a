//! Records kernels and copies in order, and submits them. Only this module talks to the driver.

mod memory;
mod pipelines;
pub mod timing;

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub(crate) use memory::Readback;
use pipelines::ARGUMENT_WORDS;
pub(crate) use timing::Cost;
use wgpu::Buffer;

use crate::kernel::Kernel;
use crate::{Adapter, Features};

/// A GPU with nothing to do gets a step in parts, so that it starts while the driver translates the rest. Without that, a
/// small model that could not run ahead was 1.6 times slower.
const KERNELS_PER_PART: usize = 48;
/// A driver may reset a GPU whose submission takes two seconds, as a long prompt's step could on a slow one.
const OPERATIONS_PER_PART: usize = 1 << 40;
const LOSS_PATIENCE: Duration = Duration::from_secs(1);

/// Since the start.
#[derive(Debug, Default)]
pub struct Counts {
    pub submissions: AtomicUsize,
    /// Buffers, pipelines and bind groups that were made.
    pub objects: AtomicUsize,
    pub bytes_read: AtomicUsize,
}

impl Counts {
    fn add(count: &AtomicUsize, more: usize) {
        count.fetch_add(more, Relaxed);
    }
}

#[derive(Clone)]
pub(crate) struct Submission {
    /// `None` if the device refused it.
    index: Option<wgpu::SubmissionIndex>,
    /// How many steps had ended with it, and how many chunks had been begun.
    steps: usize,
    chunks: usize,
}

pub(crate) struct Stream {
    pub device: wgpu::Device,
    queue: wgpu::Queue,
    pub features: Features,
    pub max_buffer_bytes: usize,
    pub counts: Arc<Counts>,
    /// The first error of the device. After it, nothing runs, and nothing that comes back is trusted.
    failure: Arc<OnceLock<String>>,
    loss: Arc<OnceLock<String>>,
    pipelines: pipelines::Pipelines,
    memory: memory::Memory,
    clock: Option<timing::Clock>,
    recorded: Vec<Command>,
    recorded_operations: usize,
    ended_steps: usize,
    finished_steps: usize,
}

enum Command {
    Dispatch(Dispatch),
    /// Each buffer with its first byte.
    Copy {
        from: (Buffer, u64),
        to: (Buffer, u64),
        bytes: u64,
    },
    Clear(Buffer),
}

struct Dispatch {
    kernel: Kernel,
    cost: Cost,
    pipeline: wgpu::ComputePipeline,
    buffers: wgpu::BindGroup,
    arguments: [u32; ARGUMENT_WORDS],
    workgroups: [u32; 3],
}

impl Dispatch {
    fn encode(&self, pass: &mut wgpu::ComputePass) {
        let [x, y, z] = self.workgroups;
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.buffers, &[]);
        pass.set_immediates(0, bytemuck::bytes_of(&self.arguments));
        pass.dispatch_workgroups(x, y, z);
    }
}

impl Stream {
    pub fn new(adapter: &Adapter) -> io::Result<Self> {
        let ((device, queue), [failure, loss]) =
            (adapter.open()?, [(); 2].map(|()| Arc::<OnceLock<String>>::default()));
        let (on_error, on_loss) = (Arc::clone(&failure), [&loss, &failure].map(Arc::clone));
        device.on_uncaptured_error(Arc::new(move |error| _ = on_error.set(error.to_string())));
        device.set_device_lost_callback(move |reason, message| {
            let text = format!("the device was lost ({})", format!("{reason:?} {message}").trim());
            on_loss.iter().for_each(|cell| _ = cell.set(text.clone()));
        });
        let mut stream = Self {
            features: adapter.features,
            max_buffer_bytes: adapter.max_buffer_bytes,
            counts: Arc::default(),
            failure,
            loss,
            pipelines: Default::default(),
            memory: memory::Memory::new(&device),
            clock: None,
            recorded: Vec::new(),
            recorded_operations: 0,
            ended_steps: 0,
            finished_steps: 0,
            device,
            queue,
        };
        stream.fill_belt().map(|()| stream)
    }

    pub fn fail(&self, reason: String) {
        self.failure.set(reason).ok();
    }

    pub fn check(&self) -> io::Result<()> {
        let Some(failure) = self.failure.get() else { return Ok(()) };
        // A loss is reported only by a poll, and may be the cause of an earlier error.
        self.poll(wgpu::PollType::Wait { submission_index: None, timeout: Some(LOSS_PATIENCE) }).ok();
        let (cause, remedy) = (self.loss.get().unwrap_or(failure), "check its driver's log, or use --device cpu");
        Err(io::Error::other(format!("the GPU has failed: {cause}; {remedy}")))
    }

    /// wgpu panics if the device is lost meanwhile.
    fn poll(&self, kind: wgpu::PollType) -> Result<(), String> {
        let polled = catch_unwind(AssertUnwindSafe(|| self.device.poll(kind))).map_err(|_| "the device was lost")?;
        polled.map(drop).map_err(|error| error.to_string())
    }

    /// Arguments that are not given are zero.
    pub fn dispatch(
        &mut self,
        kernel: Kernel,
        buffers: &[&Buffer],
        words: &[usize],
        workgroups: [usize; 3],
        cost: Cost,
    ) {
        self.send_tables();
        self.recorded_operations += cost.operations;
        let (pipeline, buffers) = self.bind(kernel, buffers);
        let arguments = std::array::from_fn(|index| words.get(index).map_or(0, |&word| word as u32));
        let workgroups = workgroups.map(|count| count as u32);
        self.recorded.push(Command::Dispatch(Dispatch { kernel, cost, pipeline, buffers, arguments, workgroups }));
        let is_idle = self.finished_steps == self.ended_steps;
        let has_part = self.recorded.len() >= KERNELS_PER_PART && (is_idle || timing::is_on());
        if has_part || self.recorded_operations >= OPERATIONS_PER_PART {
            self.submit();
        }
    }

    fn submit(&mut self) -> Submission {
        let mut commands = Vec::from_iter(self.recorded.drain(..));
        self.recorded_operations = 0;
        if self.failure.get().is_some() {
            commands.clear();
        }
        let dispatches = Vec::from_iter(commands.iter().filter_map(Command::as_dispatch));
        let mut stamps = self.stamps_for(dispatches.len());
        let mut encoder = self.device.create_command_encoder(&Default::default());
        // Timestamps go between passes, since not every GPU has them within one.
        let shares_pass = |a: &Command, b: &Command| a.as_dispatch().and(b.as_dispatch()).is_some();
        let is_timed = stamps.is_some();
        for run in commands.chunk_by(|a, b| !is_timed && shares_pass(a, b)) {
            match &run[0] {
                Command::Copy { from, to, bytes } => {
                    encoder.copy_buffer_to_buffer(&from.0, from.1, &to.0, to.1, *bytes)
                }
                Command::Clear(buffer) => encoder.clear_buffer(buffer, 0, None),
                Command::Dispatch(_) => {
                    let timestamp_writes = stamps.as_mut().map(timing::Stamps::next_pass);
                    let mut pass =
                        encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
                    run.iter().filter_map(Command::as_dispatch).for_each(|dispatch| dispatch.encode(&mut pass));
                }
            }
        }
        stamps.iter().for_each(|stamps| stamps.resolve(&mut encoder));
        self.memory.finish(&encoder);
        let index = self.queue.submit([encoder.finish()]);
        Counts::add(&self.counts.submissions, 1);
        stamps.into_iter().for_each(|stamps| self.note_times(&stamps, &dispatches));
        Submission { index, steps: self.ended_steps, chunks: self.memory.begun_chunks }
    }

    /// Hands over what is left of a step, without waiting for it.
    pub fn end_step(&mut self) -> io::Result<Submission> {
        self.ended_steps += 1;
        let submission = self.submit();
        self.memory.forget_tables();
        self.check().map(|()| submission)
    }

    pub fn wait(&mut self, submission: &Submission) -> io::Result<()> {
        // The next step waits for masks, but its layers need not.
        if !self.recorded.is_empty() {
            self.submit();
        }
        self.check()?;
        let wait = wgpu::PollType::Wait { submission_index: submission.index.clone(), timeout: None };
        match self.poll(wait) {
            Ok(()) => {
                self.finished_steps = self.finished_steps.max(submission.steps);
                self.memory.returned_chunks = self.memory.returned_chunks.max(submission.chunks);
            }
            Err(reason) => self.fail(reason),
        }
        self.check()
    }
}

impl Command {
    fn as_dispatch(&self) -> Option<&Dispatch> {
        if let Self::Dispatch(dispatch) = self { Some(dispatch) } else { None }
    }
}
