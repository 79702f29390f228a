#!/usr/bin/env python3
"""Writes a tiny random checkpoint of each family, and what float32 Transformers computes from it.

Needs torch, transformers and accelerate. Run it once with Transformers 4 and once with 5: each writes its own folder in
fixtures/families/, with its own config fields and tensor names. Names as arguments limit it to those cases.
Transformers 4 skips the families that it does not have.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

MAJOR = transformers.__version__.partition(".")[0]
FOLDER = Path(__file__).resolve().parent.parent / "fixtures" / "families" / f"transformers-{MAJOR}"
# More than two attention tiles, and than every window and original context below.
SCORED_TOKENS = 150
ORIGINAL_CONTEXT = 64

SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": ORIGINAL_CONTEXT}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 12}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 10, "head_dim": 12}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.3,
    "attention_multiplier": 0.5,
    "logits_scaling": 0.6,
    "rms_norm_eps": 0.05,
}
GEMMA = {"head_dim": 12, "query_pre_attn_scalar": 7, "sliding_window": 21}
GEMMA3 = {**GEMMA, "num_hidden_layers": 3, "sliding_window_pattern": 3, "rope_local_base_freq": 300.0}
VISION = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 2}
PIXTRAL = {"vision_config": {**VISION, "model_type": "pixtral", "image_size": 4}}
QUERY_SCALE = {**YARN, "rope_theta": 3e4, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
MINISTRAL3 = {"rope_parameters": QUERY_SCALE, "head_dim": 12}
GPT_OSS = {**EXPERTS, "head_dim": 12, "sliding_window": 24, "rope_scaling": {**YARN, "truncate": False}}
LFM2 = {"norm_eps": 0.05, "block_multiple_of": 5}
QWEN_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 8,
}
M_ROPE = {"rope_type": "default", "rope_theta": 3e2, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
QWEN_VISION = {"depth": 1, "hidden_size": 4, "intermediate_size": 4, "num_heads": 1, "patch_size": 2}
QWEN_OUTER = {"vision_config": {**QWEN_VISION, "out_hidden_size": 32, "num_position_embeddings": 4}}
SHARED_EXPERT = {**QWEN_EXPERTS, "shared_expert_intermediate_size": 14}
NEMOTRON = {
    "head_dim": 12,
    "layer_norm_epsilon": 0.05,
    "mamba_num_heads": 6,
    "mamba_head_dim": 8,
    "n_groups": 2,
    "ssm_state_size": 10,
    "chunk_size": 32,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "routed_scaling_factor": 1.7,
    "moe_intermediate_size": 12,
    "moe_shared_expert_intermediate_size": 14,
}
GRANITE_HYBRID = {
    **GRANITE,
    "layer_types": ["mamba", "attention"],
    "shared_intermediate_size": 14,
    "mamba_n_heads": 8,
    "mamba_d_state": 12,
    "mamba_chunk_size": 32,
}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 20,
    "kv_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 10,
    "v_head_dim": 14,
    "rms_norm_eps": 0.05,
    "first_k_dense_replace": 1,
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 10,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.4,
}
LATENT_YARN = {"rope_parameters": {**YARN, "rope_theta": 3e2, "mscale": 1.5, "mscale_all_dim": 0.7}}
# With fewer heads, several positions would score exactly zero, and Transformers breaks such ties in no defined order.
INDEXER = {"index_n_heads": 14, "index_head_dim": 12, "index_topk": 70}
KIMI_VISION = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
KIMI_OUTER = {"vision_config": {**KIMI_VISION, "patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2}}
GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"],
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 21,
    "final_logit_softcapping": 4.0,
    "rms_norm_eps": 0.02,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 3e2},
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e2, "partial_rotary_factor": 0.5},
    },
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 3, "moe_intermediate_size": 10}
GEMMA4_VISION = {**VISION, "num_key_value_heads": 1, "head_dim": 4, "position_embedding_size": 4}
SMALL_GEMMA4: dict[str, Any] = {
    **GEMMA4,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 100,
}
MUSE_VISION = {**VISION, "pos_emb_height": 2, "pos_emb_width": 2}
QWEN4 = {
    **QWEN_HYBRID,
    "rope_parameters": M_ROPE,
    "hc_count": 3,
    "hc_lowrank": 10,
    # With fewer heads, several groups would score exactly zero, and Transformers breaks such ties in no defined order.
    "indexer_n_heads": 10,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 12,
    "indexer_budget": 69,
    "indexer_compress_ratio": 3,
}
NGRAMS = {
    "ple_layer_ids": [1],
    "ple_embed_dim": 36,
    "ple_conv_kernel_size": 3,
    "ngram_size": 4,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "make_ngram_vocab_size_divisible_by": 9,
    "split_ngram_parts": 3,
    "seed": 77,
    # The text has this token, before which no n-gram reaches.
    "eos_token_id": 7,
}
QWEN4_MOE = {"outer": QWEN_OUTER, **SHARED_EXPERT, **QWEN4, **NGRAMS, "output_gate_type": "sigmoid"}
LONG_ROPE = {"type": "longrope", "short_factor": [1.0, 1.3, 1.7], "long_factor": [1.5, 3.0, 7.0]}

# These cases keep a tensor for each expert, and shards of a huge table, as their published checkpoints do.
PUBLISHED_LAYOUT = ["qwen3_next", "glm4_moe", "lfm2_moe", "minimax_m2", "qwen4_moe"]
# Each case's name starts with its model type. With an `outer` config, its other fields go into `text_config`.
CASES: dict[str, dict[str, Any]] = {
    "llama-yarn": {"rope_scaling": {**YARN, "beta_fast": 4.0, "mscale": 1.5, "mscale_all_dim": 0.5}, "head_dim": 16},
    "mistral": {"sliding_window": 20, "head_dim": 6},
    "ministral": {"sliding_window": 70, "head_dim": 8, "layer_types": ["full_attention", "sliding_attention"]},
    "mistral3": {"outer": {**PIXTRAL, "tie_word_embeddings": False}, "sliding_window": None, "head_dim": 6},
    "ministral3": {**MINISTRAL3, "sliding_window": 40},
    "mistral3-ministral3": {"outer": PIXTRAL, "model_type": "ministral3", **MINISTRAL3},
    "mixtral": {**EXPERTS, "sliding_window": 33},
    "qwen2": {"use_sliding_window": True, "sliding_window": 17, "max_window_layers": 1, "rope_scaling": YARN},
    "qwen3": {"head_dim": 20, "attention_bias": True, "tie_word_embeddings": True},
    "qwen3_moe": {**QWEN_EXPERTS, "norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 48},
    "qwen3_moe-partly-dense": {
        **QWEN_EXPERTS,
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
    },
    "qwen3_next": {
        **SHARED_EXPERT,
        **QWEN_HYBRID,
        "layer_types": ["full_attention", "linear_attention"],
        "linear_conv_kernel_dim": 3,
        "attention_bias": True,
        "mlp_only_layers": [0],
        "norm_topk_prob": False,
    },
    "qwen3_5": {
        "outer": {**QWEN_OUTER, "tie_word_embeddings": True},
        **QWEN_HYBRID,
        "linear_num_value_heads": 6,
        "rope_parameters": {**M_ROPE, **YARN},
    },
    "qwen3_5_moe": {"outer": QWEN_OUTER, **SHARED_EXPERT, **QWEN_HYBRID, "rope_parameters": M_ROPE},
    "deepseek_v3": {**LATENT, **LATENT_YARN, "n_group": 3, "topk_group": 2, "attention_bias": True},
    "kimi_k25": {
        "outer": {**KIMI_OUTER, "projection_hidden_size": 4, "tie_word_embeddings": False},
        **LATENT,
        "q_lora_rank": None,
    },
    "glm4_moe_lite": {**LATENT, "rope_interleave": False, "n_shared_experts": 2, "norm_topk_prob": False},
    "deepseek_v32": {**LATENT, **LATENT_YARN, **INDEXER},
    "glm_moe_dsa": {**LATENT, **INDEXER, "num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    "qwen4": {"outer": QWEN_OUTER, **QWEN4, "hc_count": 4, "indexer_budget": 80, "indexer_compress_ratio": 4},
    "qwen4_moe": {
        **QWEN4_MOE,
        "layer_types": ["full_attention", "linear_attention"],
        "ple_layer_ids": [2],
        "rope_parameters": {**M_ROPE, **YARN},
        "norm_topk_prob": False,
    },
    "gemma2": {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {**GEMMA3, "final_logit_softcapping": 4.0},
    # The multimodal class ignores this cap, and in Transformers 5 this flag too.
    "gemma3": {
        "outer": {"vision_config": {**VISION, "image_size": 4}, "mm_tokens_per_image": 4},
        **GEMMA3,
        "final_logit_softcapping": 4.0,
        "tie_word_embeddings": False,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    # No layer shares the cache of the first, so a pipeline can be cut after it.
    "gemma4": {
        "outer": {"vision_config": GEMMA4_VISION},
        **SMALL_GEMMA4,
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", *SMALL_GEMMA4["layer_types"]],
    },
    "gemma4_text": {**GEMMA4, **KEYS_AS_VALUES, **GEMMA4_EXPERTS, "hidden_size_per_layer_input": 0},
    "gemma4_unified": {"outer": {"tie_word_embeddings": True}, **GEMMA4, **KEYS_AS_VALUES},
    "muse_glimmer": {
        "outer": {"vision_config": MUSE_VISION, "out_hidden_size": 16, "projector_hidden_size": 4},
        "head_dim": 12,
        "sliding_window": 27,
        "rope_parameters": {"rope_type": "default", "rope_theta": 3e2},
        "qk_scale_factor": 1.6,
        "output_multiplier": 0.7,
        "final_logit_softcapping": 4.0,
        "rms_norm_eps": 0.02,
        "post_norm_eps": 0.2,
    },
    "phi3": {"sliding_window": 31},
    "phi3-longrope": {
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": ORIGINAL_CONTEXT,
        "rope_scaling": LONG_ROPE,
    },
    "granite": {**GRANITE, "attention_bias": True, "mlp_bias": True},
    "granitemoe": {**GRANITE, **EXPERTS, "tie_word_embeddings": True},
    "granitemoehybrid": {**GRANITE_HYBRID, **EXPERTS, "position_embedding_type": "nope", "mamba_proj_bias": True},
    "granitemoehybrid-dense": {
        **GRANITE_HYBRID,
        "layer_types": ["attention", "mamba"],
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "mamba_n_groups": 2,
        "mamba_d_conv": 3,
        "mamba_conv_bias": False,
    },
    "nemotron_h": {**NEMOTRON, "hybrid_override_pattern": "ME*M-", "moe_latent_size": 20},
    "gpt_oss": GPT_OSS,
    "gpt_oss-mxfp4": {**GPT_OSS, "intermediate_size": 96},
    "lfm2": {
        **LFM2,
        "num_hidden_layers": 4,
        "full_attn_idxs": [2],
        "block_ff_dim": 40,
        "block_ffn_dim_multiplier": 0.7,
    },
    "lfm2-biased": {
        **LFM2,
        "layer_types": ["full_attention", "conv"],
        "conv_L_cache": 4,
        "conv_bias": True,
        "block_auto_adjust_ff_dim": False,
        "tie_word_embeddings": False,
    },
    "lfm2_moe": {
        "norm_eps": 0.05,
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "num_dense_layers": 1,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 10,
        "routed_scaling_factor": 1.7,
    },
    "glm4_moe": {
        "head_dim": 12,
        "attention_bias": True,
        "use_qk_norm": True,
        "rope_scaling": YARN,
        "n_routed_experts": 9,
        "num_experts_per_tok": 3,
        "n_group": 3,
        "topk_group": 2,
        "n_shared_experts": 2,
        "moe_intermediate_size": 6,
        "routed_scaling_factor": 1.7,
    },
    "minimax_m2": {**EXPERTS, "head_dim": 12, "rotary_dim": 8, "rope_theta": 3e2},
}


def make_config(model_type: str, fields: dict[str, Any]) -> Any:
    # A copy, since config classes change what they are given.
    fields = json.loads(json.dumps({**SIZES, **fields}))
    if outer := fields.pop("outer", None):
        fields = {"text_config": fields, **outer}
    return AutoConfig.for_model(model_type, **fields)


def model_class(config: Any) -> Any:
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def randomise(model: Any) -> None:
    """Large weights make the output depend strongly on attention and routing, and reach the caps and clamps."""
    for name, parameter in model.named_parameters():
        if "norm" in name or name.endswith(("router.scale", "per_expert_scale")):
            parameter.data += 0.2 * torch.randn_like(parameter)
        elif name.endswith(("A_log", "dt_bias")):
            # Some heads then forget within a few tokens, and others remember the whole text.
            parameter.data = torch.linspace(-3.0, 0.0, len(parameter)) + 0.2 * torch.randn_like(parameter)
        else:
            spread = {"sinks": 2.0, "gate_up_proj_bias": 4.0}.get(name.rpartition(".")[2], 0.25)
            parameter.data = spread * torch.randn_like(parameter)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.data = 0.15 * torch.randn_like(buffer)
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.8, 1.5)
            # Gemma 4 does not scale its scores, so gains of one would make its attention almost one-hot.
            model.get_submodule(name.rpartition(".")[0]).self_attn.q_norm.weight.data *= 0.5


def replace_experts_with_mxfp4(folder: Path) -> None:
    """Random codes and scales, in the layout of the published checkpoints."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def add_draft_head(folder: Path) -> None:
    """Published checkpoints have such tensors, which Transformers neither writes nor reads."""
    tensors = load_file(folder / "model.safetensors")
    tensors["mtp.norm.weight"] = torch.zeros(SIZES["hidden_size"], dtype=torch.bfloat16)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def name_text_type_as_published(folder: Path) -> None:
    """Kimi K2 has a type of its own, which Transformers reads as DeepSeek-V3's."""
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["model_type"] = "kimi_k2"
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def use_first_fields(folder: Path, fields: dict[str, Any]) -> None:
    """Gemma 4 is published with two fields in the place of the `per_layer_config` that Transformers writes now."""
    config = json.loads((folder / "config.json").read_text())
    del config["text_config"]["per_layer_config"]
    config["text_config"].update({name: fields[name] for name in ("global_head_dim", "num_global_key_value_heads")})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def score(model: Any, tokens: Any) -> list[float]:
    logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    return [round(logprob, 6) for logprob in logprobs.tolist()]


