//! Buffers, and the ways between them and the host. What a step sends and gets back goes through memory that is reused.

use std::io;
use std::ops::Range;

use bytemuck::Pod;
use wgpu::util::StagingBelt;
use wgpu::{Buffer, BufferSize, BufferUsages};

use super::{Command, Counts, Stream};

const STORAGE: BufferUsages = BufferUsages::STORAGE.union(BufferUsages::COPY_DST).union(BufferUsages::COPY_SRC);
const READBACK: BufferUsages = BufferUsages::MAP_READ.union(BufferUsages::COPY_DST);
/// All writes go through these chunks. The memory that both sides can reach may be only 256 MiB, and running out of it
/// loses the device.
const CHUNK_BYTES: usize = 4 << 20;
const CHUNKS: usize = 8;
/// Enough for a step with a mask for each of 256 draws.
const TABLE_BYTES: usize = 16 << 20;
const LEAST_READBACK_BYTES: usize = 64 << 10;

pub(super) struct Memory {
    /// For a binding that a kernel does not use.
    nothing: Buffer,
    /// The lists of integers that a step's kernels read.
    tables: Buffer,
    table_words: Vec<u32>,
    sent_words: usize,
    belt: StagingBelt,
    /// Since the start: the chunks that were begun, and those of them that the GPU is done with.
    pub begun_chunks: usize,
    pub returned_chunks: usize,
    idle_readbacks: Vec<Buffer>,
    /// Those that the recorded commands fill.
    filling_readbacks: Vec<Buffer>,
}

/// Words on their way to the host.
pub(crate) struct Readback {
    buffer: Buffer,
    len: usize,
}

pub(super) fn create_buffer(device: &wgpu::Device, bytes: usize, usage: BufferUsages) -> Buffer {
    let size = bytes.max(1).next_multiple_of(16) as u64;
    device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false })
}

fn size(bytes: usize) -> BufferSize {
    BufferSize::new(bytes as u64).expect("it is not empty")
}

impl Memory {
    pub fn new(device: &wgpu::Device) -> Self {
        Self {
            nothing: create_buffer(device, 0, STORAGE),
            tables: create_buffer(device, TABLE_BYTES, STORAGE),
            table_words: Vec::new(),
            sent_words: 0,
            belt: StagingBelt::new(device.clone(), CHUNK_BYTES as u64),
            begun_chunks: 0,
            returned_chunks: 0,
            idle_readbacks: Vec::new(),
            filling_readbacks: Vec::new(),
        }
    }

    /// Comes just before `encoder` is submitted.
    pub fn finish(&mut self, encoder: &wgpu::CommandEncoder) {
        self.belt.finish_and_recall_on_submit(encoder);
        self.filling_readbacks
            .drain(..)
            .for_each(|buffer| encoder.map_buffer_on_submit(&buffer, wgpu::MapMode::Read, .., drop));
    }

    pub fn forget_tables(&mut self) {
        self.table_words.clear();
        self.sent_words = 0;
    }
}

impl Stream {
    /// Makes all the chunks, while there is memory for them.
    pub(super) fn fill_belt(&mut self) -> io::Result<()> {
        (0..CHUNKS).for_each(|_| _ = self.memory.belt.allocate(size(CHUNK_BYTES), BufferSize::MIN));
        self.read(&[]).map(drop)
    }

    /// Filled with zeros.
    pub fn buffer(&self, bytes: usize) -> io::Result<Buffer> {
        if bytes > self.max_buffer_bytes {
            let limit = self.max_buffer_bytes;
            return Err(io::Error::other(format!(
                "this GPU binds at most {limit} bytes at once, not {bytes}; lower --max-num-batched-tokens"
            )));
        }
        let scope = self.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let buffer = create_buffer(&self.device, bytes, STORAGE);
        Counts::add(&self.counts.objects, 1);
        match pollster::block_on(scope.pop()) {
            Some(_) => Err(io::Error::new(io::ErrorKind::OutOfMemory, "the GPU's memory is full")),
            None => self.check().map(|()| buffer),
        }
    }

    pub fn buffer_of(&mut self, values: &[impl Pod]) -> io::Result<Buffer> {
        let buffer = self.buffer(size_of_val(values))?;
        self.write(&buffer, 0, values);
        self.check().map(|()| buffer)
    }

    pub fn nothing(&self) -> Buffer {
        self.memory.nothing.clone()
    }

