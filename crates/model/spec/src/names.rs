//! Where a checkpoint keeps its tensors. Where a field lists alternatives, the first that the checkpoint has is taken.

use Role::*;

use crate::tower::{self, Module, STORED_TOWER};

/// What a parameter is for. A program asks for its parameters by role and layer, and [`TensorNames`] says where they
/// are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Embeddings,
    /// A text encoder adds these to the embeddings of its tokens, and normalises the sum.
    PositionEmbeddings,
    TypeEmbeddings,
    EmbeddingNorm,
    /// The biases of attention's scores by distance, which belong to no layer.
    DistanceBiases,
    /// The layer with this index in the model's pooler, which names it.
    Head(usize),
    FinalNorm,
    Output,
    AttentionNorm,
    Qkv,
    QueryNorm,
    KeyNorm,
    Sinks,
    /// Latent attention compresses its queries, normalises them, and makes the heads from them.
    QueryDown,
    QueryLatentNorm,
    QueryUp,
    /// The latent and the rotary key. Where queries are not compressed, [`Role::Qkv`] has all three instead.
    KvDown,
    KvLatentNorm,
    /// The absorbed matrices of each head. If both roles have the same name, that module has both for each head.
    KeyUp,
    ValueUp,
    IndexerQueries,
    /// The key of latent attention's indexer, and the weights of its heads. A block indexer has its queries
    /// and its key here.
    IndexerInput,
    IndexerNorm,
    IndexerNormBias,
    IndexerQueryNorm,
    AttentionOutput,
    AttentionOutputNorm,
    ConvolutionNorm,
    ConvolutionInput,
    Filters,
    FilterBias,
    ConvolutionOutput,
    DeltaNorm,
    DeltaInput,
    ALog,
    DtBias,
    DeltaHeadNorm,
    DeltaOutput,
    MambaNorm,
    MambaInput,
    /// Mamba's `D`.
    Skips,
    MambaGroupNorm,
    MambaOutput,
    FeedForwardNorm,
    Router,
    /// The module of the router's last weight row, which scores the shared expert, if that row is stored apart.
    SharedScore,
    /// These two have a value for each expert: what ranks it higher without changing its weight, and what scales that.
    ChoiceBias,
    ExpertScales,
    GateUp,
    Down,
    SharedGateUp,
    SharedDown,
    /// The layers that lead into the space of latent experts, and out of it.
    ExpertsInput,
    ExpertsOutput,
    FeedForwardOutputNorm,
    /// The two layers of the network that gates the mix of several residual streams, before a body that mixes
    /// positions, before a feed-forward body, and before the output layer. The first also scores a body's output.
    AttentionMixDown,
    AttentionMixUp,
    FeedForwardMixDown,
    FeedForwardMixUp,
    FinalMixDown,
    FinalMixUp,
    NgramTable,
    /// The multipliers of an n-gram layer's hash, and the sizes and first rows of its heads, if they are stored.
    NgramHashing,
    /// The keys of all streams, and the value.
    NgramInput,
    NgramKeyNorm,
    NgramQueryNorm,
    NgramFilterNorm,
    NgramFilters,
    /// The norms of a mixture that has its own. That before its shared expert is the `FeedForwardNorm`.
    SharedOutputNorm,
    RouterNorm,
    ExpertsNorm,
    ExpertsOutputNorm,
    /// The table, the projection and the norm that make the inputs of all layers, and so belong to none.
    LayerEmbeddings,
    LayerProjection,
    LayerProjectionNorm,
    LayerInputGate,
    LayerInputOutput,
    LayerInputOutputNorm,
    LayerScale,
    /// A tower's embedding of patches, the norms around that, and its table of positions.
    PatchEmbedding,
    PatchInputNorm,
    PatchOutputNorm,
    PatchPositions,
    /// A module of a tower's clipped layer, and one of its bounds.
    Clipped(Module),
    Bound(Module, tower::Bound),
    MergerMeans,
    MergerScales,
    MergerNorm,
    MergerInner,
    MergerOutput,
    /// A drafter's norms of a token's embedding and of a hidden row, its projection into its own width, and its last
    /// norm.
    DraftEmbeddingNorm,
    DraftHiddenNorm,
    DraftInput,
    DraftFinalNorm,
    /// The projection of the embedding, if that is not part of the drafter's other one.
    DraftEmbeddingInput,
    /// The target's token for each of a drafter's logits.
    DraftTokens,
    /// The norm of all the target's hidden rows that a drafter taps, and that of one of them.
    JointTapNorm,
    TapNorm,
}

