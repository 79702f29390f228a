#!/usr/bin/env python3
"""Reads a Llama that `flowrig quantize` wrote, as docs/format.md says, and saves what Transformers computes from it.

Usage: score_stored_model.py FOLDER. It writes FOLDER/expected.json, and needs torch and Transformers 5.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

from make_family_fixtures import SCORED_TOKENS, score

BLOCK = 64


def rotate(rows: Any) -> Any:
    hadamard = torch.tensor([[(-1.0) ** (row & column).bit_count() for column in range(BLOCK)] for row in range(BLOCK)])
    return (rows.unflatten(1, (-1, BLOCK)) @ hadamard / 8).flatten(1)


def levels(row: list[int], widths: list[int], table: list[int]) -> list[int]:
    stream, result = int.from_bytes(bytes(row), "little"), []
    for bits in widths:
        for _ in range(BLOCK):
            stream, code = divmod(stream, 1 << bits)
            result.append(table[code] if bits == 4 else code - (1 << (bits - 1)))
    return result


def matrix(tensors: dict[str, Any], module: str, inputs: int) -> Any:
    own = {name.removeprefix(f"{module}."): tensor for name, tensor in tensors.items()}
    if "bits" in own:
        widths, table = own["bits"].tolist(), tensors["levels"].view(torch.int8).tolist()
        rotated = torch.tensor([levels(row, widths, table) for row in own["codes"].tolist()])
        rotated = rotated * own["scales"].float().repeat_interleave(BLOCK, 1)
    else:
        rotated = own["codes"].view(torch.int8) * own["row_scales"][:, None]
    weights = rotate(rotated)[:, :inputs]
    return weights[:, own["order"].view(torch.int32)[:, 0].argsort()] if "order" in own else weights


def read(folder: Path) -> Any:
    tensors = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    model = LlamaForCausalLM(LlamaConfig(**config)).float().requires_grad_(False)

    def fill(module: str, *linears: Any) -> None:
        parts = matrix(tensors, module, linears[0].weight.shape[1]).split([len(linear.weight) for linear in linears])
        for linear, part in zip(linears, parts, strict=True):
            linear.weight.copy_(part)

    fill("output", model.lm_head)
    if not config["tie_word_embeddings"]:
        fill("model.embeddings", model.model.embed_tokens)
    model.model.norm.weight.copy_(tensors["model.norm.weight"])
    for index, layer in enumerate(model.model.layers):
        prefix, attention = f"model.layers.{index}", layer.self_attn
        layer.input_layernorm.weight.copy_(tensors[f"{prefix}.attention_norm.weight"])
        layer.post_attention_layernorm.weight.copy_(tensors[f"{prefix}.feed_forward_norm.weight"])
        fill(f"{prefix}.qkv", attention.q_proj, attention.k_proj, attention.v_proj)
        fill(f"{prefix}.attention_output", attention.o_proj)
        fill(f"{prefix}.gate_up", layer.mlp.gate_proj, layer.mlp.up_proj)
        fill(f"{prefix}.down", layer.mlp.down_proj)
    return model


def main(folder: Path) -> None:
    model = read(folder)
    torch.manual_seed(0)
    tokens = torch.randint(3, model.config.vocab_size, (SCORED_TOKENS,))
    expected = {"tokens": tokens.tolist(), "logprobs": score(model, tokens)}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
