//! What a runner that holds one shard needs from the ranks that hold the others.

use std::io;
use std::ops::Range;

use flowrig_device::{BatchId, CacheSize, Executable};
use flowrig_program::Exchange;
use flowrig_step::{CacheEntry, Span};

use crate::drafter::DrafterPass;

/// A call of rank 0's runner that other ranks have to repeat on theirs.
pub enum Call<'a> {
    Forward(&'a [Span]),
    /// Only the ranks of the first stage run the head, on these rows of the step.
    Head(&'a [usize]),
    Drafter(&'a DrafterPass),
}

/// The other ranks. As on a device, each result for a row must be the same bits whatever other rows there are.
pub trait Peers: Send {
    /// Waits until all ranks have loaded, and agrees with them on how rows get from one device to another.
    fn connect(&mut self, executable: &mut dyn Executable) -> io::Result<()>;

    /// Returns the size of the cache that the ranks form together: the fewest blocks and states that any has, each with
    /// the bytes of all ranks.
    fn join_caches(&mut self, own: CacheSize) -> io::Result<CacheSize>;

    /// On rank 0, this makes the other ranks repeat the call. On any other rank, it sends nothing.
    fn announce(&mut self, call: Call) -> io::Result<()>;

    /// Says whether a step with this number of rows is faster as two microbatches, of which one computes while the
    /// other is summed.
    fn overlaps(&self, rows: usize) -> bool;

    /// Carries out an exchange for the `rows` of a prepared batch.
    fn exchange(
        &mut self,
        exchange: &Exchange,
        executable: &mut dyn Executable,
        batch: BatchId,
        rows: Range<usize>,
    ) -> io::Result<()>;

    /// Starts the exchanges that the device has only recorded, at the end of a step's forward section.
    fn launch(&mut self, executable: &mut dyn Executable) -> io::Result<()>;

    /// Lets the steps that are still in flight come to an end, before the executable is dropped.
    fn close(&mut self, executable: &mut dyn Executable);

    /// On rank 0, this reads the entries on all ranks, after all steps so far. An entry's bytes are in the order of the
    /// ranks.
    fn read_cache(&mut self, executable: &mut dyn Executable, entries: &[CacheEntry]) -> io::Result<Vec<u8>>;

    /// On rank 0, this writes an entry on all ranks. The bytes come from `read_cache` in a group with the same layout.
    fn write_cache(&mut self, executable: &mut dyn Executable, entry: CacheEntry, bytes: &[u8]) -> io::Result<()>;
}
