//! Records kernels and copies in order, like a CUDA stream, and submits them to the driver.
//!
//! A kernel gets its buffers, a few words of arguments, and the *tables*: one buffer of integers that holds whatever
//! lists the step's kernels read, such as tokens and block tables. All that a step sends and gets back goes through
//! memory that is reused.

mod connection;
mod pipelines;
mod readback;
mod timing;

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Pod;
pub use connection::Counts;
use connection::{Connection, STORAGE};
use pipelines::{Dispatch, Pipelines};
pub(crate) use readback::Readback;
use readback::Readbacks;
use timing::Clock;
pub(crate) use timing::Cost;
use wgpu::util::StagingBelt;
use wgpu::{Buffer, BufferSize};

use crate::adapter::Adapter;
use crate::kernel::Kernel;

/// An idle GPU gets a step in several submissions (*parts*) of this many commands, so that it starts while the driver
/// translates the rest. Without that, a small model that could not run ahead was 1.6 times slower.
const KERNELS_PER_PART: usize = 48;
/// A submission ends after this many arithmetic operations, since a driver may reset a GPU whose submission takes two
/// seconds, as a long prompt's step could on a slow one.
pub(crate) const OPERATIONS_PER_PART: usize = 1 << 40;
/// All writes are staged in a few chunks. The memory that both the host and the GPU can reach may be only 256 MiB, and
/// running out of it loses the device.
const CHUNK_BYTES: usize = 4 << 20;
const CHUNKS: usize = 8;
/// The tables start at this size, which is enough for a step with 256 grammars' masks.
const TABLE_BYTES: usize = 16 << 20;

/// How far a stream has come: the number of steps that have ended, and of staging chunks that have been begun.
#[derive(Clone, Copy, Default)]
struct Progress {
    steps: usize,
    chunks: usize,
}

/// Commands that have gone to the driver, and can be waited for.
pub(crate) struct Submitted {
    /// This is `None` if the device refused them.
    index: Option<wgpu::SubmissionIndex>,
    progress: Progress,
}

enum Command {
    Dispatch(Dispatch, Cost),
    /// Each buffer comes with the offset of the first byte to copy.
    Copy {
        from: (Buffer, u64),
        to: (Buffer, u64),
        bytes: u64,
    },
    Clear(Buffer, Range<usize>),
}

pub(crate) struct Stream {
    pub connection: Connection,
    /// This buffer stands in for a binding that a kernel does not use.
    pub nothing: Buffer,
    pipelines: Pipelines,
    readbacks: Readbacks,
    staging: StagingBelt,
    clock: Option<Clock>,
    /// The tables are kept on both sides. The GPU has the first `sent_words` of them.
    tables: Buffer,
    table_words: Vec<u32>,
    sent_words: usize,
    /// These commands have not been submitted yet, and this is the number of their arithmetic operations.
    commands: Vec<Command>,
    operations: usize,
    /// The host has come as far as `recorded`, and knows that the GPU has come as far as `finished`.
    recorded: Progress,
    finished: Progress,
}

fn nonzero(bytes: usize) -> BufferSize {
    BufferSize::new(bytes as u64).expect("a chunk is not empty")
}

impl Stream {
    pub fn open(adapter: &Adapter) -> io::Result<Self> {
        let connection = Connection::open(adapter)?;
        let mut stream = Self {
            nothing: connection.essential_buffer(0, STORAGE),
            pipelines: Pipelines::default(),
            readbacks: Readbacks::default(),
            staging: StagingBelt::new(connection.device.clone(), CHUNK_BYTES as u64),
            clock: None,
            tables: connection.essential_buffer(TABLE_BYTES, STORAGE),
            table_words: Vec::new(),
            sent_words: 0,
            commands: Vec::new(),
            operations: 0,
            recorded: Progress::default(),
            finished: Progress::default(),
            connection,
        };
        // All the chunks are made now, while there is memory for them.
        (0..CHUNKS).for_each(|_| _ = stream.staging.allocate(nonzero(CHUNK_BYTES), BufferSize::MIN));
        stream.synchronize().map(|()| stream)
    }

