//! The buffers through which results come back to the host. They are reused, so that a steady step makes none.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use wgpu::{Buffer, BufferUsages};

use super::connection::Connection;

const MIN_BYTES: usize = 64 << 10;

/// Some words that are on their way to the host.
pub(crate) struct Readback {
    pub(super) buffer: Buffer,
    len: usize,
}

#[derive(Default)]
pub(super) struct Readbacks {
    idle: Vec<Buffer>,
    /// The commands that have not been submitted yet fill these buffers.
    filling: Vec<Buffer>,
}

impl Readbacks {
    /// Takes the smallest idle buffer that holds `len` words, or makes one.
    pub fn reserve(&mut self, connection: &Connection, len: usize) -> Readback {
        let fitting = (0..self.idle.len()).filter(|&index| self.idle[index].size() >= 4 * len as u64);
        let smallest = fitting.min_by_key(|&index| self.idle[index].size());
        let buffer = smallest.map(|index| self.idle.swap_remove(index)).unwrap_or_else(|| {
            let bytes = (4 * len).next_power_of_two().min(connection.max_buffer_bytes).max(4 * len);
            connection.essential_buffer(bytes.max(MIN_BYTES), BufferUsages::MAP_READ | BufferUsages::COPY_DST)
        });
        self.filling.push(buffer.clone());
        Readback { buffer, len }
    }

    /// Arranges that the buffers which `encoder` fills are mapped for the host as soon as its commands have run.
    pub fn map_on_submit(&mut self, encoder: &wgpu::CommandEncoder) {
        self.filling.drain(..).for_each(|buffer| encoder.map_buffer_on_submit(&buffer, wgpu::MapMode::Read, .., drop));
    }

    pub fn take(&mut self, connection: &Connection, Readback { buffer, len }: Readback) -> io::Result<Vec<u32>> {
        let words = bytemuck::pod_collect_to_vec(&buffer.get_mapped_range(..).map_err(io::Error::other)?[..4 * len]);
        buffer.unmap();
        self.idle.push(buffer);
        connection.counts.bytes_read.fetch_add(4 * len, Relaxed);
        Ok(words)
    }
}
