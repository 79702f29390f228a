"""Writes a head as the folder that flowrig and vLLM load."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from eagle3.features import tapped_layers
from eagle3.head import HEAD_DIM, ROPE_THETA, Frozen, Weights
from eagle3.training import TEMPERATURE


def draft_vocabulary(frozen: Frozen, size: int) -> Tensor:
    """The LM head's rows are not trained, so the vocabulary can be chosen afterwards."""
    return frozen.frequencies.argsort(descending=True, stable=True)[:size].sort().values


def stored_tensors(weights: Weights, frozen: Frozen, vocabulary: Tensor) -> Weights:
    """The norms' weights even out the channels, which suits activations of eight bits."""
    ones = torch.ones(frozen.config.hidden_size)
    from_features = torch.block_diag(*frozen.feature_whitening * frozen.feature_rms[:, None])
    from_inputs = torch.block_diag(frozen.embedding_whitening * frozen.embedding_rms, ones.diag())
    gate, up = weights["gate_up"].chunk(2)
    floats = {
        "fc": weights["fc"] @ from_features,
        **{f"fc_norm.{tap}": 1 / rms for tap, rms in enumerate(frozen.feature_rms)},
        "midlayer.input_layernorm": 1 / frozen.embedding_rms,
        "midlayer.hidden_norm": ones,
        **{f"midlayer.self_attn.{name}_proj": weights[name] @ from_inputs for name in "qkv"},
        "midlayer.self_attn.o_proj": weights["o"],
        "midlayer.post_attention_layernorm": ones,
        "midlayer.mlp.gate_proj": gate,
        "midlayer.mlp.up_proj": up,
        "midlayer.mlp.down_proj": weights["down"],
        "norm": ones,
        "lm_head": frozen.token_rows[vocabulary].float() @ weights["output"] / TEMPERATURE,
    }
    tensors = {f"{name}.weight": tensor.detach().bfloat16().contiguous() for name, tensor in floats.items()}
    if len(vocabulary) < frozen.config.vocab_size:
        tensors["d2t"] = vocabulary - torch.arange(len(vocabulary))
        tensors["t2d"] = torch.isin(torch.arange(frozen.config.vocab_size), vocabulary)
    return tensors


def export(weights: Weights, frozen: Frozen, vocabulary: Tensor, folder: Path) -> None:
    shared = ("hidden_size", "intermediate_size", "max_position_embeddings", "rms_norm_eps", "vocab_size")
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        **{name: getattr(frozen.config, name) for name in shared},
        "draft_vocab_size": len(vocabulary),
        "eagle_aux_hidden_state_layer_ids": tapped_layers(frozen.config),
        "fc_norm": True,
        "head_dim": HEAD_DIM,
        "hidden_act": "silu",
        "num_attention_heads": len(weights["q"]) // HEAD_DIM,
        "num_hidden_layers": 1,
        "num_key_value_heads": len(weights["k"]) // HEAD_DIM,
        "rope_theta": ROPE_THETA,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(stored_tensors(weights, frozen, vocabulary), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
