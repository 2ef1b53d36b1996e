"""ReColorAdv (appendix C.9): one bounded, smooth function of color for the whole image."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from kornia.color import linear_rgb_to_rgb, rgb_to_luv, xyz_to_rgb
from PIL import Image
from torch import Tensor

from metacloak.cloak.batch import PerturbationBatch, WindowIndices
from metacloak.cloak.perturbation import Perturbation
from metacloak.config.settings import Settings
from metacloak.faces.face import Face
from metacloak.imaging.reader import clear_transparent_pixels
from metacloak.imaging.transforms import copy_to_device

_LUT_SHAPE = 3, 16, 16, 16
_LUV_RANGES = torch.tensor([100.0, 200.0, 200.0]).view(3, 1, 1)
"""`Settings.colour_bound` is a fraction of these, for L, u and v."""
_D65_CHROMATICITY = 0.197840, 0.468336
"""u' and v' of the white point."""
_BACKOFF_FACTOR = 0.85
_CHUNK_COLOR_COUNT = 2**18


class ColorPerturbation(Perturbation):
    """A lookup table of shifts over the CIELUV cube, smoothed by a 3 x 3 x 3 mean."""

    def __init__(
        self, image: Image.Image, resolution: int, settings: Settings, faces: Sequence[Face] = ()
    ) -> None:
        """Create a zero table. The arguments are those of `Perturbation`."""
        super().__init__(image, resolution, settings, (1, 1), faces)
        high = torch.full(_LUT_SHAPE, 255 * settings.colour_bound)
        if self.is_grayscale:
            high[1:] = 0
        self._set_bounds(-high, high)

    @torch.no_grad()
    def apply_to_image(self, image: Image.Image) -> Image.Image:
        """Return `image` recolored. Each distinct color is computed once."""
        pixel_codes = np.asarray(image.convert("RGBX")).view("<u4")[..., 0] & 0xFFFFFF
        is_present = np.zeros(2**24, bool)
        is_present[pixel_codes] = True
        codes = np.flatnonzero(is_present).astype("<u4")
        colors = torch.from_numpy(codes.view(np.uint8).reshape(-1, 1, 4)[..., :3])
        chunks = colors.permute(2, 0, 1).split(_CHUNK_COLOR_COUNT, dim=1)
        mapped = torch.cat([self._map_colors(chunk.float()) for chunk in chunks], 1)
        table = np.zeros((2**24, 3), np.uint8)
        table[codes] = mapped[..., 0].T.byte().numpy()
        protected = Image.fromarray(table[pixel_codes]).convert("RGB" if "R" in image.mode else "L")
        if image.has_transparency_data:
            protected.putalpha(image.getchannel("A"))
            clear_transparent_pixels(protected)
        return protected

    def _map_colors(self, colors: Tensor) -> Tensor:
        """Recolor the 3 x N x 1 8-bit `colors`, backing off where rounding breaks the bound."""
        is_grayscale = torch.tensor(self.is_grayscale)
        recolored = _apply_tables(colors[None] / 255, self.delta[None], is_grayscale)[0]
        change, original_luv = 255 * recolored - colors, _convert_to_luv(colors / 255)
        mapped, rows = colors.clone(), torch.arange(colors.shape[1])
        while len(rows):
            mapped[:, rows] = (colors[:, rows] + change[:, rows]).round()
            shifts = _convert_to_luv(mapped[:, rows] / 255) - original_luv[:, rows]
            rows = rows[shifts.abs().amax((0, 2)) > self.settings.colour_bound]
            change[:, rows] *= _BACKOFF_FACTOR
        return mapped


class ColorBatch(PerturbationBatch[ColorPerturbation]):
    """A batch of color perturbations. The last two axes of each table are merged."""

    def _view_as_planes(self, perturbation: ColorPerturbation, tensor: Tensor) -> Tensor:
        return tensor.flatten(2)

    def _apply_delta(self, clean_windows: Tensor, indices: WindowIndices) -> Tensor:
        tables = self.delta.index_select(0, indices.images).view(-1, *_LUT_SHAPE)
        return _apply_tables(clean_windows, tables, self._is_grayscale[indices.images])


def _apply_tables(images: Tensor, tables: Tensor, is_grayscale: Tensor) -> Tensor:
    """Return each of the NCHW `images` shifted by its table. Gray images stay gray."""
    tables = F.avg_pool3d(F.pad(tables / 255, (1,) * 6, "replicate"), 3, 1)
    luv = _convert_to_luv(images)
    grid = torch.stack([2 * luv[:, 0] - 1, 2 * luv[:, 1], 2 * luv[:, 2]], -1)[:, None]
    shifts = F.grid_sample(tables, grid, "bilinear", "border", align_corners=True)[:, :, 0]
    recolored = _convert_to_rgb(luv + shifts)
    return torch.where(is_grayscale, recolored[:, 1:2], recolored)


def _convert_to_luv(images: Tensor) -> Tensor:
    luv: Tensor = rgb_to_luv(images) / copy_to_device(_LUV_RANGES, images.device)
    return luv


def _convert_to_rgb(luv: Tensor) -> Tensor:
    """Invert `_convert_to_luv`. kornia's inverse divides by zero for out-of-gamut colors."""
    lightness, u, v = (luv * copy_to_device(_LUV_RANGES, luv.device)).unbind(-3)
    lightness = lightness.clamp(min=1e-3)
    y = torch.where(lightness > 8, ((lightness + 16) / 116) ** 3, lightness / 903.3)
    u = (u / (13 * lightness) + _D65_CHROMATICITY[0]).clamp(0, 0.7)
    v = (v / (13 * lightness) + _D65_CHROMATICITY[1]).clamp(0.05, 0.6)
    xyz = torch.stack([y * 9 * u / (4 * v), y, y * (12 - 3 * u - 20 * v) / (4 * v)], -3)
    rgb: Tensor = linear_rgb_to_rgb(xyz_to_rgb(xyz).clamp(0, 1))
    return rgb.clamp(0, 1)
