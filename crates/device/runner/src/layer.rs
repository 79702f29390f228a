//! One layer of the decoder.

use std::ops::Range;

use flowrig_spec::Routing;

use crate::{Attention, Device, Mixed, Projection};

/// Activations, for some number of rows.
pub(crate) struct Buffers<D: Device> {
    pub hidden: D::Buffer,
    /// For each number of heads, which in a shard may differ from layer to layer.
    pub heads: Vec<Heads<D>>,
    /// The others have no rows unless a layer needs them.
    pub gated: D::Buffer,
    pub unnormalised: D::Buffer,
    pub router_scores: D::Buffer,
    pub expert_inner: D::Buffer,
}

/// What goes into attention, and what comes out.
pub(crate) struct Heads<D: Device> {
    pub qkv: D::Buffer,
    pub attended: D::Buffer,
}

/// A projection onto the residual stream, with the norm after it, if any.
pub(crate) struct Addition<D: Device> {
    pub projection: Projection<D>,
    pub norm: Option<D::Norm>,
}

impl<D: Device> Addition<D> {
    pub fn add(
        &self,
        device: &mut D,
        input: &D::Buffer,
        spare: &mut D::Buffer,
        hidden: &mut D::Buffer,
        rows: Range<usize>,
    ) {
        let Some(norm) = &self.norm else { return device.project_add(&self.projection, input, hidden, rows) };
        device.project(&self.projection, input, spare, rows.clone());
        device.add_normalised(norm, spare, hidden, rows);
    }
}

pub(crate) enum FeedForward<D: Device> {
    Dense { gate_up: Projection<D>, down: Addition<D> },
    Routed { router: Projection<D>, routing: Routing, experts: D::Experts, is_spread: bool },
}

pub(crate) struct Layer<D: Device> {
    pub qkv: Projection<D>,
    /// An index into `Decoder::rotaries`.
    pub rotary: usize,
    /// An index into `Buffers::heads`.
    pub heads: usize,
    pub attention: Attention<D>,
    pub attention_output: Addition<D>,
    pub feed_forward: FeedForward<D>,
}

impl<D: Device> Layer<D> {
    pub fn add_attended(&self, device: &mut D, buffers: &mut Buffers<D>, rows: Range<usize>) {
        let Buffers { hidden, heads, unnormalised, .. } = buffers;
        self.attention_output.add(device, &heads[self.heads].attended, unnormalised, hidden, rows);
    }

    pub fn feed_forward(&self, device: &mut D, buffers: &mut Buffers<D>, rows: Range<usize>) {
        let Buffers { hidden, gated, unnormalised, router_scores, expert_inner, .. } = buffers;
        match &self.feed_forward {
            FeedForward::Dense { gate_up, down } => {
                device.project(gate_up, hidden, gated, rows.clone());
                down.add(device, gated, unnormalised, hidden, rows);
            }
            FeedForward::Routed { router, routing, experts, .. } => {
                device.project(router, hidden, router_scores, rows.clone());
                device.add_experts(experts, routing, router_scores, expert_inner, Mixed::InPlace(hidden), rows);
            }
        }
    }
}
