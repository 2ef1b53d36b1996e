"""The lattice on which a decoded JPEG's DCT coefficients lie, and its detection from pixels."""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import product

import cv2
import numpy as np
import scipy.fft
import torch
from PIL import Image
from torch import Tensor

from metacloak.imaging.transforms import copy_to_device

MACROBLOCK_SIDE = 16
"""The side of a block of every channel under 4:2:0 subsampling, in pixels."""
MAX_STEP = 128
"""The largest quantization step that is detected. A coefficient that is always 0 is given it."""
RGB_TO_YCBCR = torch.tensor(
    [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]
)
YCBCR_TO_RGB = RGB_TO_YCBCR.inverse()
_DCT = torch.from_numpy(scipy.fft.dct(np.eye(8, dtype=np.float32), norm="ortho", axis=0))
_BLOCK_DCT = torch.kron(_DCT.contiguous(), _DCT.contiguous())
_INVERSE_TAPS = math.sqrt(2) * (math.sqrt(8) - 3) ** np.abs(np.arange(-3, 4))
"""The inverse of (1, 6, 1) / 8, which is libjpeg's chroma upsampling followed by averaging."""
_PATCH_SIDE, _PATCHES_PER_AXIS = 64, 8
_BINS_PER_LEVEL, _MAX_MAGNITUDE = 8, 256
_MIN_OFFSET_CONTRAST, _MIN_DETECTED_STEP_COUNT = 0.05, 6

Factors = tuple[int, int]
"""The vertical and horizontal chroma subsampling factors."""


@dataclass(frozen=True)
class Lattice:
    """A JPEG's block grid and quantization tables."""

    offset: tuple[int, int]
    """The row and column at which a block of every channel starts, each below 16."""
    factors: Factors
    luma_steps: Tensor
    chroma_steps: Tensor
    """64 quantization steps in row-major order. A step of 1 is lost in 8-bit rounding."""


@cache
def read_standard_steps(quality: int) -> tuple[tuple[float, ...], ...]:
    """Return libjpeg's 64 luma steps and 64 chroma steps at `quality`."""
    file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, "JPEG", quality=quality)
    tables = Image.open(file).quantization  # type: ignore[attr-defined]
    return tuple(tuple(map(float, tables[index])) for index in range(2))


def mix_channels(matrix: Tensor, values: Tensor) -> Tensor:
    """Return the CHW or NCHW tensor `values` with `matrix` applied to each pixel."""
    mixed = copy_to_device(matrix, values.device) @ values.flatten(-2)
    return mixed.view(*mixed.shape[:-1], *values.shape[-2:])


def compute_block_dct(planes: Tensor) -> Tensor:
    """Return the ... x H/8 x W/8 x 64 coefficients of the ... x H x W tensor `planes`."""
    blocks: Tensor = planes.unflatten(-1, (-1, 8)).unflatten(-3, (-1, 8))
    return blocks.transpose(-3, -2).flatten(-2) @ copy_to_device(_BLOCK_DCT, planes.device).T


def invert_block_dct(coefficients: Tensor) -> Tensor:
    """Return the planes whose `compute_block_dct` is `coefficients`."""
    values = coefficients @ copy_to_device(_BLOCK_DCT, coefficients.device)
    blocks: Tensor = values.unflatten(-1, (8, 8))
    return blocks.transpose(-3, -2).flatten(-2).flatten(-3, -2)


def upsample_chroma(planes: Tensor, factors: Factors) -> Tensor:
    """Return the CHW tensor `planes` enlarged by `factors`, as libjpeg does it."""
    resized = [cv2.resize(plane, None, fx=factors[1], fy=factors[0]) for plane in planes.numpy()]
    return torch.from_numpy(np.stack(resized))


def subsample_chroma(planes: Tensor, factors: Factors) -> Tensor:
    """Return the CHW `planes` reduced by `factors`: the left inverse of `upsample_chroma`."""
    taps = [_INVERSE_TAPS / _INVERSE_TAPS.sum() if f == 2 else np.ones(1) for f in factors]
    size = planes.shape[2] // factors[1], planes.shape[1] // factors[0]
    means = (cv2.resize(plane, size) for plane in planes.numpy())
    filtered = [
        cv2.sepFilter2D(m, -1, taps[1], taps[0], borderType=cv2.BORDER_REFLECT) for m in means
    ]
    return torch.from_numpy(np.stack(filtered))


