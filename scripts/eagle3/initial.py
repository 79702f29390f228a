"""What can be had in closed form: whitening, and first weights whose attention already copies."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from eagle3.features import Example
from eagle3.head import GROUP, HEAD_DIM, Frozen, Weights

SAMPLE_CONVERSATIONS = 160
# Whitening amplifies the rounding of a quantized head too, and this bounds it.
DAMPING = 0.05
# The dimensions of a key that RoPE turns noticeably within a few thousand positions, and the others.
TURNING = torch.arange(HEAD_DIM) % (HEAD_DIM // 2) < 20
STILL = ~TURNING


def whitening(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a matrix that decorrelates the rows' channels, and the RMS of each channel."""
    rms = rows.square().mean(0).sqrt().clamp(min=1e-4)
    scaled = rows / rms
    values, vectors = torch.linalg.eigh(scaled.T @ scaled / len(rows))
    gain = (values / (values + DAMPING)).mean() ** -0.5
    return gain * (vectors * (values + DAMPING).rsqrt()) @ vectors.T / rms, rms


def sample_rows(examples: list[Example]) -> tuple[Tensor, Tensor, Tensor]:
    """Returns features, their tokens and the tokens before, without the system prompt that all conversations share."""
    chosen = examples[:SAMPLE_CONVERSATIONS]
    rows = [torch.arange(max(1, example.reply_start // 2), len(example.tokens)) for example in chosen]
    parts = [(e.features[r].float(), e.tokens[r], e.tokens[r - 1]) for e, r in zip(chosen, rows, strict=True)]
    features, tokens, previous = (torch.cat(part) for part in zip(*parts, strict=True))
    return features, tokens, previous


def token_frequencies(examples: list[Example], vocab_size: int) -> Tensor:
    """Counts a token once in a conversation, since replies repeat themselves.

    A BPE numbers its tokens by their frequency in far more text than this, which orders the rare ones.
    """
    counts = torch.cat([example.tokens.unique() for example in examples]).bincount(minlength=vocab_size)
    prior = (torch.arange(vocab_size) + 1000.0) ** -1.5
    return 0.6 * counts / counts.sum() + 0.4 * prior / prior.sum()


def freeze(target: Any, examples: list[Example]) -> Frozen:
    config = target.config
    features = sample_rows(examples)[0].split(config.hidden_size, -1)
    feature_whitening, feature_rms = (torch.stack(part) for part in zip(*map(whitening, features), strict=True))
    frequencies = token_frequencies(examples, config.vocab_size)
    typical = frequencies.multinomial(32768, replacement=True)
    embeddings = rms_norm(target.get_input_embeddings().weight.float(), [config.hidden_size], eps=config.rms_norm_eps)
    embedding_whitening, embedding_rms = whitening(embeddings[typical])
    lm_head = target.get_output_embeddings().weight.float() * target.model.norm.weight
    lm_head -= lm_head[typical].mean(0)
    head_whitening = whitening(lm_head[typical])[0]
    return Frozen(
        config=config,
        feature_whitening=feature_whitening,
        feature_rms=feature_rms,
        embedding_whitening=embedding_whitening,
        embedding_rms=embedding_rms,
        embeddings=(embeddings @ embedding_whitening.T).bfloat16(),
        token_rows=(lm_head @ head_whitening.T).bfloat16(),
        to_output=head_whitening.inverse().T,
        frequencies=frequencies,
    )


def random_matrix(rows: int, columns: int, gain: float = 1.0) -> Tensor:
    """Returns a matrix that takes white inputs to outputs with an RMS of `gain`."""
    return torch.nn.init.orthogonal_(torch.empty(rows, columns), gain * max(1, rows / columns) ** 0.5)


def initial_fc(frozen: Frozen, examples: list[Example], current: int, previous: int) -> Tensor:
    """Fits a hidden row that begins with its token, then has the token before, and then the target's output."""
    features, tokens, previous_tokens = sample_rows(examples)
    taps = features.split(frozen.config.hidden_size, -1)
    inputs = torch.cat([tap @ matrix.T for tap, matrix in zip(taps, frozen.feature_whitening, strict=True)], -1)
    outputs = taps[-1] @ frozen.to_output.T
    components = torch.linalg.eigh(outputs.T @ outputs)[1][:, current + previous :]
    wanted = [frozen.embeddings[tokens, :current], frozen.embeddings[previous_tokens, :previous], outputs @ components]
    gram = inputs.T @ inputs / len(inputs)
    fc = torch.linalg.solve(gram + 0.1 * torch.eye(len(gram)), inputs.T @ torch.cat(wanted, -1) / len(inputs)).T
    return fc / ((fc @ gram) * fc).sum(1, keepdim=True).sqrt()


def initial_weights(frozen: Frozen, examples: list[Example]) -> Weights:
    """Gives each KV head two queries whose patterns would take long to learn.

    One attends to its own row, which is the only way for the new token into EAGLE-3's residual stream. The other is
    an induction head: it attends to rows whose last two tokens were the same, and their values hold what came next.
    """
    hidden = frozen.config.hidden_size
    kv_heads = max(1, hidden // 192)
    current, previous = hidden // 6, hidden // 9
    q = torch.zeros(kv_heads, GROUP, HEAD_DIM, 2 * hidden)
    k = torch.zeros(kv_heads, HEAD_DIM, 2 * hidden)
    for head in range(kv_heads):
        q[head, 0, TURNING] = k[head, TURNING] = random_matrix(int(TURNING.sum()), 2 * hidden, 1.9)
        for_previous, for_current = STILL.nonzero()[:, 0].tensor_split([16 * (head % 3 + 1)])
        match = random_matrix(len(for_current), current, 1.2)
        q[head, 1, for_current, :current] = k[head, for_current, hidden : hidden + current] = match
        match = random_matrix(len(for_previous), previous, 1.2)
        q[head, 1, for_previous, hidden : hidden + previous] = match
        k[head, for_previous, hidden + current : hidden + current + previous] = match
    values = kv_heads * HEAD_DIM
    return {
        "fc": initial_fc(frozen, examples, current, previous).contiguous(),
        "q": q.flatten(0, 2),
        "k": k.flatten(0, 1),
        "v": torch.cat([random_matrix(values, hidden), random_matrix(values, hidden, 0.2)], 1),
        "o": random_matrix(hidden, GROUP * values, 0.5),
        "gate_up": random_matrix(2 * frozen.config.intermediate_size, hidden, 0.7),
        "down": torch.zeros(hidden, frozen.config.intermediate_size),
        "output": torch.zeros(hidden, hidden),
    }
