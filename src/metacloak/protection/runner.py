"""Load the models and run the optimizer on one batch of images, with checkpoints."""

import time
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from metacloak.cache import KEY_VERSION, compute_digest
from metacloak.cloak.additive_perturbation import AdditivePerturbation
from metacloak.cloak.algorithm import CloakOptimizer
from metacloak.cloak.augmentation import count_views_per_step
from metacloak.cloak.color_perturbation import ColorPerturbation
from metacloak.cloak.face_analysis import FaceAnalysis
from metacloak.cloak.face_perturbation import FacePerturbation
from metacloak.cloak.identity import IdentityObjective
from metacloak.cloak.perturbation import Perturbation
from metacloak.cloak.schedule import split_into_groups
from metacloak.cloak.surrogate_pool import SurrogatePool
from metacloak.config.adaptation import is_miniature
from metacloak.config.objectives import IDENTITY
from metacloak.config.settings import Settings
from metacloak.cost.memory import check_pool_memory
from metacloak.cost.model_info import read_model_info
from metacloak.cost.throughput import measure_seconds_per_cost
from metacloak.cost.workloads import get_protection_workloads
from metacloak.diffusion.autoencoder import Autoencoder
from metacloak.diffusion.class_images import ClassImages
from metacloak.diffusion.devices import choose_device, choose_dtype, translate_oom_errors
from metacloak.diffusion.loading import load_autoencoder, load_model
from metacloak.diffusion.model import LatentDiffusionModel
from metacloak.errors import InputError, ModelError
from metacloak.faces.alignment import FACE_SIZE
from metacloak.faces.recognition import FaceRecognizer
from metacloak.imaging.reader import InputImage
from metacloak.imaging.transforms import make_training_tensor
from metacloak.progress import Operation, Progress, ProgressTracker
from metacloak.protection.checkpoint import Checkpoint
from metacloak.protection.config import CloakConfig


class OptimizationResult(NamedTuple):
    perturbations: list[Perturbation]
    resolution: int
    miniature: bool
    device: str
    seconds: float
    """The time of the algorithm, without model loading and class images."""


@torch.inference_mode(False)  # enables gradients, whatever the caller does between events
def run_optimization(
    images: Sequence[InputImage],
    config: CloakConfig,
    progress: ProgressTracker,
    *,
    references: Sequence[InputImage] = (),
    protected_images: Sequence[InputImage] = (),
    checkpoint_path: Path | None = None,
    analysis: FaceAnalysis | None = None,
) -> Operation[OptimizationResult]:
    """Compute a perturbation for each of `images`, at the largest resolution of the models.

    Args:
        images: The originals.
        config: The models and the settings.
        progress: Receives the workloads and the steps.
        references: Other clean images of the subject, for `settings.reference`.
        protected_images: Finished images of the subject, on which surrogates also train.
        checkpoint_path: The file to resume from and to save to.
        analysis: The faces of at least `images`. By default they are detected here.
    """
    settings, device = config.settings, choose_device(config.device)
    analysis = analysis or analyze_faces(images, config)
    with translate_oom_errors("the preset standard or laptop"):
        if settings.trains_fully:
            infos = [read_model_info(name, needs_unet=True) for name in config.model_names]
            if memory_error := check_pool_memory(infos, device, settings):
                raise ModelError(memory_error)
        models = [_load_model(name, device, config) for name in config.model_names]
        resolution = get_resolution(models)
        perturbations = []
        for image in images:
            yield progress.report("preparing")
            perturbations += make_perturbations([image], resolution, settings, analysis)
        identity_objective = _make_identity_objective(images, perturbations, analysis, settings)
        class_images = [_open_class_images(model, config) for model in models]
        missing_count = sum(item.count_missing_batches() for item in class_images if item)
        _plan_progress(progress, models, perturbations, config, missing_count)
        progress.device = str(device)

        checkpoint = None
        if checkpoint_path:
            fingerprints: list[object] = [model.metadata.fingerprint for model in models]
            if identity_objective:  # the faces determine the shapes of their perturbations
                fingerprints += [analysis.get_faces(image) for image in images]
            checkpoint = Checkpoint(checkpoint_path, compute_digest(KEY_VERSION, fingerprints))
        saved = checkpoint.load() if checkpoint else None
        if saved:
            progress.completed_counts.update(saved.unit_counts)
            yield progress.report("loading", "Resuming from the last checkpoint.")

        generator, pools = torch.Generator().manual_seed(config.resolve_seed()), []
        for model, item in zip(models, class_images, strict=True):
            moments = []
            if item:
                yield progress.report("class images")
                moments = yield from item.encode(progress)
            pools.append(SurrogatePool(model, settings, config.class_name, moments, generator))
        optimizer = CloakOptimizer(
            pools,
            perturbations,
            settings,
            generator,
            progress,
            reference_images=_make_tensors(references, resolution),
            protected_images=_make_tensors(protected_images, resolution),
            identity_objective=identity_objective,
        )
        if saved:
            optimizer.load_state_dict(saved.state)
            del saved  # full surrogates take gigabytes
        start_time = time.monotonic()
        events = _run_algorithm(optimizer, settings, progress)
        yield from (
            _save_checkpoints(events, optimizer, checkpoint, progress) if checkpoint else events
        )
        seconds = time.monotonic() - start_time
    can_change = models and any(item.is_free.any() for item in perturbations)
    if can_change and not any(item.delta.any() for item in perturbations):
        raise InputError(
            f"The objective {settings.objective} gave no gradient, so nothing is cloaked.",
            hint="If it is flat at the original, add `settings.random_start=1`.",
        )
    perturbations = [perturbation.cpu() for perturbation in perturbations]
    return OptimizationResult(
        perturbations, resolution, are_miniatures(models), str(device), seconds
    )


