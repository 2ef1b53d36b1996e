"""Class images for prior preservation. The untuned model generates them once, into the cache."""

from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from metacloak.cache import (
    compute_digest,
    get_cache_directory,
    load_cached_image,
    save_cached_image,
)
from metacloak.config.training import TrainingConfig
from metacloak.diffusion.model import LatentDiffusionModel
from metacloak.diffusion.prompts import make_class_prompt
from metacloak.imaging.transforms import image_to_tensor, tensor_to_image
from metacloak.progress import Operation, ProgressTracker

CACHE_SUBDIRECTORY = "class-images-1"


class ClassImages:
    """Each batch is stored as one PNG row, and is generated with its index as the seed.

    So no batch depends on the run, and a warm cache gives the same pixels as a cold one.
    """

    def __init__(
        self, model: LatentDiffusionModel, class_name: str, training: TrainingConfig
    ) -> None:
        """`training` sets the number of images of `class_name`, and their sampling steps."""
        self._model, self._prompt, self._training = model, make_class_prompt(class_name), training
        self.count = training.class_image_count
        self.batch_size = get_class_batch_size(model.resolution)
        self._paths = list_class_image_paths(
            model.metadata.fingerprint,
            model.resolution,
            model.device,
            model.dtype,
            model.unet.dtype,
            class_name,
            training,
        )

    def count_missing_batches(self) -> int:
        """Return the number of batches that are not cached."""
        return sum(not path.exists() for path in self._paths)

    def encode(self, progress: ProgressTracker) -> Operation[list[Tensor]]:
        """Return each image's posterior moments. Advances `progress` for each generated batch."""
        moments: list[Tensor] = []
        for seed, path in enumerate(self._paths):
            row = load_cached_image(path)
            if row is None:
                row = self._generate_batch(seed)
                save_cached_image(row, path)
                yield progress.advance("class image")
            images = torch.stack(image_to_tensor(row).chunk(self.batch_size, dim=-1))
            moments.extend(self._model.encode(images).cpu())
        return moments[: self.count]

    def _generate_batch(self, seed: int) -> Image.Image:
        generator, step_count = torch.Generator().manual_seed(seed), self._training.sampling_steps
        images = self._model.sample_images(self._prompt, self.batch_size, step_count, generator)
        return tensor_to_image(torch.cat(list(images), dim=-1))


def get_class_batch_size(resolution: int) -> int:
    """Return the class images in one cached file, for a model of `resolution` pixels."""
    return 8 if resolution <= 128 else 1


def list_class_image_paths(
    fingerprint: str,
    resolution: int,
    device: torch.device,
    dtype: torch.dtype,
    unet_dtype: torch.dtype,
    class_name: str,
    training: TrainingConfig,
) -> list[Path]:
    """Return the cache path of each batch, whether or not it exists.

    Args:
        fingerprint: That of the model's metadata.
        resolution: The model's resolution.
        device: The device that generates the images.
        dtype: The data type of computation.
        unet_dtype: The data type of the UNet's weights.
        class_name: What the images show.
        training: Sets the number of images and of sampling steps.
    """
    prompt, numerics = make_class_prompt(class_name), (device.type, dtype, unet_dtype)
    key = compute_digest(fingerprint, prompt, training.sampling_steps, numerics)
    directory = get_cache_directory() / CACHE_SUBDIRECTORY / key
    start_indices = range(0, training.class_image_count, get_class_batch_size(resolution))
    return [directory / f"{index}.png" for index in start_indices]
