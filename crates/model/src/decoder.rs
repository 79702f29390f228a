//! The forward pass, which is the same for every family, device and shard.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use flowrig_profile::Operation;
use flowrig_scheduler::{Capacity, Executor, ExecutorError, Export, Import, Masks, Outcome, Pick, Query, Span, Step};
use flowrig_spec::Layout;

use crate::layer::{Buffers, Heads, Layer};
use crate::pass::Pass;
use crate::rotary::Rotary;
use crate::{Device, Peers, Projection, Tally};

/// The layers that have a row for each token.
pub(crate) struct Tables<D: Device> {
    /// `None` if the output layer is the table too.
    pub embeddings: Option<D::Linear>,
    pub embedding_scale: f32,
    pub output: Projection<D>,
    pub first_token: u32,
    pub logits: D::Buffer,
}

/// A model, or a shard of one, on a device.
pub struct Decoder<D: Device> {
    pub(crate) device: D,
    pub(crate) layout: Layout,
    pub(crate) peers: Option<Box<dyn Peers<D>>>,
    /// Only the first stage has them.
    pub(crate) tables: Option<Tables<D>>,
    pub(crate) layers: Vec<Layer<D>>,
    pub(crate) tallies: Vec<Tally>,
    pub(crate) rotaries: Vec<Rotary<D>>,
    pub(crate) cache: D::Cache,
    pub(crate) all_rows: Buffers<D>,
    pub(crate) queried_rows: Buffers<D>,
    pub(crate) logit_rows: usize,
    pub(crate) drawable: usize,
    pub(crate) capacity: Capacity,
    /// Each with what it has exported.
    pub(crate) submitted: VecDeque<(Step, Outcome)>,
}

/// Rows that go through the layers together, with a batch for each block table.
struct Lane<D: Device> {
    rows: Range<usize>,
    batches: Vec<D::Batch>,
}

/// Gets logits, and which of the rows that were asked for they are of.
type TakeLogits<'a, D> = dyn FnMut(&mut D, &mut <D as Device>::Buffer, Range<usize>) -> io::Result<()> + 'a;

impl<D: Device> Decoder<D> {
    pub fn cache_bytes(&self) -> usize {
        self.capacity.blocks * self.capacity.block_bytes
    }

    /// One for each layer with experts.
    pub fn tallies(&self) -> &[Tally] {
        &self.tallies
    }

    fn lanes(&mut self, spans: &[Span], rows: usize) -> Vec<Lane<D>> {
        let parts = match self.peers.as_ref().is_some_and(|peers| peers.overlaps(rows)) {
            true => Span::split_rows(spans, rows / 2).map(Cow::from).into(),
            false => vec![Cow::from(spans)],
        };
        let mut end = 0;
        let lane = |spans: &Cow<[Span]>| {
            let (start, tables) = (end, 0..self.capacity.windows.len());
            end += spans.iter().map(|span| span.tokens.len()).sum::<usize>();
            let batches =
                tables.map(|table| self.device.batch(self.capacity.block_size, start, spans, table)).collect();
            Lane { rows: start..end, batches }
        };
        parts.iter().map(lane).collect()
    }

    /// Runs this stage. A lone one stops at its last attention, since only rows that want logits need the rest.
    pub fn forward(&mut self, spans: &[Span]) -> io::Result<()> {
        self.peers.iter_mut().try_for_each(|peers| peers.announce_forward(spans))?;
        let preparing = Operation::Embedding.span();
        let rows = spans.iter().map(|span| span.tokens.len()).sum();
        let lanes = self.lanes(spans, rows);
        let Self { device, layout, peers, all_rows, .. } = self;
        self.rotaries.iter_mut().for_each(|rotary| rotary.update(device, spans, 0..rows));
        if let (None, Some(peers)) = (&self.tables, &mut *peers) {
            peers.receive_stream(&mut all_rows.hidden)?;
        }
        let mut pass = Pass::new(device, all_rows, partners(peers, *layout));
        if let Some(Tables { embeddings, embedding_scale, output, first_token, .. }) = &self.tables {
            let tokens = spans.iter().flat_map(|span| &span.tokens).map(|token| token.wrapping_sub(*first_token));
            pass.embed(embeddings.as_ref().unwrap_or(&output.linear), &Vec::from_iter(tokens), *embedding_scale)?;
        }
        drop(preparing);

        for (index, layer) in self.layers.iter().enumerate() {
            let finishes = index + 1 < self.layers.len() || layout.pipeline > 1;
            for Lane { rows, batches } in &lanes {
                pass.settle(rows)?;
                let Pass { device, buffers: Buffers { hidden, heads, .. }, .. } = &mut pass;
                let Heads { qkv, attended } = &mut heads[layer.heads];
                Operation::Qkv.time(|| device.project(&layer.qkv, hidden, qkv, rows.clone()));
                let (batch, rotations) = (&batches[layer.attention.table], &self.rotaries[layer.rotary].rotations);
                Operation::Attention
                    .time(|| device.attend(batch, &mut self.cache, &layer.attention, qkv, rotations, attended));
                if finishes {
                    pass.add_attended(layer, rows)?;
                }
            }
            lanes.iter().filter(|_| finishes).try_for_each(|lane| pass.feed_forward(layer, &lane.rows))?;
        }
        lanes.iter().try_for_each(|lane| pass.settle(&lane.rows))?;
        match peers {
            Some(peers) if layout.pipeline > 1 => peers.send_stream(device, &mut all_rows.hidden, rows),
            _ => Ok(()),
        }
    }

