//! What a decoder that holds one shard needs of the ranks that hold the others.

use std::io;
use std::ops::Range;

use flowrig_scheduler::Span;
use flowrig_spec::Routing;

use crate::Device;

/// Which ranks of a stage get which rows of a sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    All,
    /// Each gets its [`Peers::share`].
    Shares,
}

/// The experts that a rank holds of one of its layers, with what they need.
pub struct Mixture<'a, D: Device> {
    pub layer: usize,
    pub experts: &'a D::Experts,
    pub routing: &'a Routing,
    pub scores: &'a D::Buffer,
    pub inner: &'a mut D::Buffer,
}

/// Every rank makes the same calls in the same order, except that only the first stage computes logits. As on a
/// device, each result for a row must be the same bits whatever other rows there are.
pub trait Peers<D: Device>: Send {
    /// Waits until all have loaded, and returns the fewest blocks that any has.
    fn agree_on_blocks(&mut self, blocks: usize) -> io::Result<usize>;

    /// On rank 0, these two make the other ranks do the same.
    fn announce_forward(&mut self, spans: &[Span]) -> io::Result<()>;
    fn announce_logits(&mut self, rows: &[usize]) -> io::Result<()>;

    /// Passes the first `rows` of the residual stream to the next stage, or from the last to the first. That leaves
    /// nothing of use in `hidden`.
    fn send_stream(&mut self, device: &mut D, hidden: &mut D::Buffer, rows: usize) -> io::Result<()>;
    /// Only the first `rows` are needed of those that come.
    fn receive_stream(&mut self, device: &mut D, hidden: &mut D::Buffer, rows: usize) -> io::Result<()>;

    /// Whether a step of so many rows is faster in two halves, of which one computes while the other is summed.
    fn overlaps(&self, rows: usize) -> bool;

    /// A buffer like the residual stream, for this rank's term of a sum.
    fn term(&mut self, device: &mut D) -> io::Result<D::Buffer>;
    fn start_sum(&mut self, device: &mut D, term: D::Buffer, rows: Range<usize>, reach: Reach) -> io::Result<()>;
    /// Sums the terms of the oldest open sum in the order of their ranks. The result replaces its rows of `output`,
    /// unless it `adds` to them.
    fn finish_sum(&mut self, device: &mut D, output: &mut D::Buffer, adds: bool) -> io::Result<()>;

    /// The rows that this rank routes, of the first `rows`.
    fn share(&self, rows: usize) -> Range<usize>;
    /// Takes its share of `hidden` with their scores, and leaves all `rows` there with their experts' outputs added.
    fn add_experts(
        &mut self,
        device: &mut D,
        mixture: Mixture<D>,
        hidden: &mut D::Buffer,
        rows: usize,
    ) -> io::Result<()>;

    /// From the logits of this rank's tokens, gives rank 0 those of all.
    fn gather_logits<'a>(
        &'a mut self,
        device: &mut D,
        own: &'a mut D::Buffer,
        rows: usize,
    ) -> io::Result<Option<&'a mut D::Buffer>>;
}
