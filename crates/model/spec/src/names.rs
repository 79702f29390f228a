//! Where a checkpoint keeps its tensors. Where a field lists choices, the first that the checkpoint has is taken.

/// The modules of a checkpoint, without `.weight` or `.bias`. Those from `attention_norm` on lie under `layers.N`.
#[derive(Debug, PartialEq)]
pub struct TensorNames {
    pub roots: &'static [Root],
    /// Tensors with one of these in their names belong to something else, such as an image encoder.
    pub foreign: &'static [&'static str],
    /// Whether a tensor that is left over is a feature that is not supported, since nothing else would announce it.
    pub is_exhaustive: bool,
    pub embeddings: &'static str,
    pub final_norm: &'static str,
    pub layers: &'static str,
    pub attention_norm: &'static str,
    /// The queries, keys and values, or one module that stacks them.
    pub qkv: &'static [&'static str],
    /// Whether the channels of queries and keys that rotate together are neighbours, and not half a head apart.
    pub has_paired_heads: bool,
    pub head_norms: [&'static str; 2],
    /// A tensor, not a module.
    pub sinks: &'static str,
    pub attention_output: &'static str,
    pub feed_forward_norm: &'static str,
    /// The gates and the values that they scale, or one module that stacks them.
    pub gate_up: &'static [&'static str],
    pub down: &'static str,
    /// Of attention, and of the feed-forward layer.
    pub output_norms: [&'static str; 2],
    pub routers: &'static [&'static str],
    pub experts: &'static [ExpertNames],
}

#[derive(Debug, PartialEq)]
pub struct Root {
    /// What all names but the output layer's start with.
    pub decoder: &'static str,
    pub output: &'static str,
}

#[derive(Debug, PartialEq)]
pub enum ExpertNames {
    /// Each expert has its own modules, under `{experts}.N`.
    Separate { experts: &'static str, gate_up: &'static [&'static str], down: &'static str },
    /// Tensors of `[expert, output, input]`, with the gates first.
    Stacked { gate_up: &'static str, down: &'static str },
    /// Modules with weights of `[expert, output, input]`, and biases of `[expert, output]`.
    StackedModules { gate_up: [&'static str; 2], down: &'static str },
    /// Tensors of `[expert, input, output]` in which gates and values alternate, with `{name}_bias`. In MXFP4,
    /// `{name}_blocks` and `{name}_scales` of `[expert, output, block]` take the place of each.
    Interleaved { gate_up: &'static str, down: &'static str },
}

pub(crate) const LLAMA: TensorNames = TensorNames {
    roots: &[Root { decoder: "model.", output: "lm_head" }],
    // Old checkpoints store RoPE's frequencies, which follow from the config.
    foreign: &[".inv_freq"],
    is_exhaustive: false,
    embeddings: "embed_tokens",
    final_norm: "norm",
    layers: "layers",
    attention_norm: "input_layernorm",
    qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    has_paired_heads: false,
    head_norms: ["self_attn.q_norm", "self_attn.k_norm"],
    sinks: "self_attn.sinks",
    attention_output: "self_attn.o_proj",
    feed_forward_norm: "post_attention_layernorm",
    gate_up: &["mlp.gate_proj", "mlp.up_proj"],
    down: "mlp.down_proj",
    output_norms: ["post_attention_layernorm", "post_feedforward_layernorm"],
    routers: &[],
    experts: &[],
};

pub(crate) const PHI: TensorNames =
    TensorNames { qkv: &["self_attn.qkv_proj"], gate_up: &["mlp.gate_up_proj"], ..LLAMA };

pub(crate) const GEMMA: TensorNames = TensorNames {
    roots: &[
        Root { decoder: "model.", output: "lm_head" },
        Root { decoder: "language_model.model.", output: "language_model.lm_head" },
        Root { decoder: "model.language_model.", output: "lm_head" },
    ],
    foreign: &["vision_tower.", "multi_modal_projector."],
    feed_forward_norm: "pre_feedforward_layernorm",
    ..LLAMA
};

/// How Transformers 5 holds experts, and saves them if told not to convert them back.
const STACKED: ExpertNames =
    ExpertNames::Stacked { gate_up: "mlp.experts.gate_up_proj", down: "mlp.experts.down_proj" };

pub(crate) const MIXTRAL: TensorNames = TensorNames {
    routers: &["block_sparse_moe.gate", "mlp.gate"],
    experts: &[
        ExpertNames::Separate { experts: "block_sparse_moe.experts", gate_up: &["w1", "w3"], down: "w2" },
        ExpertNames::Separate { experts: "mlp.experts", gate_up: &["w1", "w3"], down: "w2" },
        STACKED,
    ],
    ..LLAMA
};

pub(crate) const QWEN_MOE: TensorNames = TensorNames {
    routers: &["mlp.gate"],
    experts: &[
        ExpertNames::Separate { experts: "mlp.experts", gate_up: &["gate_proj", "up_proj"], down: "down_proj" },
        STACKED,
    ],
    ..LLAMA
};

pub(crate) const GRANITE_MOE: TensorNames = TensorNames {
    routers: &["block_sparse_moe.router.layer", "block_sparse_moe.router"],
    experts: &[
        ExpertNames::Stacked {
            gate_up: "block_sparse_moe.input_linear.weight",
            down: "block_sparse_moe.output_linear.weight",
        },
        ExpertNames::Stacked {
            gate_up: "block_sparse_moe.experts.gate_up_proj",
            down: "block_sparse_moe.experts.down_proj",
        },
    ],
    ..LLAMA
};

pub(crate) const GPT_OSS: TensorNames = TensorNames {
    routers: &["mlp.router"],
    experts: &[ExpertNames::Interleaved { gate_up: "mlp.experts.gate_up_proj", down: "mlp.experts.down_proj" }],
    ..LLAMA
};

/// Of the models that `flowrig quantize` writes, in every family. Users keep those, so these names never change.
pub const STORED: TensorNames = TensorNames {
    roots: &[Root { decoder: "model.", output: "output" }],
    foreign: &[],
    is_exhaustive: true,
    embeddings: "embeddings",
    final_norm: "norm",
    layers: "layers",
    attention_norm: "attention_norm",
    qkv: &["qkv"],
    has_paired_heads: false,
    head_norms: ["query_norm", "key_norm"],
    sinks: "sinks",
    attention_output: "attention_output",
    feed_forward_norm: "feed_forward_norm",
    gate_up: &["gate_up"],
    down: "down",
    output_norms: ["attention_output_norm", "feed_forward_output_norm"],
    routers: &["router"],
    experts: &[ExpertNames::Separate { experts: "experts", gate_up: &["gate_up"], down: "down" }],
};