    /// On the first stage, ends the oldest step that `forward` began, with the logits of `rows`. Only rank 0 gets them.
    pub fn conclude(&mut self, rows: &[usize], take: &mut TakeLogits<D>) -> io::Result<()> {
        let Self { device, layout, peers, all_rows, queried_rows, .. } = self;
        let Tables { output, logits, .. } = self.tables.as_mut().expect("this is the first stage");
        if let Some(peers) = peers {
            peers.announce_logits(rows)?;
            if layout.pipeline > 1 {
                peers.receive_stream(&mut all_rows.hidden)?;
            }
        }
        let group = rows.len().div_ceil(rows.len().div_ceil(self.logit_rows).max(1)).max(1);
        for (start, rows) in (0..).step_by(group).zip(rows.chunks(group)) {
            let (span, own) = (Operation::Logits.span(), 0..rows.len());
            device.select(&all_rows.hidden, rows, &mut queried_rows.hidden);
            if layout.pipeline == 1 {
                let last = self.layers.last().expect("a model has a layer");
                device.select(&all_rows.heads[last.heads].attended, rows, &mut queried_rows.heads[last.heads].attended);
                let mut pass = Pass::new(device, queried_rows, partners(peers, *layout));
                pass.add_attended(last, &own)?;
                pass.feed_forward(last, &own)?;
                pass.settle(&own)?;
            }
            device.project(output, &queried_rows.hidden, logits, own);
            let all = match partners(peers, *layout) {
                Some(peers) => peers.gather_logits(logits, rows.len())?,
                None => Some(&mut *logits),
            };
            drop(span);
            all.map_or(Ok(()), |logits| take(device, logits, start..start + rows.len()))?;
        }
        device.end_step()
    }

    fn answer_queries(&mut self, spans: &[Span]) -> io::Result<Vec<Pick>> {
        let (mut requests, mut queries, mut rows, mut first_row) = (Vec::new(), Vec::<&Query>::new(), Vec::new(), 0);
        for span in spans {
            for query in &span.queries {
                requests.push(span.request);
                queries.push(query);
                rows.push(first_row + query.position - 1 - span.start);
            }
            first_row += span.tokens.len();
        }

        let (mut tokens, drawable) = (Vec::with_capacity(rows.len()), self.drawable);
        self.conclude(&rows, &mut |device, logits, asked| {
            tokens.extend(Operation::Sampling.time(|| device.answer(logits, &queries[asked], drawable))?);
            Ok(())
        })?;
        let answers = requests.into_iter().zip(queries).zip(tokens);
        let pick = |((request, query), token): ((_, &Query), _)| Pick { request, position: query.position, token };
        Ok(answers.map(pick).collect())
    }
}

/// The peers, if they hold other parts of the same layers.
fn partners<D: Device>(peers: &mut Option<Box<dyn Peers<D>>>, layout: Layout) -> Option<&mut dyn Peers<D>> {
    match peers {
        Some(peers) if layout.tensor > 1 => Some(peers.as_mut()),
        _ => None,
    }
}

impl<D: Device> Executor for Decoder<D> {
    fn capacity(&self) -> Capacity {
        self.capacity.clone()
    }

    fn submit(&mut self, step: Step) -> Result<(), ExecutorError> {
        if self.submitted.len() == self.capacity.steps_in_flight {
            return Err("too many steps are in flight".into());
        }
        if self.peers.is_some() && !(step.imports.is_empty() && step.exports.is_empty()) {
            return Err("ranks cannot import or export KV".into());
        }
        step.imports.iter().for_each(|Import { block, bytes }| self.device.write_block(&mut self.cache, *block, bytes));
        if !step.spans.is_empty() {
            self.forward(&step.spans)?;
        }
        // Now, since the next step may reuse these blocks.
        let read =
            |Export { request, blocks }: &_| Ok((*request, self.device.read_blocks(&self.cache, blocks)?.into()));
        let exports = step.exports.iter().map(read).collect::<io::Result<_>>()?;
        self.submitted.push_back((step, Outcome { exports, ..Outcome::default() }));
        Ok(())
    }

    fn wait(&mut self, masks: Masks) -> Result<Outcome, ExecutorError> {
        let (mut step, mut outcome) = self.submitted.pop_front().ok_or("no step is in flight")?;
        step.constrain(masks);
        match step.spans.is_empty() {
            true => self.device.end_step()?,
            false => outcome.picks = self.answer_queries(&step.spans)?,
        }
        Ok(outcome)
    }
}
