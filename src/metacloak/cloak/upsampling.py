"""Band-limited upsampling: its output has no harmonics from which to solve for the input."""

import torch
import torch.nn.functional as F
from torch import Tensor

_LOBE_COUNT = 10
_COMPENSATION_ROUND_COUNT, _COMPENSATION_GAIN = 2, 1.5
_BLOCK_ROW_COUNT = 128


def make_upsampling_matrix(source_length: int, length: int, smoothing: float = 0.06) -> Tensor:
    """Return the `length` x `source_length` matrix of a Lanczos filter with mirrored borders.

    `smoothing` is the weight of each neighbor in a 3-tap prefilter, which reduces overshoot.
    """
    if source_length == length:
        return torch.eye(length)
    centers = (torch.arange(length).double()[:, None] + 0.5) * source_length / length - 0.5
    indices = centers.floor().long() + torch.arange(-_LOBE_COUNT, _LOBE_COUNT + 2)
    distances = centers - indices
    neighbors = _evaluate_lanczos(distances - 1) + _evaluate_lanczos(distances + 1)
    weights = (1 - 2 * smoothing) * _evaluate_lanczos(distances) + smoothing * neighbors
    indices %= 2 * source_length
    indices = indices.minimum(2 * source_length - 1 - indices)
    weights = (weights / weights.sum(1, keepdim=True)).float()
    return torch.zeros(length, source_length).scatter_add_(1, indices, weights)


def multiply_banded(matrix: Tensor, values: Tensor) -> Tensor:
    """Return `matrix @ values`, skipping the zero columns of each block of rows."""
    blocks = []
    for rows in matrix.split(_BLOCK_ROW_COUNT):
        indices = rows.any(0).nonzero()
        span = slice(int(indices[0]), int(indices[-1]) + 1)
        blocks.append(rows[:, span] @ values[..., span, :])
    return torch.cat(blocks, -2) if len(blocks) > 1 else blocks[0]


def resample_planes(planes: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return `rows @ planes @ columns.T` for banded matrices."""
    return multiply_banded(rows, multiply_banded(columns, planes.mT).mT)


def compensate_clipping(pattern: Tensor, radius: int) -> Tensor:
    """Return a CHW pattern whose upsampling, clipped to `radius`, approximates `pattern`'s."""
    rows, columns = (
        make_upsampling_matrix(length, 3 * length // 2) for length in pattern.shape[1:]
    )
    scale = _COMPENSATION_GAIN * pattern[0].numel() / (len(rows) * len(columns))
    compensated = pattern
    for _ in range(_COMPENSATION_ROUND_COUNT):
        excess = F.softshrink(resample_planes(compensated, rows, columns), radius)
        compensated = pattern + scale * resample_planes(excess, rows.T, columns.T)
    return compensated


def _evaluate_lanczos(distances: Tensor) -> Tensor:
    return distances.sinc() * (distances / _LOBE_COUNT).sinc() * (distances.abs() < _LOBE_COUNT)
