"""The stage functions. Each depends only on its arguments, so it can run on any machine.

The positional arguments are a `ProgressTracker` and the outputs of the stage's dependencies.
"""

import itertools
from collections.abc import Mapping, Sequence
from functools import cache

import torch
from PIL import Image

from metacloak.config.victims import VictimConfig
from metacloak.cost.estimates import estimate_seconds_per_cost
from metacloak.diffusion.devices import choose_device, translate_oom_errors
from metacloak.diffusion.loading import get_model_revision
from metacloak.errors import ModelError
from metacloak.evaluation.stage_cache import StageOutput
from metacloak.evaluation.subject import Subject
from metacloak.evaluation.victim import VictimTrainer
from metacloak.imaging.distortion import measure_mean_distortion
from metacloak.imaging.grids import split_image_grid
from metacloak.imaging.reader import InputImage
from metacloak.imaging.transforms import resize_short_side
from metacloak.imaging.writer import get_output_format
from metacloak.metrics.evaluator import MetricEvaluator, load_subject_evaluator
from metacloak.progress import Operation, ProgressTracker
from metacloak.protection.config import CloakConfig
from metacloak.protection.runner import run_optimization
from metacloak.purifiers.pipeline import PurifierPipeline
from metacloak.purifiers.specs import PurifierChain


def protect_images(
    progress: ProgressTracker,
    *,
    subject: Subject,
    config: CloakConfig,
    revisions: Mapping[str, str],
) -> Operation[StageOutput]:
    """Cloak the subject's training images. `revisions` has the expected one for each model."""
    for name, revision in revisions.items():
        _verify_revision(name, revision)
    settings, images = config.settings, subject.training_images
    references = subject.extra_images if settings.reference else ()
    result = yield from run_optimization(images, config, progress, references=references)
    output_format = get_output_format(settings.format, settings.quality)
    protected_images = [
        output_format.encode_and_decode(perturbation.apply_to_image(image.load_pixels()))
        for perturbation, image in zip(result.perturbations, images, strict=True)
    ]
    metadata = {"seconds": result.seconds, "device": result.device}
    return StageOutput(protected_images, _measure_cloaks(subject, protected_images) | metadata)


def import_protected_images(
    progress: ProgressTracker, *, subject: Subject, images: Sequence[InputImage]
) -> Operation[StageOutput]:
    """Return `images`, which are protected copies of the subject's training images."""
    yield progress.report()
    protected_images = [image.load_pixels() for image in images]
    return StageOutput(protected_images, _measure_cloaks(subject, protected_images))


def purify_images(
    progress: ProgressTracker,
    protected: StageOutput | None = None,
    *,
    subject: Subject,
    protected_count: int,
    chain: PurifierChain,
    pipeline: PurifierPipeline,
    resampler: str,
    seed: int,
) -> Operation[StageOutput]:
    """Apply `chain` to the training images, and resize them as a victim with `resampler` does.

    The first `protected_count` images are taken from `protected`.
    """
    yield progress.report()
    protected_images = protected.images[:protected_count] if protected else []
    clean_images = (image.load_pixels() for image in subject.training_images[protected_count:])
    purified = pipeline.iter_purified(itertools.chain(protected_images, clean_images), chain, seed)
    resampling = Image.Resampling[resampler.upper()]
    with translate_oom_errors("another purifier"):
        resized = [resize_short_side(image, pipeline.resolution, resampling) for image in purified]
    return StageOutput(resized, {})


@torch.inference_mode(False)  # enables gradients, whatever the caller does between events
def fine_tune_victim(
    progress: ProgressTracker,
    training: StageOutput | None = None,
    *,
    subject: Subject,
    model_name: str,
    revision: str,
    victim: VictimConfig,
    seed: int,
    device: str,
    precision: str,
) -> Operation[StageOutput]:
    """Return a grid of samples from the model, after fine-tuning on `training` if it is given."""
    _verify_revision(model_name, revision)
    with translate_oom_errors("the victim lora"):
        torch_device = choose_device(device)
        trainer = VictimTrainer(model_name, torch_device, victim, subject.class_name, precision)
        images = training.images if training else []
        grid = yield from trainer.run(images, subject.prompts, seed, progress)
    return StageOutput([grid], {"side": trainer.model.resolution, "device": str(torch_device)})


def score_images(
    progress: ProgressTracker,
    generated: StageOutput,
    *,
    subject: Subject,
    metric_sources: Mapping[str, str],
    evaluator: MetricEvaluator | None,
) -> Operation[StageOutput]:
    """Score a victim's samples. Without an `evaluator`, load the metrics in `metric_sources`."""
    yield progress.report()
    if evaluator is None:
        evaluator = load_subject_evaluator(metric_sources, subject.references, subject.class_name)
    if evaluator.sources != metric_sources:
        found = evaluator.unavailable or evaluator.sources
        raise ModelError(f"Expected the metrics {metric_sources}, but this machine has {found}.")
    images = split_image_grid(generated.images[0], generated.metadata["side"])
    return StageOutput([], {"scores": evaluator.score_images(images)})


def measure_device(
    progress: ProgressTracker, *, model_name: str, device: str, precision: str
) -> Operation[StageOutput]:
    """Return the name of the device and its `seconds_per_cost` for `model_name`."""
    yield progress.report()
    torch_device = choose_device(device)
    seconds_per_cost = estimate_seconds_per_cost(model_name, device, precision)
    return StageOutput([], {"seconds_per_cost": seconds_per_cost, "device": str(torch_device)})


def _measure_cloaks(subject: Subject, protected_images: Sequence[Image.Image]) -> dict[str, object]:
    """Return the mean PSNR and SSIM, or nothing if another tool changed an image's size."""
    pairs = list(zip(subject.training_images, protected_images, strict=True))
    if any(original.size != protected.size for original, protected in pairs):
        return {}
    distortion = measure_mean_distortion((original.load_pixels(), copy) for original, copy in pairs)
    return {"psnr": distortion.psnr, "ssim": distortion.ssim}


@cache  # an exception is not cached
def _verify_revision(model_name: str, expected: str) -> None:
    actual = get_model_revision(model_name)
    if actual != expected:
        raise ModelError(
            f"Expected revision {expected} of {model_name}, but this machine has {actual}."
        )
