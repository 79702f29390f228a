//! Adds the halves of layers to the residual stream, alone or as one term of a sum over ranks.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use flowrig_profile::Operation;

use crate::layer::{Addition, Buffers, FeedForward, Layer};
use crate::{Device, Mixed, Mixture, Peers, Reach};

pub(crate) struct Pass<'a, D: Device> {
    pub device: &'a mut D,
    pub buffers: &'a mut Buffers<D>,
    /// `None` unless layers are cut.
    peers: Option<&'a mut dyn Peers<D>>,
    /// The rows of each sum that is under way, and the norm that follows it.
    open: VecDeque<(Range<usize>, Option<&'a D::Norm>)>,
}

impl<'a, D: Device> Pass<'a, D> {
    pub fn new(device: &'a mut D, buffers: &'a mut Buffers<D>, peers: Option<&'a mut dyn Peers<D>>) -> Self {
        Self { device, buffers, peers, open: VecDeque::new() }
    }

    /// Comes before `rows` of the residual stream are read.
    pub fn settle(&mut self, rows: &Range<usize>) -> io::Result<()> {
        let (Some(peers), Some((rows, norm))) = (&mut self.peers, self.open.pop_front_if(|open| open.0 == *rows))
        else {
            return Ok(());
        };
        let Buffers { hidden, unnormalised, .. } = self.buffers;
        let Some(norm) = norm else { return peers.finish_sum(self.device, hidden, true) };
        peers.finish_sum(self.device, unnormalised, false)?;
        self.device.add_normalised(norm, unnormalised, hidden, rows);
        Ok(())
    }

    /// Starts the residual stream. A rank gives zeros for those that another holds.
    pub fn embed(&mut self, table: &D::Linear, tokens: &[u32], scale: f32) -> io::Result<()> {
        let Some(peers) = &mut self.peers else {
            self.device.embed(table, tokens, scale, &mut self.buffers.hidden, 0);
            return Ok(());
        };
        let mut term = peers.term(self.device)?;
        self.device.embed(table, tokens, scale, &mut term, 0);
        peers.start_sum(self.device, term, 0..tokens.len(), Reach::All)?;
        peers.finish_sum(self.device, &mut self.buffers.hidden, false)
    }

    pub fn add_attended(&mut self, layer: &'a Layer<D>, rows: &Range<usize>) -> io::Result<()> {
        let _span = Operation::AttentionOutput.span();
        let Some(peers) = &mut self.peers else {
            layer.add_attended(self.device, self.buffers, rows.clone());
            return Ok(());
        };
        let (Addition { projection, norm }, mut term) = (&layer.attention_output, peers.term(self.device)?);
        self.device.project(projection, &self.buffers.heads[layer.heads].attended, &mut term, rows.clone());
        let is_spread = matches!(layer.feed_forward, FeedForward::Routed { is_spread: true, .. });
        self.open.push_back((rows.clone(), norm.as_ref()));
        peers.start_sum(self.device, term, rows.clone(), if is_spread { Reach::Shares } else { Reach::All })
    }

    pub fn feed_forward(&mut self, layer: &'a Layer<D>, rows: &Range<usize>) -> io::Result<()> {
        self.settle(rows)?;
        let (Self { device, buffers, peers, open }, _span) = (self, Operation::FeedForward.span());
        let Some(peers) = peers else {
            layer.feed_forward(device, buffers, rows.clone());
            return Ok(());
        };
        let Buffers { hidden, gated, router_scores: scores, expert_inner: inner, .. } = buffers;
        let (term, norm) = match &layer.feed_forward {
            FeedForward::Dense { gate_up, down } => {
                let mut term = peers.term(device)?;
                device.project(gate_up, hidden, gated, rows.clone());
                device.project(&down.projection, gated, &mut term, rows.clone());
                (term, down.norm.as_ref())
            }
            FeedForward::Routed { router, routing, experts, is_spread: false } => {
                let mut term = peers.term(device)?;
                device.project(router, hidden, scores, rows.clone());
                device.add_experts(experts, routing, scores, inner, Mixed::Into(hidden, &mut term), rows.clone());
                (term, None)
            }
            FeedForward::Routed { router, routing, experts, is_spread: true } => {
                assert_eq!(rows.start, 0, "a step with spread experts is not cut in halves");
                device.project(router, hidden, scores, peers.share(rows.end));
                let mixture = Mixture { layer: layer.attention.layer, experts, routing, scores, inner };
                return peers.add_experts(device, mixture, hidden, rows.end);
            }
        };
        open.push_back((rows.clone(), norm));
        peers.start_sum(device, term, rows.clone(), Reach::All)
    }
}
