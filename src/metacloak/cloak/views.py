"""Sample the parameters of views: what a platform and then a trainer may do to an image."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from metacloak.cloak.batch import Window
from metacloak.cloak.perturbation import Perturbation
from metacloak.imaging.transforms import (
    TRAINER_DRAW_COUNT,
    SquareTransform,
    make_square_crop,
    make_trainer_transform,
)

MIN_HEAD_CROP_FRACTION = 0.6
"""The tightest crop of a head region, which is little more than the face."""
RANDOM_CROP_FRACTIONS = 0.35, 0.6
"""The range of a random tight crop's side, which covers faces that the detector missed."""
RANDOM_CROP_PROBABILITY, RANDOM_CROP_PROBABILITY_WITHOUT_FACES = 0.1, 0.3
"""The probability that a view of the full region is such a crop."""
MAX_JPEG_QUALITY = 95
_UPLOAD_DRAW_COUNT = 8


class View(NamedTuple):
    """The parameters of one transformed image g(x'), in the order in which they are applied."""

    window: Window
    crop: SquareTransform
    jpeg_quality: int | None
    trainer_transform: SquareTransform


def sample_views(
    perturbations: Sequence[Perturbation],
    image_indices: Sequence[int],
    resolution: int,
    generator: torch.Generator,
) -> list[View]:
    """Return a random view for each of `image_indices`.

    Args:
        perturbations: Those of a batch.
        image_indices: Indices into `perturbations`. They may repeat.
        resolution: The side length of the model's images.
        generator: The source of randomness.
    """
    settings, output_size = perturbations[0].settings, (resolution, resolution)
    has_upload = settings.upload.zoom or settings.upload.crop_chance or settings.upload.jpeg_chance
    draw_count = TRAINER_DRAW_COUNT + (_UPLOAD_DRAW_COUNT if has_upload else 0)
    all_draws = torch.rand(len(image_indices), draw_count, generator=generator).tolist()
    views = []
    for image_index, draws in zip(image_indices, all_draws, strict=True):
        perturbation = perturbations[image_index]
        upload_draws, trainer_draws = draws[:-TRAINER_DRAW_COUNT], draws[-TRAINER_DRAW_COUNT:]
        if has_upload:
            region_index, crop, quality = _make_upload(perturbation, upload_draws)
            transform = make_trainer_transform(output_size, settings.transforms, trainer_draws)
        else:  # the trainer crops the full region, and that crop selects the window
            size = perturbation.full_region.clean.shape[1:]
            transform = make_trainer_transform(size, settings.transforms, trainer_draws)
            region_index, crop, quality = 0, transform._replace(is_flipped=False), None
            transform = transform._replace(top=0, left=0, side_length=resolution)
        height, width = perturbation.regions[region_index].clean.shape[1:]
        top, left = min(crop.top, max(height - width, 0)), min(crop.left, max(width - height, 0))
        crop = crop._replace(top=crop.top - top, left=crop.left - left)
        views.append(View(Window(image_index, region_index, top + left), crop, quality, transform))
    return views


def _make_upload(
    perturbation: Perturbation, draws: Sequence[float]
) -> tuple[int, SquareTransform, int | None]:
    """Return a region's index, its crop and a JPEG quality, given uniform random `draws`."""
    upload, regions = perturbation.settings.upload, perturbation.regions
    region_draw, crop_draw, zoom, center_y, center_x, resampler_draw, jpeg_draw, quality_draw = (
        draws
    )
    tight_crop_draw, whole_part = math.modf(region_draw * len(regions))
    region_index = int(whole_part)
    tight_crop_probability = RANDOM_CROP_PROBABILITY
    if upload.head_crops and not perturbation.face_count:
        tight_crop_probability = RANDOM_CROP_PROBABILITY_WITHOUT_FACES

    if region_index > 0:
        fraction = _interpolate(MIN_HEAD_CROP_FRACTION, 1, zoom)
        center_y = _interpolate(fraction / 2, 1 - fraction / 2, center_y)
        center_x = _interpolate(fraction / 2, 1 - fraction / 2, center_x)
    elif upload.zoom and tight_crop_draw < tight_crop_probability:
        fraction = _interpolate(*RANDOM_CROP_FRACTIONS, zoom)
    elif crop_draw < upload.crop_chance:
        fraction = _interpolate(upload.min_crop, 1, zoom)
    else:
        fraction = 1
    crop = make_square_crop(regions[region_index].clean.shape[1:], fraction, center_y, center_x)
    quality = None
    if jpeg_draw < upload.jpeg_chance:
        quality = round(_interpolate(upload.min_quality, MAX_JPEG_QUALITY, quality_draw))
    return region_index, crop._replace(is_bicubic=resampler_draw >= 0.5), quality


def _interpolate(low: float, high: float, fraction: float) -> float:
    return low + fraction * (high - low)
