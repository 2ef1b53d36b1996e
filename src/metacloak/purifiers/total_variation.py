"""Total-variation minimization: equation 11, by Chambolle and Pock's primal-dual method."""

import torch
import torch.nn.functional as F
from torch import Tensor

STEP_COUNT = 300


def minimize_total_variation(image: Tensor, mask: Tensor, weight: float) -> Tensor:
    """Return the Z that minimizes |mask * (Z - image)| + weight * TV(Z). The norm is not squared.

    Args:
        image: A CHW tensor.
        mask: False for the values of `image` that are dropped.
        weight: The weight of TV, the sum of the gradient's length over pixels and channels.
    """
    # The method converges if the product of the step sizes is at most 1/8. Their ratio suits
    # pixels that move by a few hundredths, and a dual variable that is bounded by `weight`.
    primal_step_size = 0.01 / weight
    dual_step_size = 1 / (8 * primal_step_size)
    primal = extrapolated = image
    dual = image.new_zeros(2, *image.shape)
    for _ in range(STEP_COUNT):
        dual += dual_step_size * _compute_gradient(extrapolated)
        dual /= (dual[0].hypot(dual[1]) / weight).clamp(min=1)
        updated = primal + primal_step_size * _compute_divergence(dual)
        residual = mask * (updated - image)
        residual_norm = torch.linalg.vector_norm(residual).clamp(min=primal_step_size)
        updated -= residual * primal_step_size / residual_norm
        primal, extrapolated = updated, 2 * updated - primal
    return primal


def _compute_gradient(image: Tensor) -> Tensor:
    """Return the vertical and horizontal forward differences, zero in the last row and column."""
    return torch.stack([F.pad(image.diff(dim=1), (0, 0, 0, 1)), F.pad(image.diff(dim=2), (0, 1))])


def _compute_divergence(field: Tensor) -> Tensor:
    """Return the negative adjoint of `_compute_gradient` at `field`."""
    return F.pad(field[0], (0, 0, 1, 0)).diff(dim=1) + F.pad(field[1], (1, 0)).diff(dim=2)
