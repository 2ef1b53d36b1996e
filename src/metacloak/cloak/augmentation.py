"""Render views g(x') of the protected images. Each operator processes a whole batch of views."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from metacloak.cloak.batch import PerturbationBatch
from metacloak.cloak.batch_cache import BatchCache
from metacloak.cloak.jpeg_simulation import simulate_jpeg, simulate_output_encoding
from metacloak.cloak.perturbation import Perturbation
from metacloak.cloak.schedule import count_views
from metacloak.cloak.validation import validate_plugin_output
from metacloak.cloak.views import View, sample_views
from metacloak.config.objectives import TRANSFORMS, ObjectiveSpec
from metacloak.config.settings import Settings
from metacloak.diffusion.autoencoder import Autoencoder
from metacloak.diffusion.trainer import ImageSampler
from metacloak.imaging.transforms import (
    apply_square_transforms,
    compute_training_size,
    copy_to_device,
    resize_tensor,
    sample_trainer_transform,
)
from metacloak.registry import resolve_function


def count_views_per_step(perturbation: Perturbation) -> int:
    """Return the number of views of `perturbation` in one step."""
    size = perturbation.full_region.clean.shape[1:]
    return count_views(size, len(perturbation.head_regions), perturbation.settings)


def sample_view_batch(
    batch: PerturbationBatch[Any],
    image_indices: Sequence[int],
    model: Autoencoder,
    objective: ObjectiveSpec,
    generator: Generator,
) -> tuple[Tensor, Tensor]:
    """Return random views of the protected images, and the matching references of the originals.

    Args:
        batch: The perturbations.
        image_indices: The index in `batch` of each view's image.
        model: The model whose inputs the views are.
        objective: Its `reference` names the kind of the references.
        generator: The source of randomness.
    """
    views = sample_views(batch.perturbations, image_indices, model.resolution, generator)
    if objective.reference == "latents":
        references = render_clean_latents(batch, views, model)
    elif objective.reference == "images":  # the copy repeats the draws of extra transforms
        references = render_views(batch, views, model, generator.clone_state(), clean=True)
    else:
        references = torch.empty(len(views), 0, device=batch.device)
    return render_views(batch, views, model, generator), references


def render_views(
    batch: PerturbationBatch[Any],
    views: Sequence[View],
    model: Autoencoder,
    generator: Generator,
    *,
    clean: bool = False,
) -> Tensor:
    """Return `views` as NCHW images, differentiable in `batch.delta`.

    Args:
        batch: The perturbations.
        views: From `sample_views`.
        model: Gives the output's resolution.
        generator: Passed to the transforms in `Settings.extra_transforms`.
        clean: Whether to render the originals instead.
    """
    settings = batch.settings
    images = batch.render_windows([view.window for view in views], clean=clean)
    scale = min(item.downscale_factor for item in batch.perturbations)  # has the largest error
    images = simulate_output_encoding(images, settings.format, settings.quality, scale)
    images = apply_square_transforms(images, [view.crop for view in views])
    images = _apply_upload_jpeg(images, views)
    images = _apply_trainer_transforms(images, views, model, settings.transforms.blur_kernel)
    if not settings.extra_transforms:
        return images
    return torch.stack([_apply_extra_transforms(image, settings, generator) for image in images])


def render_clean_latents(
    batch: PerturbationBatch[Any], views: Sequence[View], model: Autoencoder
) -> Tensor:
    """Return the latents of the originals in `batch` under `model`, cropped and flipped as `views`.

    This approximates encoding the transformed originals, which would add half to a step's cost.
    """
    latents = batch.render_latent_windows([view.window for view in views], model)
    latents = apply_square_transforms(latents, [view.crop for view in views])
    latents = _apply_trainer_transforms(latents, views, model, blur_kernel=1)
    return F.avg_pool2d(latents, model.vae_scale_factor)


def make_view_sampler(
    cache: BatchCache, perturbation: Perturbation, model: Autoencoder, *, clean: bool = False
) -> ImageSampler:
    """Return a sampler of training images for a surrogate.

    Args:
        cache: Provides the current pattern at each call.
        perturbation: That of the image, in `cache`.
        model: The surrogate.
        clean: Whether to sample the original instead.
    """

    def sample_image(generator: Generator) -> Tensor:
        batch, index = cache.load_containing(perturbation, model.device)
        views = sample_views(batch.perturbations, [index], model.resolution, generator)
        return render_views(batch, views, model, generator, clean=clean)[0]

    return sample_image


def make_static_view_sampler(image: Tensor, model: Autoencoder, settings: Settings) -> ImageSampler:
    """Return a sampler of the fixed CHW `image` for `model`, with the transforms of `settings`."""
    size = compute_training_size((image.shape[1], image.shape[2]), model.resolution)

    def sample_image(generator: Generator) -> Tensor:
        resized = resize_tensor(image.to(model.device), size)
        view = sample_trainer_transform(resized, settings.transforms, generator)
        return _apply_extra_transforms(view, settings, generator)

    return sample_image


def _apply_upload_jpeg(images: Tensor, views: Sequence[View]) -> Tensor:
    qualities = {index: view.jpeg_quality for index, view in enumerate(views) if view.jpeg_quality}
    if not qualities:
        return images
    indices = copy_to_device(torch.tensor(list(qualities)), images.device)
    compressed = simulate_jpeg(images.index_select(0, indices), list(qualities.values()))
    return images.index_copy(0, indices, compressed)


def _apply_trainer_transforms(
    images: Tensor, views: Sequence[View], model: Autoencoder, blur_kernel: int
) -> Tensor:
    images = resize_tensor(images, (model.resolution, model.resolution))
    return apply_square_transforms(images, [view.trainer_transform for view in views], blur_kernel)


def _apply_extra_transforms(image: Tensor, settings: Settings, generator: Generator) -> Tensor:
    for name in settings.extra_transforms:
        output = resolve_function(TRANSFORMS[name].function)(image, generator)
        image = validate_plugin_output(f"transform {name}", output, image, image.shape)
    return image