def write_case(name: str) -> None:
    types = {name.partition("-")[0], CASES[name].get("model_type", "llama")}
    is_known = all(model_type in transformers.CONFIG_MAPPING for model_type in types)
    if MAJOR == "4" and (not is_known or name == "qwen3_next"):
        return
    torch.manual_seed(0)
    folder = FOLDER / name
    shutil.rmtree(folder, ignore_errors=True)
    config = make_config(name.partition("-")[0], CASES[name])
    model = model_class(config).from_config(config)
    randomise(model)
    # Unless told otherwise, Transformers 5 converts its tensors back to the layout of 4.
    converts = MAJOR == "4" or name in PUBLISHED_LAYOUT
    model.to(torch.bfloat16).save_pretrained(folder, **({} if converts else {"save_original_format": False}))
    if "linear_num_key_heads" in CASES[name]:
        add_draft_head(folder)
    if name == "kimi_k25":
        name_text_type_as_published(folder)
    if name == "gemma4_unified":
        use_first_fields(folder, CASES[name])
    (folder / "generation_config.json").unlink(missing_ok=True)
    # Only eager attention has soft caps, and only eager experts take any size.
    options: dict[str, Any] = {"attn_implementation": "eager"}
    if MAJOR != "4":
        options["experts_implementation"] = "eager"
    if name.endswith("mxfp4"):
        replace_experts_with_mxfp4(folder)
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)

    reference = model_class(config).from_pretrained(folder, dtype=torch.float32, **options).float()
    tokens = torch.randint(3, SIZES["vocab_size"], (SCORED_TOKENS,))
    expected = {"tokens": tokens.tolist(), "logprobs": score(reference, tokens)}
    if name.endswith("longrope"):
        expected["short_logprobs"] = score(reference, tokens[:ORIGINAL_CONTEXT])
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        write_case(case)
