//! A GPU as a [`Device`], through wgpu. Internal to flowrig: nothing here is a stable API.
//!
//! This crate knows nothing of scheduling. Operations are recorded as they come, and only answers wait for the GPU.

mod adapter;
mod answer;
mod attention;
mod linear;
mod matrix;
mod shaders;
mod stream;
mod support;
mod tiles;
mod weights;

use std::convert::Infallible;
use std::io;
use std::ops::Range;

pub use adapter::{Adapter, NoAdapter};
use attention::Heads;
use flowrig_model::{Attention, CacheSettings, Device, GatedWeights, LinearWeights, Mixed, Projection, Rows, Tally};
use flowrig_quant::WeightFormat;
use flowrig_scheduler::{BlockId, NotFinite, Query, Span, Token};
use flowrig_spec::{ModelSpec, Routing};
pub use matrix::Matrix;
use matrix::padded;
pub use shaders::Cooperative;
use shaders::Kernel;
pub use tiles::Tile;
pub use weights::Linear;

pub struct Gpu {
    stream: stream::Stream,
    /// Smallest first.
    pub tiles: Vec<Tile>,
    max_rows: usize,
    max_inputs: usize,
    /// Made with the cache, which comes last, for the largest buffer and layer before it.
    scratch: Option<Scratch>,
}

/// What one kernel of an operation leaves for the next.
struct Scratch {
    encoded: wgpu::Buffer,
    row_scales: wgpu::Buffer,
    partials: wgpu::Buffer,
    tokens: wgpu::Buffer,
}

impl Gpu {
    pub fn new(adapter: &Adapter) -> io::Result<Self> {
        let mut stream = stream::Stream::new(adapter)?;
        [Kernel::Select, Kernel::Draw].into_iter().for_each(|kernel| stream.prepare(kernel));
        Ok(Self { stream, tiles: Tile::all(adapter.cooperative), max_rows: 0, max_inputs: 0, scratch: None })
    }
}

impl Device for Gpu {
    type Buffer = Matrix;
    type Linear = Linear;
    type Norm = linear::Norm;
    type Experts = Infallible;
    type Cache = attention::Cache;
    type Batch = attention::Batch;

    fn check(&self, spec: &ModelSpec) -> io::Result<()> {
        support::check(spec)
    }

    fn buffer(&mut self, rows: usize, columns: usize) -> io::Result<Matrix> {
        self.matrix(rows, columns)
    }

    fn linear(&mut self, weights: &LinearWeights, format: WeightFormat) -> io::Result<Linear> {
        let (WeightFormat::Float(_) | WeightFormat::Int8, Rows::Floats(read)) = (format, weights.rows(format)?) else {
            return Err(io::Error::other(format!("a GPU cannot run {format} weights; use --device cpu")));
        };
        flowrig_cpu::with_source(weights, &read, |source| self.pack(source, format))
    }

    fn norm(&mut self, mut gains: Vec<f32>, epsilon: f32) -> io::Result<Self::Norm> {
        let len = gains.len();
        gains.resize(padded(len), 0.0);
        Ok(linear::Norm { gains: self.stream.upload(bytemuck::cast_slice(&gains))?, len, epsilon })
    }

    fn experts(&mut self, _: Self::Norm, _: Tally, _: &[GatedWeights], _: [WeightFormat; 2]) -> io::Result<Infallible> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// The cache holds f16, whatever the settings' format.
    fn cache(
        &mut self,
        layers: &[&Attention<Self>],
        settings: CacheSettings,
    ) -> io::Result<(Self::Cache, usize, usize)> {
        let shapes: Vec<_> = layers.iter().map(|layer| Heads::of(&layer.spec)).collect();
        let for_each_row = |bytes: usize| self.stream.buffer(self.max_rows * bytes);
        self.scratch = Some(Scratch {
            encoded: for_each_row(2 * padded(self.max_inputs))?,
            row_scales: for_each_row(4)?,
            partials: for_each_row(shapes.iter().map(|shape| shape.partial_bytes_per_row()).max().unwrap_or(0))?,
            tokens: for_each_row(4)?,
        });
        self.kv_cache(&shapes, settings)
    }

    fn read_blocks(&mut self, cache: &Self::Cache, blocks: &[BlockId]) -> io::Result<Vec<u8>> {
        let parts = Vec::from_iter(blocks.iter().flat_map(|&block| cache.parts(block)));
        Ok(bytemuck::cast_slice(&self.stream.read(&parts)?).to_vec())
    }

    fn write_block(&mut self, cache: &mut Self::Cache, block: BlockId, mut bytes: &[u8]) {
        for (buffer, words) in cache.parts(block) {
            self.stream.write(
                buffer,
                4 * words.start,
                bytes.split_off(..4 * words.len()).expect("it is a whole block"),
            );
        }
    }

    fn max_logit_rows(&self, vocab_size: usize) -> usize {
        (self.stream.max_buffer_bytes / (4 * padded(vocab_size))).clamp(1, 256)
    }

    fn batch(&mut self, block_size: usize, first_row: usize, spans: &[Span], table: usize) -> Self::Batch {
        self.plan(block_size, first_row, spans, table)
    }

    fn write(&mut self, values: &[f32], output: &mut Matrix, rows: Range<usize>) {
        self.write_rows(values, output, rows);
    }

    fn read(&mut self, input: &Matrix, rows: Range<usize>) -> io::Result<Vec<f32>> {
        self.read_rows(input, rows)
    }

    fn select(&mut self, input: &Matrix, rows: &[usize], output: &mut Matrix) {
        self.select_rows(input, rows, output);
    }

    fn embed(&mut self, table: &Linear, tokens: &[u32], scale: f32, output: &mut Matrix, first_row: usize) {
        self.look_up(table, tokens, scale, output, first_row);
    }

    fn project(&mut self, by: &Projection<Self>, input: &Matrix, output: &mut Matrix, rows: Range<usize>) {
        self.multiply(by, input, output, rows, false);
    }

    fn project_add(&mut self, by: &Projection<Self>, input: &Matrix, output: &mut Matrix, rows: Range<usize>) {
        self.multiply(by, input, output, rows, true);
    }

    fn add_normalised(&mut self, _: &Self::Norm, _: &Matrix, _: &mut Matrix, _: Range<usize>) {
        unreachable!("`check` refuses a model with such norms");
    }

    fn add_experts(
        &mut self,
        experts: &Infallible,
        _: &Routing,
        _: &Matrix,
        _: &mut Matrix,
        _: Mixed<Matrix>,
        _: Range<usize>,
    ) {
        match *experts {}
    }

    fn attend(
        &mut self,
        batch: &Self::Batch,
        cache: &mut Self::Cache,
        layer: &Attention<Self>,
        qkv: &Matrix,
        rotations: &Matrix,
        output: &mut Matrix,
    ) {
        self.attention(batch, cache, layer, qkv, rotations, output);
    }

    fn answer(
        &mut self,
        logits: &mut Matrix,
        queries: &[&Query],
        drawable: usize,
    ) -> io::Result<Vec<Result<Token, NotFinite>>> {
        self.tokens(logits, queries, drawable)
    }

    fn end_step(&mut self) -> io::Result<()> {
        self.stream.end_step()
    }
}
