"""Fine-tune a model as an attacker would, and sample it. The weights are never stored."""

import gc
from collections.abc import Generator, Sequence
from functools import partial

import torch
from PIL import Image

from metacloak.config.victims import NO_TRANSFORMS, VictimConfig
from metacloak.cost.workloads import get_victim_workloads
from metacloak.diffusion.class_images import ClassImages
from metacloak.diffusion.devices import choose_dtype
from metacloak.diffusion.loading import load_model
from metacloak.diffusion.trainer import Trainer, TrainingImages
from metacloak.imaging.transforms import image_to_tensor, sample_trainer_transform, tensor_to_image
from metacloak.progress import Operation, Progress, ProgressTracker


class VictimTrainer:
    """One attacker, with a new copy of the model that `run` modifies."""

    def __init__(
        self,
        model_name: str,
        device: torch.device,
        victim: VictimConfig,
        class_name: str,
        precision: str = "auto",
    ) -> None:
        """Load the model.

        Args:
            model_name: The model to fine-tune.
            device: Where it runs.
            victim: The training and sampling settings.
            class_name: The subject's class.
            precision: The name of the model's data type, or auto.
        """
        gc.collect()  # the previous victim's hooks form reference cycles, which hold its memory
        trainable, dtype = victim.training.trains_all_weights, choose_dtype(device, precision)
        self.model = load_model(model_name, device, trainable=trainable, dtype=dtype)
        self._victim, self._class_name = victim, class_name
        self._class_images = ClassImages(self.model, class_name, victim.training)
        self._batch_size = min(victim.pictures, 16 if self.model.resolution <= 128 else 4)

    def run(
        self,
        images: Sequence[Image.Image],
        prompts: Sequence[str],
        seed: int,
        progress: ProgressTracker,
    ) -> Operation[Image.Image]:
        """Train on `images`, if there are any, and return a grid with a row for each prompt.

        The short side of each image must be the model's resolution. The sampling noise depends
        only on `seed`, so the results for clean and protected images are paired.
        """
        workloads = get_victim_workloads(
            self._victim,
            len(prompts),
            trains=bool(images),
            batch_size=self._batch_size,
            class_batch_count=self._class_images.count_missing_batches(),
            class_batch_size=self._class_images.batch_size,
        )
        progress.set_workloads(workloads)
        yield progress.report()
        if images:
            yield from self._fine_tune(images, seed, progress)
        return (yield from self._sample_grid(prompts, seed, progress))

    def _fine_tune(
        self, images: Sequence[Image.Image], seed: int, progress: ProgressTracker
    ) -> Generator[Progress]:
        training, generator = self._victim.training, torch.Generator().manual_seed(seed)
        class_moments = yield from self._class_images.encode(progress)
        trainer = Trainer(self.model, training, self._class_name, class_moments, generator)
        training_images = self._prepare_images(images, generator)
        for _ in range(self._victim.steps):
            trainer.step(training_images, generator)
            yield progress.advance("training step")

    def _prepare_images(
        self, images: Sequence[Image.Image], generator: torch.Generator
    ) -> TrainingImages:
        """Return a sampler for each image, or the encoded images if no step transforms them."""
        side_length = self.model.resolution
        if self._victim.centre_crop:
            images = [_crop_center(image, side_length) for image in images]
        elif self._victim.fixed_crop:
            images = [_crop_randomly(image, side_length, generator) for image in images]
        tensors = [image_to_tensor(image) for image in images]
        are_square = all(image.size == (side_length, side_length) for image in images)
        if self._victim.transforms == NO_TRANSFORMS and are_square:
            return torch.cat([self.model.encode(tensor[None]) for tensor in tensors])
        return [partial(self._sample_view, tensor) for tensor in tensors]

    def _sample_view(self, image: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        return sample_trainer_transform(
            image.to(self.model.device), self._victim.transforms, generator
        )

    def _sample_grid(
        self, prompts: Sequence[str], seed: int, progress: ProgressTracker
    ) -> Operation[Image.Image]:
        victim, generator = self._victim, torch.Generator().manual_seed(seed)
        rows = []
        for prompt in prompts:
            row: list[torch.Tensor] = []
            while len(row) < victim.pictures:
                count = min(self._batch_size, victim.pictures - len(row))
                row.extend(
                    self.model.sample_images(prompt, count, victim.sampling_steps, generator)
                )
                yield progress.advance("sampling batch")
            rows.append(torch.cat(row, dim=-1))
        return tensor_to_image(torch.cat(rows, dim=-2))


def _crop_center(image: Image.Image, side_length: int) -> Image.Image:
    left, top = ((length - side_length) // 2 for length in image.size)
    return image.crop((left, top, left + side_length, top + side_length))


def _crop_randomly(image: Image.Image, side_length: int, generator: torch.Generator) -> Image.Image:
    left, top = (
        int(torch.randint(length - side_length + 1, (), generator=generator))
        for length in image.size
    )
    return image.crop((left, top, left + side_length, top + side_length))
