//! Puts a model on a device.
//!
//! Two of a spec's scales cost nothing when the model runs. The residual stream is held divided by `residual_scale`,
//! which only its norms could notice, and only through their epsilon. `logit_scale` goes into the last norm's gains.

use std::collections::BTreeSet;
use std::io;

use flowrig_checkpoint::Tensor;
use flowrig_quant::{FloatFormat, WeightFormat};
use flowrig_scheduler::Capacity;
use flowrig_spec::{Groups, LayerSpec, Layout, ModelSpec, Shard};

use crate::decoder::Tables;
use crate::layer::{Addition, Buffers, FeedForward, Heads, Layer};
use crate::rotary::Rotary;
use crate::weights::LayerWeights;
use crate::{Attention, CacheSettings, Decoder, Device, LinearWeights, Peers, Projection, Tally, Weights};

/// A slight error in a router's scores can send a token to another expert.
const ROUTER_FORMAT: WeightFormat = WeightFormat::Float(FloatFormat::F32);

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// `None` keeps the checkpoint's precision.
    pub weight_format: Option<WeightFormat>,
    pub cache: CacheSettings,
    pub max_step_tokens: usize,
    /// How many tokens the tokenizer has. The output layer may have more rows, which are never drawn.
    pub tokenizer_len: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("a KV cache of {max_bytes} bytes holds no token; raise --kv-cache-memory-bytes to at least {needed}")]
    CacheTooSmall { max_bytes: usize, needed: usize },
    #[error("the model could not be loaded")]
    Device(#[from] io::Error),
}

impl<D: Device> Decoder<D> {
    pub fn load(device: D, weights: &Weights, settings: Settings) -> Result<Self, LoadError> {
        Loader::new(device, weights, settings).load(weights, None)
    }

    /// Of weights that are cut. It returns when all ranks have loaded theirs.
    pub fn load_shard(
        device: D,
        weights: &Weights,
        settings: Settings,
        peers: Box<dyn Peers<D>>,
    ) -> Result<Self, LoadError> {
        Loader::new(device, weights, settings).load(weights, Some(peers))
    }
}

pub(crate) struct Loader<'a, D: Device> {
    pub device: D,
    pub spec: &'a ModelSpec,
    pub settings: Settings,
    pub rotaries: Vec<Rotary<D>>,
    shard: Option<&'a Shard>,
    tallies: Vec<Tally>,
}

impl<'a, D: Device> Loader<'a, D> {
    pub fn new(device: D, &Weights { spec, shard, .. }: &Weights<'a>, settings: Settings) -> Self {
        Self { device, spec, settings, rotaries: Vec::new(), shard, tallies: Vec::new() }
    }

    pub fn linear(&mut self, weights: &LinearWeights) -> io::Result<D::Linear> {
        self.device.linear(weights, weights.format(self.settings.weight_format))
    }

    fn scaled_norm(&mut self, gains: &Tensor, scale: f32, epsilon: f32) -> io::Result<D::Norm> {
        let gains = gains.to_vec()?.into_iter().map(|gain| (gain + self.spec.norm_offset) * scale);
        self.device.norm(gains.collect(), epsilon)
    }

    fn norm(&mut self, gains: &Tensor) -> io::Result<D::Norm> {
        self.scaled_norm(gains, 1.0, self.spec.norm_epsilon)
    }

    pub fn residual_norm(&mut self, gains: &Tensor, scale: f32) -> io::Result<D::Norm> {
        self.scaled_norm(gains, scale, self.spec.norm_epsilon / self.spec.residual_scale.powi(2))
    }

    pub fn projection(&mut self, norm: &Tensor, weights: &LinearWeights) -> io::Result<Projection<D>> {
        Ok(Projection { norm: Some(self.residual_norm(norm, 1.0)?), linear: self.linear(weights)? })
    }

    fn addition(&mut self, weights: &LinearWeights, norm: Option<Tensor>) -> io::Result<Addition<D>> {
        let norm = norm.map(|gains| self.norm(&gains)).transpose()?;
        Ok(Addition { projection: Projection { norm: None, linear: self.linear(weights)? }, norm })
    }

