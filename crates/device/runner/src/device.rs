//! What the decoder needs from hardware: a few coarse, fused operations on opaque buffers.

use std::io;
use std::ops::Range;

use flowrig_quant::{CacheFormat, WeightFormat};
use flowrig_scheduler::{BlockId, NotFinite, Query, Span, Token};
use flowrig_spec::{AttentionSpec, ModelSpec, Routing};

use crate::{GatedWeights, LinearWeights, Tally};

/// To a device that runs ahead, this and the ids after it stand for the answers of the last step, in their order.
pub const FIRST_ANSWER: u32 = 1 << 31;

#[derive(Clone, Copy, Debug)]
pub struct CacheSettings {
    pub format: CacheFormat,
    pub block_size: usize,
    /// The cache takes as many whole blocks as fit into this, and at most `max_blocks` for each block table.
    pub max_bytes: usize,
    pub max_blocks: usize,
}

/// A linear layer with the norm before it, if any.
pub struct Projection<D: Device> {
    pub norm: Option<D::Norm>,
    pub linear: D::Linear,
}

/// One layer's attention.
pub struct Attention<D: Device> {
    pub spec: AttentionSpec,
    /// Its place in the cache, and the block table of a span that it uses.
    pub layer: usize,
    pub table: usize,
    /// Of the queries and of the keys.
    pub head_norms: Option<[D::Norm; 2]>,
    pub sinks: Option<Vec<f32>>,
}

impl<D: Device> Attention<D> {
    /// Without weights of its own.
    pub fn plain(spec: AttentionSpec, layer: usize, table: usize) -> Self {
        Self { spec, layer, table, head_norms: None, sinks: None }
    }
}

/// Where the outputs of experts go.
pub enum Mixed<'a, Buffer> {
    /// They are added to their inputs.
    InPlace(&'a mut Buffer),
    /// The inputs, and the buffer whose rows their sums replace.
    Into(&'a Buffer, &'a mut Buffer),
}

/// Each result for a row must be the same bits whatever other rows there are.
pub trait Device: Sized {
    /// Rows of activations.
    type Buffer;
    /// Owns its weight layout, and the format that it wants its input in.
    type Linear;
    type Norm;
    /// Some experts of one layer, with the norm before them.
    type Experts;
    type Cache;
    /// The positions and one block table of some rows, prepared once for all layers that use it.
    type Batch;
    /// A step that has ended, and may still be running.
    type Ended: Send;

    /// Whether it computes while the host records the next step.
    const RUNS_AHEAD: bool;

    /// Comes first, for steps of at most `rows`. It refuses, by name, what this device cannot compute, and no other
    /// method is asked for any of that.
    fn prepare(&mut self, spec: &ModelSpec, rows: usize) -> io::Result<()>;

    fn buffer(&mut self, rows: usize, columns: usize) -> io::Result<Self::Buffer>;

    fn linear(&mut self, weights: &LinearWeights, format: WeightFormat) -> io::Result<Self::Linear>;

    /// A root-mean-square norm.
    fn norm(&mut self, gains: Vec<f32>, epsilon: f32) -> io::Result<Self::Norm>;

    /// The experts that `tally` names, with the formats of their two layers.
    fn experts(
        &mut self,
        norm: Self::Norm,
        tally: Tally,
        weights: &[GatedWeights],
        formats: [WeightFormat; 2],
    ) -> io::Result<Self::Experts>;

    /// A cache for these layers, with its number of blocks and their size in bytes. It is made after everything
    /// else, so it can take the memory that is left.
    fn cache(
        &mut self,
        layers: &[&Attention<Self>],
        settings: CacheSettings,
    ) -> io::Result<(Self::Cache, usize, usize)>;

    /// The bytes of `blocks`, one after the other.
    fn read_blocks(&mut self, cache: &Self::Cache, blocks: &[BlockId]) -> io::Result<Vec<u8>>;

    /// Takes one block's bytes, as a cache with the same layers and settings has given them.
    fn write_block(&mut self, cache: &mut Self::Cache, block: BlockId, bytes: &[u8]);

    /// For how many rows logits are computed at a time.
    fn max_logit_rows(&self, vocab_size: usize) -> usize;

    /// The spans take consecutive rows, starting at `first_row`.
    fn batch(&mut self, block_size: usize, first_row: usize, spans: &[Span], table: usize) -> Self::Batch;

    /// Fills `rows` from `values`, which holds them one after the other.
    fn write(&mut self, values: &[f32], output: &mut Self::Buffer, rows: Range<usize>);

    /// The values of `rows`, one after the other.
    fn read(&mut self, input: &Self::Buffer, rows: Range<usize>) -> io::Result<Vec<f32>>;

    /// Copies `rows` of `input` to the first rows of `output`.
    fn select(&mut self, input: &Self::Buffer, rows: &[usize], output: &mut Self::Buffer);

    /// Copies each token's row of `table`, times `scale`, to the rows of `output`, starting at `first_row`.
    /// A token beyond the table gives zeros, which only a shard asks for.
    fn embed(&mut self, table: &Self::Linear, tokens: &[u32], scale: f32, output: &mut Self::Buffer, first_row: usize);

    fn project(&mut self, by: &Projection<Self>, input: &Self::Buffer, output: &mut Self::Buffer, rows: Range<usize>);

    /// As `project`, but adds to `output`.
    fn project_add(
        &mut self,
        by: &Projection<Self>,
        input: &Self::Buffer,
        output: &mut Self::Buffer,
        rows: Range<usize>,
    );

    /// Normalises `rows` of `input`, and adds them to `output`.
    fn add_normalised(
        &mut self,
        norm: &Self::Norm,
        input: &Self::Buffer,
        output: &mut Self::Buffer,
        rows: Range<usize>,
    );

    /// Routes `rows` by their `scores`, and adds up the weighted outputs of those of their experts that are among
    /// `experts`. `inner` has `routing.chosen` rows for each row of the inputs.
    fn add_experts(
        &mut self,
        experts: &Self::Experts,
        routing: &Routing,
        scores: &Self::Buffer,
        inner: &mut Self::Buffer,
        mixed: Mixed<Self::Buffer>,
        rows: Range<usize>,
    );

    /// Rotates queries and keys, stores keys and values in the cache, and attends.
    ///
    /// A row of `qkv` holds the queries, keys and values. A row of `rotations` holds the cosines, then the sines.
    fn attend(
        &mut self,
        batch: &Self::Batch,
        cache: &mut Self::Cache,
        layer: &Attention<Self>,
        qkv: &Self::Buffer,
        rotations: &Self::Buffer,
        output: &mut Self::Buffer,
    );

    /// Answers each query from its row of `logits`, which may be overwritten. Only ids below `drawable` are drawn.
    fn answer(&mut self, logits: &mut Self::Buffer, queries: &[&Query], drawable: usize);

    /// Follows a step's last operation.
    fn end_step(&mut self) -> io::Result<Self::Ended>;

    /// All of a step's answers. A device that only records operations reports their failure here at the latest.
    fn wait(&mut self, step: Self::Ended) -> io::Result<Vec<Result<Token, NotFinite>>>;
}
