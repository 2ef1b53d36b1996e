"""The metrics of one audit, and the two of them that decide its verdict."""

from collections.abc import Sequence

import numpy as np

from metacloak.auditing.config import AuditConfig
from metacloak.auditing.records import GroupResult, PurifierVerdict, SeedResult
from metacloak.auditing.summary import is_weak_identity_metric
from metacloak.auditing.verdict import ScoreTable, compute_confidence_interval, compute_verdict
from metacloak.config.subject_class import is_person
from metacloak.errors import MetricUnavailableError, ModelError
from metacloak.imaging.reader import InputImage
from metacloak.metrics.evaluator import load_subject_evaluator
from metacloak.metrics.specs import (
    METRICS,
    MINIATURE,
    get_verdict_metrics,
    list_default_metrics,
    split_metric_names,
)


class VerdictMetrics:
    """The loaded metrics of an audit."""

    def __init__(
        self, config: AuditConfig, references: Sequence[InputImage], miniature: bool
    ) -> None:
        """Load the metrics.

        Args:
            config: The requested metrics and the subject's class.
            references: The images that samples are scored against.
            miniature: Whether the attacker's model is a miniature.

        Raises:
            ModelError: If the identity metric is unavailable.
        """
        identity_metric, quality_metric = get_verdict_metrics(config.class_name, miniature)
        self.identity_metric = config.judge or identity_metric
        reported_metrics, self.reports_lpips = _choose_reported_metrics(config, miniature)
        names = dict.fromkeys([self.identity_metric, quality_metric, *reported_metrics])
        self.evaluator = load_subject_evaluator(names, references, config.class_name)
        reason = self.evaluator.unavailable.get(self.identity_metric)
        if reason:
            others = [name for name in self.evaluator.sources if METRICS[name].kind == "identity"]
            raise ModelError(
                f"The verdict needs {self.identity_metric}, which is unavailable. {reason}",
                hint=f"Or accept a weaker metric with `judge={others[0]!r}`." if others else None,
            ) from MetricUnavailableError(reason)
        self.quality_metric = quality_metric if quality_metric in self.evaluator.sources else None
        self.warnings = []
        if is_weak_identity_metric(self.identity_metric, config.class_name, miniature):
            self.warnings.append(
                f"The deciding metric, {self.identity_metric}, is not a face recognizer. It may "
                "score a distorted image of the subject as another person."
            )

    def compute_verdict(
        self, baseline: GroupResult, clean: GroupResult, protected: GroupResult
    ) -> PurifierVerdict:
        """Compare the samples of the untrained `baseline` with the `clean` and `protected` ones."""
        quality_loss = None
        if self.quality_metric:
            clean_quality = stack_scores(clean.runs, self.quality_metric)
            quality_loss = clean_quality - stack_scores(protected.runs, self.quality_metric)
        return compute_verdict(
            stack_scores(baseline.runs, self.identity_metric),
            stack_scores(clean.runs, self.identity_metric),
            stack_scores(protected.runs, self.identity_metric),
            quality_loss,
        )


def summarize_runs(runs: list[SeedResult]) -> GroupResult:
    """Return `runs` with the confidence interval of each metric."""
    means = {
        name: compute_confidence_interval(stack_scores(runs, name), METRICS[name].score_range)
        for name in runs[0].scores
    }
    return GroupResult(runs=runs, means=means)


def stack_scores(runs: Sequence[SeedResult], metric: str) -> ScoreTable:
    """Return the scores of `metric`, with a row for each of `runs`."""
    return np.array([run.scores[metric] for run in runs])


def _choose_reported_metrics(config: AuditConfig, miniature: bool) -> tuple[Sequence[str], bool]:
    """Return the metrics of the generated images, and whether to measure the cloak's LPIPS."""
    if config.metrics:
        return split_metric_names(config.metrics)
    if miniature and is_person(config.class_name):
        # The other metrics download gigabytes, and are not meaningful on drawn 64 px portraits.
        bundled = [name for name, spec in METRICS.items() if spec.backend == MINIATURE]
        return [*bundled, *METRICS.plugins], False
    return list_default_metrics(miniature=False), True
