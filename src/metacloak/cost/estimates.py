"""The FLOPs, time and memory of a run, from a model's configs and the device's throughput."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from metacloak.cloak.schedule import MAX_VIEW_COUNT, split_into_groups
from metacloak.config.objectives import IDENTITY
from metacloak.config.settings import Settings
from metacloak.config.training import TrainingConfig
from metacloak.config.victims import VictimConfig
from metacloak.cost import image_costs, memory
from metacloak.cost.model_info import ModelInfo, find_model_info
from metacloak.cost.pass_costs import ModelCost, PassCost
from metacloak.cost.throughput import Throughput, measure_throughput
from metacloak.cost.workloads import count_face_steps, count_protection_steps
from metacloak.diffusion.class_images import get_class_batch_size, list_class_image_paths
from metacloak.diffusion.devices import choose_device, choose_dtype, choose_micro_batch
from metacloak.diffusion.winograd import prefers_winograd

_VICTIM_SAMPLING_BATCH_SIZE = 8


class ImageSummary(NamedTuple):
    """What the cost of one image depends on."""

    pixel_count: int
    view_count: int
    """In each step."""
    region_pixel_count: int
    """Of its frame and its head crops, at the training size."""
    face_count: int | None
    """None if faces are not detected."""
    perturbation_bytes: int


class RunEstimate(NamedTuple):
    """The cost of protecting a set of images."""

    flops: int
    """Of the diffusion models and the VAEs, with the class images that are not cached."""
    seconds: float
    """From reading the inputs to writing the outputs, without downloads."""
    peak_memory_bytes: int
    """Of the tensors on the device."""
    shortage: str | None
    """Why the surrogates would not fit in the host's memory."""


@dataclass(frozen=True)
class RunEstimator:
    """Estimates runs on one device and at one precision.

    Attributes:
        micro_batch_size: Replaces what the device's free memory allows. 0 is one image at a time
            with gradient checkpointing.
        throughput: Replaces the result of `measure_throughput`.
    """

    device: torch.device
    dtype: torch.dtype
    micro_batch_size: int | None = None
    throughput: Throughput | None = None

    @classmethod
    def from_options(cls, device_name: str, precision: str) -> RunEstimator:
        """Return the estimator for the options `device` and `precision`."""
        device = choose_device(device_name)
        return cls(device, choose_dtype(device, precision))

    def estimate_protection(
        self,
        batches: Sequence[Sequence[ImageSummary]],
        models: Sequence[ModelInfo],
        settings: Settings,
        class_name: str,
    ) -> RunEstimate:
        """Return the cost of a protection run.

        Args:
            batches: The images that are optimized together.
            models: What the run loads: pipelines, or their VAEs alone.
            settings: The algorithm's settings.
            class_name: Selects the class images, which may be cached.
        """
        if not batches:
            return RunEstimate(0, 0, 0, None)
        groups = [group for batch in batches for group in split_into_groups(batch)]
        view_count = min(max(sum(i.view_count for i in group) for group in groups), MAX_VIEW_COUNT)
        work, memory_uses = PassCost(), []
        for model in models:
            cost = self.configure_model(model, settings.trains_fully)
            work += self.count_class_images(model, settings.surrogate_training, class_name)
            for batch in batches:
                work += _count_batch(batch, cost, settings)
            memory_uses.append(
                memory.estimate_memory(model, cost, settings, view_count, self.device, self.dtype)
            )
        images = [image for batch in batches for image in batch]
        face_count = sum(image.face_count or 0 for image in images)
        if IDENTITY in settings.terms and face_count:
            memory_uses.append(memory.MemoryUse(0, memory.FACE_BATCH_BYTES))

        peak_bytes = sum(use.persistent_bytes for use in memory_uses)
        peak_bytes += max((use.transient_bytes for use in memory_uses), default=0)
        peak_bytes += max(sum(image.perturbation_bytes for image in group) for group in groups)
        seconds = self.estimate_seconds(work + count_face_steps(face_count, settings))
        seconds += self.estimate_load_seconds(models, settings.trains_fully, len(batches))
        are_miniatures = IDENTITY not in settings.terms and all(m.miniature for m in models)
        uses_haar = settings.face_detector == "haar" if settings.face_detector else are_miniatures
        seconds += sum(_estimate_image_seconds(image, settings, uses_haar) for image in images)
        shortage = memory.check_pool_memory(models, self.device, settings)
        return RunEstimate(round(work.flops), seconds, peak_bytes, shortage)

    def configure_model(self, model: ModelInfo, is_trainable: bool) -> ModelCost:
        """Return the counts of `model` as it would run here; in float32 if it `is_trainable`."""
        size = self.micro_batch_size
        if size is None:
            weight_bytes = memory.count_weight_bytes(model, self.dtype, is_trainable)
            size = choose_micro_batch(
                self.device,
                model.resolution,
                weight_bytes,
                dtype=self.dtype,
                has_unet=model.has_unet,
            )
        return replace(
            model.cost,
            uses_winograd=prefers_winograd(self.device, self.dtype),
            is_trainable=is_trainable,
            gradient_checkpointing=size == 0,
            micro_batch_size=max(size, 1),
        )

    def count_class_images(
        self, model: ModelInfo, training: TrainingConfig, class_name: str
    ) -> PassCost:
        """Return the work on `model` of the uncached images of `class_name` for `training`."""
        unet_dtype = torch.float32 if training.trains_all_weights else self.dtype
        numerics = self.device, self.dtype, unet_dtype
        paths = list_class_image_paths(
            model.fingerprint or "", model.resolution, *numerics, class_name, training
        )
        batch_size = get_class_batch_size(model.resolution)
        batch = model.cost.count_sampling(training.sampling_steps, batch_size)
        return batch * sum(not path.exists() for path in paths)

    def estimate_load_seconds(
        self, models: Sequence[ModelInfo], is_trainable: bool, load_count: int = 1
    ) -> float:
        """Return the time of `load_count` loads of `models`, and of any import they need."""
        weight_bytes = sum(memory.count_weight_bytes(m, self.dtype, is_trainable) for m in models)
        seconds = load_count * weight_bytes * image_costs.LOAD_SECONDS_PER_BYTE
        if models and "diffusers.models.autoencoders" not in sys.modules:
            seconds += image_costs.LIBRARY_IMPORT_SECONDS
        return seconds * image_costs.measure_host_slowdown()

    def estimate_seconds(self, cost: PassCost) -> float:
        """Return the time of `cost` on the device."""
        throughput = self.throughput or measure_throughput(self.device, self.dtype)
        return throughput.estimate_seconds(cost)


