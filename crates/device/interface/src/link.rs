//! What a device needs in order to carry out a program's exchanges itself, without staging rows through the hosts.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use flowrig_program::Exchange;

/// The processes of all ranks, as one rank's device sees them. Each call ends with an error once a rank has failed.
pub trait Hosts: Send + Sync {
    fn rank(&self) -> usize;

    /// Returns the bytes of all of `ranks`, one rank's after the other's. Each of them calls this with equally many.
    fn share(&self, ranks: Range<usize>, own: &[u8]) -> io::Result<Vec<u8>>;

    /// Polls `is_done`, for work that needs other ranks and so may never end.
    fn wait(&self, is_done: &mut dyn FnMut() -> io::Result<bool>) -> io::Result<()>;
}

/// An executable's connection to those of the other ranks.
pub trait Link {
    /// Connects all ranks, which call this together. If that is not possible, all of them return `false`, and their
    /// rows have to be staged. Until it is open, a link can only be polled.
    fn open(&mut self, hosts: Arc<dyn Hosts>) -> io::Result<bool>;

    /// Returns the number of rows from which a step is faster as two microbatches.
    fn min_overlapped_rows(&self) -> usize;

    /// Records an exchange of some rows. It gives the bits that staged rows would have.
    fn exchange(&mut self, exchange: &Exchange, rows: Range<usize>) -> io::Result<()>;

    /// Starts what has been recorded. All ranks of a stage call this at the same points.
    fn launch(&mut self) -> io::Result<()>;

    /// Reports a failure of the work that has been started, without waiting for that work.
    fn poll(&mut self) -> io::Result<()>;
}