impl Role {
    /// Whether a linear layer with this role is left out when a model's weights are quantized.
    pub fn stays_in_floats(self) -> bool {
        matches!(self, Router | IndexerInput | KeyUp | ValueUp)
    }
}

/// Each role has one name, or several if a linear layer stacks several modules. A linear layer is named by its module,
/// without `.weight` or `.bias`, and any other parameter by its tensor, or by alternatives for that.
pub(crate) type NameTable = &'static [(Role, &'static [&'static str])];

/// The names of one kind of checkpoint. The parameters of a layer lie under `{root.decoder}{layers}.N.`.
#[derive(Debug, PartialEq)]
pub struct TensorNames {
    /// The alternatives for where the model lies within the checkpoint.
    pub roots: &'static [Root],
    /// Tensors with one of these in their names belong to something else, such as an image encoder.
    pub foreign: &'static [&'static str],
    /// Whether a tensor that is left over stops the start, since nothing else would announce an unsupported feature.
    pub is_exhaustive: bool,
    /// The alternatives for what the list of layers is called.
    pub layers: &'static [&'static str],
    pub(crate) usual: NameTable,
    /// These take precedence over the usual names.
    pub(crate) own: NameTable,
    /// Whether the channels of queries and keys that rotate together are neighbours, and not half a head apart.
    pub has_paired_heads: bool,
    /// The linear layers whose weight rows are grouped by head. Attention then has each head's gates after its queries,
    /// and each module of a Gated DeltaNet has all that belongs to one key head together.
    pub grouped_by_head: &'static [Role],
    pub delta_order: DeltaOrder,
    /// Whether the tensor of [`Role::ALog`] holds `-exp(A_log)`.
    pub has_exponentiated_a_log: bool,
    /// If the layer after the model's last has this tensor, it and all later ones draft tokens, and are left out.
    pub draft_marker: Option<&'static str>,
    /// The alternatives for the router's module, and for the layout of the experts.
    pub routers: &'static [&'static str],
    pub experts: &'static [ExpertNames],
}

impl TensorNames {
    /// Returns the names of a role other than the router and the output layer, which have alternatives.
    pub fn of(&self, role: Role) -> &'static [&'static str] {
        let entry = self.own.iter().chain(self.usual).find(|(listed, _)| *listed == role);
        entry.expect("a family's names cover the roles of its sublayers").1
    }
}

