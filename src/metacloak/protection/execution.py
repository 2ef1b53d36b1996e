"""Run or estimate planned jobs: analyze faces, optimize batch by batch, and commit each batch."""

import logging
import time
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import TYPE_CHECKING, Any

from metacloak.errors import InputError
from metacloak.imaging.directories import find_unprotected_outputs
from metacloak.imaging.discovery import Skipped
from metacloak.progress import Operation, ProgressTracker
from metacloak.protection.face_map import FaceMap
from metacloak.protection.inputs import PlannedImage
from metacloak.protection.job_warnings import (
    MINIATURE_WARNING,
    UNPROTECTED_IMAGES_WARNING,
    list_job_warnings,
)
from metacloak.protection.output_directory import Batch, OutputDirectory
from metacloak.protection.output_records import OutputRecord
from metacloak.protection.output_writer import NewCloak
from metacloak.protection.planning import UNNAMED_SUBJECT, OutputDirectories
from metacloak.protection.results import Forecast, Result
from metacloak.protection.run_progress import RunProgress

if TYPE_CHECKING:  # these import torch, which input errors and finished jobs should not wait for
    from metacloak.cloak.face_analysis import FaceAnalysis
    from metacloak.cloak.perturbation import Perturbation

logger = logging.getLogger(__name__)

MIN_FACE_SIDE = 20
"""In pixels. The perturbation of a smaller face changes too few pixels to count as a cloak."""
NO_FACE_REASON = (
    f"no face was found that is {MIN_FACE_SIDE} px or larger, and the preset instant changes only "
    "faces; protect this photo alone with the preset laptop"
)
_MAX_IN_MEMORY_BYTES = 4 * 2**20
"""A larger encoded image stays in a temporary file until its batch is committed."""


def run_jobs(
    directories: OutputDirectories, start_time: float, progress: RunProgress
) -> Operation[dict[str, Result]]:
    """Cloak and write what each subject lacks, and return the results by name.

    Args:
        directories: The planned jobs.
        start_time: The `time.monotonic` value from which the first job's time counts.
        progress: The tracker that the jobs were planned with.

    Raises:
        InputError: After all jobs have run, if any image could not be written.
    """
    for directory in directories.values():
        progress.format_name = directory.job.config.settings.format
        progress.add_images(_list_sizes(directory.items_to_cloak))
    results: dict[str, Result] = {}
    error_messages: list[str] = []
    for name, directory in directories.items():
        if results:  # an earlier job may have cloaked some of this one's images
            progress.remove_images(_list_sizes(directory.items_to_cloak))
            directory.update_plan()
            progress.add_images(_list_sizes(directory.items_to_cloak))
        results[name] = yield from _run_job(directory, start_time, progress)
        prefix = "" if name == UNNAMED_SUBJECT else f"{name}: "
        error_messages += [prefix + message for message in directory.errors]
        start_time = time.monotonic()
    # Raised after the checkpoints are deleted, because resuming them would give the same pixels.
    if error_messages:
        file_count = sum(bool(item.path) for result in results.values() for item in result.photos)
        hint = f"Other photos in the output directory: {file_count}." if file_count else None
        raise InputError("\n".join(error_messages), hint=hint)
    return results


def estimate_job(directory: OutputDirectory) -> Forecast:
    """Return the cost of running the job that is planned in `directory`."""
    from metacloak.protection.forecast import estimate_cost
    from metacloak.protection.runner import analyze_faces

    config = directory.job.config
    images = [item.image for item in directory.items_to_cloak]
    analysis = analyze_faces(images, config, detect_only=True)
    _decline_faceless_items(directory, analysis)
    items = directory.items_to_cloak
    cost = estimate_cost([item.image for item in items], config, analysis=analysis)
    record = OutputRecord(resolution=cost.resolution, miniature=cost.miniature, device=cost.device)
    metadata = _collect_metadata(directory, record)
    if cost.shortage:
        metadata["warnings"].append(cost.shortage)
    return Forecast(
        flops=cost.flops,
        seconds=cost.seconds,
        peak_memory_bytes=cost.peak_memory_bytes,
        photo_memory_bytes=cost.photo_memory_bytes,
        sources=[item.source for item in items],
        faces=cost.faces,
        shortage=cost.shortage,
        **metadata,
    )


def _run_job(
    directory: OutputDirectory, start_time: float, progress: RunProgress
) -> Operation[Result]:
    face_map, batch_records = FaceMap(), []
    if directory.items_to_cloak:
        analysis = yield from _analyze_job(directory, progress)
        for batch in directory.plan_batches():
            record = yield from _run_batch(directory, batch, analysis, face_map, progress)
            batch_records.append(record)
    if not batch_records:
        if directory.count_finished_outputs() < len(directory.job.items):
            yield progress.report("writing")
        directory.commit({})
    directory.delete_superseded_checkpoints()

    outputs = [output for _, output in sorted(directory.written_outputs.items())]
    records = [*batch_records, *(output.record for output in outputs if output.record.resolution)]
    metadata = _collect_metadata(directory, records[0] if records else _describe_model(directory))
    face_map_path = None
    if directory.path:
        try:
            face_map_path = face_map.save(directory.path)
        except OSError as error:
            metadata["warnings"].append(f"Cannot write the picture of the detected faces: {error}")
    return Result(
        photos=[output.protected for output in outputs],
        seconds=time.monotonic() - start_time,
        face_map=face_map_path,
        **metadata,
    )