def analyze_faces(
    images: Sequence[InputImage], config: CloakConfig, detect_only: bool = False
) -> FaceAnalysis:
    """Find the faces in `images` and, unless `detect_only`, what the identity objective needs."""
    settings, recognizer = config.settings, None
    detector_name = settings.face_detector or "yunet"
    if IDENTITY not in settings.terms:
        if not settings.face_detector and all(map(is_miniature, config.model_names)):
            detector_name = "haar"  # a miniature works offline
    elif not detect_only:
        recognizer = FaceRecognizer(settings.face_model, choose_device(config.device))
    return FaceAnalysis(images, settings, detector_name, recognizer)


def make_perturbations(
    images: Iterable[InputImage], resolution: int, settings: Settings, analysis: FaceAnalysis
) -> list[Perturbation]:
    """Return a zero perturbation for each of `images`, for a trainer at `resolution`."""
    perturbation_class = ColorPerturbation if settings.colour_bound else AdditivePerturbation
    return [
        perturbation_class(image.load_pixels(), resolution, settings, analysis.get_faces(image))
        for image in images
    ]


def get_resolution(models: Sequence[Autoencoder]) -> int:
    """Return the largest training size of `models`; without any, the recognizer's input size."""
    return max((model.resolution for model in models), default=FACE_SIZE)


def are_miniatures(models: Sequence[Autoencoder]) -> bool:
    return bool(models) and all(model.metadata.miniature for model in models)


def _run_algorithm(
    optimizer: CloakOptimizer, settings: Settings, progress: ProgressTracker
) -> Generator[Progress]:
    if settings.pool_steps or settings.timestep_search:
        yield progress.report("pool")
    yield from optimizer.initialize_pools()
    yield progress.report("crafting")
    yield from optimizer.optimize_perturbations()


def _save_checkpoints(
    events: Iterable[Progress],
    optimizer: CloakOptimizer,
    checkpoint: Checkpoint,
    progress: ProgressTracker,
) -> Generator[Progress]:
    """Yield `events`, saving when a checkpoint is due and at the end. A failure is not fatal."""
    has_failed = False

    def save_checkpoint() -> Generator[Progress]:
        nonlocal has_failed
        try:
            checkpoint.save(optimizer.state_dict, progress.completed_counts)
        except OSError as error:
            if not has_failed:
                notice = f"Progress is not being saved, so do not stop this run: {error}"
                yield progress.report(notice=notice)
            has_failed = True

    for event in events:
        if checkpoint.is_due():
            yield from save_checkpoint()
        yield event
    yield from save_checkpoint()


def _load_model(name: str, device: torch.device, config: CloakConfig) -> Autoencoder:
    settings, dtype = config.settings, choose_dtype(device, config.precision)
    if settings.needs_unet:
        trainable = settings.trains_fully
        return load_model(name, device, trainable=trainable, dtype=dtype, vae=settings.vae)
    return load_autoencoder(name, device, dtype=dtype, vae=settings.vae)


def _open_class_images(model: Autoencoder, config: CloakConfig) -> ClassImages | None:
    if not isinstance(model, LatentDiffusionModel):
        return None
    return ClassImages(model, config.class_name, config.settings.surrogate_training)


def _make_tensors(images: Sequence[InputImage], resolution: int) -> list[torch.Tensor]:
    return [make_training_tensor(image.load_pixels(), resolution) for image in images]


def _make_identity_objective(
    images: Sequence[InputImage],
    perturbations: Sequence[Perturbation],
    analysis: FaceAnalysis,
    settings: Settings,
) -> IdentityObjective | None:
    if not analysis.recognizer:
        return None
    owner_embeddings: dict[FacePerturbation, torch.Tensor] = {}
    for image, perturbation in zip(images, perturbations, strict=True):
        if not (perturbation.face_perturbations or settings.frame_terms):
            raise InputError(f"No face was found in {image.name}.", hint="Use the preset laptop.")
        owners = analysis.get_owner_embeddings(image)
        owner_embeddings.update(zip(perturbation.face_perturbations, owners, strict=True))
    return IdentityObjective(analysis.recognizer, owner_embeddings, settings)


def _plan_progress(
    progress: ProgressTracker,
    models: Sequence[Autoencoder],
    perturbations: Sequence[Perturbation],
    config: CloakConfig,
    class_batch_count: int,
) -> None:
    """Declare the workloads. Without a diffusion model, the first step gives the rate."""
    settings, view_counts = config.settings, [*map(count_views_per_step, perturbations)]
    face_count = sum(len(perturbation.face_perturbations) for perturbation in perturbations)
    progress.set_workloads(
        get_protection_workloads(view_counts, settings, len(models), face_count, class_batch_count)
    )
    if models:
        batch_size = sum(split_into_groups(view_counts)[0])
        rates = [measure_seconds_per_cost(model, settings, batch_size) for model in models]
        progress.seconds_per_cost = sum(rates) / len(rates)
