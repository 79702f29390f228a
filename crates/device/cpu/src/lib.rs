//! The CPU as a [`Device`]. Internal to flowrig: nothing here is a stable API.
//!
//! This crate knows nothing of scheduling.

pub mod machine;

use std::io;
use std::ops::Range;

use flowrig_kernels::{
    AttentionPlan, Choice, Expert, HeadShape, Kernels, KvCache, KvLayout, Linear, LinearSource, MAX_HEAD_SIZE, Matrix,
    Norm, Pick, ReadRows, Routes, Scoring, SequenceRows, Store,
};
pub use flowrig_kernels::{CoreShare, Isa, Peaks};
use flowrig_model::sampling::{self, VectorMath};
use flowrig_model::{
    Attention, CacheSettings, Device, GatedWeights, LinearWeights, Mixed, Projection, Readable, Rows, Tally,
};
use flowrig_quant::WeightFormat;
use flowrig_scheduler::{BlockId, NotFinite, Query, Span, Token};
use flowrig_spec::{AttentionSpec, ModelSpec, Routing};

pub struct Experts {
    norm: Norm,
    tally: Tally,
    layers: Vec<Expert>,
}

impl Experts {
    /// Runs those that it holds of the `picks` of `rows`.
    pub fn mix(
        &self,
        kernels: &mut Kernels,
        rows: Range<usize>,
        picks: &[Pick],
        inner: &mut Matrix,
        mixed: Mixed<Matrix>,
    ) {
        let routes = Routes::new(rows.clone(), picks, &self.tally.experts);
        self.tally.add(routes.row_counts());
        let input: &Matrix = match &mixed {
            Mixed::InPlace(input) => input,
            Mixed::Into(input, _) => input,
        };
        kernels.gate_experts(&routes, &self.norm, &self.layers, input, inner);
        let output = match mixed {
            Mixed::InPlace(hidden) => hidden,
            Mixed::Into(_, output) => {
                kernels.sum_rows(output, rows, Store::Overwrite, &|_, _| {});
                output
            }
        };
        kernels.add_experts(&routes, &self.layers, inner, output);
    }
}

type Answers = Vec<Result<Token, NotFinite>>;

pub struct Cpu {
    pub kernels: Kernels,
    /// Of the step so far.
    answers: Answers,
}

impl Cpu {
    fn with(kernels: Kernels) -> Self {
        Self { kernels, answers: Vec::new() }
    }

    pub fn new(isa: Isa, threads: usize) -> io::Result<Self> {
        Kernels::new(isa, threads).map(Self::with)
    }

    pub fn on_share(isa: Isa, threads: usize, share: CoreShare) -> io::Result<Self> {
        Kernels::on_share(isa, threads, share).map(Self::with)
    }

    /// For a second model, which takes turns on the same threads.
    pub fn sibling(&self) -> Self {
        Self::with(self.kernels.sibling())
    }

    /// Takes about a second. It reads `bytes`, which should be far more than the caches hold.
    pub fn measure_peaks(&mut self, bytes: usize) -> io::Result<Peaks> {
        self.kernels.measure_peaks(bytes)
    }
}

impl Device for Cpu {
    type Buffer = Matrix;
    type Linear = Linear;
    type Norm = Norm;
    type Experts = Experts;
    type Cache = KvCache;
    type Batch = AttentionPlan;
    type Ended = Answers;

    const RUNS_AHEAD: bool = false;

    fn prepare(&mut self, spec: &ModelSpec, _: usize) -> io::Result<()> {
        match spec.layers.iter().map(|layer| layer.attention.head_size).find(|&size| size > MAX_HEAD_SIZE) {
            Some(size) => {
                Err(io::Error::other(format!("`head_dim` is {size}; use a model with at most {MAX_HEAD_SIZE}")))
            }
            None => Ok(()),
        }
    }

    fn buffer(&mut self, rows: usize, columns: usize) -> io::Result<Matrix> {
        self.kernels.matrix(rows, columns)
    }

    fn linear(&mut self, weights: &LinearWeights, format: WeightFormat) -> io::Result<Linear> {
        match weights.rows(format)? {
            Rows::Floats(read) => with_source(weights, &read, |source| self.kernels.pack(source, format)),
            Rows::Groups(scheme, read) => {
                with_source(weights, &read, |source| self.kernels.pack_groups(source, &scheme))
            }
            Rows::Mxfp4(read) => with_source(weights, &read, |source| self.kernels.pack_mxfp4(source)),
        }
    }

    fn norm(&mut self, gains: Vec<f32>, epsilon: f32) -> io::Result<Norm> {
        Ok(Norm::new(gains, epsilon))
    }

    fn experts(
        &mut self,
        norm: Norm,
        tally: Tally,
        weights: &[GatedWeights],
        formats: [WeightFormat; 2],
    ) -> io::Result<Experts> {
        let expert = |GatedWeights { gate_up, down }: &_| {
            Ok(Expert { gate_up: self.linear(gate_up, formats[0])?, down: self.linear(down, formats[1])? })
        };
        Ok(Experts { norm, tally, layers: weights.iter().map(expert).collect::<io::Result<_>>()? })
    }

    fn cache(&mut self, layers: &[&Attention<Self>], settings: CacheSettings) -> io::Result<(KvCache, usize, usize)> {
        let shape = |&AttentionSpec { heads, kv_heads, head_size, .. }| HeadShape { heads, kv_heads, head_size };
        let shapes = layers.iter().map(|layer| (shape(&layer.spec), layer.table));
        let layout = KvLayout::new(settings.format, settings.block_size, shapes);
        let block_bytes = layout.block_bytes();
        let blocks = (settings.max_bytes / block_bytes).min(settings.max_blocks);
        Ok((self.kernels.kv_cache(layout, blocks)?, blocks, block_bytes))
    }

