"""The visibility budget: limits on a pattern's level, and on its detail in flat areas."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from metacloak.cloak.pattern import compute_pattern_means
from metacloak.config.settings import VisibilityBudget

_FLAT_VARIANCE = (0.03 * 255) ** 2
"""SSIM's constant C2: the local variance below which an area counts as flat."""
_WINDOW_SIGMA, _WINDOW_HALF_WIDTH = 1.5, 4
_ITERATION_COUNT = 3


class VisibilityProjection(nn.Module):
    """Moves each pattern of an NCHW batch toward a `VisibilityBudget`.

    For a faint pattern, 1 - SSIM is its local variance over twice the image's plus a constant.
    That is a quadratic form, whose gradient removes detail first where the image has none.
    """

    def __init__(
        self, pixel_values: Tensor, mask: Tensor, radii: Tensor, budget: VisibilityBudget
    ) -> None:
        """Precompute the quadratic form.

        Args:
            pixel_values: The clean images in grey levels, with the shape of the patterns.
            mask: 1 inside each pattern, and 0 in its padding.
            radii: For each pattern, the value of which `budget` gives fractions; N x 1 x 1 x 1.
            budget: The limits.
        """
        super().__init__()
        self._max_rms, self._max_detail_rms = budget.level * radii, budget.grain * radii
        self._mask, self._fill_fraction = mask, compute_pattern_means(mask, 1.0)
        taps = torch.signal.windows.gaussian(2 * _WINDOW_HALF_WIDTH + 1, std=_WINDOW_SIGMA)
        self._taps = (taps / taps.sum()).repeat(mask.shape[1], 1, 1, 1).to(mask.device)
        coverage = self._blur(mask).where(mask > 0, 1)
        means = self._blur(pixel_values) / coverage
        variances = (self._blur(pixel_values.square()) / coverage - means.square()).relu()
        self._sensitivity = mask * _FLAT_VARIANCE / (2 * variances + _FLAT_VARIANCE)
        self._blurred_sensitivity = self._blur(self._sensitivity)

    def forward(self, delta: Tensor) -> None:
        """Update `delta` in place by Polyak steps. Later calls remove any remaining excess."""
        for _ in range(_ITERATION_COUNT):
            local_means = self._blur(self._sensitivity * self._blur(delta))
            gradient = (self._blurred_sensitivity * delta).addcmul_(
                local_means, self._mask, value=-1
            )
            detail_rms = self._compute_means(gradient * delta).relu().sqrt()
            excess = detail_rms * (detail_rms - self._max_detail_rms).relu()
            step_size = excess / self._compute_means(gradient.square()).clamp(min=1e-12)
            delta.addcmul_(gradient, step_size, value=-1)
        rms = self._compute_means(delta.square()).sqrt()
        delta *= (self._max_rms / rms.clamp(min=1e-12)).clamp(max=1)

    def _compute_means(self, values: Tensor) -> Tensor:
        return compute_pattern_means(values, self._fill_fraction)

    def _blur(self, values: Tensor) -> Tensor:
        """Apply the Gaussian window with zero padding, which makes it self-adjoint."""
        channel_count = values.shape[1]
        values = F.conv2d(values, self._taps, padding=(0, _WINDOW_HALF_WIDTH), groups=channel_count)
        return F.conv2d(
            values, self._taps.mT, padding=(_WINDOW_HALF_WIDTH, 0), groups=channel_count
        )
