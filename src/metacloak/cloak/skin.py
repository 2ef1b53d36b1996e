"""Estimate where a photo shows skin, from the color of each detected face."""

from collections.abc import Sequence

import torch
from kornia.color import rgb_to_ycbcr
from kornia.filters import gaussian_blur2d
from torch import Tensor

from metacloak.faces.face import Face

_MAX_COLOR_DIFFERENCE = torch.tensor([110.0, 16.0, 18.0]).view(3, 1, 1) / 255
"""In Y, Cb and Cr: the distance from a face's median color at which a pixel is no longer skin."""
_BODY_HALF_WIDTH, _HEAD_HALF_HEIGHT = 2.0, 0.9
"""In face sides from the face's center. The body is searched down to the frame's edge."""
_FEATHER_FRACTION = 0.012
"""The mask's blur, as a fraction of the short side, so that it leaves no visible edge."""


def estimate_skin_mask(frame: Tensor, faces: Sequence[Face], scale: float) -> Tensor:
    """Return a 1HW mask that is 1 on the skin of `faces` and their bodies in the CHW `frame`.

    `scale` maps the coordinates of `faces` to the pixels of `frame`.
    """
    colors = rgb_to_ycbcr(frame)
    mask = torch.zeros_like(colors[0])
    for face in faces:
        x, y, side = scale * face.x, scale * face.y, scale * face.side
        sample = colors[:, _make_slice(y, side / 4), _make_slice(x, side / 4)].flatten(1)
        if not sample.numel():
            continue
        rows = slice(max(int(y - _HEAD_HALF_HEIGHT * side), 0), None)
        columns = _make_slice(x, _BODY_HALF_WIDTH * side)
        difference = colors[:, rows, columns] - sample.median(1).values.view(3, 1, 1)
        distance = (difference / _MAX_COLOR_DIFFERENCE).square().sum(0).sqrt()
        mask[rows, columns] = mask[rows, columns].maximum((4 * (1 - distance)).clamp(0, 1))
    sigma = _FEATHER_FRACTION * min(mask.shape)
    kernel_size = 2 * round(2.5 * sigma) + 1
    feathered: Tensor = gaussian_blur2d(mask[None, None], kernel_size, (sigma, sigma))[0]
    return (1.3 * feathered).clamp(max=1)  # keeps the mask near 1 up to the skin's outline


def _make_slice(center: float, half_width: float) -> slice:
    return slice(max(int(center - half_width), 0), max(int(center + half_width) + 1, 0))
