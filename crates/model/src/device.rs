//! What the decoder needs from hardware: a few coarse, fused operations on opaque buffers.

use std::io;
use std::ops::Range;

use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_scheduler::{NotFinite, Query, Span, Token};
use flowrig_spec::AttentionSpec;

use crate::LinearWeights;

#[derive(Clone, Copy, Debug)]
pub struct CacheSettings {
    pub format: FloatFormat,
    pub block_size: usize,
    /// The cache takes as many whole blocks as fit into this, and into `max_blocks`.
    pub max_bytes: usize,
    pub max_blocks: usize,
}

/// A linear layer with the norm before it, if any.
pub struct Projection<D: Device> {
    pub norm: Option<D::Norm>,
    pub linear: D::Linear,
}

/// Each result for a row must be the same bits whatever other rows there are.
pub trait Device {
    /// Rows of activations.
    type Buffer;
    /// Owns its weight layout, and the format that it wants its input in.
    type Linear;
    type Norm;
    type Cache;
    /// The positions and block tables of some rows, prepared once for all layers.
    type Batch;

    fn buffer(&mut self, rows: usize, columns: usize) -> io::Result<Self::Buffer>;

    fn linear(&mut self, weights: &LinearWeights, format: WeightFormat) -> io::Result<Self::Linear>;

    /// A root-mean-square norm.
    fn norm(&mut self, gains: Vec<f32>, epsilon: f32) -> io::Result<Self::Norm>;

    /// A cache for these layers, with its number of blocks and their size in bytes. It is made after everything
    /// else, so it can take the memory that is left.
    fn cache(&mut self, layers: &[&AttentionSpec], settings: CacheSettings) -> io::Result<(Self::Cache, usize, usize)>;

    /// For how many rows logits are computed at a time.
    fn max_logit_rows(&self, vocab_size: usize) -> usize;

    /// The spans take consecutive rows, starting at `first_row`.
    fn batch(&mut self, block_size: usize, first_row: usize, spans: &[Span]) -> Self::Batch;

    /// Fills `rows` from `values`, which holds them one after the other.
    fn write(&mut self, values: &[f32], output: &mut Self::Buffer, rows: Range<usize>);

    /// Copies `rows` of `input` to the first rows of `output`.
    fn select(&mut self, input: &Self::Buffer, rows: &[usize], output: &mut Self::Buffer);

    /// Copies each token's row of `table` to the rows of `output`, starting at `first_row`.
    fn embed(&mut self, table: &Self::Linear, tokens: &[u32], output: &mut Self::Buffer, first_row: usize);

    fn project(&mut self, by: &Projection<Self>, input: &Self::Buffer, output: &mut Self::Buffer, rows: Range<usize>)
    where
        Self: Sized;

    /// As `project`, but adds to `output`.
    fn project_add(
        &mut self,
        by: &Projection<Self>,
        input: &Self::Buffer,
        output: &mut Self::Buffer,
        rows: Range<usize>,
    ) where
        Self: Sized;

    /// Rotates queries and keys, stores keys and values in `layer` of the cache, and attends.
    ///
    /// A row of `qkv` holds the queries, keys and values. A row of `rotations` holds the cosines, then the sines.
    fn attend(
        &mut self,
        batch: &Self::Batch,
        cache: &mut Self::Cache,
        layer: usize,
        qkv: &Self::Buffer,
        rotations: &Self::Buffer,
        output: &mut Self::Buffer,
    );

    /// Answers each query from its row of `logits`, which may be overwritten. Only ids below `drawable` are drawn.
    fn answer(
        &mut self,
        logits: &mut Self::Buffer,
        queries: &[&Query],
        drawable: usize,
    ) -> io::Result<Vec<Result<Token, NotFinite>>>;

    /// Follows a step's last operation. A device that only records operations reports their failure here at the latest.
    fn end_step(&mut self) -> io::Result<()>;
}
