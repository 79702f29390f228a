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
from conversion import get_model_class
from transformers import AutoModelForCausalLM

from make_family_fixtures import CASES, GEMMA3, GRANITE, SCORED_TOKENS, SIZES, YARN, make_config, randomise, score

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
FOLDER = FIXTURES / "gguf"
TYPES = gguf.GGMLQuantizationType
BLOCK_TYPES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()

# The checkpoints in fixtures/families/ of which a GGUF file loses nothing.
CONVERTED = ["qwen3", "phi3", "phi3-longrope", "granite", "granitemoe", "gpt_oss", "gpt_oss-mxfp4"]
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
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
    "mixtral-quantized": {**CASES["mixtral"], "sliding_window": None, "vocab_size": 400, "intermediate_size": 32},
}
# The quantized model is also split, and has the tokenizer and the template of this one.
QUANTIZED, CHAT = "mixtral-quantized", FIXTURES / "chat-bf16"
# Fused tensors differ in type, and one of them stays in floats.
QUANTIZED_TYPES = {
    ("embed_tokens", "token_embd"): TYPES.Q8_0,
    ("q_proj", "attn_q"): TYPES.Q4_0,
    ("k_proj", "attn_k"): TYPES.Q5_0,
    ("gate_up_proj", "ffn_gate_exps"): TYPES.Q4_1,
    ("gate_up_proj", "ffn_up_exps"): TYPES.Q4_1,
    ("down_proj", "ffn_down_exps"): TYPES.Q5_1,
}


def make_checkpoint(name: str, folder: Path) -> dict[str, Any]:
    torch.manual_seed(0)
    config = make_config(name.partition("-")[0], MADE[name])
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    randomise(model)
    model.to(torch.bfloat16).save_pretrained(folder)
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    for path, parameter in reference.named_parameters():
        kinds = [kind for (module, _), kind in QUANTIZED_TYPES.items() if module in path and name == QUANTIZED]
        for kind in kinds[:1]:
            parameter.data = torch.from_numpy(gguf.dequantize(gguf.quantize(parameter.data.numpy(), kind), kind))
    tokens = torch.randint(3, SIZES["vocab_size"], (SCORED_TOKENS,))
    return {"tokens": tokens.tolist(), "logprobs": score(reference, tokens)}


def convert(name: str, folder: Path) -> None:
    """In bf16, which the checkpoints have too."""
    for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(CHAT / file, folder)
    config = json.loads((folder / "config.json").read_text())
    if layer_types := MADE.get(name, {}).get("layer_types"):
        # Transformers 5 renames the types that published checkpoints have, and the converter knows only those.
        (folder / "config.json").write_text(json.dumps({**config, "layer_types": layer_types}))
    architecture = config["architectures"][0]
    options = {"eager": True, "model_name": name, "split_max_tensors": 14 if name == QUANTIZED else 0}
    converter = get_model_class(architecture)(
        folder, gguf.LlamaFileType.MOSTLY_BF16, FOLDER / f"{name}.gguf", **options
    )
    if name == QUANTIZED:
        types = {module: kind for (_, module), kind in QUANTIZED_TYPES.items()}
        converter.tensor_force_quant = lambda _, tensor, *__: types.get(tensor.split(".")[-2], False)
        # The converter knows only published tokenizers.
        converter.get_vocab_base_pre = lambda _: "gpt-2"
    else:
        converter.set_vocab = lambda: converter.gguf_writer.add_tokenizer_model("none")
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
