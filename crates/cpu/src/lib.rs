//! The CPU as a [`Device`]. Internal to flowrig: nothing here is a stable API.
//!
//! This crate knows nothing of scheduling.

pub mod machine;

use std::io;
use std::ops::Range;

pub use flowrig_kernels::Isa;
use flowrig_kernels::{
    AttentionPlan, HeadShape, Kernels, KvCache, KvLayout, Linear, LinearSource, MAX_HEAD_SIZE, Matrix, Norm,
    SequenceRows, Store,
};
use flowrig_model::sampling::{self, VectorMath};
use flowrig_model::{CacheSettings, Device, LinearWeights, Projection};
use flowrig_quant::WeightFormat;
use flowrig_scheduler::{NotFinite, Query, Span, Token};
use flowrig_spec::AttentionSpec;

pub struct Cpu(Kernels);

impl Cpu {
    pub fn new(isa: Isa, threads: usize) -> io::Result<Self> {
        Kernels::new(isa, threads).map(Self)
    }
}

impl Device for Cpu {
    type Buffer = Matrix;
    type Linear = Linear;
    type Norm = Norm;
    type Cache = KvCache;
    type Batch = AttentionPlan;

    fn buffer(&mut self, rows: usize, columns: usize) -> io::Result<Matrix> {
        self.0.matrix(rows, columns)
    }

    fn linear(&mut self, weights: &LinearWeights, format: WeightFormat) -> io::Result<Linear> {
        with_source(weights, |source| self.0.pack(source, format))
    }

    fn norm(&mut self, gains: Vec<f32>, epsilon: f32) -> io::Result<Norm> {
        Ok(Norm::new(gains, epsilon))
    }

    fn cache(&mut self, layers: &[&AttentionSpec], settings: CacheSettings) -> io::Result<(KvCache, usize, usize)> {
        if let Some(layer) = layers.iter().find(|layer| layer.head_size > MAX_HEAD_SIZE) {
            let message = format!("`head_dim` is {}; use a model with at most {MAX_HEAD_SIZE}", layer.head_size);
            return Err(io::Error::other(message));
        }
        let shape = |&&AttentionSpec { heads, kv_heads, head_size, .. }| HeadShape { heads, kv_heads, head_size };
        let layout = KvLayout::new(settings.format, settings.block_size, layers.iter().map(shape));
        let block_bytes = layout.block_bytes();
        let blocks = (settings.max_bytes / block_bytes).min(settings.max_blocks);
        Ok((self.0.kv_cache(layout, blocks)?, blocks, block_bytes))
    }

    /// Enough to be bound by arithmetic, and little memory.
    fn max_logit_rows(&self, _: usize) -> usize {
        64
    }

    fn batch(&mut self, block_size: usize, first_row: usize, spans: &[Span]) -> AttentionPlan {
        let sequences = (spans.iter()).map(|span| SequenceRows { positions: span.positions(), blocks: &span.blocks });
        AttentionPlan::new(block_size, first_row, sequences)
    }

    fn write(&mut self, values: &[f32], output: &mut Matrix, rows: Range<usize>) {
        for (row, values) in rows.zip(values.chunks_exact(output.columns())) {
            output.row_mut(row).copy_from_slice(values);
        }
    }

    fn select(&mut self, input: &Matrix, rows: &[usize], output: &mut Matrix) {
        output.rows_mut().zip(rows).for_each(|(values, &row)| values.copy_from_slice(input.row(row)));
    }

    fn embed(&mut self, table: &Linear, tokens: &[u32], output: &mut Matrix, first_row: usize) {
        self.0.look_up(table, tokens, output, first_row);
    }

    fn project(&mut self, by: &Projection<Self>, input: &Matrix, output: &mut Matrix, rows: Range<usize>) {
        self.0.project(input, rows, by.norm.as_ref(), &by.linear, output, Store::Overwrite);
    }

    fn project_add(&mut self, by: &Projection<Self>, input: &Matrix, output: &mut Matrix, rows: Range<usize>) {
        self.0.project(input, rows, by.norm.as_ref(), &by.linear, output, Store::Add);
    }

    fn attend(
        &mut self,
        batch: &AttentionPlan,
        cache: &mut KvCache,
        layer: usize,
        qkv: &Matrix,
        rotations: &Matrix,
        output: &mut Matrix,
    ) {
        self.0.attend(batch, cache, layer, qkv, rotations, output);
    }

    fn answer(
        &mut self,
        logits: &mut Matrix,
        queries: &[&Query],
        drawable: usize,
    ) -> io::Result<Vec<Result<Token, NotFinite>>> {
        let math = HostMath(self.0.isa());
        let mut tasks: Vec<_> =
            logits.rows_mut().zip(queries).map(|(row, query)| (row, query, Err(NotFinite))).collect();
        self.0.for_each(&mut tasks, |(row, query, token)| *token = sampling::answer(&math, row, query, drawable));
        Ok(tasks.into_iter().map(|(_, _, token)| token).collect())
    }

    fn end_step(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Shows `pack` a checkpoint's weights in the form that packing reads.
pub fn with_source<T>(weights: &LinearWeights, pack: impl FnOnce(&LinearSource) -> io::Result<T>) -> io::Result<T> {
    pack(&LinearSource {
        inputs: weights.inputs(),
        outputs: if weights.gated { weights.rows() / 2 } else { weights.rows() },
        gated: weights.gated,
        read_rows: &|rows, values| weights.read_rows(rows, values),
        bias: weights.bias()?.as_deref(),
    })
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