    fn read_blocks(&mut self, cache: &KvCache, blocks: &[BlockId]) -> io::Result<Vec<u8>> {
        Ok(Vec::from_iter(blocks.iter().map(|&block| cache.block(block as usize))).concat())
    }

    fn write_block(&mut self, cache: &mut KvCache, block: BlockId, bytes: &[u8]) {
        cache.block_mut(block as usize).copy_from_slice(bytes);
    }

    /// Enough to be bound by arithmetic, and little memory.
    fn max_logit_rows(&self, _: usize) -> usize {
        64
    }

    fn batch(&mut self, block_size: usize, first_row: usize, spans: &[Span], table: usize) -> AttentionPlan {
        let sequences = spans.iter().map(|span| SequenceRows {
            positions: span.positions(),
            blocks: &span.tables[table].blocks,
            first_block: span.tables[table].first,
        });
        AttentionPlan::new(block_size, first_row, self.kernels.threads(), sequences)
    }

    fn write(&mut self, values: &[f32], output: &mut Matrix, rows: Range<usize>) {
        for (row, values) in rows.zip(values.chunks_exact(output.columns())) {
            output.row_mut(row).copy_from_slice(values);
        }
    }

    fn read(&mut self, input: &Matrix, rows: Range<usize>) -> io::Result<Vec<f32>> {
        Ok(Vec::from_iter(rows.map(|row| input.row(row))).concat())
    }

    fn select(&mut self, input: &Matrix, rows: &[usize], output: &mut Matrix) {
        rows.iter().enumerate().for_each(|(index, &row)| output.copy_row(index, input, row));
    }

    fn embed(&mut self, table: &Linear, tokens: &[u32], scale: f32, output: &mut Matrix, first_row: usize) {
        self.kernels.look_up(table, tokens, scale, output, first_row);
    }

    fn project(&mut self, by: &Projection<Self>, input: &Matrix, output: &mut Matrix, rows: Range<usize>) {
        self.kernels.project(input, rows, by.norm.as_ref(), &by.linear, output, Store::Overwrite);
    }

    fn project_add(&mut self, by: &Projection<Self>, input: &Matrix, output: &mut Matrix, rows: Range<usize>) {
        self.kernels.project(input, rows, by.norm.as_ref(), &by.linear, output, Store::Add);
    }

    fn add_normalised(&mut self, norm: &Norm, input: &Matrix, output: &mut Matrix, rows: Range<usize>) {
        self.kernels.add_normalised(input, rows, norm, output);
    }

    fn add_experts(
        &mut self,
        experts: &Experts,
        routing: &Routing,
        scores: &Matrix,
        inner: &mut Matrix,
        mixed: Mixed<Matrix>,
        rows: Range<usize>,
    ) {
        let picks = self.kernels.pick(scores, rows.clone(), choice(routing));
        experts.mix(&mut self.kernels, rows, &picks, inner, mixed);
    }

    fn attend(
        &mut self,
        batch: &AttentionPlan,
        cache: &mut KvCache,
        Attention { spec, layer, head_norms, sinks, .. }: &Attention<Self>,
        qkv: &Matrix,
        rotations: &Matrix,
        output: &mut Matrix,
    ) {
        let scoring = Scoring {
            layer: *layer,
            head_norms: head_norms.as_ref(),
            scale: spec.score_scale,
            cap: spec.score_cap,
            window: spec.window,
            sinks: sinks.as_deref(),
        };
        self.kernels.attend(batch, cache, scoring, qkv, rotations, output);
    }

    fn answer(&mut self, logits: &mut Matrix, queries: &[&Query], drawable: usize) {
        let math = HostMath(self.kernels.isa());
        let mut tasks: Vec<_> =
            logits.rows_mut().zip(queries).map(|(row, query)| (row, query, Err(NotFinite))).collect();
        self.kernels.for_each(&mut tasks, |(row, query, token)| *token = sampling::answer(&math, row, query, drawable));
        self.answers.extend(tasks.into_iter().map(|(_, _, token)| token));
    }

    fn end_step(&mut self) -> io::Result<Answers> {
        Ok(std::mem::take(&mut self.answers))
    }

    fn wait(&mut self, answers: Answers) -> io::Result<Answers> {
        Ok(answers)
    }
}

impl Readable for Cpu {
    fn row(buffer: &Matrix, row: usize) -> &[f32] {
        buffer.row(row)
    }

    fn chosen_experts(&mut self, routing: &Routing, scores: &Matrix, rows: Range<usize>) -> Vec<(usize, f32)> {
        let picks = self.kernels.pick(scores, rows, choice(routing));
        picks.into_iter().map(|pick| (pick.expert as usize, pick.weight)).collect()
    }
}

fn choice(&Routing { chosen, normalises, .. }: &Routing) -> Choice {
    Choice { count: chosen, normalises }
}

/// Shows `pack` a checkpoint's weights in the form that packing reads.
fn with_source<E, T>(
    weights: &LinearWeights,
    read_rows: &ReadRows<E>,
    pack: impl FnOnce(&LinearSource<E>) -> io::Result<T>,
) -> io::Result<T> {
    let &LinearWeights { inputs, outputs, activation, .. } = weights;
    pack(&LinearSource { inputs, outputs, activation, read_rows, bias: weights.bias()?.as_deref() })
}

/// Sampling's passes over a vocabulary, on the CPU.
pub struct HostMath(pub Isa);

impl VectorMath for HostMath {
    fn max(&self, logits: &[f32]) -> f32 {
        self.0.max(logits)
    }

    fn exponentiate(&self, logits: &[f32], max: f32, scale: f32, weights: &mut [f32]) -> f32 {
        self.0.exponentiate(logits, max, scale, weights)
    }
}
