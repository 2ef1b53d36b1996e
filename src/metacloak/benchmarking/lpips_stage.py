"""The optional stage that measures the LPIPS of a subject's protected images."""

import statistics
from functools import partial

from metacloak.evaluation.planner import make_stage
from metacloak.evaluation.stage_cache import Stage, StageOutput
from metacloak.evaluation.subject import Subject
from metacloak.metrics import lpips
from metacloak.progress import Operation, ProgressTracker


def plan_lpips(subject: Subject, protection: Stage, lpips_source: str) -> Stage:
    """Return the stage that compares the output of `protection` with the images of `subject`.

    `lpips_source` identifies the weights.
    """
    return make_stage(
        "lpips", partial(_measure_lpips, subject=subject), [protection], [lpips_source]
    )


def _measure_lpips(
    progress: ProgressTracker, protected: StageOutput, *, subject: Subject
) -> Operation[StageOutput]:
    """Return the mean distance, or nothing if another tool changed an image's size."""
    yield progress.report()
    pairs = list(zip(subject.training_images, protected.images, strict=True))
    if any(original.size != copy.size for original, copy in pairs):
        return StageOutput([], {})
    measure_distance = lpips.load_lpips()
    distances = [measure_distance(original.load_pixels(), copy) for original, copy in pairs]
    return StageOutput([], {"lpips": statistics.fmean(distances)})