/// How a converter has reordered the parameters of a Gated DeltaNet.
#[derive(Debug, PartialEq)]
pub enum DeltaOrder {
    Unchanged,
    /// The queries, keys, values and `z` have been sorted, so only `b` and `a` are still grouped by head.
    SortedChannels,
    /// The first value heads of all key heads come first, then the second ones, and so on.
    TiledHeads,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Root {
    /// All names but the output layer's start with this.
    pub decoder: &'static str,
    pub output: &'static str,
}

#[derive(Debug, PartialEq)]
pub enum ExpertNames {
    /// Each expert has its own modules, under `{experts}.N`.
    Separate { experts: &'static str, gate_up: &'static [&'static str], down: &'static str },
    /// Tensors of `[expert, output, input]`, with the gates first. Qwen3-VL was published with the last two swapped.
    Stacked { gate_up: &'static str, down: &'static str },
    /// Modules with weights of `[expert, output, input]`, and biases of `[expert, output]`.
    StackedModules { gate_up: &'static [&'static str], down: &'static str },
    /// Tensors of `[expert, input, output]` in which gates and values alternate, with `{name}_bias`. In MXFP4,
    /// `{name}_blocks` and `{name}_scales` of `[expert, output, block]` take the place of each.
    Interleaved { gate_up: &'static str, down: &'static str },
}

/// Most families use Llama's names. The family table lists where each differs.
pub(crate) const USUAL: TensorNames = TensorNames {
    roots: &[Root { decoder: "model.", output: "lm_head" }],
    // Old checkpoints store RoPE's frequencies, which follow from the config.
    foreign: &[".inv_freq"],
    is_exhaustive: false,
    layers: &["layers"],
    usual: &[
        (Embeddings, &["embed_tokens"]),
        (FinalNorm, &["norm.weight"]),
        (AttentionNorm, &["input_layernorm.weight"]),
        (Qkv, &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
        (QueryNorm, &["self_attn.q_norm.weight"]),
        (KeyNorm, &["self_attn.k_norm.weight"]),
        (Sinks, &["self_attn.sinks"]),
        (QueryDown, &["self_attn.q_a_proj"]),
        (QueryLatentNorm, &["self_attn.q_a_layernorm.weight"]),
        (QueryUp, &["self_attn.q_b_proj"]),
        (KvDown, &["self_attn.kv_a_proj_with_mqa"]),
        (KvLatentNorm, &["self_attn.kv_a_layernorm.weight"]),
        (KeyUp, &["self_attn.kv_b_proj"]),
        (ValueUp, &["self_attn.kv_b_proj"]),
        (IndexerQueries, &["self_attn.indexer.wq_b"]),
        (IndexerInput, &["self_attn.indexer.wk", "self_attn.indexer.weights_proj"]),
        (IndexerNorm, &["self_attn.indexer.k_norm.weight"]),
        (IndexerNormBias, &["self_attn.indexer.k_norm.bias"]),
        (AttentionOutput, &["self_attn.o_proj"]),
        (AttentionOutputNorm, &["post_attention_layernorm.weight"]),
        (DeltaNorm, &["input_layernorm.weight"]),
        (
            DeltaInput,
            &["linear_attn.in_proj_qkv", "linear_attn.in_proj_z", "linear_attn.in_proj_b", "linear_attn.in_proj_a"],
        ),
        (Filters, &["linear_attn.conv1d.weight"]),
        (ALog, &["linear_attn.A_log"]),
        (DtBias, &["linear_attn.dt_bias"]),
        (DeltaHeadNorm, &["linear_attn.norm.weight"]),
        (DeltaOutput, &["linear_attn.out_proj"]),
        (FeedForwardNorm, &["post_attention_layernorm.weight"]),
        (GateUp, &["mlp.gate_proj", "mlp.up_proj"]),
        (Down, &["mlp.down_proj"]),
        (SharedScore, &["mlp.shared_expert_gate"]),
        (ChoiceBias, &["mlp.gate.e_score_correction_bias"]),
        (ExpertScales, &["router.per_expert_scale"]),
        (SharedGateUp, &["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"]),
        (SharedDown, &["mlp.shared_expert.down_proj"]),
        (FeedForwardOutputNorm, &["post_feedforward_layernorm.weight"]),
        (DraftEmbeddingNorm, &["enorm.weight"]),
        (DraftHiddenNorm, &["hnorm.weight"]),
        (DraftInput, &["eh_proj"]),
        (DraftFinalNorm, &["shared_head.norm.weight"]),
    ],
    own: &[],
    has_paired_heads: false,
    grouped_by_head: &[],
    delta_order: DeltaOrder::Unchanged,
    has_exponentiated_a_log: false,
    draft_marker: None,
    routers: &[],
    experts: &[],
};

/// Multimodal checkpoints put the usual names under one of several prefixes, beside an image encoder.
pub(crate) const BESIDE_IMAGE_ENCODER: TensorNames = TensorNames {
    roots: &[
        Root { decoder: "model.", output: "lm_head" },
        Root { decoder: "language_model.model.", output: "language_model.lm_head" },
        Root { decoder: "model.language_model.", output: "lm_head" },
    ],
    foreign: &["vision_tower.", "multi_modal_projector."],
    ..USUAL
};

/// Transformers 5 holds experts like this, and saves them so if it is told not to convert them back.
pub(crate) const STACKED_EXPERTS: ExpertNames =
    ExpertNames::Stacked { gate_up: "mlp.experts.gate_up_proj", down: "mlp.experts.down_proj" };

/// `flowrig quantize` writes these names for every family. Users keep those folders, so the names never change.
pub const STORED: TensorNames = TensorNames {
    roots: &[Root { decoder: "model.", output: "output" }],
    foreign: &[STORED_TOWER],
    is_exhaustive: true,
    layers: &["layers"],
    usual: &[
        (Embeddings, &["embeddings"]),
        (FinalNorm, &["norm.weight"]),
        (AttentionNorm, &["attention_norm.weight"]),
        (Qkv, &["qkv"]),
        (QueryNorm, &["query_norm.weight"]),
        (KeyNorm, &["key_norm.weight"]),
        (Sinks, &["sinks"]),
        (QueryDown, &["query_down"]),
        (QueryLatentNorm, &["query_latent_norm.weight"]),
        (QueryUp, &["query_up"]),
        (KvDown, &["kv_down"]),
        (KvLatentNorm, &["kv_latent_norm.weight"]),
        (KeyUp, &["key_up"]),
        (ValueUp, &["value_up"]),
        (IndexerQueries, &["indexer_queries"]),
        (IndexerInput, &["indexer_input"]),
        (IndexerNorm, &["indexer_norm.weight"]),
        (IndexerNormBias, &["indexer_norm.bias"]),
        (AttentionOutput, &["attention_output"]),
        (AttentionOutputNorm, &["attention_output_norm.weight"]),
        (ConvolutionNorm, &["convolution_norm.weight"]),
        (ConvolutionInput, &["convolution_input"]),
        (Filters, &["filters.weight"]),
        (FilterBias, &["filters.bias"]),
        (ConvolutionOutput, &["convolution_output"]),
        (DeltaNorm, &["delta_norm.weight"]),
        (DeltaInput, &["delta_input"]),
        (ALog, &["a_log"]),
        (DtBias, &["dt_bias"]),
        (DeltaHeadNorm, &["delta_head_norm.weight"]),
        (DeltaOutput, &["delta_output"]),
        (MambaNorm, &["mamba_norm.weight"]),
        (MambaInput, &["mamba_input"]),
        (Skips, &["skips"]),
        (MambaGroupNorm, &["mamba_group_norm.weight"]),
        (MambaOutput, &["mamba_output"]),
        (FeedForwardNorm, &["feed_forward_norm.weight"]),
        (GateUp, &["gate_up"]),
        (Down, &["down"]),
        (SharedScore, &[]),
        (ChoiceBias, &["choice_bias"]),
        (ExpertScales, &["expert_scales"]),
        (SharedGateUp, &["shared_gate_up"]),
        (SharedDown, &["shared_down"]),
        (ExpertsInput, &["experts_input"]),
        (ExpertsOutput, &["experts_output"]),
        (FeedForwardOutputNorm, &["feed_forward_output_norm.weight"]),
        (IndexerQueryNorm, &["indexer_query_norm.weight"]),
        (AttentionMixDown, &["attention_mix_down"]),
        (AttentionMixUp, &["attention_mix_up"]),
        (FeedForwardMixDown, &["feed_forward_mix_down"]),
        (FeedForwardMixUp, &["feed_forward_mix_up"]),
        (FinalMixDown, &["mix_down"]),
        (FinalMixUp, &["mix_up"]),
        (NgramTable, &["ngram_table"]),
        (NgramHashing, &[]),
        (NgramInput, &["ngram_input"]),
        (NgramKeyNorm, &["ngram_key_norm.weight"]),
        (NgramQueryNorm, &["ngram_query_norm.weight"]),
        (NgramFilterNorm, &["ngram_filter_norm.weight"]),
        (NgramFilters, &["ngram_filters.weight"]),
        (SharedOutputNorm, &["shared_output_norm.weight"]),
        (RouterNorm, &["router_norm.weight"]),
        (ExpertsNorm, &["experts_norm.weight"]),
        (ExpertsOutputNorm, &["experts_output_norm.weight"]),
        (LayerEmbeddings, &["layer_embeddings"]),
        (LayerProjection, &["layer_projection"]),
        (LayerProjectionNorm, &["layer_projection_norm.weight"]),
        (LayerInputGate, &["layer_input_gate"]),
        (LayerInputOutput, &["layer_input_output"]),
        (LayerInputOutputNorm, &["layer_input_output_norm.weight"]),
        (LayerScale, &["layer_scale"]),
    ],
    own: &[],
    has_paired_heads: false,
    grouped_by_head: &[],
    delta_order: DeltaOrder::Unchanged,
    has_exponentiated_a_log: false,
    draft_marker: None,
    routers: &["router"],
    experts: &[ExpertNames::Separate { experts: "experts", gate_up: &["gate_up"], down: "down" }],
};