def measure_periodicity(coefficients: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sum of cos(2 pi c / step) over the c that do not round to 0, and their count.

    `coefficients` is N x 64. Both results are 64 x `MAX_STEP`, with step 1 in column 0.
    """
    bin_count = _BINS_PER_LEVEL * _MAX_MAGNITUDE
    bins = (coefficients.abs() * _BINS_PER_LEVEL).round().long().clamp(max=bin_count)
    histograms = torch.zeros(bin_count + 1, 64).scatter_add_(0, bins, torch.ones(bins.shape))[:-1].T
    phases = torch.arange(bin_count)[:, None] / _BINS_PER_LEVEL / torch.arange(1, MAX_STEP + 1)
    is_nonzero = (phases > 0.5).float()
    return histograms @ (is_nonzero * (2 * math.pi * phases).cos()), histograms @ is_nonzero


def estimate_steps(coefficients: Tensor, is_chroma: bool) -> Tensor:
    """Return the 64 steps that fit the N x 64 `coefficients`. `is_chroma` is not used."""
    cosine_sums, counts = measure_periodicity(coefficients)
    scores = (cosine_sums / counts.clamp(min=1).sqrt()).where(cosine_sums > 0.15 * counts, 0)
    best_scores, indices = scores.max(1)
    is_zero = coefficients.abs().quantile(0.97, dim=0) < 1.2
    return torch.where(best_scores > 2.5, indices + 1.0, torch.where(is_zero, MAX_STEP, 1.0))


def detect_lattice(
    image: Image.Image, fit_steps: Callable[[Tensor, bool], Tensor] = estimate_steps
) -> Lattice | None:
    """Return the lattice of `image`, also after a crop or a rotation, or None if it has none.

    `fit_steps` has the signature of `estimate_steps`.
    """
    side = min(_PATCH_SIDE, min(image.size) // 16 * 16 - 16)
    if side < 16:
        return None
    patches = _sample_patches(image, side + 16)

    def compute_coefficients(
        offset: tuple[int, int], factors: Factors | None, stride: int = 1
    ) -> Tensor:
        window = patches[::stride, :, offset[0] : offset[0] + side, offset[1] : offset[1] + side]
        if factors is None:
            return compute_block_dct(window[:, 0]).flatten(0, 2)
        chroma = subsample_chroma(window[:, 1:].flatten(0, 1), factors)
        return compute_block_dct(chroma).flatten(0, 2)

    costs = {
        offset: _measure_density(compute_coefficients(offset, None, 3))
        for offset in product(range(8), range(8))
    }
    top, left = min(costs, key=costs.__getitem__)
    if costs[top, left] > np.median([*costs.values()]) - _MIN_OFFSET_CONTRAST:
        return None
    candidates = [
        ((top + 8 * row, left + 8 * column), (vertical, horizontal))
        for vertical, horizontal in product((2, 1), (2, 1))
        for row, column in product(range(vertical), range(horizontal))
    ]

    def measure_contrast(candidate: tuple[tuple[int, int], Factors]) -> float:
        (row, column), factors = candidate
        shifted = compute_coefficients(((row + 4) % 16, (column + 4) % 16), factors, 3)
        return _measure_density(shifted) - _measure_density(compute_coefficients(*candidate, 3))

    offset, factors = max(candidates, key=measure_contrast)
    luma_steps = fit_steps(compute_coefficients(offset, None), False)
    if ((luma_steps > 1) & (luma_steps < MAX_STEP)).sum() < _MIN_DETECTED_STEP_COUNT:
        return None
    return Lattice(
        offset, factors, luma_steps, fit_steps(compute_coefficients(offset, factors), True)
    )


def _sample_patches(image: Image.Image, side: int) -> Tensor:
    """Return NCHW level-shifted YCbCr squares of `image` that start at multiples of 16."""
    lefts, tops = (
        np.unique(
            np.linspace(0, length - side, min(_PATCHES_PER_AXIS, length // 48 + 1)) // 16 * 16
        )
        for length in image.size
    )
    crops = [image.crop((x, y, x + side, y + side)).convert("RGB") for y in tops for x in lefts]
    pixels = (torch.from_numpy(np.stack(crops)) - 128.0) @ RGB_TO_YCBCR.T
    return pixels.permute(0, 3, 1, 2).contiguous()


def _measure_density(coefficients: Tensor) -> float:
    """Return the mean log magnitude of the AC coefficients. It is lowest on the JPEG's grid."""
    return float((coefficients[:, 1:].abs() + 0.3).log().mean())
