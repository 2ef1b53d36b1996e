"""Regions of an image at the trainer's scale, as linear functions of the pattern."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from metacloak.cloak.upsampling import make_upsampling_matrix
from metacloak.diffusion.autoencoder import Autoencoder
from metacloak.faces.face import Face
from metacloak.imaging.transforms import RESAMPLER, image_to_tensor

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels."""

CHUNK_ROW_COUNT = 128
"""Rows processed at a time at full size, so that the whole image never exists as floats."""
_HEAD_SIDE_RATIO = 1.8
"""The side of a head region over the face's side. It includes the hair and the neck."""


class ImageRegion(nn.Module):
    """A resized box of the protected image, which is `clean + rows @ pattern @ columns.T`.

    The output image is the original plus the upsampled pattern, and a trainer crops and resizes
    that. All three operations are linear, so along each axis they compose to one small matrix. A
    step therefore optimizes the trainer's input without processing the full-size image.
    """

    def __init__(
        self, image: Image.Image, box: Box, size: tuple[int, int], pattern_size: tuple[int, int]
    ) -> None:
        """Create the region.

        Args:
            image: The original, in RGB.
            box: The part of `image` that is cropped.
            size: The width and height to which it is resized.
            pattern_size: The width and height of the pattern, which covers all of `image`.
        """
        super().__init__()
        self.clean = nn.Buffer(image_to_tensor(image.resize(size, RESAMPLER, box)))
        rows = _make_axis_matrix(pattern_size[1], image.height, box[1::2], size[1])
        self.rows = nn.Buffer(rows / 255)  # the pattern is in grey levels
        self.columns = nn.Buffer(_make_axis_matrix(pattern_size[0], image.width, box[::2], size[0]))
        self._clean_latents: dict[str, Tensor] = {}

    def get_clean_latents(self, model: Autoencoder) -> Tensor:
        """Return the posterior mean of `clean` under `model`, on the CPU. It is encoded once."""
        if model.metadata.name not in self._clean_latents:
            self._clean_latents[model.metadata.name] = model.encode_frame(self.clean).cpu()
        return self._clean_latents[model.metadata.name]


def compute_head_box(face: Face, size: tuple[int, int]) -> Box | None:
    """Return a square around `face` inside an image of `size`, or None if it does not fit."""
    side_length = _HEAD_SIDE_RATIO * face.side
    if side_length > min(size):
        return None
    left = min(max(face.x - side_length / 2, 0), size[0] - side_length)
    top = min(max(face.y - side_length / 2, 0), size[1] - side_length)
    return left, top, min(left + side_length, size[0]), min(top + side_length, size[1])


def _make_axis_matrix(
    pattern_length: int, image_length: int, span: tuple[float, float], output_length: int
) -> Tensor:
    """Return the matrix that upsamples an axis to `image_length`, then crops and resizes it."""
    blocks = []
    upsampling = make_upsampling_matrix(pattern_length, image_length)
    for impulse_responses in upsampling.split(CHUNK_ROW_COUNT, dim=1):
        block = Image.fromarray(impulse_responses.numpy())
        box = 0, span[0], block.width, span[1]
        blocks.append(np.asarray(block.resize((block.width, output_length), RESAMPLER, box)))
    return torch.from_numpy(np.concatenate(blocks, axis=1))
