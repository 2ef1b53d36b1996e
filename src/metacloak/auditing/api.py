"""The public functions that audit a protection and score generated images."""

from collections import defaultdict
from collections.abc import Generator
from itertools import batched
from pathlib import Path
from typing import Literal, Unpack, overload

from metacloak.auditing.config import AuditConfig, AuditOptions, ScoreConfig
from metacloak.auditing.pairing import read_paired_images
from metacloak.auditing.report import (
    STAGE_DIRECTORY_NAME,
    check_report_replaceable,
    remove_report,
    write_report,
)
from metacloak.auditing.results import Audit, AuditForecast, Rating
from metacloak.config.fields import DEFAULT_CLASS_NAME, Names
from metacloak.errors import InputError, ModelError
from metacloak.files import StrPath, ensure_writable, remove_partial_files, use_private_output
from metacloak.imaging.discovery import ImageSources, read_labeled_image_set
from metacloak.metrics.specs import METRICS, list_default_metrics
from metacloak.progress import (
    Operation,
    Progress,
    ProgressCallback,
    ProgressTracker,
    append_result,
    run_to_completion,
)

_SCORING_BATCH_SIZE = 8


@overload
def audit(
    clean: ImageSources,
    protected: ImageSources,
    output: StrPath,
    *,
    dry_run: Literal[False] = False,
    on_progress: ProgressCallback | None = None,
    **options: Unpack[AuditOptions],
) -> Audit: ...


@overload
def audit(
    clean: ImageSources,
    protected: ImageSources,
    output: StrPath | None = None,
    *,
    dry_run: Literal[True],
    on_progress: ProgressCallback | None = None,
    **options: Unpack[AuditOptions],
) -> AuditForecast: ...


def audit(
    clean: ImageSources,
    protected: ImageSources,
    output: StrPath | None = None,
    *,
    dry_run: bool = False,
    on_progress: ProgressCallback | None = None,
    **options: Unpack[AuditOptions],
) -> Audit | AuditForecast:
    """Fine-tune a model on the clean and on the protected photos, and compare its samples.

    Args:
        clean: The originals: files, directories or PIL images.
        protected: Their protected copies.
        output: The directory for `report.html`, `results.json` and the finished stages, which a
            repeated call reuses. It is optional in a dry run.
        dry_run: Only validate the inputs, and return an `AuditForecast`.
        on_progress: Called with each `Progress` event.
        **options: The fields of `AuditConfig`.

    Raises:
        MetaCloakError: If an input, an option, a model or the deciding metric cannot be used.
    """
    if dry_run:
        return estimate_audit(clean, protected, output, **options)
    if output is None:
        raise InputError("An audit needs a directory for its report.", hint="Give `output`.")
    return run_to_completion(run_audit(clean, protected, output, options), on_progress)


def estimate_audit(
    clean: ImageSources,
    protected: ImageSources,
    output: StrPath | None = None,
    **options: Unpack[AuditOptions],
) -> AuditForecast:
    """Return the work that `audit` would do, without loading the model or writing to `output`.

    `clean`, `protected`, `output` and `options` are as for `audit`.
    """
    config = AuditConfig.from_options(options)
    output_directory = None if output is None else Path(output).expanduser()
    images = read_paired_images(clean, protected, config.reference, output_directory)
    if output_directory:
        check_report_replaceable(output_directory)
    from metacloak.auditing.forecast import forecast_audit  # imports torch

    return forecast_audit(images, config, output_directory)


def iter_audit(
    clean: ImageSources, protected: ImageSources, output: StrPath, **options: Unpack[AuditOptions]
) -> Generator[Progress | Audit]:
    """Yield the `Progress` events of `audit`, and then its `Audit`. Close it to cancel.

    `clean`, `protected`, `output` and `options` are as for `audit`.
    """
    return append_result(run_audit(clean, protected, output, options))


def score(
    generated: ImageSources,
    reference: ImageSources,
    *,
    class_name: str = DEFAULT_CLASS_NAME,
    metrics: Names | None = None,
) -> Rating:
    """Score images that were generated elsewhere.

    Args:
        generated: The images to score: files, directories or PIL images.
        reference: Photos of the subject.
        class_name: What the subject is.
        metrics: Names in `METRICS`. Default: all that apply.
    """
    config = ScoreConfig.from_options({"class_name": class_name, "metrics": metrics})
    generated_set = read_labeled_image_set(generated, "generated")
    reference_set = read_labeled_image_set(reference, "reference")
    # These import torch and SciPy, which input errors should not wait for.
    from metacloak.auditing.verdict import compute_confidence_interval
    from metacloak.metrics.evaluator import load_subject_evaluator

    names = config.metrics or list_default_metrics(miniature=False)
    evaluator = load_subject_evaluator(names, reference_set.images, config.class_name)
    if not evaluator.sources:
        reasons = (f"{name}: {reason}" for name, reason in evaluator.unavailable.items())
        raise ModelError("\n".join(["No metric is available.", *reasons]))
    scores: dict[str, list[float]] = defaultdict(list)
    for batch in batched(generated_set.images, _SCORING_BATCH_SIZE, strict=False):
        batch_scores = evaluator.score_images([image.load_pixels() for image in batch])
        for name, values in batch_scores.items():
            scores[name] += values
    skipped = generated_set.skipped + reference_set.skipped
    return Rating(
        pictures=[image.name for image in generated_set.images],
        scores=scores,
        means={
            name: compute_confidence_interval(values, METRICS[name].score_range)
            for name, values in scores.items()
        },
        metrics=evaluator.sources,
        unavailable=evaluator.unavailable,
        warnings=[f"Left out: {item.path} ({item.reason})." for item in skipped],
    )


def run_audit(
    clean: ImageSources,
    protected: ImageSources,
    output: StrPath,
    options: AuditOptions,
    progress: ProgressTracker | None = None,
) -> Operation[Audit]:
    """Run `audit`, with the same arguments, as an operation that reports to `progress`."""
    config, progress = AuditConfig.from_options(options), progress or ProgressTracker()
    yield progress.report("reading")
    output_directory = ensure_writable(Path(output).expanduser())
    images = read_paired_images(clean, protected, config.reference, output_directory)
    check_report_replaceable(output_directory)
    remove_report(output_directory)
    with use_private_output(output_directory, [STAGE_DIRECTORY_NAME]):
        remove_partial_files(output_directory)
        remove_partial_files(output_directory / STAGE_DIRECTORY_NAME, recursive=True)
        yield progress.report("loading")
        from metacloak.auditing.runner import evaluate_protection  # imports torch

        result = yield from evaluate_protection(images, config, output_directory, progress)
        write_report(result, images, output_directory)
    return result