    /// Compiles kernels now, so that no step has to.
    pub fn compile(&mut self, kernels: impl IntoIterator<Item = Kernel>) {
        kernels.into_iter().for_each(|kernel| self.pipelines.compile(&self.connection, kernel));
    }

    pub fn buffer_of(&mut self, values: &[impl Pod]) -> io::Result<Buffer> {
        let buffer = self.connection.buffer(size_of_val(values))?;
        self.write(&buffer, 0, values);
        self.connection.check().map(|()| buffer)
    }

    pub fn clear(&mut self, buffer: &Buffer, bytes: Range<usize>) {
        self.commands.push(Command::Clear(buffer.clone(), bytes));
    }

    /// Records a write at a byte `offset`. It waits for the GPU only if all staging chunks are in use.
    pub fn write(&mut self, buffer: &Buffer, offset: usize, values: &[impl Pod]) {
        for (offset, bytes) in (offset..).step_by(CHUNK_BYTES).zip(bytemuck::cast_slice(values).chunks(CHUNK_BYTES)) {
            let is_full = self.recorded.chunks - self.finished.chunks == CHUNKS;
            if self.connection.has_failed() || is_full && self.synchronize().is_err() {
                return;
            }
            let staged = self.staging.allocate(nonzero(bytes.len()), BufferSize::MIN);
            self.recorded.chunks += usize::from(staged.offset() == 0);
            match staged.get_mapped_range_mut().map(|mut view| view.copy_from_slice(bytes)) {
                Ok(()) => self.commands.push(Command::Copy {
                    from: (staged.buffer().clone(), staged.offset()),
                    to: (buffer.clone(), offset as u64),
                    bytes: bytes.len() as u64,
                }),
                Err(error) => self.connection.fail(error),
            }
        }
    }

    /// Appends a list to the tables, where it stays until the step ends, and returns the index of its first word.
    pub fn add_table(&mut self, words: impl IntoIterator<Item = usize>) -> usize {
        let start = self.table_words.len();
        self.table_words.extend(words.into_iter().map(|word| word as u32));
        let bytes = 4 * self.table_words.len();
        if bytes as u64 > self.tables.size() {
            match self.connection.buffer((2 * bytes).min(self.connection.max_buffer_bytes).max(bytes)) {
                Ok(larger) => self.tables = larger,
                Err(error) => self.connection.fail(error),
            }
            self.sent_words = 0;
            self.pipelines.forget_bind_groups();
        }
        start
    }

    /// Returns the buffer of the tables. A later call of `add_table` may replace it.
    pub fn tables(&self) -> Buffer {
        self.tables.clone()
    }

    /// Records a kernel. Its shader's `Arguments` say what the `words` mean, and those that are not given are zero.
    pub fn dispatch(&mut self, kernel: Kernel, buffers: &[&Buffer], words: &[usize], grid: [usize; 3], cost: Cost) {
        let tables = std::mem::take(&mut self.table_words);
        self.write(&self.tables(), 4 * self.sent_words, &tables[self.sent_words..]);
        self.sent_words = tables.len();
        self.table_words = tables;

        let dispatch = self.pipelines.bind(&self.connection, kernel, buffers, words, grid);
        self.commands.push(Command::Dispatch(dispatch, cost));
        self.operations += cost.operations;
        let is_idle = self.finished.steps == self.recorded.steps;
        let has_part = self.commands.len() >= KERNELS_PER_PART && (is_idle || flowrig_device::meter::is_timing());
        if has_part || self.operations >= OPERATIONS_PER_PART {
            self.submit();
        }
    }

    /// Records a copy to the host of these ranges of words, one after the other.
    pub fn request(&mut self, parts: &[(&Buffer, Range<usize>)]) -> Readback {
        let readback = self.readbacks.reserve(&self.connection, parts.iter().map(|(_, words)| words.len()).sum());
        let mut end = 0;
        for (source, words) in parts.iter().filter(|(_, words)| !words.is_empty()) {
            let from = ((*source).clone(), 4 * words.start as u64);
            let bytes = 4 * words.len() as u64;
            self.commands.push(Command::Copy { from, to: (readback.buffer.clone(), end), bytes });
            end += bytes;
        }
        readback
    }

