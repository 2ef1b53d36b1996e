"""Plan a cached stage for each pair, run the stages, and collect their results."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from metacloak.checking.config import CheckConfig
from metacloak.checking.matching import FaceMatcher
from metacloak.checking.measurement import DEFINITION_VERSION, measure_pair
from metacloak.checking.pairing import CheckInputs, ImagePair
from metacloak.checking.report import STAGE_DIRECTORY_NAME, Figures
from metacloak.checking.results import Check, ImageCheck
from metacloak.checking.summary import choose_conclusion, summarize_images
from metacloak.checking.treatment import UPLOAD_CHAIN, UPLOAD_RESOLUTION
from metacloak.config.subject_class import is_person
from metacloak.diffusion.autoencoder import Autoencoder
from metacloak.diffusion.devices import choose_device, translate_oom_errors
from metacloak.diffusion.loading import load_autoencoder
from metacloak.evaluation.planner import make_stage
from metacloak.evaluation.scheduler import run_stages
from metacloak.evaluation.stage_cache import Stage, StageCache
from metacloak.faces.recognition import MATCH_THRESHOLD
from metacloak.progress import Operation, ProgressTracker
from metacloak.purifiers.pipeline import PurifierPipeline


def check_pairs(
    inputs: CheckInputs,
    config: CheckConfig,
    output_directory: Path,
    progress: ProgressTracker,
    start_time: float,
) -> Operation[tuple[Check, list[Figures]]]:
    """Return the result, and the report's images for each pair.

    Args:
        inputs: The pairs to measure, and the references.
        config: The models and the device.
        output_directory: Holds the stage cache.
        progress: Gets a child for each pair that is not cached.
        start_time: The value of `time.monotonic` at which the command started.
    """
    device, has_faces = choose_device(config.device), is_person(config.class_name)
    cache = StageCache(output_directory / STAGE_DIRECTORY_NAME)
    with translate_oom_errors("a smaller `vae`"):
        matcher = None
        if has_faces:
            matcher = FaceMatcher(
                config.face_model, config.face_detector, inputs.references, device
            )
        autoencoder = load_autoencoder(config.vae, device)
        purifiers = PurifierPipeline(config.vae, UPLOAD_RESOLUTION, str(device))
        stages = [_plan_pair(pair, autoencoder, matcher, purifiers) for pair in inputs.pairs]
        progress.device = str(device)
        yield from run_stages(stages, cache, progress)
    yield progress.finish("checking")

    outputs = [cache.load_output(stage) for stage in stages]
    images = [ImageCheck.model_validate(output.metadata["result"]) for output in outputs]
    conclusion = choose_conclusion(images)
    result = Check(
        headline=conclusion.headline,
        next_step=conclusion.next_step,
        summary=summarize_images(images, has_faces),
        photos=images,
        class_name=config.class_name,
        vae=config.vae,
        face_model=config.face_model if has_faces else None,
        face_detector=config.face_detector if has_faces else None,
        match_threshold=MATCH_THRESHOLD if has_faces else None,
        device=str(device),
        seconds=time.monotonic() - start_time,
        warnings=_list_warnings(inputs, images, autoencoder),
    )
    return result, [Figures.from_images(output.images) for output in outputs]


def _plan_pair(
    pair: ImagePair,
    autoencoder: Autoencoder,
    matcher: FaceMatcher | None,
    purifiers: PurifierPipeline,
) -> Stage:
    """Return the stage that measures `pair`. Its loaded models restrict it to this process."""
    function = partial(
        measure_pair, pair=pair, autoencoder=autoencoder, matcher=matcher, purifiers=purifiers
    )
    key_fields = [
        DEFINITION_VERSION,
        pair.get_cache_key_fields(),
        (autoencoder.metadata.fingerprint, autoencoder.dtype),
        matcher.cache_key_fields if matcher else None,
        (UPLOAD_CHAIN, purifiers.get_cache_key_fields(UPLOAD_CHAIN)),
    ]
    stage = make_stage("check", function, [], key_fields)
    return replace(stage, uses_accelerator=True, progress_stage="checking")


def _list_warnings(
    inputs: CheckInputs, images: Sequence[ImageCheck], autoencoder: Autoencoder
) -> list[str]:
    warnings = list(inputs.warnings)
    if autoencoder.metadata.miniature:
        warnings.append(
            f"The VAE {autoencoder.metadata.name} is a miniature, which says nothing about real "
            "models."
        )
    faces = (face for image in images for face in image.faces)
    if inputs.references and any(face.compared_with == "original" for face in faces):
        warnings.append("Faces whose original matches no reference are compared with the original.")
    return warnings
