//! Sends and receives that go on while a rank computes.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Pod;
use flowrig_kernels::Matrix;

use super::abi::{BYTE, COMM_WORLD, Calls, Count, Handle, Status};
use super::{Tag, World};

/// Memory that MPI can send from and receive into.
///
/// # Safety
/// The bytes stay where they are when the value moves, and may hold anything.
pub(crate) unsafe trait Memory {
    fn bytes_mut(&mut self) -> &mut [u8];
}

// SAFETY: the elements are on the heap, and plain data.
unsafe impl<T: Pod> Memory for Vec<T> {
    fn bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(self)
    }
}

// SAFETY: its floats are in a mapping.
unsafe impl Memory for Matrix {
    fn bytes_mut(&mut self) -> &mut [u8] {
        self.bytes_mut()
    }
}

struct Request {
    handle: Handle,
    peer: usize,
    is_receive: bool,
}

/// Some sends and receives on one piece of memory. It owns the memory while MPI may use it, and so leaks it if it is
/// dropped unfinished.
pub(crate) struct Transfer<M: Memory> {
    world: Arc<World>,
    tag: Tag,
    memory: Option<M>,
    addresses: Range<usize>,
    open: VecDeque<Request>,
    /// The lengths of the messages that have arrived.
    lens: Vec<usize>,
}

impl<M: Memory> Transfer<M> {
    pub fn new(world: &Arc<World>, tag: Tag, mut memory: M) -> Self {
        let Range { start, end } = memory.bytes_mut().as_mut_ptr_range();
        let (world, addresses) = (Arc::clone(world), start.expose_provenance()..end.addr());
        Self { world, tag, memory: Some(memory), addresses, open: VecDeque::new(), lens: Vec::new() }
    }

    /// Starts to send one message, which MPI gathers from these ranges of bytes.
    pub fn send(&mut self, to: usize, segments: impl IntoIterator<Item = Range<usize>>) -> io::Result<()> {
        self.start(to, false, segments)
    }

    /// Starts to receive one message, which may be shorter than the ranges that it is scattered to.
    pub fn receive(&mut self, from: usize, segments: impl IntoIterator<Item = Range<usize>>) -> io::Result<()> {
        self.start(from, true, segments)
    }

    fn start(
        &mut self,
        peer: usize,
        is_receive: bool,
        segments: impl IntoIterator<Item = Range<usize>>,
    ) -> io::Result<()> {
        let (mut starts, mut lens) = (Vec::<Count>::new(), Vec::<Count>::new());
        for Range { start, end } in segments {
            assert!(start <= end && end <= self.addresses.len());
            match starts.last().zip(lens.last_mut()) {
                Some((last, len)) if last + *len == start as Count => *len += (end - start) as Count,
                _ => {
                    starts.push(start as Count);
                    lens.push((end - start) as Count);
                }
            }
        }
        let (world, bytes, mut handle) = (&self.world, lens.iter().sum::<Count>(), 0);
        let mut post = |mpi: &Calls, offset: Count, count: Count, kind: Handle| {
            let address = std::ptr::with_exposed_provenance_mut(self.addresses.start + offset as usize);
            let (peer, tag) = (peer as c_int, self.tag as c_int);
            // SAFETY: the segments lie within the memory, which nothing else reaches until the request has ended.
            unsafe {
                match is_receive {
                    true => (mpi.receive)(address, count, kind, peer, tag, COMM_WORLD, &mut handle),
                    false => (mpi.send)(address, count, kind, peer, tag, COMM_WORLD, &mut handle),
                }
            }
        };
        let mut kind = BYTE;
        if starts.len() > 1 {
            // SAFETY: both lists have this length, and the handle is the one that they give.
            unsafe {
                let count = starts.len() as Count;
                world.call(|mpi| (mpi.create_segments)(count, lens.as_ptr(), starts.as_ptr(), BYTE, &mut kind))?;
                world.call(|mpi| (mpi.commit_type)(&mut kind))?;
            }
            world.call(|mpi| post(mpi, 0, 1, kind))?;
        } else {
            world.call(|mpi| post(mpi, starts.first().copied().unwrap_or(0), bytes, BYTE))?;
        }
        self.open.push_back(Request { handle, peer, is_receive });
        if kind != BYTE {
            // SAFETY: a request keeps its type alive.
            world.call(|mpi| unsafe { (mpi.free_type)(&mut kind) })?;
        }
        if !is_receive {
            world.sent_bytes.fetch_add(bytes as u64, Relaxed);
        }
        Ok(())
    }

    /// Gives read access to memory that is only being sent.
    pub fn memory(&self) -> &M {
        assert!(self.open.iter().all(|request| !request.is_receive));
        self.memory.as_ref().expect("only finishing takes it")
    }

    pub fn is_done(&mut self) -> io::Result<bool> {
        while let Some(request) = self.open.front_mut() {
            let (mut has_ended, mut status) = (0, Status::default());
            // SAFETY: the request is open.
            self.world.call(|mpi| unsafe { (mpi.test)(&mut request.handle, &mut has_ended, &mut status) })?;
            if has_ended == 0 {
                return Ok(false);
            }
            if self.open.pop_front().is_some_and(|request| request.is_receive) {
                self.lens.push(self.world.len(&status)?);
            }
        }
        Ok(true)
    }

    pub fn finish(self) -> io::Result<M> {
        Ok(self.finish_with_lens()?.0)
    }

    /// Waits for all messages, and returns the memory with the length of each message that was received.
    pub fn finish_with_lens(mut self) -> io::Result<(M, Vec<usize>)> {
        let world = Arc::clone(&self.world);
        world.wait_in_step(|| Ok((!self.is_done()?).then(|| self.open[0].peer)))?;
        Ok((self.memory.take().expect("only this takes it"), std::mem::take(&mut self.lens)))
    }
}

impl<M: Memory> Drop for Transfer<M> {
    fn drop(&mut self) {
        if !self.open.is_empty() {
            std::mem::forget(self.memory.take());
        }
    }
}
