"""Replays greedy speculation on finished conversations."""

import torch
from torch import Tensor

from eagle3.features import Example
from eagle3.head import Chains, Frozen, Weights
from eagle3.training import make_batch

DRAFTS = 5


def right_drafts(weights: Weights, frozen: Frozen, vocabulary: Tensor, example: Example) -> list[int]:
    """Returns, for each row, how many drafts of a chain that starts there would be accepted."""
    batch = make_batch([example], [torch.arange(len(example.tokens))])
    rows = torch.arange(len(example.tokens))
    token_rows = frozen.token_rows[vocabulary]
    right = torch.zeros_like(rows)
    with torch.no_grad():
        chains = Chains(weights, frozen, batch, rows[example.reply_start - 1 : -2])
        while chains.depth < DRAFTS and len(chains.starts) > 0:
            drafts = vocabulary[(chains.draft() @ token_rows.T).float().numpy().argmax(-1)]
            right[chains.starts] += drafts == batch.tokens[chains.rows() + 1]
            chains.advance(chains.survivors(drafts))
    return list(right.tolist())


def accepted_by_step(right: list[int], example: Example, drafts: int) -> list[int]:
    accepted = []
    row = example.reply_start - 1
    while row < len(right) - 2:
        accepted.append(min(right[row], drafts))
        row += accepted[-1] + 1
    return accepted


def report(weights: Weights, frozen: Frozen, vocabulary: Tensor, examples: list[Example]) -> str:
    chains = [(right_drafts(weights, frozen, vocabulary, example), example) for example in examples]
    lines = [f"{len(examples)} conversations", "round  accepted if reached  tokens a step with so many drafts"]
    for drafts in range(1, DRAFTS + 1):
        steps = [count for right, example in chains for count in accepted_by_step(right, example, drafts)]
        reached = sum(count >= drafts - 1 for count in steps)
        share = steps.count(drafts) / max(1, reached)
        lines.append(f"{drafts:5}  {share:19.3f}  {1 + sum(steps) / max(1, len(steps)):.2f}")
    return "\n".join(lines)
