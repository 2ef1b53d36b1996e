"""Estimate a run from the sizes and faces of its images, and from its models' configs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from metacloak.cloak.regions import compute_head_box
from metacloak.cloak.schedule import count_views
from metacloak.config.settings import Settings
from metacloak.cost.estimates import ImageSummary, RunEstimate, RunEstimator
from metacloak.cost.model_info import (
    ModelInfo,
    check_single_file,
    find_model_info,
    read_model_info,
)
from metacloak.faces.alignment import FACE_SIZE
from metacloak.faces.face import Face
from metacloak.imaging.reader import InputImage
from metacloak.imaging.transforms import compute_training_size
from metacloak.protection.batching import split_into_batches
from metacloak.protection.config import CloakConfig

if TYPE_CHECKING:
    from metacloak.cloak.face_analysis import FaceAnalysis

TYPICAL_SIZE = 3024, 4032
"""A phone's portrait, for estimates that are made before any image is read."""
_PATTERN_BYTES_PER_PIXEL = 3 * (4 * 4 + 1)
"""In each channel: the perturbation, its momentum, two bounds and a mask."""
_REGION_BYTES_PER_PIXEL = 3 * 4


class CostEstimate(NamedTuple):
    """The fields of a `Forecast` that depend on the cost model."""

    flops: int
    seconds: float
    peak_memory_bytes: int
    photo_memory_bytes: int
    faces: list[int | None]
    resolution: int
    device: str
    miniature: bool
    shortage: str | None


def estimate_cost(
    images: Sequence[InputImage], config: CloakConfig, analysis: FaceAnalysis | None = None
) -> CostEstimate:
    """Return the cost of cloaking `images`. Of a hub model, only the configs are downloaded.

    Args:
        images: The originals, at the size at which they are written.
        config: The models and the settings.
        analysis: The faces of at least `images`. Without it, they are taken to have none.

    Raises:
        ModelError: If a model's configs or header show that it cannot be loaded.
    """
    settings, estimator = (
        config.settings,
        RunEstimator.from_options(config.device, config.precision),
    )
    models = [_read_and_check_model(name, settings) for name in config.model_names]
    resolution = _get_resolution(models)
    summaries = [
        summarize_image(
            image.size, analysis.get_faces(image) if analysis else [], resolution, settings
        )
        for image in images
    ]
    batches = [summaries[batch] for batch in split_into_batches([image.size for image in images])]
    estimate = estimator.estimate_protection(batches, models, settings, config.class_name)
    file_bytes = sum(len(image.content) for image in images if isinstance(image.content, bytes))
    batch_bytes = [sum(summary.perturbation_bytes for summary in batch) for batch in batches]
    return CostEstimate(
        flops=estimate.flops,
        seconds=estimate.seconds,
        peak_memory_bytes=estimate.peak_memory_bytes,
        photo_memory_bytes=file_bytes + max(batch_bytes, default=0),
        faces=[summary.face_count for summary in summaries],
        resolution=resolution,
        device=str(estimator.device),
        miniature=bool(models) and all(model.miniature for model in models),
        shortage=estimate.shortage,
    )


def estimate_portraits(
    config: CloakConfig,
    image_count: int,
    size: tuple[int, int] = TYPICAL_SIZE,
    estimator: RunEstimator | None = None,
) -> RunEstimate:
    """Return the cost of cloaking portraits with one face each. An alias needs no download.

    Args:
        config: The models and the settings.
        image_count: The number of portraits.
        size: Their width and height, before `config.max_size` applies.
        estimator: Replaces the one for the device and the precision of `config`.
    """
    settings = config.settings
    estimator = estimator or RunEstimator.from_options(config.device, config.precision)
    models = [
        find_model_info(name, needs_unet=settings.needs_unet, vae=settings.vae)
        for name in config.model_names
    ]
    if not settings.needs_unet:
        models = [model.extract_vae() for model in models]
    scale = min(1, config.max_size / max(size)) if config.max_size else 1
    size = round(size[0] * scale), round(size[1] * scale)
    face = Face(size[0] / 2, size[1] / 2, min(size) / 3)
    summaries = [summarize_image(size, [face], _get_resolution(models), settings)] * image_count
    batches = [summaries[batch] for batch in split_into_batches([size] * image_count)]
    return estimator.estimate_protection(batches, models, settings, config.class_name)


def summarize_image(
    size: tuple[int, int], faces: Sequence[Face], resolution: int, settings: Settings
) -> ImageSummary:
    """Return what the perturbation of an image would cost, without decoding the image.

    Args:
        size: The image's width and height.
        faces: Its faces. They are ignored unless `settings` detect faces.
        resolution: The training size.
        settings: The algorithm's settings.
    """
    head_count = 0
    if settings.upload.zoom and settings.upload.head_crops:
        head_count = sum(compute_head_box(face, size) is not None for face in faces)
    frame_width, frame_height = frame_size = compute_training_size(size, resolution)
    width, height = min(frame_size, size)  # of the perturbation, which is never upsampled
    region_pixel_count = frame_width * frame_height + head_count * resolution**2
    matrix_size = frame_width * width + frame_height * height  # a region's resampling matrices
    matrix_size += head_count * resolution * (width + height)
    byte_count = _PATTERN_BYTES_PER_PIXEL * width * height + 4 * matrix_size
    return ImageSummary(
        pixel_count=size[0] * size[1],
        view_count=count_views(frame_size, head_count, settings),
        region_pixel_count=region_pixel_count,
        face_count=len(faces) if settings.detects_faces else None,
        perturbation_bytes=byte_count + _REGION_BYTES_PER_PIXEL * region_pixel_count,
    )


def _read_and_check_model(name: str, settings: Settings) -> ModelInfo:
    model = read_model_info(name, needs_unet=settings.needs_unet, vae=settings.vae)
    if not settings.needs_unet:
        model = model.extract_vae()
    check_single_file(name, [part for part in model.configs if part != "vae" or not settings.vae])
    if settings.vae:
        check_single_file(settings.vae, ["vae"])
    return model


def _get_resolution(models: Sequence[ModelInfo]) -> int:
    return max((model.resolution for model in models), default=FACE_SIZE)