def estimate_victim_seconds(
    model_name: str,
    victim: VictimConfig,
    prompt_count: int,
    device: str = "auto",
    precision: str = "auto",
    *,
    trains: bool = True,
) -> float:
    """Return the time to fine-tune and sample one victim, without its class images.

    Args:
        model_name: The pipeline. For an alias, nothing is downloaded.
        victim: The training and sampling settings.
        prompt_count: The number of prompts to sample.
        device: As the option of that name.
        precision: As the option of that name.
        trains: False for the untrained baseline.
    """
    estimator, training = RunEstimator.from_options(device, precision), victim.training
    model = find_model_info(model_name, needs_unet=True)
    cost = estimator.configure_model(model, training.trains_all_weights)
    batch_size = min(victim.pictures, _VICTIM_SAMPLING_BATCH_SIZE)
    work = cost.count_sampling(victim.sampling_steps, batch_size)
    work *= prompt_count * victim.pictures / batch_size
    if trains:
        work += cost.count_training_step(training) * victim.steps
        work += cost.count_encoding(training.class_image_count)
    return estimator.estimate_seconds(work)


def estimate_class_image_seconds(
    model_name: str,
    training: TrainingConfig,
    class_name: str,
    device: str = "auto",
    precision: str = "auto",
) -> float:
    """Return the time to generate the class images that `training` needs and the cache lacks.

    The other arguments are as for `estimate_victim_seconds`.
    """
    estimator = RunEstimator.from_options(device, precision)
    model = find_model_info(model_name, needs_unet=True)
    return estimator.estimate_seconds(estimator.count_class_images(model, training, class_name))


def estimate_seconds_per_cost(
    model_name: str, device: str = "auto", precision: str = "auto"
) -> float:
    """Return the time of one TFLOP of a `Workload`, for the paper's mix of steps on four images.

    The arguments are as for `estimate_victim_seconds`.
    """
    estimator = RunEstimator.from_options(device, precision)
    cost = estimator.configure_model(find_model_info(model_name, needs_unet=True), False)
    throughput = measure_throughput(estimator.device, estimator.dtype)
    return throughput.estimate_seconds_per_cost(cost, Settings(), view_count=4)


def _count_batch(batch: Sequence[ImageSummary], model: ModelCost, settings: Settings) -> PassCost:
    steps = count_protection_steps([image.view_count for image in batch], settings, model)
    encoding_count = float(settings.surrogate_training.class_image_count)
    if "shift" in settings.terms:  # it encodes each clean region once
        encoding_count += sum(image.region_pixel_count for image in batch) / model.resolution**2
    return sum((group.total_cost for group in steps.values()), model.count_encoding(encoding_count))


def _estimate_image_seconds(image: ImageSummary, settings: Settings, uses_haar: bool) -> float:
    pixel_count = image.pixel_count
    seconds = image_costs.estimate_read_seconds(pixel_count)
    if image.face_count is not None:
        seconds += image_costs.estimate_detection_seconds(pixel_count, image.face_count, uses_haar)
    seconds += image_costs.estimate_setup_seconds(pixel_count, image.region_pixel_count)
    return seconds + image_costs.estimate_write_seconds(pixel_count, settings.format)
