//! The description of a model that all families are read into: an embedding table, a list of sublayers, and an output
//! layer.

use crate::crops::CropSpec;
use crate::encoder::{Bidirectional, EncoderInput, NormKind, PoolerSpec};
use crate::latent::LatentSpec;
use crate::mamba::MambaSpec;
use crate::mixture::{FeedForwardSpec, MixtureSpec};
use crate::names::TensorNames;
use crate::ngrams::NgramSpec;
use crate::quantization::Quantization;
use crate::qwen4::{BlockIndexer, Streams};
use crate::rope::Rope;

/// Everything about a model but its weights.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelSpec {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub max_positions: usize,
    pub norm_kind: NormKind,
    /// Whether a sublayer's norm follows its residual add, as in BERT. There is then no final norm.
    pub norms_follow: bool,
    pub norm_epsilon: f32,
    /// This is added to the stored gains of every norm, since Gemma stores them less one.
    pub norm_offset: f32,
    /// Whether the final norm has that offset too.
    pub offsets_final_norm: bool,
    /// The epsilon of the norms that follow the sublayers' bodies, if it is not that of the others.
    pub output_norm_epsilon: Option<f32>,
    /// Whether the output layer is also the embedding table.
    pub tied_embeddings: bool,
    pub embedding_scale: f32,
    /// Whether the embeddings are normalised, without gains.
    pub normalises_embeddings: bool,
    pub encoder_input: Option<EncoderInput>,
    pub layer_inputs: Option<LayerInputs>,
    pub crops: CropSpec,
    /// Whether each layer ends by multiplying the residual stream by a learned scale. Its last sublayer then has an
    /// output norm.
    pub has_layer_scales: bool,
    /// This scales what each sublayer adds to the residual stream.
    pub residual_scale: f32,
    /// This is `None` if there is one residual stream.
    pub streams: Option<Streams>,
    pub logit_scale: f32,
    /// With a cap, logits become `cap * tanh(logit / cap)`.
    pub logit_cap: Option<f32>,
    /// With this, the model has no output layer.
    pub pooler: Option<PoolerSpec>,
    /// The sublayers in the order in which they run. Nothing may assume that their bodies alternate or share a width.
    pub sublayers: Vec<Sublayer>,
    pub names: &'static TensorNames,
    pub quantization: Quantization,
}

/// Per-layer embeddings, from which each token gets an input of `size` channels for each of the `layers`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayerInputs {
    pub size: usize,
    pub layers: usize,
    /// The number of weight rows in their table, which has at least one for each token.
    pub rows: usize,
}

/// A sublayer normalises the residual stream, runs its body on the result, and adds the body's output to the stream.
#[derive(Clone, Debug, PartialEq)]
pub struct Sublayer {
    /// The number of the checkpoint's layer that holds its tensors.
    pub layer: usize,
    pub body: Body,
    /// Whether the body's output is normalised before it is added.
    pub has_output_norm: bool,
}

#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "a model has few sublayers, and a box would not match in patterns")]
pub enum Body {
    Attention(AttentionSpec),
    Convolution(ConvolutionSpec),
    DeltaNet(DeltaNetSpec),
    Mamba(MambaSpec),
    /// This body reads all residual streams, and adds to each.
    Ngrams(NgramSpec),
    FeedForward(FeedForwardSpec),
    /// This gates its layer's part of the [`LayerInputs`], which has so many channels. No norm comes before it.
    LayerInput(usize),
    Experts(MixtureSpec),
}

#[derive(Clone, Debug, PartialEq)]
pub struct AttentionSpec {
    pub heads: usize,
    pub kv_heads: usize,
    /// The number of channels in a head of the queries or the keys.
    pub head_size: usize,
    /// The number of channels in a head of the values, and so of the output.
    pub value_head_size: usize,
    pub rope: Rope,
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// Whether each head of the queries and keys is normalised before it is rotated.
    pub head_norms: bool,
    /// Whether all heads of the queries are normalised together instead, and all of the keys too.
    pub has_norms_over_all_heads: bool,
    /// Whether the checkpoint stores gains for those norms.
    pub head_norm_gains: bool,
    /// Whether each head of the values is normalised, without gains.
    pub value_norm: bool,
    pub kv_source: KvSource,
    pub score_scale: f32,
    /// With a cap, scaled scores become `cap * tanh(score / cap)`.
    pub score_cap: Option<f32>,
    /// The sliding window: how many positions a query sees, its own included.
    pub window: Option<usize>,
    /// Whether a query within a crop also sees the crop's later tokens.
    pub sees_whole_crops: bool,
    /// Without this, attention is causal. With it, a `rope` of size zero stands for none.
    pub bidirectional: Option<Bidirectional>,
    /// Whether each head has an attention sink: one more score in its softmax, which is learned and has no value.
    pub sinks: bool,
    /// Whether each channel of the output is multiplied by the sigmoid of a gate, which is projected with the queries.
    pub is_gated: bool,
    /// Whether the gates have a module of their own after that of the values, and are not in that of the queries.
    pub has_gate_module: bool,
    pub latent: Option<LatentSpec>,
    pub block_indexer: Option<BlockIndexer>,
}

/// Where attention gets its keys and values from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvSource {
    /// The keys and the values each have a projection.
    Projections,
    /// One projection gives both, which then differ only by their norms and by the keys' rotation.
    OneProjection,
    /// It reads the cache of this earlier layer, which has the same KV heads and the same window.
    Layer(usize),
}

