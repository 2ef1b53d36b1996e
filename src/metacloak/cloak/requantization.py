"""Move a perturbation onto its image's JPEG lattice, so that the lattice does not reveal it."""

import torch
from torch import Generator, Tensor

from metacloak.cloak.lattice import (
    RGB_TO_YCBCR,
    YCBCR_TO_RGB,
    Factors,
    Lattice,
    compute_block_dct,
    invert_block_dct,
    mix_channels,
    subsample_chroma,
    upsample_chroma,
)

_MAX_STEP_PER_RADIUS = 2.5
"""A coefficient that carries the cloak is not quantized with a larger step: it would clip."""
_MIN_RATIO = 1.25
"""Below it, a block has about as many unknowns as coefficients, and quantizing only adds noise."""
_DITHER = 0.9
"""The width of the secret dither in steps. 1 is unbiased, and 0 has half the noise power."""
_BAND_MARGIN = 0.5
"""In DCT indices beyond the pattern's Nyquist limit. Higher coefficients get no dither."""
_AMPLIFICATION_PER_LOSS, _MAX_COMPENSATED_LOSS = 2.0, 0.1


def requantize_delta(
    delta: Tensor, lattice: Lattice, ratio: float, radius: int, generator: Generator
) -> Tensor:
    """Return the CHW `delta` on `lattice`. It must start and end at block boundaries.

    `ratio` is the number of image pixels per pixel of the finest pattern in `delta`. Clipping to
    `radius` leaves the lattice, so it comes first. What remains of it weakens the result: a trial
    measures by how much, and `delta` is amplified to match. `generator` draws the dither.
    """
    if ratio < _MIN_RATIO or not delta.any():
        return delta
    clipped = delta.clamp(-radius, radius)
    trial = _quantize_planes(clipped, lattice, ratio, radius, generator).clamp_(-radius, radius)
    loss = 1 - trial.flatten() @ clipped.flatten() / clipped.square().sum().clamp(min=1e-12)
    amplified = delta * (1 + _AMPLIFICATION_PER_LOSS * loss.clamp(0, _MAX_COMPENSATED_LOSS))
    return _quantize_planes(amplified.clamp_(-radius, radius), lattice, ratio, radius, generator)


def _quantize_planes(
    delta: Tensor, lattice: Lattice, ratio: float, radius: int, generator: Generator
) -> Tensor:
    def quantize_channels(planes: Tensor, steps: Tensor, factors: Factors) -> Tensor:
        vertical, horizontal = (torch.arange(8) < 8 * f / ratio + _BAND_MARGIN for f in factors)
        in_band = (vertical[:, None] & horizontal).flatten()
        steps = steps.where(~in_band | (steps <= _MAX_STEP_PER_RADIUS * radius), 1)
        indices = compute_block_dct(planes).div_(steps)
        dither = torch.rand(*indices.shape[:3], int(in_band.sum()), generator=generator) - 0.5
        indices.index_add_(3, in_band.nonzero()[:, 0], dither, alpha=_DITHER)
        return invert_block_dct(indices.round_().mul_(steps))

    if len(delta) == 1:
        return quantize_channels(delta, lattice.luma_steps, (1, 1))
    planes = mix_channels(RGB_TO_YCBCR, delta)
    planes[:1] = quantize_channels(planes[:1], lattice.luma_steps, (1, 1))
    chroma = subsample_chroma(planes[1:], lattice.factors)
    quantized = quantize_channels(chroma, lattice.chroma_steps, lattice.factors)
    if ratio >= max(lattice.factors):
        planes[1:] = upsample_chroma(quantized, lattice.factors)
    else:  # subsampled planes cannot hold the pattern's finest chroma
        planes[1:] += upsample_chroma(quantized - chroma, lattice.factors)
    return mix_channels(YCBCR_TO_RGB, planes)
