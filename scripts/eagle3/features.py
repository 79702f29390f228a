"""Runs the target once over the conversations, and keeps the hidden states that the head reads."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm
from transformers import AttentionInterface, AutoModelForCausalLM

from eagle3.replies import Conversation

BATCH_TOKENS = 1024
# oneDNN compiles a kernel for each shape, so lengths are rounded up.
LENGTH_STEP = 16
QUERY_BLOCK = 96


@dataclass
class Example:
    tokens: Tensor
    reply_start: int
    # A row for each token, with the tapped hidden states side by side, each after an RMS norm without weights.
    features: Tensor


def tapped_layers(config: Any) -> list[int]:
    """Counts as vLLM does, so that n is the input of layer n.

    The low tap tells which token a row has. The last is the output of the last layer, where the usual choice is three
    layers earlier: it is the best summary of what comes next, and it gives the target's logits for free.
    """
    layers = config.num_hidden_layers
    return [min(2, layers // 4), layers // 2 + 1, layers]


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def attention(
    _module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, **options: Any
) -> tuple[Tensor, None]:
    """Causal attention by plain products, since torch's fused kernel is slow for bf16 on CPUs without AMX."""
    future = torch.full((QUERY_BLOCK, QUERY_BLOCK), -torch.inf, dtype=query.dtype).triu(1)
    blocks = []
    end = 0
    for block in (query * options["scaling"]).unflatten(1, (key.shape[1], -1)).split(QUERY_BLOCK, 3):
        rows = block.shape[3]
        end += rows
        scores = block.flatten(2, 3) @ key[:, :, :end].contiguous().mT
        scores.unflatten(2, (-1, rows))[..., -rows:] += future[:rows, :rows]
        blocks.append((scores.softmax(-1) @ value[:, :, :end].contiguous()).view(block.shape))
    return torch.cat(blocks, 3).flatten(1, 2).transpose(1, 2), None


def load_target(model: str) -> Any:
    AttentionInterface.register("blocks", attention)
    target = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16, attn_implementation="blocks")
    return target.requires_grad_(False)


def compute_features(target: Any, conversations: list[Conversation]) -> list[Tensor]:
    decoder = target.model
    readers = [*decoder.layers, decoder.norm]
    tapped: list[Tensor] = []

    def keep(_module: Any, inputs: tuple[Tensor, ...]) -> None:
        tapped.append(rms_norm(inputs[0], inputs[0].shape[-1:], eps=target.config.rms_norm_eps))

    def padded_length(index: int) -> int:
        return round_up(len(conversations[index].tokens), LENGTH_STEP)

    hooks = [readers[layer].register_forward_pre_hook(keep) for layer in tapped_layers(target.config)]
    features = {}
    for length, group in groupby(sorted(range(len(conversations)), key=padded_length), padded_length):
        for batch in torch.tensor(list(group)).split(max(1, BATCH_TOKENS // length)):
            tokens = {index: conversations[index].tokens for index in batch.tolist()}
            # Attention is causal, so padding at the end needs no mask.
            decoder(torch.tensor([row + [0] * (length - len(row)) for row in tokens.values()]), use_cache=False)
            for index, rows in zip(tokens, torch.cat(tapped, -1), strict=True):
                features[index] = rows[: len(tokens[index])]
            tapped.clear()
    for hook in hooks:
        hook.remove()
    return [features[index] for index in range(len(conversations))]


def load_examples(target: Any, conversations: list[Conversation], path: Path) -> list[Example]:
    """Maps the features from a file, which is computed first if it is missing."""
    if not path.exists():
        partial = path.with_suffix(".partial")
        torch.save(torch.cat(compute_features(target, conversations)), partial)
        partial.replace(path)
    features = torch.load(path, mmap=True).split([len(conversation.tokens) for conversation in conversations])
    return [Example(torch.tensor(c.tokens), c.reply_start, f) for c, f in zip(conversations, features, strict=True)]