    /// Returns the words of a readback whose submission has been waited for.
    pub fn take(&mut self, readback: Readback) -> io::Result<Vec<u32>> {
        self.readbacks.take(&self.connection, readback)
    }

    /// Waits for all commands, and returns these ranges of words, one after the other.
    pub fn read(&mut self, parts: &[(&Buffer, Range<usize>)]) -> io::Result<Vec<u32>> {
        let readback = self.request(parts);
        let submitted = self.submit();
        self.wait(&submitted).and_then(|()| self.take(readback))
    }

    /// Waits for all commands, after which the buffers that have been dropped are free.
    pub fn synchronize(&mut self) -> io::Result<()> {
        self.read(&[]).map(drop)
    }

    fn submit(&mut self) -> Submitted {
        let mut commands = Vec::from_iter(self.commands.drain(..));
        self.operations = 0;
        if self.connection.has_failed() {
            commands.clear();
        }
        let dispatches = Vec::from_iter(commands.iter().filter_map(Command::as_dispatch));
        let clock = Clock::for_kernels(&mut self.clock, &self.connection, dispatches.len());
        let mut encoder = self.connection.device.create_command_encoder(&Default::default());
        // A kernel that is timed has a pass of its own, since not every GPU has timestamps within one.
        let mut passes = 0..;
        for run in commands.chunk_by(|a, b| clock.is_none() && a.as_dispatch().and(b.as_dispatch()).is_some()) {
            match &run[0] {
                Command::Copy { from, to, bytes } => {
                    encoder.copy_buffer_to_buffer(&from.0, from.1, &to.0, to.1, *bytes)
                }
                Command::Clear(buffer, bytes) => {
                    encoder.clear_buffer(buffer, bytes.start as u64, Some(bytes.len() as u64))
                }
                Command::Dispatch(..) => {
                    let timestamp_writes = clock.as_ref().zip(passes.next()).map(|(clock, pass)| clock.around(pass));
                    let mut pass =
                        encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
                    run.iter().filter_map(Command::as_dispatch).for_each(|(dispatch, _)| dispatch.encode(&mut pass));
                }
            }
        }
        let timestamps = clock.as_ref().map(|clock| clock.resolve(&mut encoder, dispatches.len()));
        self.staging.finish_and_recall_on_submit(&encoder);
        self.readbacks.map_on_submit(&encoder);
        let index = self.connection.queue.submit([encoder.finish()]);
        self.connection.counts.submissions.fetch_add(1, Relaxed);
        // If this read fails, the end of the step reports it.
        if let Some(Ok(words)) = timestamps.map(|timestamps| self.read(&[timestamps])) {
            timing::note(&self.connection, dispatches.iter().map(|(dispatch, cost)| (dispatch.kernel, *cost)), &words);
        }
        Submitted { index, progress: self.recorded }
    }

    /// Submits what is left of a step, without waiting for it.
    pub fn end_step(&mut self) -> io::Result<Submitted> {
        self.recorded.steps += 1;
        let submitted = self.submit();
        self.table_words.clear();
        self.sent_words = 0;
        self.connection.check().map(|()| submitted)
    }

    pub fn wait(&mut self, Submitted { index, progress }: &Submitted) -> io::Result<()> {
        // The next step may be waiting for its grammars' masks, but its layers can run meanwhile.
        if !self.commands.is_empty() {
            self.submit();
        }
        self.connection.counts.draining_waits.fetch_add(usize::from(progress.steps == self.recorded.steps), Relaxed);
        self.connection.check()?;
        match self.connection.poll(index.clone(), None) {
            Ok(()) => {
                self.finished.steps = self.finished.steps.max(progress.steps);
                self.finished.chunks = self.finished.chunks.max(progress.chunks);
            }
            Err(reason) => self.connection.fail(reason),
        }
        self.connection.check()
    }
}

impl Command {
    fn as_dispatch(&self) -> Option<(&Dispatch, Cost)> {
        if let Self::Dispatch(dispatch, cost) = self { Some((dispatch, *cost)) } else { None }
    }
}
