//! The forward pass, which is the same for every family, device and shard.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use flowrig_profile::Operation;
use flowrig_scheduler::{Capacity, Span};
use flowrig_spec::Layout;

use crate::executor::Submitted;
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
    pub(crate) submitted: VecDeque<Submitted<D>>,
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
            peers.receive_stream(device, &mut all_rows.hidden, rows)?;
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
            Some(peers) if layout.pipeline > 1 => {
                peers.send_stream(device, &mut all_rows.hidden, rows)?;
                // Later stages conclude nothing.
                device.end_step().map(drop)
            }
            _ => Ok(()),
        }
    }

    /// On the first stage, ends the oldest step that `forward` began, with the logits of `rows`. Only rank 0 gets them.
    pub fn conclude(&mut self, rows: &[usize], take: &mut TakeLogits<D>) -> io::Result<D::Ended> {
        let Self { device, layout, peers, all_rows, queried_rows, .. } = self;
        let Tables { output, logits, .. } = self.tables.as_mut().expect("this is the first stage");
        if let Some(peers) = peers {
            peers.announce_logits(rows)?;
            if layout.pipeline > 1 {
                peers.receive_stream(device, &mut all_rows.hidden, rows.iter().max().map_or(0, |last| last + 1))?;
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
                Some(peers) => peers.gather_logits(device, logits, rows.len())?,
                None => Some(&mut *logits),
            };
            drop(span);
            all.map_or(Ok(()), |logits| take(device, logits, start..start + rows.len()))?;
        }
        device.end_step()
    }
}

/// The peers, if they hold other parts of the same layers.
fn partners<D: Device>(peers: &mut Option<Box<dyn Peers<D>>>, layout: Layout) -> Option<&mut dyn Peers<D>> {
    match peers {
        Some(peers) if layout.tensor > 1 => Some(peers.as_mut()),
        _ => None,
    }
}
