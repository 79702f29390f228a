//! Takes some texts through a model one layer at a time, and shows what each linear layer is given.
//!
//! It holds one layer's weights, and the residual stream of every token.

use std::io;
use std::ops::Range;

use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_scheduler::{BlockTable, RequestId, Span};
use flowrig_spec::{AttentionSpec, Routing};

use crate::layer::{Buffers, FeedForward, Heads, Layer};
use crate::load::Loader;
use crate::{CacheSettings, Device, Settings, Weights};

const BLOCK_SIZE: usize = 16;

/// A device whose buffers the host can read.
pub trait Readable: Device {
    fn row(buffer: &Self::Buffer, row: usize) -> &[f32];

    /// Returns the experts and weights that [`Device::add_experts`] uses, `routing.chosen` of them for each of `rows`.
    fn chosen_experts(&mut self, routing: &Routing, scores: &Self::Buffer, rows: Range<usize>) -> Vec<(usize, f32)>;
}

pub struct Walk<'a, D: Readable> {
    loader: Loader<'a, D>,
    weights: &'a Weights<'a>,
    texts: Vec<Vec<u32>>,
    /// For each token, the residual stream before the part of the layer that comes next.
    stream: Vec<f32>,
    buffers: Buffers<D>,
    normalised: D::Buffer,
    index: usize,
    /// From its attention until it is finished.
    layer: Option<Layer<D>>,
}

impl<'a, D: Readable> Walk<'a, D> {
    /// No text may be empty.
    pub fn new(mut device: D, weights: &'a Weights<'a>, texts: Vec<Vec<u32>>) -> io::Result<Self> {
        let (spec, rows) = (weights.spec, texts.iter().map(Vec::len).max().unwrap_or(1));
        device.prepare(spec, rows)?;
        let (format, max_blocks) = (FloatFormat::Bf16.into(), rows.div_ceil(BLOCK_SIZE));
        let cache = CacheSettings { format, block_size: BLOCK_SIZE, max_bytes: usize::MAX, max_blocks };
        let settings =
            Settings { weight_format: Some(WeightFormat::Int8), cache, max_step_tokens: rows, tokenizer_len: 0 };
        let mut loader = Loader::new(device, weights, settings);
        let (mut buffers, mut stream) = (loader.buffers(rows)?, Vec::new());
        let table = loader.linear(weights.embeddings.as_ref().unwrap_or(&weights.output))?;
        for text in &texts {
            loader.device.embed(&table, text, spec.embedding_scale / spec.residual_scale, &mut buffers.hidden, 0);
            (0..text.len()).for_each(|row| stream.extend(D::row(&buffers.hidden, row)));
        }
        let normalised = loader.device.buffer(rows, spec.hidden_size)?;
        Ok(Self { loader, weights, texts, stream, buffers, normalised, index: 0, layer: None })
    }

