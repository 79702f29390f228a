"""EAGLE-3's arithmetic, for chains of drafts that start at chosen rows of many conversations.

The weights are trained on whitened inputs and in a basis of their own. `export` folds both into EAGLE-3's tensors.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad, silu

from eagle3.features import round_up

# A head of the attention carries as many dimensions of a token as it is wide, so they are wider than a small target's.
HEAD_DIM = 128
GROUP = 2
# So high a base leaves two thirds of a key unrotated, and those match a token at any distance.
ROPE_THETA = 1e12

Weights = dict[str, Tensor]


@dataclass
class Frozen:
    """What the head takes from the target and from the statistics of its features."""

    config: Any
    feature_whitening: Tensor  # [tap, hidden, hidden]
    feature_rms: Tensor
    embedding_whitening: Tensor
    embedding_rms: Tensor
    embeddings: Tensor  # Normed and whitened.
    # The target's LM head is `token_rows @ to_output`, but for a shift that all logits share.
    token_rows: Tensor
    to_output: Tensor
    frequencies: Tensor


@dataclass
class Batch:
    """Conversations end to end. Row p has the target's features at p, and the head reads the token at p + 1 with it."""

    lengths: list[int]
    tokens: Tensor
    features: Tensor
    positions: Tensor
    # The end of each row's conversation.
    ends: Tensor


def rotate(rows: Tensor, positions: Tensor) -> Tensor:
    angles = positions[:, None, None] * ROPE_THETA ** (torch.arange(0, HEAD_DIM, 2) / -HEAD_DIM)
    cos, sin = angles.cos().to(rows.dtype), angles.sin().to(rows.dtype)
    low, high = rows.unflatten(-1, (-1, HEAD_DIM)).chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def pad_rows(rows: Tensor, step: int) -> Tensor:
    """oneDNN compiles a kernel for each shape, so numbers of rows are rounded up."""
    return pad(rows, (0, 0) * (rows.dim() - 1) + (0, round_up(len(rows), step) - len(rows)))


def attend(queries: Tensor, own_scores: Tensor, starts: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns what the chains of one conversation read from its rows, and the weights of each chain's own rows."""
    count = len(queries)
    queries, own_scores = (pad_rows(rows, 16).transpose(0, 1).flatten(1, 2) for rows in (queries, own_scores))
    unseen = torch.arange(keys.shape[1]) > pad_rows(starts, 16).repeat_interleave(GROUP)[:, None]
    scores = queries @ keys.mT + unseen.to(queries.dtype) * -1e4
    weights, own_weights = torch.cat([scores, own_scores], -1).softmax(-1).tensor_split([keys.shape[1]], -1)
    read, own_weights = (rows.unflatten(1, (-1, GROUP)).transpose(0, 1) for rows in (weights @ values, own_weights))
    return read[:count], own_weights[:count]


class Chains:
    """A chain starts at a row, and attends to its conversation up to there and to its own later rounds."""

    def __init__(self, weights: Weights, frozen: Frozen, batch: Batch, starts: Tensor) -> None:
        self.weights = {name: weight.bfloat16() for name, weight in weights.items()}
        self.frozen = frozen
        self.batch = batch
        self.starts = starts
        self.depth = 0
        by_tap = weights["fc"].unflatten(1, (len(frozen.feature_whitening), -1)).transpose(0, 1)
        fc = (by_tap @ frozen.feature_whitening).transpose(0, 1).flatten(1)
        hidden = linear(batch.features, fc.bfloat16())
        context = self.keys_and_values(self.inputs(hidden, batch.tokens.roll(-1)), batch.positions)
        self.keys, self.values = (
            [pad_rows(part, 64).transpose(0, 1).contiguous() for part in rows.split(batch.lengths)] for rows in context
        )
        self.hidden = hidden.index_select(0, starts)
        # These are [chain, KV head, round, dimension].
        self.own_keys = self.own_values = hidden.new_zeros(len(starts), len(self.keys[0]), 0, HEAD_DIM)

    def norm(self, rows: Tensor) -> Tensor:
        """An RMS norm without torch's copies in f32, which are dear in the backward pass."""
        squares = (rows * rows).mean(-1, keepdim=True)
        return rows * (squares.float() + self.frozen.config.rms_norm_eps).rsqrt().bfloat16()

    def inputs(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        return torch.cat([self.frozen.embeddings[tokens], self.norm(hidden)], -1)

    def keys_and_values(self, inputs: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        keys = rotate(linear(inputs, self.weights["k"]), positions)
        return keys, linear(inputs, self.weights["v"]).view(keys.shape)

    def attention(self, inputs: Tensor) -> Tensor:
        positions = self.batch.positions[self.starts] + self.depth
        queries = rotate(linear(inputs, self.weights["q"]), positions).unflatten(1, (-1, GROUP)) * HEAD_DIM**-0.5
        if self.depth > 0:
            key, value = self.keys_and_values(inputs, positions)
            self.own_keys = torch.cat([self.own_keys, key[:, :, None]], 2)
            self.own_values = torch.cat([self.own_values, value[:, :, None]], 2)
        own_scores = (queries[:, :, :, None] * self.own_keys[:, :, None]).sum(-1)
        bounds = torch.tensor([0, *self.batch.lengths]).cumsum(0)
        counts = torch.searchsorted(self.starts, bounds).diff().tolist()
        chains = zip(queries.split(counts), own_scores.split(counts), self.starts.split(counts), strict=True)
        parts = [
            attend(query, scores, starts - bounds[index], self.keys[index], self.values[index])
            for index, (query, scores, starts) in enumerate(chains)
            if len(starts) > 0
        ]
        read, own_weights = (torch.cat(rows) for rows in zip(*parts, strict=True))
        return (read + (own_weights[..., None] * self.own_values[:, :, None]).sum(-2)).flatten(1)

    def rows(self) -> Tensor:
        """Returns the row whose token each chain reads in this round. The target's output there is what it predicts."""
        return self.starts + self.depth + 1

    def draft(self) -> Tensor:
        """Runs a round, and returns outputs whose products with `token_rows` are the logits."""
        inputs = self.inputs(self.hidden, self.batch.tokens[self.rows()])
        hidden = self.hidden + linear(self.attention(inputs), self.weights["o"])
        gate, up = linear(self.norm(hidden), self.weights["gate_up"]).chunk(2, -1)
        self.hidden = hidden + linear(silu(gate) * up, self.weights["down"])
        return linear(self.norm(self.hidden), self.weights["output"])

    def survivors(self, drafts: Tensor) -> Tensor:
        """Returns the chains whose drafts are right, and whose conversations have a token for another round."""
        following = self.rows() + 1
        return ((drafts == self.batch.tokens[following]) & (following + 1 < self.batch.ends[self.starts])).nonzero()[
            :, 0
        ]

    def advance(self, kept: Tensor) -> None:
        self.depth += 1
        self.starts = self.starts[kept]
        self.hidden = self.hidden.index_select(0, kept)
        self.own_keys = self.own_keys.index_select(0, kept)
        self.own_values = self.own_values.index_select(0, kept)
