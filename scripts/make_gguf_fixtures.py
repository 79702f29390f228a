#!/usr/bin/env python3
"""Writes fixtures/gguf/: tiny models as llama.cpp's converter writes them, and blocks of each type with their values.

Needs torch, Transformers 5, and a checkout of llama.cpp and its gguf-py in PYTHONPATH. Names as arguments limit it to
those cases. Beside each model lies what float32 Transformers computes from the checkpoint that it was converted from.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy
import torch
from conversion import TextModel, get_model_class
from safetensors.torch import load_file, save_file

from make_family_fixtures import (
    CASES,
    GEMMA3,
    GEMMA4_EXPERTS,
    GRANITE,
    GRANITE_HYBRID,
    KEYS_AS_VALUES,
    LATENT,
    NEMOTRON,
    QUERY_SCALE,
    QWEN4_MOE,
    QWEN_HYBRID,
    SCORED_TOKENS,
    SHARED_EXPERT,
    SIZES,
    SMALL_GEMMA4,
    YARN,
    make_config,
    model_class,
    randomise,
    score,
)

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
FOLDER = FIXTURES / "gguf"
TYPES = gguf.GGMLQuantizationType
BLOCK_TYPES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()

# The checkpoints in fixtures/families/ of which a GGUF file loses nothing.
CONVERTED = ["qwen3", "phi3", "phi3-longrope", "granite", "granitemoe", "gpt_oss", "gpt_oss-mxfp4", "lfm2", "mistral3"]
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# With three value heads for each of two key heads, the converter's order of heads differs from its inverse.
DELTA_NET = {**QWEN_HYBRID, "linear_num_value_heads": 6}
# The converter takes Mamba layers only if their channels are a multiple of 64.
NEMOTRON_64 = {**NEMOTRON, "mamba_num_heads": 8}
# One key holds both of YaRN's rates.
LATENT_YARN = {"rope_parameters": {**YARN, "rope_theta": 3e2, "mscale": 0.7, "mscale_all_dim": 0.7}}
# The others have values there that GGUF has no key for.
MADE: dict[str, dict[str, Any]] = {
    # The converter writes a key for `attn_factor`, which neither Transformers nor llama.cpp reads.
    "llama-yarn": {"rope_scaling": {**YARN, "beta_fast": 4.0, "attn_factor": 1.3}, "head_dim": 6},
    "llama-llama3": {"rope_scaling": LLAMA3},
    "mixtral": {**CASES["mixtral"], "sliding_window": None},
    "qwen2": {"rope_scaling": YARN},
    "qwen3_moe": {**CASES["qwen3_moe"], "use_sliding_window": False},
    "gemma2": {**CASES["gemma2"], "query_pre_attn_scalar": 12},
    "gemma3_text": {
        **GEMMA3,
        "num_hidden_layers": 6,
        "sliding_window_pattern": 6,
        "head_dim": 4,
        "query_pre_attn_scalar": 4,
        "intermediate_size": 8,
        "final_logit_softcapping": 4.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    # Without any window, and with the other fields that become keys and change nothing.
    "gemma3_text-unwindowed": {
        **GEMMA3,
        "sliding_window_pattern": 1,
        "query_pre_attn_scalar": 12,
        "rope_scaling": {**YARN, "extrapolation_factor": 1.0},
        "layer_norm_eps": 0.1,
        "no_rope_layers": [1, 1, 1],
    },
    "gemma4": {**CASES["gemma4"], **SMALL_GEMMA4, **KEYS_AS_VALUES, **GEMMA4_EXPERTS},
    "muse_glimmer": {**CASES["muse_glimmer"], "post_norm_eps": 1e-8},
    # The converter writes a Granite 4 that has only attention as `granite`.
    "granitemoehybrid": {
        **GRANITE,
        "layer_types": ["attention", "attention"],
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 24,
        "mamba_n_heads": 2,
    },
    "granitemoehybrid-mamba": CASES["granitemoehybrid"],
    "granitemoehybrid-dense": {**GRANITE_HYBRID, "num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_groups": 2},
    "nemotron_h": {**NEMOTRON_64, "hybrid_override_pattern": "M*-"},
    "nemotron_h-experts": {**NEMOTRON_64, "hybrid_override_pattern": "M*E", "moe_latent_size": 20},
    "mixtral-quantized": {**CASES["mixtral"], "sliding_window": None, "vocab_size": 400, "intermediate_size": 32},
    "mistral3-ministral3": {**CASES["mistral3-ministral3"], "rope_parameters": {**QUERY_SCALE, "mscale_all_dim": 0.5}},
    "qwen3_next": {**SHARED_EXPERT, **DELTA_NET, "layer_types": ["full_attention", "linear_attention"]},
    "qwen3_next-early": {**SHARED_EXPERT, **DELTA_NET},
    "deepseek_v3": {**CASES["deepseek_v3"], **LATENT_YARN},
    "deepseek_v3-early": {**LATENT, "q_lora_rank": None, "norm_topk_prob": False},
    "deepseek_v32": {**CASES["deepseek_v32"], **LATENT_YARN},
    "glm_moe_dsa": CASES["glm_moe_dsa"],
    "qwen3_5": CASES["qwen3_5"],
    "qwen3_5_moe": {**CASES["qwen3_5_moe"], **DELTA_NET},
    "qwen4_exp": {**QWEN4_MOE, **DELTA_NET},
    "qwen3_5-quantized": {**CASES["qwen3_5"], "linear_value_head_dim": 32},
    "glm4_moe": CASES["glm4_moe"],
    "minimax_m2": CASES["minimax_m2"],
    "lfm2_moe": {**CASES["lfm2_moe"], "routed_scaling_factor": 1.0},
}
# These have a head that drafts tokens, as the published checkpoints do.
DRAFTING = ["qwen3_next", "qwen3_5", "nemotron_h-experts"]
# This quantized model is also split, and has the tokenizer and the template of this one.
QUANTIZED, CHAT = "mixtral-quantized", FIXTURES / "chat-bf16"
# The types of modules, by their names in Transformers and in GGUF.
QUANTIZED_TYPES = {
    # Fused tensors differ in type, and one of them stays in floats.
    QUANTIZED: {
        ("embed_tokens", "token_embd"): TYPES.Q8_0,
        ("q_proj", "attn_q"): TYPES.Q4_0,
        ("k_proj", "attn_k"): TYPES.Q5_0,
        ("gate_up_proj", "ffn_gate_exps"): TYPES.Q4_1,
        ("gate_up_proj", "ffn_up_exps"): TYPES.Q4_1,
        ("down_proj", "ffn_down_exps"): TYPES.Q5_1,
    },
    # The host turns this table into floats, so the model is still exact.
    "gemma4": {("embed_tokens_per_layer", "per_layer_token_embd"): TYPES.Q5_1},
    # The converter reorders the weight rows of the first four, and the columns of the last.
    "qwen3_5-quantized": {
        ("in_proj_qkv", "attn_qkv_gate"): TYPES.Q5_0,
        ("in_proj_z", "attn_qkv_gate"): TYPES.Q5_0,
        ("in_proj_b", "ssm_beta_alpha"): TYPES.Q8_0,
        ("in_proj_a", "ssm_beta_alpha"): TYPES.Q8_0,
        ("out_proj", "ssm_out"): TYPES.Q4_1,
    },
}


def add_draft_head(folder: Path, layer_types: list[str]) -> None:
    """Its layer is a copy of the model's attention layer."""
    tensors = load_file(folder / "model.safetensors")
    layer = f"layers.{layer_types.index('full_attention')}."
    for name in [name for name in tensors if layer in name]:
        tensors[f"mtp.layers.0.{name.partition(layer)[2]}"] = tensors[name].clone()
    size = SIZES["hidden_size"]
    tensors["mtp.fc.weight"] = torch.ones(size, 2 * size, dtype=torch.bfloat16)
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{norm}.weight"] = torch.zeros(size, dtype=torch.bfloat16)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def add_nemotron_draft_head(folder: Path) -> None:
    """Its two layers are copies of the model's last two, which have attention and experts."""
    tensors = load_file(folder / "model.safetensors")
    for layer in (0, 1):
        prefix = f"backbone.layers.{layer + 1}."
        for name in [name for name in tensors if name.startswith(prefix)]:
            tensors[f"mtp.layers.{layer}.{name.removeprefix(prefix)}"] = tensors[name].clone()
    size = SIZES["hidden_size"]
    tensors["mtp.layers.0.eh_proj.weight"] = torch.ones(size, 2 * size, dtype=torch.bfloat16)
    for norm in ("0.enorm", "0.hnorm", "1.final_layernorm"):
        tensors[f"mtp.layers.{norm}.weight"] = torch.ones(size, dtype=torch.bfloat16)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def make_checkpoint(name: str, folder: Path) -> dict[str, Any]:
    torch.manual_seed(0)
    config = make_config(name.partition("-")[0], MADE[name])
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = model_class(config).from_config(config, **options)
    randomise(model)
    model.to(torch.bfloat16).save_pretrained(folder)
    reference = model_class(config).from_pretrained(folder, dtype=torch.float32, **options)
    if name == "nemotron_h-experts":
        add_nemotron_draft_head(folder)
    elif name in DRAFTING:
        add_draft_head(folder, MADE[name]["layer_types"])
    for path, parameter in reference.named_parameters():
        kinds = [kind for (module, _), kind in QUANTIZED_TYPES.get(name, {}).items() if module in path]
        for kind in kinds[:1]:
            parameter.data = torch.from_numpy(gguf.dequantize(gguf.quantize(parameter.data.numpy(), kind), kind))
    tokens = torch.randint(3, SIZES["vocab_size"], (SCORED_TOKENS,))
    return {"tokens": tokens.tolist(), "logprobs": score(reference, tokens)}


