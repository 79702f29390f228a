//! The table of text encoders. Each row says how the checkpoints of one `model_type` differ from BERT's.

use crate::Role::*;
use crate::features::Feature;
use crate::features::encoders::*;
use crate::names::USUAL;
use crate::{Root, TensorNames};

pub(crate) struct Encoder {
    pub model_type: &'static str,
    /// The names of its architectures start with this.
    pub class: &'static str,
    /// This JSON has what Transformers' config class assumes for fields that a file leaves out.
    pub defaults: &'static str,
    /// The fields with the width, the numbers of layers and of heads, and the channels of a feed-forward network.
    pub sizes: [&'static str; 4],
    pub activation: &'static str,
    pub names: TensorNames,
    pub features: &'static [Feature],
    /// This adds the pooler of the architecture `ForSequenceClassification`.
    pub classifier: Feature,
}

const BERT_NAMES: TensorNames = TensorNames {
    roots: &[under("bert."), under("")],
    // These are the heads that encoders are trained with, and buffers that old checkpoints store.
    foreign: &["cls.", "lm_head.", "vocab_", "pooler.", "classifier.", ".position_ids", ".token_type_ids"],
    layers: &["encoder.layer"],
    usual: &[
        (Embeddings, &["embeddings.word_embeddings"]),
        (PositionEmbeddings, &["embeddings.position_embeddings"]),
        (TypeEmbeddings, &["embeddings.token_type_embeddings"]),
        (EmbeddingNorm, &["embeddings.LayerNorm.weight", "embeddings.LayerNorm.gamma"]),
        (DistanceBiases, &["encoder.relative_attention_bias.weight"]),
        (Qkv, &["attention.self.query", "attention.self.key", "attention.self.value"]),
        (AttentionOutput, &["attention.output.dense"]),
        (AttentionNorm, &["attention.output.LayerNorm.weight", "attention.output.LayerNorm.gamma"]),
        (GateUp, &["intermediate.dense"]),
        (Down, &["output.dense"]),
        (FeedForwardNorm, &["output.LayerNorm.weight", "output.LayerNorm.gamma"]),
    ],
    ..USUAL
};

const fn under(prefix: &'static str) -> Root {
    Root { decoder: prefix, output: "decoder" }
}

const BERT: Encoder = Encoder {
    model_type: "bert",
    class: "Bert",
    defaults: r#"{"max_position_embeddings": 512, "type_vocab_size": 2, "pad_token_id": 1}"#,
    sizes: ["hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"],
    activation: "hidden_act",
    names: BERT_NAMES,
    features: &[token_types],
    classifier: bert_classifier,
};

const ROBERTA: Encoder = Encoder {
    model_type: "roberta",
    class: "Roberta",
    names: TensorNames { roots: &[under("roberta."), under("")], ..BERT_NAMES },
    features: &[token_types, positions_after_padding],
    classifier: roberta_classifier,
    ..BERT
};

pub(crate) const ENCODERS: &[Encoder] = &[
    BERT,
    ROBERTA,
    Encoder { model_type: "xlm-roberta", class: "XLMRoberta", ..ROBERTA },
    Encoder {
        model_type: "mpnet",
        class: "MPNet",
        names: TensorNames {
            roots: &[under("mpnet."), under("")],
            own: &[
                (Qkv, &["attention.attn.q", "attention.attn.k", "attention.attn.v"]),
                (AttentionOutput, &["attention.attn.o"]),
                (AttentionNorm, &["attention.LayerNorm.weight"]),
            ],
            ..BERT_NAMES
        },
        features: &[mpnet],
        ..ROBERTA
    },
    Encoder {
        model_type: "distilbert",
        class: "DistilBert",
        sizes: ["dim", "n_layers", "n_heads", "hidden_dim"],
        activation: "activation",
        names: TensorNames {
            roots: &[under("distilbert."), under("")],
            layers: &["transformer.layer"],
            own: &[
                (Qkv, &["attention.q_lin", "attention.k_lin", "attention.v_lin"]),
                (AttentionOutput, &["attention.out_lin"]),
                (AttentionNorm, &["sa_layer_norm.weight"]),
                (GateUp, &["ffn.lin1"]),
                (Down, &["ffn.lin2"]),
                (FeedForwardNorm, &["output_layer_norm.weight"]),
            ],
            ..BERT_NAMES
        },
        features: &[],
        classifier: distilbert_classifier,
        ..BERT
    },
    Encoder {
        model_type: "modernbert",
        class: "ModernBert",
        defaults: r#"{"max_position_embeddings": 8192, "norm_eps": 1e-5, "local_attention": 128,
            "global_attn_every_n_layers": 3, "global_rope_theta": 160000, "local_rope_theta": 10000}"#,
        activation: "hidden_activation",
        names: TensorNames {
            foreign: &["head.", "decoder.", "classifier."],
            usual: &[
                (Embeddings, &["embeddings.tok_embeddings"]),
                (EmbeddingNorm, &["embeddings.norm.weight"]),
                (FinalNorm, &["final_norm.weight"]),
                (AttentionNorm, &["attn_norm.weight"]),
                (Qkv, &["attn.Wqkv"]),
                (AttentionOutput, &["attn.Wo"]),
                (FeedForwardNorm, &["mlp_norm.weight"]),
                (GateUp, &["mlp.Wi"]),
                (Down, &["mlp.Wo"]),
            ],
            ..USUAL
        },
        features: &[attention_bias, modernbert, modernbert_attention],
        classifier: modernbert_classifier,
        ..BERT
    },
];