impl Sublayer {
    /// Whether it keeps anything of a token for later tokens, in a cache or in a state, or is an encoder's attention.
    pub fn remembers(&self) -> bool {
        match &self.body {
            Body::Attention(attention) => !matches!(attention.kv_source, KvSource::Layer(_)),
            Body::FeedForward(_) | Body::LayerInput(_) | Body::Experts(..) => false,
            _ => true,
        }
    }

    /// Returns the earlier layer whose attention has to run on the same ranks, since this sublayer reads what that one
    /// leaves behind.
    pub fn earlier_layer(&self) -> Option<usize> {
        match &self.body {
            Body::Attention(AttentionSpec { kv_source: KvSource::Layer(layer), .. }) => Some(*layer),
            Body::Attention(AttentionSpec { latent: Some(latent), .. }) => latent.indexer?.shared_from,
            _ => None,
        }
    }
}

impl AttentionSpec {
    /// Returns the widths of the queries, and of those of the keys and the values that have a projection.
    pub fn projected_sizes(&self) -> Vec<usize> {
        let count = match self.kv_source {
            KvSource::Projections => 3,
            KvSource::OneProjection => 2,
            KvSource::Layer(_) => 1,
        };
        self.qkv_sizes()[..count].into()
    }

    /// Returns the widths of a token's queries, keys and values.
    pub fn qkv_sizes(&self) -> [usize; 3] {
        [self.heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.value_head_size]
    }

    pub fn output_size(&self) -> usize {
        self.heads * self.latent.map_or(self.value_head_size, |latent| latent.output_head_size)
    }

    /// Returns the number of values that the sublayer caches for a token, with those of its indexer.
    pub fn cached_values(&self) -> usize {
        let lightning = self.latent.and_then(|latent| latent.own_indexer()).map(|indexer| indexer.head_size);
        let indexer = lightning.or(self.block_indexer.map(|indexer| indexer.head_size));
        self.kv_heads * (self.head_size + self.value_head_size) + indexer.unwrap_or(0)
    }

    /// Whether an indexer chooses the positions that a query sees.
    pub fn is_sparse(&self) -> bool {
        self.block_indexer.is_some() || self.latent.is_some_and(|latent| latent.indexer.is_some())
    }

    pub fn gate_count(&self) -> usize {
        if self.is_gated { self.output_size() } else { 0 }
    }
}

/// A gated short convolution, which mixes positions in place of attention. Each of its `channels` is gated, passed
/// through a causal filter over `width` positions, and gated again. Its state is the filters' last inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConvolutionSpec {
    pub channels: usize,
    pub width: usize,
    /// Whether the filters and both linear layers have biases.
    pub bias: bool,
}

/// Gated DeltaNet, a linear attention. In place of a cache of keys and values, each value head has a matrix that decays
/// and is corrected with every token. Its queries, keys and values first pass a causal filter over `width` positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaNetSpec {
    /// The number of heads of the queries, and of the keys. Each serves equally many value heads.
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_head_size: usize,
    pub value_head_size: usize,
    pub width: usize,
    pub gate: OutputGate,
}

/// The function of its gates `z` that a Gated DeltaNet's normalised results are multiplied by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum OutputGate {
    Silu,
    Sigmoid,
}

impl DeltaNetSpec {
    /// Returns the widths of a token's queries, keys, values, output gates `z`, and rates `b` and `a`.
    pub fn input_sizes(&self) -> [usize; 6] {
        let keys = self.key_heads * self.key_head_size;
        [keys, keys, self.output_size(), self.output_size(), self.value_heads, self.value_heads]
    }

    pub fn output_size(&self) -> usize {
        self.value_heads * self.value_head_size
    }
}

impl ModelSpec {
    /// Returns the number of values that all residual streams have for a token.
    pub fn residual_size(&self) -> usize {
        self.hidden_size * self.streams.map_or(1, |streams| streams.count)
    }

    pub fn layer_count(&self) -> usize {
        self.sublayers.last().map_or(0, |last| last.layer + 1)
    }

    /// Returns each attention body with the number of its layer.
    pub fn attentions(&self) -> impl Iterator<Item = (usize, &AttentionSpec)> {
        self.sublayers.iter().filter_map(|sublayer| match &sublayer.body {
            Body::Attention(attention) => Some((sublayer.layer, attention)),
            _ => None,
        })
    }

    pub(crate) fn attentions_mut(&mut self) -> impl Iterator<Item = (usize, &mut AttentionSpec)> {
        self.sublayers.iter_mut().filter_map(|sublayer| match &mut sublayer.body {
            Body::Attention(attention) => Some((sublayer.layer, attention)),
            _ => None,
        })
    }

    /// Returns the index of the sublayer that has the attention of a layer.
    pub fn attention_index(&self, layer: usize) -> Option<usize> {
        self.sublayers.iter().position(|own| own.layer == layer && matches!(own.body, Body::Attention(_)))
    }

    pub fn has_experts(&self) -> bool {
        self.sublayers.iter().any(|sublayer| matches!(sublayer.body, Body::Experts(..)))
    }

    /// Specialises the model for sequences of at most `len` tokens. It gets the RoPE for that length, and loses any
    /// window that such sequences never fill.
    pub fn up_to(mut self, len: usize) -> Self {
        for (_, attention) in self.attentions_mut() {
            attention.window.take_if(|window| *window >= len);
            attention.rope.limit_to(len);
        }
        self
    }

    /// With LongRoPE, returns the longest context that gets the short factors.
    pub fn short_len(&self) -> Option<usize> {
        self.attentions().find_map(|(_, attention)| attention.rope.short_len())
    }
}
