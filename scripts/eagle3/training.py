"""Trains the head with Muon on chains that go on only while their drafts are right, as they do in a server."""

import random
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from eagle3 import muon
from eagle3.features import Example
from eagle3.head import Batch, Chains, Frozen, Weights, pad_rows

BATCH_TOKENS = 3072
ROUNDS = 4
# The share of rows at which a chain starts: in a prompt, and where a reply has been repeating earlier text.
PROMPT_SHARE, REPEAT_SHARE = 0.3, 0.35
# A step's softmax covers the batch's tokens and about so many that are drawn by frequency.
DRAWN_TOKENS = 1792
# Below one, so that a draft's probability is near its chance to be the target's greedy choice.
TEMPERATURE = 0.6
REGRESSION = 0.1
LEARNING_RATE = 0.02
WARMUP_STEPS = 5
SAVE_STEPS = 25
# The outputs are far smaller than the other activations, and the attention starts near a good solution.
RELATIVE_RATES = {"output": 0.15, "q": 0.7, "k": 0.7}


def make_batch(examples: list[Example], positions: list[Tensor]) -> Batch:
    lengths = torch.tensor([len(example.tokens) for example in examples])
    tokens = pad_rows(torch.cat([example.tokens for example in examples]), 128)
    return Batch(
        lengths=[*lengths.tolist(), len(tokens) - int(lengths.sum())],
        tokens=tokens,
        features=pad_rows(torch.cat([example.features for example in examples]), 128),
        positions=pad_rows(torch.cat(positions), 128),
        ends=lengths.cumsum(0).repeat_interleave(lengths),
    )


def start_chances(example: Example) -> Tensor:
    """Favours the rows that have the most to teach."""
    tokens = example.tokens.tolist()
    chances = torch.ones(len(tokens))
    first_ends: dict[tuple[int, ...], int] = {}
    repeats = [p for p in range(4, len(tokens)) if first_ends.setdefault(tuple(tokens[p - 4 : p + 2]), p) < p]
    chances[repeats] = REPEAT_SHARE
    chances[: example.reply_start - 1] *= PROMPT_SHARE
    chances[-2:] = 0
    return chances


def stretched_positions(example: Example, rng: random.Random) -> Tensor:
    """Leaves a gap in some prompts, so that the head copes with longer ones than it sees."""
    positions = torch.arange(len(example.tokens))
    if rng.random() < 0.4:
        positions[rng.randrange(example.reply_start) :] += rng.randrange(1500)
    return positions


def batches(examples: list[Example], rng: random.Random) -> Iterator[tuple[Batch, Tensor]]:
    """Yields batches without end, each with the rows at which chains start."""
    chances = [start_chances(example) for example in examples]
    # No chain starts in the system prompt, which is the beginning that all conversations share.
    shortest = min(len(example.tokens) for example in examples)
    beginnings = torch.stack([example.tokens[:shortest] for example in examples])
    shared = int((beginnings == beginnings[0]).all(0).cumprod(0).sum())
    for rows in chances:
        rows[: max(1, shared - 1)] = 0
    chosen: list[int] = []
    while True:
        for index in rng.sample(range(len(examples)), len(examples)):
            chosen.append(index)
            if sum(len(chances[i]) for i in chosen) >= BATCH_TOKENS:
                positions = [stretched_positions(examples[i], rng) for i in chosen]
                starts = torch.cat([chances[i] for i in chosen]).bernoulli().nonzero()[:, 0]
                yield make_batch([examples[i] for i in chosen], positions), whole_tiles(starts)
                chosen = []


def whole_tiles(rows: Tensor) -> Tensor:
    """Drops a few rows, so that products have few different shapes."""
    return rows[: len(rows) // 32 * 32 or None]


def draw_candidates(frozen: Frozen, batch: Batch) -> tuple[Tensor, Tensor]:
    """Returns the tokens of a sampled softmax, and a bias that lets each stand for those that were not drawn."""
    weights = frozen.frequencies.index_fill(0, batch.tokens, torch.inf)
    count = min(len(weights) - 1, (len(batch.tokens.unique()) + DRAWN_TOKENS) // 256 * 256)
    priorities, tokens = (weights / torch.rand_like(weights)).topk(count + 1)
    chances = (weights[tokens[:-1]] / priorities[-1]).clamp(max=1)
    return tokens[:-1], -chances.log().bfloat16()


def backpropagate(weights: Weights, frozen: Frozen, batch: Batch, starts: Tensor) -> list[float]:
    """Returns the share of each round's drafts that were the conversation's next token."""
    candidates, bias = draw_candidates(frozen, batch)
    token_rows = frozen.token_rows[candidates] / TEMPERATURE
    wanted = batch.features[:, -frozen.config.hidden_size :] @ frozen.to_output.T.bfloat16()
    chains = Chains(weights, frozen, batch, starts)
    outputs, gradients, shares = [], [], []
    while chains.depth < ROUNDS and len(chains.starts) > 0:
        output = chains.draft()
        with torch.no_grad():
            goal = wanted[chains.rows()]
            logits = output @ token_rows.T
            survivors = chains.survivors(candidates[logits.float().numpy().argmax(-1)])
            # This is the gradient of the cross-entropy, and of the squared error of the outputs.
            errors = logits.add_(bias).softmax(-1).sub_((goal @ token_rows.T).add_(bias).softmax(-1))
            gradients.append(errors @ token_rows + 2 * REGRESSION * (output - goal))
        outputs.append(output)
        shares.append(len(survivors) / len(output))
        chains.advance(whole_tiles(survivors))
    torch.autograd.backward(outputs, gradients)
    return shares


def train(weights: Weights, frozen: Frozen, examples: list[Example], steps: range) -> Iterator[int]:
    """Yields the number of steps done, whenever it is time to save the weights. The rate falls to zero at the end."""
    torch.manual_seed(steps.start)
    momenta = {name: torch.zeros_like(weight.requires_grad_()) for name, weight in weights.items()}
    history = []
    for step, (batch, starts) in zip(steps, batches(examples, random.Random(steps.start)), strict=False):
        history.append([*backpropagate(weights, frozen, batch, starts), *[0.0] * ROUNDS][:ROUNDS])
        rate = LEARNING_RATE * min(1, (step - steps.start + 1) / WARMUP_STEPS) * (1 - step / steps.stop)
        for name, weight in weights.items():
            muon.update(weight, momenta[name], rate * RELATIVE_RATES.get(name, 1))
        if len(history) == SAVE_STEPS or step == steps[-1]:
            shares = " ".join(f"{share:.3f}" for share in torch.tensor(history).mean(0).tolist())
            print(f"step {step + 1}, {time.process_time():.0f} CPU s: right drafts by round {shares}", flush=True)
            history.clear()
            yield step + 1