    fn rotary(&mut self, layer: &LayerSpec) -> io::Result<usize> {
        let rope = &layer.attention.rope;
        if let Some(index) = self.rotaries.iter().position(|rotary| rotary.rope == *rope) {
            return Ok(index);
        }
        let rotations = self.device.buffer(self.settings.max_step_tokens, rope.size)?;
        self.rotaries.push(Rotary { rope: rope.clone(), table: Vec::new(), rotations });
        Ok(self.rotaries.len() - 1)
    }

    fn feed_forward(&mut self, index: usize, weights: &LayerWeights) -> io::Result<FeedForward<D>> {
        let spec = &self.spec.layers[index];
        let (norm, first) = (&weights.feed_forward_norm, &weights.feed_forwards[0]);
        let Some((routing, router)) = spec.feed_forward.routing.zip(weights.router.as_ref()) else {
            let gate_up = self.projection(norm, &first.gate_up)?;
            let down = self.addition(&first.down, weights.output_norms.map(|[_, norm]| norm))?;
            return Ok(FeedForward::Dense { gate_up, down });
        };
        assert!(!spec.output_norms, "experts add straight to the residual stream");
        let (router_norm, norm) = (self.residual_norm(norm, 1.0)?, self.residual_norm(norm, 1.0)?);
        let router = Projection { norm: Some(router_norm), linear: self.device.linear(router, ROUTER_FORMAT)? };
        let format = |linear: &LinearWeights| linear.format(self.settings.weight_format);
        let formats = [format(&first.gate_up), format(&first.down)];
        let is_held = |&expert: &usize| self.shard.is_none_or(|shard| shard.cuts[index].holds(shard.part, expert));
        let first_layer = self.shard.map_or(0, |shard| shard.layers.start);
        let tally = Tally::new(first_layer + index, (0..routing.experts).filter(is_held).collect());
        let is_spread = tally.experts.len() < routing.experts;
        // The parts of an expert all see the same rows.
        if is_spread || self.shard.is_none_or(|shard| shard.part == 0) {
            self.tallies.push(tally.clone());
        }
        let experts = self.device.experts(norm, tally, &weights.feed_forwards, formats)?;
        Ok(FeedForward::Routed { router, routing, experts, is_spread })
    }

    pub fn layer(&mut self, index: usize, table: usize, weights: &LayerWeights) -> io::Result<Layer<D>> {
        let spec = &self.spec.layers[index];
        let mut attention = Attention::plain(spec.attention.clone(), index, table);
        let heads = self.shard.map_or(0..spec.attention.heads, |shard| shard.cuts[index].heads.clone());
        attention.sinks = weights.sinks.as_ref().map(Tensor::to_vec).transpose()?.map(|sinks| sinks[heads].to_vec());
        if let Some([queries, keys]) = &weights.head_norms {
            attention.head_norms = Some([self.norm(queries)?, self.norm(keys)?]);
        }
        Ok(Layer {
            qkv: self.projection(&weights.attention_norm, &weights.qkv)?,
            rotary: self.rotary(spec)?,
            heads: head_widths(&self.spec.layers).range(..head_width(spec)).count(),
            attention,
            attention_output: self.addition(&weights.attention_output, weights.output_norms.map(|[norm, _]| norm))?,
            feed_forward: self.feed_forward(index, weights)?,
        })
    }

    pub fn buffers(&mut self, rows: usize) -> io::Result<Buffers<D>> {
        let ModelSpec { hidden_size, ref layers, .. } = *self.spec;
        let feed_forwards = || layers.iter().map(|layer| &layer.feed_forward);
        let dense = feed_forwards().find(|spec| spec.routing.is_none());
        let routed = feed_forwards().find_map(|spec| Some((spec.size, spec.routing?)));
        let mut buffer = |shape: Option<(usize, usize)>| {
            let (rows, columns) = shape.unwrap_or((0, 1));
            self.device.buffer(rows, columns)
        };
        let heads = head_widths(layers).into_iter().map(|(queries, keys)| {
            Ok(Heads { qkv: buffer(Some((rows, queries + 2 * keys)))?, attended: buffer(Some((rows, queries)))? })
        });
        let heads = heads.collect::<io::Result<_>>()?;
        Ok(Buffers {
            hidden: buffer(Some((rows, hidden_size)))?,
            heads,
            gated: buffer(dense.map(|spec| (rows, spec.size)))?,
            unnormalised: buffer(layers.iter().any(|layer| layer.output_norms).then_some((rows, hidden_size)))?,
            router_scores: buffer(routed.map(|(_, routing)| (rows, routing.experts)))?,
            expert_inner: buffer(routed.map(|(size, routing)| (rows * routing.chosen, size)))?,
        })
    }

