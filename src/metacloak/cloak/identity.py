"""The identity objective: move each face's embedding away from its owner's mean embedding."""

from collections.abc import Mapping, Sequence
from itertools import batched

import torch
import torch.nn.functional as F
from kornia.filters import gaussian_blur2d
from torch import Generator, Tensor

from metacloak.cloak.face_perturbation import CANVAS_OFFSET, CANVAS_SIZE, FacePerturbation
from metacloak.config.objectives import IDENTITY
from metacloak.config.settings import Settings
from metacloak.faces.alignment import FACE_SIZE
from metacloak.faces.recognition import FaceRecognizer

_BATCH_SIZE = 8
_STEP_FRACTION = 0.6
"""The root mean square of the first step, as a fraction of the limit on the change."""
_MAX_ZOOM, _MAX_STRETCH, _MAX_ROTATION_RADIANS, _MAX_SHIFT = 0.12, 0.1, 0.15, 0.075
_MAX_CONTRAST_CHANGE, _MIN_SIGMA, _MAX_SIGMA, _NOISE_LEVELS = 0.3, 0.3, 1.2, 3


class IdentityObjective:
    """Lowers the cosine between each face and its owner, under random alignments and filters."""

    def __init__(
        self,
        recognizer: FaceRecognizer,
        owner_embeddings: Mapping[FacePerturbation, Tensor],
        settings: Settings,
    ) -> None:
        """`owner_embeddings` is the same for all faces of a person, so they move one way."""
        self._recognizer, self._owner_embeddings = recognizer, owner_embeddings
        self._settings = settings

    def update_faces(
        self, faces: Sequence[FacePerturbation], step: int, generator: Generator
    ) -> None:
        """Take the step with index `step` on each of `faces`."""
        settings = self._settings
        step_size = (
            settings.terms[IDENTITY].weight * _STEP_FRACTION * settings.face_level * settings.radius
        )
        step_size *= 1 - settings.step_decay * step / settings.steps
        for batch in batched(faces, _BATCH_SIZE, strict=False):
            views = sample_face_views(torch.stack([f.render_canvas() for f in batch]), generator)
            embeddings = self._recognizer.embed_aligned(views)
            owners = torch.stack([self._owner_embeddings[face] for face in batch])
            embeddings.backward(-owners.to(embeddings.device))
            for face in batch:
                face.apply_pgd_step(face.take_gradient(), step_size)


def sample_face_views(canvases: Tensor, generator: Generator) -> Tensor:
    """Return each of the NCHW `canvases` as another detector and recognizer might crop it.

    The variation makes the cloak transfer to other recognizers and survive filters.
    """
    count = len(canvases)
    draws = 2 * torch.rand(9, count, generator=generator) - 1
    zoom, stretch, rotation, flip, shift_x, shift_y, blur, desaturation, contrast = draws
    scale_y = FACE_SIZE / CANVAS_SIZE * (1 + _MAX_ZOOM * zoom)
    scale_x = scale_y * (1 + _MAX_STRETCH * stretch) * torch.where(flip < 0, -1, 1)
    cos, sin = (_MAX_ROTATION_RADIANS * rotation).cos(), (_MAX_ROTATION_RADIANS * rotation).sin()
    center_x, center_y = ((2 * offset + FACE_SIZE) / CANVAS_SIZE - 1 for offset in CANVAS_OFFSET)
    rows = [
        *(scale_x * cos, -scale_y * sin, center_x + _MAX_SHIFT * shift_x),
        *(scale_x * sin, scale_y * cos, center_y + _MAX_SHIFT * shift_y),
    ]
    shape = [count, 3, FACE_SIZE, FACE_SIZE]
    grid = F.affine_grid(torch.stack(rows, 1).view(count, 2, 3), shape, align_corners=False)
    views = F.grid_sample(canvases, grid, padding_mode="border", align_corners=False)

    sigma = _MIN_SIGMA + (_MAX_SIGMA - _MIN_SIGMA) * (blur + 1) / 2
    blurred: Tensor = gaussian_blur2d(views, 9, sigma[:, None].expand(-1, 2))
    views = blurred.lerp(blurred.mean(1, keepdim=True), desaturation.relu().view(-1, 1, 1, 1))
    views = 128 + (views - 128) * (1 + _MAX_CONTRAST_CHANGE * contrast.view(-1, 1, 1, 1))
    return torch.add(views, torch.randn(shape, generator=generator), alpha=_NOISE_LEVELS)
