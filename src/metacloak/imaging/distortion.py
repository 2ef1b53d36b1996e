"""How far a protected image is from its original: PSNR, SSIM and the largest change."""

import math
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageChops

from metacloak.errors import InputError

_WINDOW_SIZE, _SIGMA = 11, 1.5
_C1, _C2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
_TILE_SIZE = 256
"""Keeps the working set in the processor's cache, and memory independent of the image's size."""


@dataclass(frozen=True)
class Distortion:
    """The visibility of a cloak, over the RGB channels at the image's own size."""

    psnr: float | None
    """In decibels; higher is less visible. None for identical images."""
    ssim: float
    """At most 1; higher is less visible."""


def measure_distortion(original: Image.Image, protected: Image.Image) -> Distortion:
    """Return the PSNR and SSIM of `protected` against `original`."""
    return Distortion(measure_psnr(original, protected), measure_ssim(original, protected))


def measure_mean_distortion(pairs: Iterable[tuple[Image.Image, Image.Image]]) -> Distortion:
    """Return the means over `pairs` of original and changed images. PSNR omits identical pairs."""
    distortions = [measure_distortion(*pair) for pair in pairs]
    psnr_values = [item.psnr for item in distortions if item.psnr is not None]
    mean_psnr = statistics.mean(psnr_values) if psnr_values else None
    return Distortion(mean_psnr, statistics.mean(item.ssim for item in distortions))


def measure_psnr(a: Image.Image, b: Image.Image) -> float | None:
    """Return the PSNR of `a` and `b` in decibels, or None if they are identical."""
    counts = _count_changes(a, b)
    error = sum(count * change**2 for change, count in enumerate(counts)) / sum(counts)
    return 10 * math.log10(255**2 / error) if error else None


def measure_largest_change(a: Image.Image, b: Image.Image) -> int:
    """Return the largest difference of `a` and `b` in any RGB channel, in grey levels."""
    return max(change for change, count in enumerate(_count_changes(a, b)) if count)


def measure_ssim(a: Image.Image, b: Image.Image) -> float:
    """Return the SSIM of Wang et al. (2004), averaged over RGB and every window that fits."""
    check_same_size(a, b)
    window_size = min(_WINDOW_SIZE, *a.size)
    column_count, row_count = (side - window_size + 1 for side in a.size)
    extent = _TILE_SIZE + window_size - 1
    dissimilarity = 0.0
    for top in range(0, row_count, _TILE_SIZE):
        for left in range(0, column_count, _TILE_SIZE):
            box = left, top, min(left + extent, a.width), min(top + extent, a.height)
            dissimilarity += _sum_dissimilarity(*_crop_pair(a, b, box), window_size=window_size)
    return 1 - dissimilarity / (3 * column_count * row_count)


def check_same_size(a: Image.Image, b: Image.Image) -> None:
    """Raise `InputError` if the sizes of `a` and `b` differ."""
    if a.size != b.size:
        raise InputError(
            f"Images of {a.width}x{a.height} and {b.width}x{b.height} pixels cannot be compared."
        )


def _crop_pair(
    a: Image.Image, b: Image.Image, box: tuple[int, int, int, int]
) -> Iterator[Image.Image]:
    return (image.crop(box).convert("RGB") for image in (a, b))


def _count_changes(a: Image.Image, b: Image.Image) -> list[int]:
    """Return how many values differ by 0, 1, ... 255 grey levels."""
    check_same_size(a, b)
    counts = [0] * 256
    for top in range(0, a.height, _TILE_SIZE):
        box = 0, top, a.width, min(top + _TILE_SIZE, a.height)
        for index, count in enumerate(ImageChops.difference(*_crop_pair(a, b, box)).histogram()):
            counts[index % 256] += count
    return counts


def _sum_dissimilarity(*tiles: Image.Image, window_size: int) -> float:
    """Sum 1 - SSIM over the windows, in terms of x + y and x - y, where float32 loses least."""
    import cv2  # deferred to keep `--help` fast
    import numpy as np

    x, y = (np.asarray(tile, np.float32) for tile in tiles)
    total, change = x + y - 255, x - y
    if not change.any():
        return 0.0
    taps = cv2.getGaussianKernel(window_size, _SIGMA, cv2.CV_32F)

    def average_windows(values: Any) -> Any:
        means = cv2.sepFilter2D(values, -1, taps, taps, anchor=(0, 0))
        return means[: x.shape[0] - window_size + 1, : x.shape[1] - window_size + 1]

    total_mean, change_mean = average_windows(total), average_windows(change)
    total_variance = average_windows(total**2) - total_mean**2
    change_square = change_mean**2
    change_variance = average_windows(change**2) - change_square
    luminance = 1 - 2 * change_square / ((total_mean + 255) ** 2 + change_square + 2 * _C1)
    structure = 1 - 2 * change_variance / (total_variance + change_variance + 2 * _C2)
    return float((1 - luminance * structure).sum(dtype=np.float64))
