//! The forward pass, which is the same for every family and device.

use std::io;

use flowrig_profile::Operation;
use flowrig_scheduler::{Capacity, Executor, ExecutorError, Masks, Outcome, Pick, Query, Span, Step};

use crate::layer::{Buffers, Layer};
use crate::rotary::Rotary;
use crate::{Device, Projection};

/// A model on a device.
pub struct Decoder<D: Device> {
    pub(crate) device: D,
    /// `None` if the output layer is the table too.
    pub(crate) embeddings: Option<D::Linear>,
    pub(crate) embedding_scale: f32,
    pub(crate) layers: Vec<Layer<D>>,
    pub(crate) output: Projection<D>,
    pub(crate) rotaries: Vec<Rotary<D>>,
    pub(crate) cache: D::Cache,
    pub(crate) cache_bytes: usize,
    pub(crate) all_rows: Buffers<D>,
    pub(crate) qkv: D::Buffer,
    pub(crate) queried_rows: Buffers<D>,
    pub(crate) logits: D::Buffer,
    pub(crate) logit_rows: usize,
    pub(crate) drawable: usize,
    pub(crate) capacity: Capacity,
    pub(crate) submitted: Option<Step>,
}

impl<D: Device> Decoder<D> {
    pub fn cache_bytes(&self) -> usize {
        self.cache_bytes
    }

    /// Runs every row as far as the last layer's attention. Only rows that want logits need the rest.
    pub(crate) fn fill_cache(&mut self, spans: &[Span]) {
        let Self { device, all_rows: buffers, qkv, .. } = self;
        let preparing = Operation::Embedding.span();
        let tokens: Vec<u32> = spans.iter().flat_map(|span| &span.tokens).copied().collect();
        let (rows, tables) = (0..tokens.len(), 0..self.capacity.windows.len());
        let batches: Vec<_> = tables.map(|table| device.batch(self.capacity.block_size, 0, spans, table)).collect();
        self.rotaries.iter_mut().for_each(|rotary| rotary.update(device, spans, rows.clone()));
        let embeddings = self.embeddings.as_ref().unwrap_or(&self.output.linear);
        device.embed(embeddings, &tokens, self.embedding_scale, &mut buffers.hidden, 0);
        drop(preparing);
        for (index, layer) in self.layers.iter().enumerate() {
            Operation::Qkv.time(|| device.project(&layer.qkv, &buffers.hidden, qkv, rows.clone()));
            let (batch, rotations) = (&batches[layer.attention.table], &self.rotaries[layer.rotary].rotations);
            let attend =
                || device.attend(batch, &mut self.cache, &layer.attention, qkv, rotations, &mut buffers.attended);
            Operation::Attention.time(attend);
            if index + 1 < self.layers.len() {
                layer.finish(device, buffers, rows.clone());
            }
        }
    }

    /// Finishes at most `logit_rows` of the rows that `fill_cache` ran.
    pub(crate) fn fill_logits(&mut self, rows: &[usize]) {
        let Self { device, all_rows, queried_rows, logits, .. } = self;
        let _span = Operation::Logits.span();
        device.select(&all_rows.hidden, rows, &mut queried_rows.hidden);
        device.select(&all_rows.attended, rows, &mut queried_rows.attended);
        self.layers.last().expect("a model has a layer").finish(device, queried_rows, 0..rows.len());
        device.project(&self.output, &queried_rows.hidden, logits, 0..rows.len());
    }

    fn answer_queries(&mut self, spans: &[Span]) -> io::Result<Outcome> {
        let (mut requests, mut queries, mut rows, mut first_row) = (Vec::new(), Vec::<&Query>::new(), Vec::new(), 0);
        for span in spans {
            for query in &span.queries {
                requests.push(span.request);
                queries.push(query);
                rows.push(first_row + query.position - 1 - span.start);
            }
            first_row += span.tokens.len();
        }

        let group = rows.len().div_ceil(rows.len().div_ceil(self.logit_rows).max(1)).max(1);
        let mut tokens = Vec::with_capacity(rows.len());
        for (rows, queries) in rows.chunks(group).zip(queries.chunks(group)) {
            self.fill_logits(rows);
            tokens.extend(Operation::Sampling.time(|| self.device.answer(&mut self.logits, queries, self.drawable))?);
        }
        let answers = requests.into_iter().zip(queries).zip(tokens);
        let pick = |((request, query), token): ((_, &Query), _)| Pick { request, position: query.position, token };
        Ok(Outcome { picks: answers.map(pick).collect() })
    }
}

impl<D: Device> Executor for Decoder<D> {
    fn capacity(&self) -> Capacity {
        self.capacity.clone()
    }

    fn submit(&mut self, step: Step) -> Result<(), ExecutorError> {
        if self.submitted.is_some() {
            return Err("a step is already in flight".into());
        }
        self.fill_cache(&step.spans);
        self.submitted = Some(step);
        Ok(())
    }

    fn wait(&mut self, masks: Masks) -> Result<Outcome, ExecutorError> {
        let mut step = self.submitted.take().ok_or("no step is in flight")?;
        step.constrain(masks);
        let outcome = self.answer_queries(&step.spans)?;
        self.device.end_step()?;
        Ok(outcome)
    }
}