def _analyze_job(directory: OutputDirectory, progress: RunProgress) -> Operation[FaceAnalysis]:
    """Find the faces in all inputs, since finished images also show who the subject is."""
    yield progress.report("loading")
    from metacloak.protection.runner import analyze_faces

    job = directory.job
    analysis = analyze_faces([], job.config)
    if job.config.settings.detects_faces:
        yield progress.report("preparing")
        for item in job.items:
            analysis.add_image(item.image)
            yield progress.advance_setup("preparing", len(job.items))
    progress.remove_images(_list_sizes(directory.items_to_cloak))
    _decline_faceless_items(directory, analysis)
    progress.add_images(_list_sizes(directory.items_to_cloak))
    return analysis


def _decline_faceless_items(directory: OutputDirectory, analysis: FaceAnalysis) -> None:
    """Decline the images without a usable face, if the job's objectives change only faces."""
    if not directory.job.config.settings.frame_terms:
        faceless_digests = {
            item.pixel_digest
            for item in directory.items_to_cloak
            if all(face.side < MIN_FACE_SIDE for face in analysis.get_faces(item.image))
        }
        directory.decline_items(faceless_digests)


def _run_batch(
    directory: OutputDirectory,
    batch: Batch,
    analysis: FaceAnalysis,
    face_map: FaceMap,
    progress: RunProgress,
) -> Operation[OutputRecord]:
    """Optimize and commit `batch`, and return the fields that its output records share."""
    from metacloak.protection.runner import run_optimization

    job = directory.job
    logger.info("Optimizing %s.", ", ".join(item.image.name for item in batch))
    with directory.lock_batch(batch) as checkpoint_path, ExitStack() as temporary_files:
        notice = None
        if directory.path and not checkpoint_path:
            notice = "Another run has the same photos, so this one's progress is not saved."
        yield progress.report("loading", notice)
        trains_surrogates = job.config.settings.trains_surrogates
        operation = run_optimization(
            [item.image for item in batch],
            job.config,
            ProgressTracker(),
            references=job.references,
            protected_images=directory.load_protected_images() if trains_surrogates else [],
            checkpoint_path=checkpoint_path,
            analysis=analysis,
        )
        optimized = yield from progress.track_batch(operation, len(batch))
        record = OutputRecord(
            unfinished=directory.compute_run_name(batch),
            resolution=optimized.resolution,
            miniature=optimized.miniature,
            device=optimized.device,
            recognizer=analysis.recognizer.fingerprint if analysis.recognizer else "",
        )

        def encode_cloak(item: PlannedImage, perturbation: Perturbation) -> NewCloak:
            original, faces = item.image.load_pixels(), analysis.get_faces(item.image)
            protected = perturbation.apply_to_image(original)
            if directory.path and perturbation.face_count is not None:
                face_map.add_image(protected, faces, Path(item.image.name).name)
            image_record = record._replace(faces=perturbation.face_count)
            file = temporary_files.enter_context(SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES))
            cloak = directory.writer.encode_cloak(original, protected, image_record, file)
            return cloak._replace(face_boxes=tuple((x, y, side) for x, y, side, _ in faces))

        yield progress.report("writing")
        new_cloaks = {}
        for item, perturbation in zip(batch, optimized.perturbations, strict=True):
            start_time = time.monotonic()
            new_cloaks[item.pixel_digest] = encode_cloak(item, perturbation)
            yield progress.advance_writing(item.image.size, time.monotonic() - start_time)
        # No event is yielded in a commit, so a paused caller cannot hold the lock on outputs.
        directory.commit(new_cloaks)
    return record


def _describe_model(directory: OutputDirectory) -> OutputRecord:
    """Return the model's properties from its config files, for outputs whose records are lost."""
    from metacloak.protection.forecast import estimate_cost

    cost = estimate_cost([], directory.job.config)
    return OutputRecord(resolution=cost.resolution, miniature=cost.miniature, device=cost.device)


def _collect_metadata(directory: OutputDirectory, record: OutputRecord) -> dict[str, Any]:
    """Return the fields of a `RunMetadata`. `record` describes the model and the device."""
    job, config = directory.job, directory.job.config
    warnings = [MINIATURE_WARNING] if record.miniature else []
    warnings += list_job_warnings(job, directory.items_to_cloak)
    warnings += [*directory.list_warnings(), UNPROTECTED_IMAGES_WARNING]
    not_protected = list(job.skipped)
    for item in directory.declined_items:
        not_protected.append(Skipped(item.source or Path(item.image.name), NO_FACE_REASON))
    if directory.path:
        not_protected += find_unprotected_outputs(directory.path)
    return {
        "not_protected": not_protected,
        "model": " + ".join(config.describe_networks()),
        "resolution": record.resolution,
        "method": config.method,
        "preset": config.preset,
        "settings": config.settings,
        "class_name": config.class_name,
        "device": record.device,
        "warnings": warnings,
    }


def _list_sizes(items: Iterable[PlannedImage]) -> list[tuple[int, int]]:
    return [item.image.size for item in items]
