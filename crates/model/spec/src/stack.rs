//! The plain stack of layers from which decoders, text encoders and vision towers start.

use crate::{
    AttentionSpec, Body, CropSpec, FeedForwardSpec, KvSource, ModelSpec, NormKind, Quantization, Rope, Sublayer,
    TensorNames,
};

impl AttentionSpec {
    /// Returns causal attention with plain RoPE, and without biases or norms.
    pub fn plain(heads: usize, kv_heads: usize, head_size: usize) -> Self {
        Self {
            heads,
            kv_heads,
            head_size,
            value_head_size: head_size,
            rope: Rope::plain(head_size),
            qkv_bias: false,
            output_bias: false,
            head_norms: false,
            has_norms_over_all_heads: false,
            head_norm_gains: true,
            value_norm: false,
            kv_source: KvSource::Projections,
            score_scale: (head_size as f32).sqrt().recip(),
            score_cap: None,
            window: None,
            sees_whole_crops: false,
            bidirectional: None,
            sinks: false,
            is_gated: false,
            has_gate_module: false,
            latent: None,
            block_indexer: None,
        }
    }

    /// Returns attention in both directions, without RoPE. Both of its linear layers have a bias, or neither has.
    pub fn of_encoder(heads: usize, head_size: usize, has_bias: bool) -> Self {
        Self {
            rope: Rope::plain(0),
            qkv_bias: has_bias,
            output_bias: has_bias,
            bidirectional: Some(Default::default()),
            ..Self::plain(heads, heads, head_size)
        }
    }
}

impl ModelSpec {
    /// Returns layers that each have this attention and this network, after RMS norms. There is no vocabulary yet.
    pub fn stack(
        hidden_size: usize,
        layers: usize,
        attention: AttentionSpec,
        network: FeedForwardSpec,
        names: &'static TensorNames,
    ) -> Self {
        let bodies = [Body::Attention(attention), Body::FeedForward(network)];
        let sublayers_of = |layer| bodies.clone().map(|body| Sublayer { layer, body, has_output_norm: false });
        Self {
            vocab_size: 0,
            hidden_size,
            max_positions: 0,
            norm_kind: NormKind::Rms,
            norms_follow: false,
            norm_epsilon: 1e-6,
            norm_offset: 0.0,
            offsets_final_norm: true,
            output_norm_epsilon: None,
            tied_embeddings: false,
            embedding_scale: 1.0,
            normalises_embeddings: false,
            encoder_input: None,
            layer_inputs: None,
            crops: CropSpec::default(),
            has_layer_scales: false,
            residual_scale: 1.0,
            streams: None,
            logit_scale: 1.0,
            logit_cap: None,
            pooler: None,
            sublayers: (0..layers).flat_map(sublayers_of).collect(),
            names,
            quantization: Quantization::default(),
        }
    }
}
