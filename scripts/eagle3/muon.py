"""The Muon optimizer, which takes steps whose singular values are all alike."""

import torch
from torch import Tensor

MOMENTUM = 0.9
WEIGHT_DECAY = 0.03


def orthogonalize(matrix: Tensor) -> Tensor:
    """Moves the singular values toward one, by Newton-Schulz steps."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    rows = (matrix / (matrix.norm() + 1e-20)).bfloat16().contiguous()
    for step in range(4):
        gram = rows @ rows.T
        square = gram @ gram
        # This bounds the largest singular value more tightly than the matrix's norm does, which spares a step.
        scale = float(square.float().norm() + 1e-20) ** -0.25 if step == 0 else 1.0
        rows = torch.addmm(rows, 2.0315 * scale**5 * square - 4.775 * scale**3 * gram, rows, beta=3.4445 * scale)
    return rows


def update(weight: Tensor, momentum: Tensor, rate: float) -> None:
    """Uses up the weight's gradient."""
    gradient = weight.grad.div_(weight.grad.norm() + 1e-20)
    momentum.lerp_(gradient, 1 - MOMENTUM)
    direction = orthogonalize(gradient.lerp_(momentum, MOMENTUM))
    gain = max(1, len(weight) / weight.shape[1]) ** 0.5
    weight.data.mul_(1 - rate * WEIGHT_DECAY).sub_(direction, alpha=rate * gain)
    weight.grad = None
