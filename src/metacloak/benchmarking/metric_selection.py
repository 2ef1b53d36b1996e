"""Choose a benchmark's metrics, and find out before any training which of them load."""

from collections.abc import Sequence
from typing import NamedTuple

from metacloak.config.subject_class import is_person
from metacloak.errors import MetricUnavailableError, ModelError
from metacloak.evaluation.subject import Subject
from metacloak.metrics import lpips
from metacloak.metrics.evaluator import load_subject_evaluator
from metacloak.metrics.specs import LPIPS, split_metric_names

_PAPER_METRICS = "sds", "ims-clip", "ims-vgg", "clip-iqac", "liqe"
_OBJECT_METRICS = "sds", "ims-clip", "clip-iqac", "dino"
_MINIATURE_METRICS = "mini-useful", "mini-identity", "mini-face"


class MetricSelection(NamedTuple):
    sources_by_class: dict[str, dict[str, str]]
    """For each class name, the weights of each available metric of generated images."""
    lpips_source: str | None
    """The weights of LPIPS, if it is requested and available."""
    notes: list[str]
    """Why each other metric is unavailable."""


def select_metrics(
    subjects: Sequence[Subject], requested_names: Sequence[str], miniature: bool
) -> MetricSelection:
    """Load each metric once, and raise `ModelError` if a class has none.

    Args:
        subjects: One of each class provides the references with which the metrics are loaded.
        requested_names: If none of them scores generated images, each class gets its defaults.
        miniature: Whether persons default to the miniature's metrics, in place of the paper's.
    """
    sample_metrics, has_lpips = split_metric_names(requested_names)
    person_metrics = _MINIATURE_METRICS if miniature else _PAPER_METRICS
    sources_by_class, lpips_source = {}, None
    reasons: dict[str, str] = {}
    for class_name, subject in {subject.class_name: subject for subject in subjects}.items():
        names = sample_metrics or (person_metrics if is_person(class_name) else _OBJECT_METRICS)
        evaluator = load_subject_evaluator(names, subject.references[:1], class_name)
        reasons |= evaluator.unavailable
        sources_by_class[class_name] = evaluator.sources
    if has_lpips:
        try:
            lpips.load_lpips()
            lpips_source = lpips.get_lpips_source()
        except MetricUnavailableError as error:
            reasons[LPIPS] = str(error)
    notes = [f"Unavailable: {name}. {reason}" for name, reason in reasons.items()]
    if not all(sources_by_class.values()):
        raise ModelError(
            "\n".join(["No metric is available.", *notes]), hint="Choose other `metrics`."
        )
    return MetricSelection(sources_by_class, lpips_source, notes)