def act_as_first_version(converter: Any) -> None:
    """Qwen3-Next's first files have its input projection as it is published, and list no types of layers."""
    modify_tensors = converter.modify_tensors

    def modify_others(tensor: Any, name: str, layer: int | None) -> Any:
        if "in_proj_qkvz" in name:
            return TextModel.modify_tensors(converter, tensor, name, layer)
        return modify_tensors(tensor, name, layer)

    converter.modify_tensors = modify_others
    converter.hparams.update(layer_types=None, full_attention_interval=2)


def act_as_before_absorption(converter: Any) -> None:
    """DeepSeek's first files have `kv_b_proj` as it is published, and the sizes of its heads in the usual keys."""
    modify_tensors, writer = converter.modify_tensors, converter.gguf_writer

    def modify_others(tensor: Any, name: str, layer: int | None) -> Any:
        if "kv_b_proj" in name:
            return TextModel.modify_tensors(converter, tensor, name, layer)
        return modify_tensors(tensor, name, layer)

    converter.modify_tensors = modify_others
    writer.add_key_length_mla, writer.add_value_length_mla = writer.add_key_length, writer.add_value_length


def convert(name: str, folder: Path) -> None:
    """In bf16, which the checkpoints have too."""
    for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(CHAT / file, folder)
    config = json.loads((folder / "config.json").read_text())
    if name.startswith("granitemoehybrid"):
        # Transformers 5 renames the types that published checkpoints have, and the converter knows only those.
        (folder / "config.json").write_text(json.dumps({**config, "layer_types": MADE[name]["layer_types"]}))
    if name.startswith("nemotron_h"):
        # Published configs have a pattern in place of this list, and those of dense models say nothing of experts.
        del config["layers_block_type"]
        config["hybrid_override_pattern"] = pattern = MADE[name]["hybrid_override_pattern"]
        config.update(num_hidden_layers=len(pattern), num_nextn_predict_layers=int(name in DRAFTING))
        config = {field: value for field, value in config.items() if "E" in pattern or "expert" not in field}
    converter_class = get_model_class(config["architectures"][0])
    converter_class.no_mtp = name not in DRAFTING
    options: dict[str, Any] = {
        "eager": True,
        "model_name": name,
        "split_max_tensors": 14 if name == QUANTIZED else 0,
        "fuse_gate_up_exps": name == "qwen3_5_moe",
    }
    if name.startswith("nemotron_h"):
        # Otherwise the converter reads the config through Transformers, which gives every model fields for experts.
        options["hparams"] = config
    converter = converter_class(folder, gguf.LlamaFileType.MOSTLY_BF16, FOLDER / f"{name}.gguf", **options)
    # Mistral 3's class only chooses another.
    converter = getattr(converter, "impl", converter)
    if name in QUANTIZED_TYPES:
        types = {module: kind for (_, module), kind in QUANTIZED_TYPES[name].items()}
        converter.tensor_force_quant = lambda _, tensor, *__: types.get(tensor.split(".")[-2], False)
    if name == QUANTIZED:
        # The converter knows only published tokenizers.
        converter.get_vocab_base_pre = lambda _: "gpt-2"
    else:
        converter.set_vocab = lambda: converter.gguf_writer.add_tokenizer_model("none")
    if name == "qwen3_next-early":
        act_as_first_version(converter)
    if name == "deepseek_v3-early":
        act_as_before_absorption(converter)
    if name == "qwen3_5_moe":
        # The published configs lack this field.
        converter.hparams.pop("intermediate_size", None)
    if name == "qwen4_exp":
        # Transformers renames the published type of an attention layer, whose indexer the converter then leaves out.
        converter.hparams["layer_types"] = MADE[name]["layer_types"]
    converter.write()