    /// Loads the next layer and runs its attention. For each token, `show` gets the inputs of its two linear layers.
    pub fn attend(&mut self, mut show: impl FnMut(&[f32], &[f32])) -> io::Result<&'a AttentionSpec> {
        let Self { loader, buffers, normalised, .. } = self;
        let mut layer = loader.layer(self.index, 0, &self.weights.layers[self.index])?;
        layer.attention.layer = 0;
        let Loader { device, spec, settings, rotaries, .. } = loader;
        let (mut cache, blocks, _) = device.cache(&[&layer.attention], settings.cache)?;
        let (mut rest, rotary) = (&mut self.stream[..], &mut rotaries[layer.rotary]);
        for text in &self.texts {
            let (rows, stream) =
                (0..text.len(), rest.split_off_mut(..text.len() * spec.hidden_size).expect("it has all"));
            let tables = vec![BlockTable { first: 0, blocks: (0..blocks as u32).collect() }];
            let spans = [Span { request: RequestId(0), start: 0, tokens: text.clone(), tables, queries: Vec::new() }];
            device.write(stream, &mut buffers.hidden, rows.clone());
            normalise(device, layer.qkv.norm.as_ref(), &buffers.hidden, normalised, stream.len(), text.len());
            let Heads { qkv, attended } = &mut buffers.heads[layer.heads];
            device.project(&layer.qkv, &buffers.hidden, qkv, rows.clone());
            rotary.update(device, &spans, rows.clone());
            let batch = device.batch(BLOCK_SIZE, 0, &spans, 0);
            device.attend(&batch, &mut cache, &layer.attention, qkv, &rotary.rotations, attended);
            rows.clone().for_each(|row| show(D::row(normalised, row), D::row(attended, row)));
            layer.add_attended(device, buffers, rows);
            read::<D>(&buffers.hidden, stream, spec.hidden_size);
        }
        self.layer = Some(layer);
        Ok(&self.weights.spec.layers[self.index].attention)
    }

    /// Shows each token's input to the feed-forward layer. Returns each expert's tokens, with their weights.
    pub fn route(&mut self, mut show: impl FnMut(&[f32])) -> Vec<Vec<(usize, f32)>> {
        let Self { loader: Loader { device, spec, settings, .. }, buffers, normalised, .. } = self;
        let (first, routing) = match &self.layer.as_ref().expect("attention comes first").feed_forward {
            FeedForward::Dense { gate_up, .. } => (gate_up, None),
            FeedForward::Routed { router, routing, .. } => (router, Some(routing)),
        };
        let mut routes = vec![Vec::new(); routing.map_or(1, |routing| routing.experts)];
        for (step, stream) in self.stream.chunks(settings.max_step_tokens * spec.hidden_size).enumerate() {
            let rows = 0..stream.len() / spec.hidden_size;
            device.write(stream, &mut buffers.hidden, rows.clone());
            normalise(device, first.norm.as_ref(), &buffers.hidden, normalised, stream.len(), rows.end);
            rows.clone().for_each(|row| show(D::row(normalised, row)));
            // A dense layer counts as one expert that takes every token.
            let picks = match routing {
                Some(routing) => {
                    device.project(first, &buffers.hidden, &mut buffers.router_scores, rows.clone());
                    device.chosen_experts(routing, &buffers.router_scores, rows)
                }
                None => vec![(0, 1.0); rows.len()],
            };
            let picks_per_token = routing.map_or(1, |routing| routing.chosen);
            for (token, picks) in (step * settings.max_step_tokens..).zip(picks.chunks(picks_per_token)) {
                picks.iter().for_each(|&(expert, weight)| routes[expert].push((token, weight)));
            }
        }
        routes
    }

    /// Shows the input of an expert's second layer for each of `tokens`, with the token's weight.
    pub fn gate(
        &mut self,
        expert: usize,
        tokens: &[(usize, f32)],
        mut show: impl FnMut(&[f32], f32),
    ) -> io::Result<()> {
        let (weights, rows) = (&self.weights.layers[self.index], self.loader.settings.max_step_tokens);
        let gate_up = &weights.feed_forwards[expert].gate_up;
        let projection = self.loader.projection(&weights.feed_forward_norm, gate_up)?;
        let (device, width) = (&mut self.loader.device, gate_up.inputs);
        let (Buffers { hidden, unnormalised, .. }, mut gated) =
            (&mut self.buffers, device.buffer(rows, gate_up.outputs)?);
        for tokens in tokens.chunks(rows) {
            for (row, &(token, _)) in tokens.iter().enumerate() {
                device.write(&self.stream[token * width..][..width], hidden, row..row + 1);
            }
            device.project(&projection, hidden, &mut gated, 0..tokens.len());
            tokens.iter().enumerate().for_each(|(row, &(_, weight))| show(D::row(&gated, row), weight));
            // With no other expert to wait for, these tokens are finished now, which saves gating them again.
            if let Some(Layer { feed_forward: FeedForward::Dense { down, .. }, .. }) = &self.layer {
                down.add(device, &gated, unnormalised, hidden, 0..tokens.len());
                for (row, &(token, _)) in tokens.iter().enumerate() {
                    self.stream[token * width..][..width].copy_from_slice(D::row(hidden, row));
                }
            }
        }
        Ok(())
    }

    /// Comes after each expert has gated its tokens, once.
    pub fn finish_layer(&mut self) {
        let Self { loader: Loader { device, spec, settings, .. }, buffers, .. } = self;
        let layer = self.layer.take().expect("attention comes first");
        if let FeedForward::Routed { .. } = layer.feed_forward {
            for stream in self.stream.chunks_mut(settings.max_step_tokens * spec.hidden_size) {
                let rows = 0..stream.len() / spec.hidden_size;
                device.write(stream, &mut buffers.hidden, rows.clone());
                layer.feed_forward(device, buffers, rows);
                read::<D>(&buffers.hidden, stream, spec.hidden_size);
            }
        }
        self.index += 1;
    }

    /// After the last layer, shows each token's input to the output layer.
    pub fn finish(&mut self, mut show: impl FnMut(&[f32])) -> io::Result<()> {
        let norm = self.loader.residual_norm(&self.weights.final_norm, self.weights.spec.logit_scale)?;
        let Self { loader: Loader { device, spec, settings, .. }, buffers, normalised, .. } = self;
        for stream in self.stream.chunks(settings.max_step_tokens * spec.hidden_size) {
            let rows = 0..stream.len() / spec.hidden_size;
            device.write(stream, &mut buffers.hidden, rows.clone());
            normalise(device, Some(&norm), &buffers.hidden, normalised, stream.len(), rows.end);
            rows.for_each(|row| show(D::row(normalised, row)));
        }
        Ok(())
    }
}

fn normalise<D: Device>(
    device: &mut D,
    norm: Option<&D::Norm>,
    input: &D::Buffer,
    output: &mut D::Buffer,
    values: usize,
    rows: usize,
) {
    device.write(&vec![0.0; values], output, 0..rows);
    device.add_normalised(norm.expect("each half of a layer opens with a norm"), input, output, 0..rows);
}

fn read<D: Readable>(buffer: &D::Buffer, values: &mut [f32], width: usize) {
    values.chunks_exact_mut(width).enumerate().for_each(|(row, values)| values.copy_from_slice(D::row(buffer, row)));
}
