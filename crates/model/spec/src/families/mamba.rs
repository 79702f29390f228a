//! The rows of the family table for the families with Mamba layers.

use crate::ExpertNames::{Separate, Stacked};
use crate::Role::*;
use crate::families::{Family, GRANITE_MOE_NAMES, LLAMA};
use crate::features::{attention_bias, hidden_act, multipliers};
use crate::mamba::{granite_mambas, granite_networks, granite_positions, nemotron_layers};
use crate::names::USUAL;
use crate::{Root, TensorNames};

pub(crate) const NEMOTRON_H: Family = Family {
    model_type: "nemotron_h",
    architectures: &["NemotronHForCausalLM"],
    // Transformers 5 writes no `num_hidden_layers`, since it lists the layers.
    defaults: r#"{"num_hidden_layers": 1, "intermediate_size": 21504, "num_key_value_heads": 8, "head_dim": 128,
        "max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5, "ssm_state_size": 128, "mamba_num_heads": 128,
        "mamba_head_dim": 64, "n_groups": 8, "conv_kernel": 4, "use_conv_bias": true, "n_routed_experts": 8,
        "num_experts_per_tok": 2, "moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688,
        "routed_scaling_factor": 1, "n_group": 1, "topk_group": 1, "norm_topk_prob": true}"#,
    names: TensorNames {
        roots: &[Root { decoder: "backbone.", output: "lm_head" }, Root { decoder: "model.", output: "lm_head" }],
        // These tensors are a head that drafts tokens, which Transformers leaves out too.
        foreign: &["mtp."],
        own: &[
            (Embeddings, &["embeddings"]),
            (FinalNorm, &["norm_f.weight"]),
            (AttentionNorm, &["norm.weight"]),
            (Qkv, &["mixer.q_proj", "mixer.k_proj", "mixer.v_proj"]),
            (AttentionOutput, &["mixer.o_proj"]),
            (MambaNorm, &["norm.weight"]),
            (MambaInput, &["mixer.in_proj"]),
            (Filters, &["mixer.conv1d.weight"]),
            (FilterBias, &["mixer.conv1d.bias"]),
            (ALog, &["mixer.A_log"]),
            (DtBias, &["mixer.dt_bias"]),
            (Skips, &["mixer.D"]),
            (MambaGroupNorm, &["mixer.norm.weight"]),
            (MambaOutput, &["mixer.out_proj"]),
            (FeedForwardNorm, &["norm.weight"]),
            (GateUp, &["mixer.up_proj"]),
            (Down, &["mixer.down_proj"]),
            (ChoiceBias, &["mixer.gate.e_score_correction_bias"]),
            (SharedGateUp, &["mixer.shared_experts.up_proj"]),
            (SharedDown, &["mixer.shared_experts.down_proj"]),
            (ExpertsInput, &["mixer.fc1_latent_proj"]),
            (ExpertsOutput, &["mixer.fc2_latent_proj"]),
            (DraftEmbeddingNorm, &["0.enorm.weight"]),
            (DraftHiddenNorm, &["0.hnorm.weight"]),
            (DraftInput, &["0.eh_proj"]),
            (DraftFinalNorm, &["1.final_layernorm.weight"]),
        ],
        routers: &["mixer.gate"],
        experts: &[
            Separate { experts: "mixer.experts", gate_up: &["up_proj"], down: "down_proj" },
            Stacked { gate_up: "mixer.experts.up_proj", down: "mixer.experts.down_proj" },
        ],
        ..USUAL
    },
    features: &[nemotron_layers],
    ..LLAMA
};

pub(crate) const GRANITE_HYBRID: Family = Family {
    model_type: "granitemoehybrid",
    architectures: &["GraniteMoeHybridForCausalLM"],
    defaults: r#"{"num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024,
        "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2,
        "mamba_conv_bias": true}"#,
    names: TensorNames {
        own: &[
            (MambaNorm, &["input_layernorm.weight"]),
            (MambaInput, &["mamba.in_proj"]),
            (Filters, &["mamba.conv1d.weight"]),
            (FilterBias, &["mamba.conv1d.bias"]),
            (ALog, &["mamba.A_log"]),
            (DtBias, &["mamba.dt_bias"]),
            (Skips, &["mamba.D"]),
            (MambaGroupNorm, &["mamba.norm.weight"]),
            (MambaOutput, &["mamba.out_proj"]),
            (GateUp, &["shared_mlp.input_linear"]),
            (Down, &["shared_mlp.output_linear"]),
            (SharedGateUp, &["shared_mlp.input_linear"]),
            (SharedDown, &["shared_mlp.output_linear"]),
        ],
        ..GRANITE_MOE_NAMES
    },
    features: &[hidden_act, attention_bias, multipliers, granite_positions, granite_mambas, granite_networks],
    ..LLAMA
};

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::{Layout, ModelSpec};

    fn config(model_type: &str) -> Value {
        let mut config = json!({
            "model_type": model_type, "vocab_size": 96, "hidden_size": 128, "intermediate_size": 64,
            "num_hidden_layers": 2, "num_attention_heads": 16, "hybrid_override_pattern": "M*E",
        });
        if model_type != "nemotron_h" {
            config["layer_types"] = json!(["mamba", "attention"]);
        }
        config
    }

    #[test]
    fn what_would_change_the_maths_is_refused_by_name() {
        for (model_type, field, value) in [
            ("nemotron_h", "hybrid_override_pattern", json!("M*é")),
            ("nemotron_h", "hybrid_override_pattern", json!("ME")),
            ("nemotron_h", "layers_block_type", json!([])),
            ("nemotron_h", "time_step_limit", json!([0.001, {"__float__": "Infinity"}])),
            ("nemotron_h", "mamba_n_groups", json!(3)),
            ("nemotron_h", "mlp_hidden_act", json!("gelu")),
            ("nemotron_h", "mlp_bias", json!(true)),
            ("nemotron_h", "sliding_window", json!(64)),
            ("granitemoehybrid", "time_step_limit", json!([0.0, 100.0])),
            ("granitemoehybrid", "position_embedding_type", json!("alibi")),
            ("granitemoehybrid", "mamba_n_heads", json!(100)),
            ("granitemoehybrid", "layer_types", json!(["mamba", "mamba"])),
        ] {
            let mut config = config(model_type);
            ModelSpec::from_config(&config).unwrap();
            config[field] = value;
            let error = ModelSpec::from_config(&config).unwrap_err().to_string();
            assert!(error.starts_with(&format!("`{field}`")), "{error}");
        }
    }

    #[test]
    fn only_a_single_group_is_cut_between_ranks() {
        let layout = Layout { tensor: 16, ..Layout::SINGLE };
        let shard = |model_type| ModelSpec::from_config(&config(model_type)).unwrap().shard(layout, 0, None);
        assert!(shard("granitemoehybrid").is_ok());
        let error = shard("nemotron_h").unwrap_err().to_string();
        assert!(error.contains("groups in a Mamba layer is 8"), "{error}");
    }
}
