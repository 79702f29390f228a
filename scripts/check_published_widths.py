#!/usr/bin/env python3
"""Checks a random checkpoint with a published config's widths and tensor names against float32 Transformers.

Tiny fixtures hide faults of scale. This keeps every width, and only a few layers, experts and tokens of the vocabulary.
It serves them in float32, bf16 and int8. Needs torch and Transformers 5.
"""

import argparse
import json
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.models.qwen4_exp import modeling_qwen4_exp as qwen4

from compare_logprobs import reference_logprobs, served_logprobs
from make_family_fixtures import model_class
from serving import serve


@dataclass(frozen=True)
class Family:
    # These replace fields of the text model's config.
    fields: dict[str, Any]
    # Whether the published checkpoints stack each layer's experts, as Transformers 5 holds them.
    stacks_experts: bool


# The keys are the types of published configs.
FAMILIES = {
    "qwen3_5_moe": Family({"num_hidden_layers": 4, "num_experts": 24}, stacks_experts=True),
    "qwen3_5": Family({"num_hidden_layers": 4}, stacks_experts=True),
    "nemotron_h": Family(
        {"num_hidden_layers": 4, "hybrid_override_pattern": "MEM*", "n_routed_experts": 24}, stacks_experts=False
    ),
    "qwen4_exp": Family(
        {"num_hidden_layers": 4, "num_experts": 24, "ngram_vocab_size_base": 5000, "indexer_budget": 256},
        stacks_experts=True,
    ),
    "gemma4": Family(
        {
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
            "sliding_window": 256,
            "num_experts": 24,
        },
        stacks_experts=True,
    ),
    "deepseek_v3": Family(
        {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 16, "num_experts_per_tok": 4},
        stacks_experts=False,
    ),
}
VOCABULARY = 4096
SCORED_TOKENS = 600
# Each precision has its flags, and a bound on the mean difference of the logprobs. Rounding breaks some near ties of
# experts the other way, so only float32 has a bound on the worst token.
PRECISIONS = {
    "float32": (["--dtype", "float32"], 1e-4),
    "bf16": (["--dtype", "bfloat16"], 0.03),
    "int8": (["-q", "int8"], 0.08),
}
WORST_IN_FLOAT32 = 1e-3


def shortened(path: Path) -> Any:
    config = json.loads(path.read_text())
    text = config.get("text_config", config)
    if config["model_type"] not in FAMILIES:
        raise SystemExit(f"add the type {config['model_type']} to FAMILIES")
    text.update(FAMILIES[config["model_type"]].fields, vocab_size=VOCABULARY)
    # The random weights are floats, and Transformers' own classes run them.
    for name in ("quantization_config", "auto_map"):
        config.pop(name, None)
    if "layer_types" in text:
        text["layer_types"] = text["layer_types"][: text["num_hidden_layers"]]
    text.update(bos_token_id=1, eos_token_id=2, pad_token_id=0)
    vision = config.get("vision_config") or {}
    vision.update({name: 1 for name in ("depth", "num_hidden_layers") if name in vision})
    return AutoConfig.for_model(**config)


def randomise(model: Any) -> None:
    """Gives each layer's sums a size of one, so that every sublayer matters, and heads memories of all lengths."""
    for name, parameter in model.named_parameters():
        if name.endswith("dt_bias"):
            parameter.data.uniform_(-7, -2)
        elif parameter.dim() == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
        else:
            parameter.data.normal_(0, 1 if "embed" in name else parameter.shape[-1] ** -0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.1)


def rescale_gemma4(text: Any) -> None:
    """Gemma 4 scales its embeddings up and its router's input down, and leaves the scale of scores to learned gains."""
    root = text.config.hidden_size**0.5
    text.embed_tokens.weight.data /= root
    for layer in text.layers:
        layer.self_attn.q_norm.weight.data /= layer.self_attn.head_dim**0.5
        layer.layer_scalar.uniform_(0.5, 1)
        if layer.enable_moe_block:
            layer.router.scale.data *= root


def write_checkpoint(config: Any, folder: Path) -> None:
    model = model_class(config).from_config(config, dtype=torch.bfloat16)
    randomise(model)
    if config.model_type == "gemma4":
        rescale_gemma4(model.model.language_model)
    model.save_pretrained(folder, save_original_format=not FAMILIES[config.model_type].stacks_experts)
    vocabulary = {str(token): token for token in range(config.get_text_config().vocab_size)}
    tokenizer = {"model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "0"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the flowrig to run")
    parser.add_argument("config", type=Path, help="a published config.json")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    args = parser.parse_args()

    # With Qwen4's four heads, many groups score exactly zero. Like flowrig, Transformers then has to take the earliest.
    qwen4.select_topk_indices = partial(qwen4.select_topk_indices, deterministic=True)
    torch.manual_seed(0)
    config = shortened(args.config)
    tokens = torch.randint(3, config.get_text_config().vocab_size, (SCORED_TOKENS,)).tolist()
    failures = []
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(config, Path(folder))
        expected = reference_logprobs(model_class(config).from_pretrained(folder, dtype=torch.float32), tokens)
        common = ["--device", args.device, "--max-model-len", "1024", "--kv-cache-memory-bytes", "256M"]
        for name in args.precisions:
            flags, bound = PRECISIONS[name]
            with serve(args.binary, folder, *common, *flags) as server:
                difference = (served_logprobs(server.url, tokens) - expected).abs()
            mean, worst = float(difference.mean()), float(difference.max())
            print(f"{name}: mean difference {mean:.2g}, worst {worst:.2g}", flush=True)
            if not mean < bound or (name == "float32" and not worst < WORST_IN_FLOAT32):
                failures.append(name)
    if failures:
        raise SystemExit(f"the logprobs are too far from Transformers' in {' and '.join(failures)}")


if __name__ == "__main__":
    main()
