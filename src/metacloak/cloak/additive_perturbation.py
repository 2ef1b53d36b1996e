"""The default cloak: a pattern at the trainer's scale, upsampled and added to the image."""

import hashlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from metacloak.cloak.face_perturbation import FacePerturbation
from metacloak.cloak.lattice import MACROBLOCK_SIDE, Lattice, detect_lattice
from metacloak.cloak.perturbation import Perturbation
from metacloak.cloak.regions import CHUNK_ROW_COUNT
from metacloak.cloak.requantization import requantize_delta
from metacloak.cloak.skin import estimate_skin_mask
from metacloak.cloak.upsampling import compensate_clipping, make_upsampling_matrix, multiply_banded
from metacloak.config.objectives import IDENTITY
from metacloak.config.settings import Settings
from metacloak.faces.alignment import make_translation
from metacloak.faces.face import Face
from metacloak.imaging.reader import clear_transparent_pixels
from metacloak.imaging.transforms import RESAMPLER, compute_training_size, image_to_tensor


class AdditivePerturbation(Perturbation):
    """A pattern in grey levels that covers the whole image. It has one channel if that is gray.

    Attributes:
        pixel_values: The original as 8-bit values, with the pattern's shape.
        budget_radius: The value of which `Settings.budget` gives fractions. It is the radius,
            reduced so that transparent areas do not add to the budget of the visible ones.
    """

    def __init__(
        self, image: Image.Image, resolution: int, settings: Settings, faces: Sequence[Face] = ()
    ) -> None:
        """Create a zero pattern and its bounds. The arguments are those of `Perturbation`."""
        training_size, radius = compute_training_size(image.size, resolution), settings.radius
        size = min(training_size, image.size)
        super().__init__(image, resolution, settings, size, faces)
        self._image_size, self._pattern_size = image.size, size
        if IDENTITY in settings.terms:
            self.face_perturbations = [
                FacePerturbation(image, face, radius, settings.face_level) for face in faces
            ]
        pixels: Tensor = self.full_region.clean
        if size != training_size:
            pixels = image_to_tensor(image.convert("RGB"))
        values = (255 * pixels).round()
        low, high = (-values).clamp(min=-radius), (255 - values).clamp(max=radius)
        if self.is_grayscale:
            low, high, values = low.amax(0, True), high.amin(0, True), values[1:2]
        self.pixel_values, self.budget_radius = values.byte(), float(radius)
        if image.has_transparency_data:
            is_visible = image_to_tensor(image.getchannel("A").resize(size, RESAMPLER)) > 0
            low, high = low * is_visible, high * is_visible
            self.budget_radius *= is_visible.float().mean().item() ** 0.5
        if self.face_perturbations and settings.skin_radius_fraction < 1:
            face_mask = self._render_faces(lambda face: face.region_mask).clamp(max=1)
            skin_mask = estimate_skin_mask(pixels, faces, size[0] / image.width).maximum(face_mask)
            limit = radius * (1 - (1 - settings.skin_radius_fraction) * skin_mask)
            low, high = low.maximum(-limit), high.minimum(limit)
        self._set_bounds(low, high)

    def render_face_deltas(self) -> Tensor:
        """Return the sum of the face perturbations, as a 1HW tensor of the pattern's size."""
        return self._render_faces(FacePerturbation.compute_delta)

    @torch.no_grad()
    def apply_to_image(self, image: Image.Image) -> Image.Image:
        pixels, radius = np.array(image), self.settings.radius
        colors = torch.from_numpy(np.atleast_3d(pixels))[..., : 3 if "R" in image.mode else 1]
        for top, delta in self._render_bands(detect_lattice(image)):
            band = colors[top : top + delta.shape[1]].permute(2, 0, 1)
            band.copy_(delta.round_().clamp_(-radius, radius).add(band).clamp_(0, 255))
        protected = Image.fromarray(pixels)
        clear_transparent_pixels(protected)
        return protected

    def _render_bands(self, lattice: Lattice | None) -> Iterator[tuple[int, Tensor]]:
        """Yield the first row and the unclipped CHW change of each band of the image."""
        (width, height), pattern = self._image_size, self.delta.detach()
        if self._pattern_size != self._image_size and pattern.any():
            pattern = compensate_clipping(pattern, self.settings.radius)
        top = left = 0  # the padding that extends the image to whole macroblocks
        if lattice:
            top, left = (-offset % MACROBLOCK_SIDE for offset in lattice.offset)
        rows = _extend_rows(make_upsampling_matrix(pattern.shape[1], height), top)
        columns = _extend_rows(make_upsampling_matrix(pattern.shape[2], width), left)
        full_width_pattern = multiply_banded(columns, pattern.mT).mT.contiguous()
        faces = [(face, face.upsample_delta()) for face in self.face_perturbations]
        generator = self._make_secret_generator()

        def move_to_lattice(delta: Tensor, ratio: float) -> Tensor:
            if lattice is None:
                return delta
            return requantize_delta(delta, lattice, ratio, self.settings.radius, generator)

        for start in range(0, len(rows), CHUNK_ROW_COUNT):
            delta = multiply_banded(rows[start : start + CHUNK_ROW_COUNT], full_width_pattern)
            delta = move_to_lattice(delta, height / pattern.shape[1])
            if faces:  # quantized separately, because they cover other frequencies
                face_delta = torch.zeros(*delta.shape[1:], 1)
                for face, values in faces:
                    face.add_to(face_delta, values, make_translation(left, top - start))
                ratio = min(face.ratio for face in self.face_perturbations)
                delta += move_to_lattice(face_delta.permute(2, 0, 1), ratio)
            first_row = max(start - top, 0)
            band_rows = slice(first_row + top - start, height + top - start)
            yield first_row, delta[:, band_rows, left : left + width]

    def _make_secret_generator(self) -> torch.Generator:
        """Return a generator seeded by a digest of the patterns, which are never published."""
        digest = hashlib.sha256()
        for pattern in self, *self.face_perturbations:
            digest.update(pattern.delta.detach().cpu().numpy().tobytes())
        return torch.Generator().manual_seed(int.from_bytes(digest.digest()[:8]))

    @torch.no_grad()
    def _render_faces(self, get_values: Callable[[FacePerturbation], Tensor]) -> Tensor:
        """Return the sum of `get_values` over the faces, as a 1HW tensor of the pattern's size."""
        total = torch.zeros(*self._pattern_size[::-1], 1)
        image_to_pattern = np.diag([*np.divide(self._pattern_size, self._image_size), 1])
        for face in self.face_perturbations:
            face.add_to(total, get_values(face), image_to_pattern)
        return total.permute(2, 0, 1)


def _extend_rows(matrix: Tensor, leading_count: int) -> Tensor:
    """Repeat the first row `leading_count` times, and the last up to a whole macroblock."""
    stop = len(matrix) + -(leading_count + len(matrix)) % MACROBLOCK_SIDE
    return matrix[torch.arange(-leading_count, stop).clamp(0, len(matrix) - 1)]