def write_model(name: str) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if name in MADE:
            expected = make_checkpoint(name, folder)
        else:
            shutil.copytree(FIXTURES / "families" / "transformers-4" / name, folder, dirs_exist_ok=True)
            expected = json.loads((folder / "expected.json").read_text())
        convert(name, folder)
    (FOLDER / f"{name}.json").write_text(json.dumps(expected) + "\n")


def write_blocks() -> None:
    """Random bytes reach every bit of every field, which a quantizer's output does not."""
    random, writer = numpy.random.default_rng(0), gguf.GGUFWriter(FOLDER / "blocks.gguf", "none")
    for name in BLOCK_TYPES:
        block_len, block_bytes = gguf.GGML_QUANT_SIZES[TYPES[name]]
        while True:
            blocks = random.integers(256, size=(2, 2 * block_bytes), dtype=numpy.uint8)
            with numpy.errstate(all="ignore"):
                values = gguf.dequantize(blocks, TYPES[name])
            if numpy.isfinite(values).all():
                break
        writer.add_tensor(name.lower(), blocks, raw_dtype=TYPES[name])
        writer.add_tensor(f"{name.lower()}.values", values.reshape(2, 2 * block_len))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for case in sys.argv[1:] or ["blocks", *CONVERTED, *MADE]:
        if case == "blocks":
            write_blocks()
        else:
            write_model(case)
