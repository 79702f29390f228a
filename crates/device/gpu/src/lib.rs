//! A GPU as a [`Device`], through wgpu. Internal to flowrig: nothing here is a stable API.
//!
//! This crate knows nothing of scheduling. Operations are recorded as they come, and a step's end submits them.

mod adapter;
mod answer;
mod attention;
mod cache;
mod experts;
mod features;
mod format;
mod kernel;
mod linear;
mod matrix;
mod pack;
mod peaks;
mod scratch;
mod stream;
mod tiles;
mod visible;
mod weights;

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

pub use adapter::{Adapter, Kind, NoAdapter};
pub use features::{Cooperative, Features, Unit};
use flowrig_model::{Attention, CacheSettings, Device, GatedWeights, LinearWeights, Mixed, Projection, Tally};
use flowrig_quant::WeightFormat;
use flowrig_scheduler::{BlockId, NotFinite, Query, Span, Token};
use flowrig_spec::{ModelSpec, Routing};
use kernel::Kernel;
pub use matrix::Matrix;
use matrix::padded;
pub use peaks::Peaks;
pub use stream::{Counts, timing};
pub use tiles::Tile;
pub use weights::{Linear, Source, weight_bytes};

pub struct Gpu {
    stream: stream::Stream,
    /// Smallest first.
    pub tiles: Vec<Tile>,
    scratch: HashMap<scratch::Purpose, wgpu::Buffer>,
    /// In this step so far.
    asked: Vec<answer::Asked>,
    /// `None` unless the experts' tallies are kept.
    counted: Option<Vec<experts::Counted>>,
}

impl Gpu {
    pub fn new(adapter: &Adapter) -> io::Result<Self> {
        let (stream, tiles) = (stream::Stream::new(adapter)?, Tile::all(adapter.features));
        Ok(Self { stream, tiles, scratch: HashMap::new(), asked: Vec::new(), counted: None })
    }

    /// Keeping tallies makes each step wait for the GPU.
    pub fn with_tallies(self, keeps_tallies: bool) -> Self {
        Self { counted: keeps_tallies.then(Vec::new), ..self }
    }

    pub fn counts(&self) -> Arc<Counts> {
        Arc::clone(&self.stream.counts)
    }

    /// Drivers do not say how much memory is free, so this takes it, and gives it back.
    pub fn has_room_for(&mut self, bytes: usize) -> io::Result<bool> {
        let piece = self.stream.max_buffer_bytes.min(1 << 30);
        let pieces = (0..bytes).step_by(piece).map(|start| self.stream.buffer(piece.min(bytes - start)));
        let has_room = match pieces.collect::<io::Result<Vec<_>>>() {
            Err(error) if error.kind() == io::ErrorKind::OutOfMemory => false,
            held => held.map(|_| true)?,
        };
        self.stream.read(&[]).map(|_| has_room)
    }

    /// Returns a function that ends the device, as a reset of its driver would.
    #[doc(hidden)]
    pub fn plug(&self) -> impl FnOnce() + use<> {
        let device = self.stream.device.clone();
        move || device.destroy()
    }
}

impl Device for Gpu {
    type Buffer = Matrix;
    type Linear = Linear;
    type Norm = linear::Norm;
    type Experts = experts::Experts;
    type Cache = cache::Cache;
    type Batch = attention::Batch;
    type Ended = answer::Ended;

    const RUNS_AHEAD: bool = true;

    fn prepare(&mut self, spec: &ModelSpec, rows: usize) -> io::Result<()> {
        self.reserve(spec, rows)?;
        let kernels = [Kernel::Select, Kernel::Normalise, Kernel::Edit, Kernel::Draw, Kernel::Score];
        kernels.into_iter().for_each(|kernel| self.stream.prepare(kernel));
        self.stream.check()
    }

    fn buffer(&mut self, rows: usize, columns: usize) -> io::Result<Matrix> {
        self.matrix(rows, columns)
    }

    fn linear(&mut self, weights: &LinearWeights, format: WeightFormat) -> io::Result<Linear> {
        let linear = self.pack(&Source::of(vec![weights], format))?;
        self.prepare_products(&linear, false);
        if weights.is_table {
            self.stream.prepare(Kernel::Embed(linear.format));
        }
        Ok(linear)
    }

    fn norm(&mut self, mut gains: Vec<f32>, epsilon: f32) -> io::Result<Self::Norm> {
        let len = gains.len();
        gains.resize(padded(len), 0.0);
        Ok(linear::Norm { gains: self.stream.buffer_of(&gains)?, len, epsilon })
    }

    fn experts(
        &mut self,
        norm: Self::Norm,
        tally: Tally,
        weights: &[GatedWeights],
        formats: [WeightFormat; 2],
    ) -> io::Result<Self::Experts> {
        let (gate_ups, downs) = weights.iter().map(|expert| (&expert.gate_up, &expert.down)).unzip();
        self.pack_experts(norm, tally, [Source::of(gate_ups, formats[0]), Source::of(downs, formats[1])])
    }

    /// The cache holds f16, whatever the settings' format.
    fn cache(
        &mut self,
        layers: &[&Attention<Self>],
        settings: CacheSettings,
    ) -> io::Result<(Self::Cache, usize, usize)> {
        self.kv_cache(layers, settings)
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
        scratch::logit_rows(self.stream.max_buffer_bytes, vocab_size)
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
        self.project_rows(by, input, output, rows, false);
    }

    fn project_add(&mut self, by: &Projection<Self>, input: &Matrix, output: &mut Matrix, rows: Range<usize>) {
        self.project_rows(by, input, output, rows, true);
    }

    fn add_normalised(&mut self, norm: &Self::Norm, input: &Matrix, output: &mut Matrix, rows: Range<usize>) {
        self.normalise(norm, input, output, rows);
    }

    fn add_experts(
        &mut self,
        experts: &Self::Experts,
        routing: &Routing,
        scores: &Matrix,
        inner: &mut Matrix,
        mixed: Mixed<Matrix>,
        rows: Range<usize>,
    ) {
        self.mix(experts, routing, scores, inner, mixed, rows);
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

    fn answer(&mut self, logits: &mut Matrix, queries: &[&Query], drawable: usize) {
        self.ask(logits, queries, drawable);
    }

    fn end_step(&mut self) -> io::Result<Self::Ended> {
        self.end()
    }

    fn wait(&mut self, step: Self::Ended) -> io::Result<Vec<Result<Token, NotFinite>>> {
        self.answers(step)
    }
}
