"""A brightness pattern over one face, in aligned coordinates. The identity objective moves it."""

import numpy as np
import torch
import torch.nn.functional as F
from kornia.filters import gaussian_blur2d
from PIL import Image
from torch import Tensor, nn

from metacloak.cloak.pattern import BoundedPattern
from metacloak.cloak.upsampling import make_upsampling_matrix
from metacloak.faces.alignment import (
    Matrix,
    compute_alignment,
    compute_bounds,
    crop_aligned,
    get_scale,
    make_translation,
    warp_array,
)
from metacloak.faces.face import Face

CANVAS_SIZE = 144
CANVAS_OFFSET = 16, 24
"""The position of the aligned face in the canvas. The margin leaves room for a shifted crop."""
_MOMENTUM = 0.8
_OVERSAMPLING = 6
_BILINEAR_SMOOTHING = 0.09
"""Gives the upsampling the passband of bilinear interpolation."""
_ELLIPSE_CENTER, _ELLIPSE_SEMI_AXES = (72, 83), (53, 60)
_FADE_FRACTION = 0.3
"""The outer fraction of the ellipse over which the pattern fades to 0."""
_FLAT_SKIN_FRACTION = 0.25
"""The fraction of the radius that is used where the face has no texture."""
_FULL_TEXTURE_CONTRAST = 12
"""The local standard deviation, in grey levels, from which the whole radius is used."""
_MIN_CANVAS_FRACTION = 0.6
"""A face whose canvas spans less of the image's short side gets the limit of one this large."""


class _RmsProjection(nn.Module):
    """Scales a pattern in place until the root mean square of `gain` times it is within `limit`."""

    def __init__(self, gain: Tensor, limit: float) -> None:
        super().__init__()
        self._gain, self._limit = gain, limit

    def forward(self, pattern: Tensor) -> None:
        pattern *= (self._limit / (self._gain * pattern).square().mean().sqrt()).clamp(max=1)


class FacePerturbation(BoundedPattern):
    """Has the face's own scale, so a small face in a large image is covered like a large one.

    It has one channel because color changes on skin look like a rash.
    """

    def __init__(self, image: Image.Image, face: Face, radius: int, level: float) -> None:
        """Create a zero pattern for `face` in `image`.

        Args:
            image: The whole original.
            face: A face in it, with landmarks.
            radius: The limit on each value, in grey levels.
            level: The limit on the change's root mean square over the largest square of `image`,
                as a fraction of `radius`.
        """
        super().__init__(_MOMENTUM)
        image_to_canvas = make_translation(*CANVAS_OFFSET) @ compute_alignment(face)
        canvas = crop_aligned(image, image_to_canvas, CANVAS_SIZE)
        self.clean = torch.from_numpy(canvas).permute(2, 0, 1)
        side = min(CANVAS_SIZE, round(CANVAS_SIZE / get_scale(image_to_canvas)))
        pattern_to_canvas = np.diag([CANVAS_SIZE / side, CANVAS_SIZE / side, 1])
        self._pattern_to_image = np.linalg.inv(image_to_canvas) @ pattern_to_canvas
        self.ratio = get_scale(self._pattern_to_image)
        """Image pixels per pattern pixel."""
        self.region_mask = _resize(_make_ellipse_mask(), side)
        self._gain = self.region_mask * _resize(_compute_texture_mask(self.clean), side)
        bound = torch.full((1, side, side), float(radius))
        self._set_bounds(-bound, bound)
        canvas_fraction = max(side * self.ratio / min(image.size), _MIN_CANVAS_FRACTION)
        self.project = _RmsProjection(self._gain, level * radius / canvas_fraction)

    def compute_delta(self) -> Tensor:
        """Return the change to the face in grey levels, with the shape of `pattern`."""
        delta: Tensor = self._gain * self.delta
        return delta

    def upsample_delta(self) -> Tensor:
        """Return `compute_delta` band-limited and so large that `add_to` adds no harmonics."""
        delta = self.compute_delta().cpu()
        side = delta.shape[-1]
        if side < CANVAS_SIZE:  # the pattern has the image's own resolution
            return delta
        matrix = make_upsampling_matrix(side, _OVERSAMPLING * side, _BILINEAR_SMOOTHING)
        return matrix @ delta @ matrix.T * (_resize(self.region_mask.cpu(), len(matrix)) > 0)

    def render_canvas(self) -> Tensor:
        """Return the protected canvas in 0..255, as a function of `pattern`."""
        return (self.clean + _resize(self.compute_delta(), CANVAS_SIZE)).clamp(0, 255)

    def add_to(self, destination: Tensor, values: Tensor, image_to_destination: Matrix) -> None:
        """Add `values`, a 1HW square that spans the canvas, to the HWC tensor `destination`."""
        scale = self.delta.shape[-1] / values.shape[-1]
        matrix = image_to_destination @ self._pattern_to_image @ np.diag([scale, scale, 1])
        height, width, _ = destination.shape
        left, top, right, bottom = compute_bounds(matrix, values.shape[-1], (width, height))
        if left < right and top < bottom:
            matrix = make_translation(-left, -top) @ matrix
            warped = warp_array(values[0].numpy(), matrix, (right - left, bottom - top))
            destination[top:bottom, left:right] += torch.from_numpy(warped)[..., None]


def _make_ellipse_mask() -> Tensor:
    x, y = (
        (torch.arange(CANVAS_SIZE) - center) / semi_axis
        for center, semi_axis in zip(_ELLIPSE_CENTER, _ELLIPSE_SEMI_AXES, strict=True)
    )
    depth = ((1 - torch.hypot(x, y[:, None])) / _FADE_FRACTION).clamp(0, 1)
    return (depth * depth * (3 - 2 * depth))[None]


def _compute_texture_mask(canvas: Tensor) -> Tensor:
    """Return 1 at eyes, brows, lips and other detail, and less on the flat skin of `canvas`."""

    def blur(values: Tensor) -> Tensor:
        blurred: Tensor = gaussian_blur2d(values, 15, (3.0, 3.0))
        return blurred

    brightness = canvas.mean(0)[None, None]
    contrast = blur((brightness - blur(brightness)).square())[0].sqrt()
    texture = (contrast / _FULL_TEXTURE_CONTRAST).clamp(max=1)
    return _FLAT_SKIN_FRACTION + (1 - _FLAT_SKIN_FRACTION) * texture


def _resize(values: Tensor, side: int) -> Tensor:
    return F.interpolate(values[None], side, mode="bilinear")[0]