    pub fn clear(&mut self, buffer: &Buffer) {
        self.recorded.push(Command::Clear(buffer.clone()));
    }

    /// Comes after what is recorded so far. It waits for the GPU only if all chunks are in use.
    pub fn write(&mut self, buffer: &Buffer, offset: usize, values: &[impl Pod]) {
        for (offset, bytes) in (offset..).step_by(CHUNK_BYTES).zip(bytemuck::cast_slice(values).chunks(CHUNK_BYTES)) {
            let is_full = self.memory.begun_chunks - self.memory.returned_chunks == CHUNKS;
            if self.failure.get().is_some() || is_full && self.read(&[]).is_err() {
                return;
            }
            let staged = self.memory.belt.allocate(size(bytes.len()), BufferSize::MIN);
            let (from, to) = ((staged.buffer().clone(), staged.offset()), (buffer.clone(), offset as u64));
            self.memory.begun_chunks += usize::from(staged.offset() == 0);
            match staged.get_mapped_range_mut().map(|mut view| view.copy_from_slice(bytes)) {
                Ok(()) => self.recorded.push(Command::Copy { from, to, bytes: bytes.len() as u64 }),
                Err(error) => self.fail(error.to_string()),
            }
        }
    }

    /// Appends to the tables, and returns the index of the first word. They last until the step ends.
    pub fn table(&mut self, words: impl IntoIterator<Item = usize>) -> usize {
        let (start, words) = (self.memory.table_words.len(), Vec::from_iter(words.into_iter().map(|word| word as u32)));
        let bytes = 4 * (start + words.len());
        if bytes as u64 > self.memory.tables.size() {
            match self.buffer((2 * bytes).min(self.max_buffer_bytes).max(bytes)) {
                Ok(larger) => (self.memory.tables, self.memory.sent_words) = (larger, 0),
                Err(error) => self.fail(error.to_string()),
            }
            self.pipelines.bind_groups.clear();
        }
        self.memory.table_words.extend(words);
        start
    }

    pub fn tables(&self) -> Buffer {
        self.memory.tables.clone()
    }

    pub(super) fn send_tables(&mut self) {
        let words = std::mem::take(&mut self.memory.table_words);
        let start = std::mem::replace(&mut self.memory.sent_words, words.len());
        self.write(&self.tables(), 4 * start, &words[start..]);
        self.memory.table_words = words;
    }

    /// Asks for these words, one after the other, as they are after what is recorded so far.
    pub fn request(&mut self, parts: &[(&Buffer, Range<usize>)]) -> Readback {
        let len: usize = parts.iter().map(|(_, words)| words.len()).sum();
        let idle = &mut self.memory.idle_readbacks;
        let fitting = (0..idle.len())
            .filter(|&index| idle[index].size() >= 4 * len as u64)
            .min_by_key(|&index| idle[index].size());
        let buffer = fitting.map(|index| idle.swap_remove(index)).unwrap_or_else(|| {
            Counts::add(&self.counts.objects, 1);
            let bytes = (4 * len).next_power_of_two().min(self.max_buffer_bytes).max(4 * len);
            create_buffer(&self.device, bytes.max(LEAST_READBACK_BYTES), READBACK)
        });
        let mut end = 0;
        for (source, words) in parts.iter().filter(|(_, words)| !words.is_empty()) {
            let (from, bytes) = (((*source).clone(), 4 * words.start as u64), 4 * words.len() as u64);
            self.recorded.push(Command::Copy { from, to: (buffer.clone(), end), bytes });
            end += bytes;
        }
        self.memory.filling_readbacks.push(buffer.clone());
        Readback { buffer, len }
    }

    /// Its submission must have been waited for.
    pub fn take(&mut self, Readback { buffer, len }: Readback) -> io::Result<Vec<u32>> {
        let words = bytemuck::pod_collect_to_vec(&buffer.get_mapped_range(..).map_err(io::Error::other)?[..4 * len]);
        buffer.unmap();
        self.memory.idle_readbacks.push(buffer);
        Counts::add(&self.counts.bytes_read, 4 * len);
        Ok(words)
    }

    /// Waits for all kernels, and returns these words one after the other.
    pub fn read(&mut self, parts: &[(&Buffer, Range<usize>)]) -> io::Result<Vec<u32>> {
        let (readback, submission) = (self.request(parts), self.submit());
        self.wait(&submission).and_then(|()| self.take(readback))
    }
}