    fn tables(&mut self, weights: &Weights, logit_rows: usize) -> io::Result<Tables<D>> {
        let norm = Some(self.residual_norm(&weights.final_norm, self.spec.logit_scale)?);
        Ok(Tables {
            embeddings: weights.embeddings.as_ref().map(|table| self.linear(table)).transpose()?,
            embedding_scale: self.spec.embedding_scale / self.spec.residual_scale,
            output: Projection { norm, linear: self.linear(&weights.output)? },
            first_token: self.shard.map_or(0, |shard| shard.vocabulary.start as u32),
            logits: self.device.buffer(logit_rows, weights.output.outputs)?,
        })
    }

    fn load(mut self, weights: &Weights, mut peers: Option<Box<dyn Peers<D>>>) -> Result<Decoder<D>, LoadError> {
        self.device.prepare(self.spec, self.settings.max_step_tokens)?;
        let (spec, Settings { max_step_tokens: rows, cache: mut cache_settings, .. }) = (self.spec, self.settings);
        let (layout, first_layer, windows) = match self.shard {
            Some(shard) => (shard.layout, shard.layers.start, shard.windows.clone()),
            None => (Layout::ALONE, 0, spec.windows()),
        };
        let Groups { windows, of_layer } = Groups::new(&windows);
        let layer = |(index, weights)| self.layer(index, of_layer[first_layer + index], weights);
        let layers = weights.layers.iter().enumerate().map(layer).collect::<io::Result<Vec<_>>>()?;
        let logit_rows = rows.min(self.device.max_logit_rows(spec.vocab_size));
        let all_rows = self.buffers(rows)?;
        let tables = (first_layer == 0).then(|| self.tables(weights, logit_rows)).transpose()?;
        let queried_rows = self.buffers(logit_rows)?;

        let attention: Vec<_> = layers.iter().map(|layer| &layer.attention).collect();
        cache_settings.max_blocks = cache_settings.max_blocks.saturating_mul(windows.len());
        let (cache, blocks, block_bytes) = self.device.cache(&attention, cache_settings)?;
        if blocks < windows.len() {
            let (max_bytes, needed) = (cache_settings.max_bytes, windows.len() * block_bytes);
            return Err(LoadError::CacheTooSmall { max_bytes, needed });
        }
        let blocks = peers.as_mut().map_or(Ok(blocks), |peers| peers.agree_on_blocks(blocks))?;
        let capacity = Capacity {
            blocks,
            block_size: cache_settings.block_size,
            block_bytes,
            windows,
            vocab_size: spec.vocab_size,
            max_step_tokens: rows,
            steps_in_flight: layout.pipeline,
            // Other ranks would need the tokens too.
            runs_ahead: D::RUNS_AHEAD && peers.is_none(),
        };
        Ok(Decoder {
            device: self.device,
            layout,
            peers,
            tables,
            layers,
            tallies: self.tallies,
            rotaries: self.rotaries,
            cache,
            all_rows,
            queried_rows,
            logit_rows,
            drawable: self.settings.tokenizer_len.min(spec.vocab_size),
            capacity,
            submitted: Default::default(),
        })
    }
}

fn head_width(layer: &LayerSpec) -> (usize, usize) {
    (layer.attention.query_size(), layer.attention.kv_size())
}

fn head_widths(layers: &[LayerSpec]) -> BTreeSet<(usize, usize)> {
    layers.iter().map(head_width).collect()
}
