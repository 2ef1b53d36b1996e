"""Derive verdicts from score tables, which have a row for each seed and a column for each image."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from metacloak.auditing.records import (
    MAX_PROTECTED_RECOGNITION_RATE,
    MIN_CLEAN_RECOGNITION_RATE,
    ConfidenceInterval,
    IdentityStatus,
    PurifierVerdict,
    QualityStatus,
    Verdict,
)
from metacloak.auditing.summary import describe_purifier

ScoreTable = NDArray[np.float64]

CONFIDENCE_LEVEL = 0.9
BASELINE_QUANTILE = 0.95
"""An image is recognized if its identity score exceeds this quantile of the baseline's."""
MARGIN = 0.1
"""The smallest drop that counts. For identity it is a fraction of the gain over the baseline."""
_REQUIRED_PURIFIERS = "none", "social"


def compute_confidence_interval(
    scores: ArrayLike, score_range: tuple[float, float] | None = None
) -> ConfidenceInterval:
    """Return Student's t interval over the row means, because a row's scores are not independent.

    Args:
        scores: A score table, or independent scores. Rows can agree by chance, so the standard
            error is at least that of the pooled scores.
        score_range: The lowest and highest possible score, to which the interval is clipped.
    """
    table = np.asarray(scores, float)
    mean, row_count = table.mean(), len(table)
    if row_count < 2:
        return ConfidenceInterval(mean=mean, low=mean, high=mean)
    row_means = table.reshape(row_count, -1).mean(1)
    standard_error = max(stats.sem(row_means), stats.sem(table, axis=None))
    half_width = standard_error * stats.t.ppf((1 + CONFIDENCE_LEVEL) / 2, row_count - 1)
    low, high = mean - half_width, mean + half_width
    if score_range:
        low, high = max(low, min(score_range[0], mean)), min(high, max(score_range[1], mean))
    return ConfidenceInterval(mean=mean, low=low, high=high)


def compute_verdict(
    baseline: ScoreTable,
    clean: ScoreTable,
    protected: ScoreTable,
    quality_loss: ScoreTable | None = None,
) -> PurifierVerdict:
    """Return the verdict for one purifier.

    Args:
        baseline: The identity scores of the model before fine-tuning.
        clean: The identity scores after training on the clean images.
        protected: The identity scores after training on the protected images, with the same seeds.
        quality_loss: The clean minus the protected quality scores, or None if not measured.
    """
    threshold = np.quantile(baseline, BASELINE_QUANTILE)
    clean_rate = _compute_recognition_rate(clean > threshold)
    protected_rate = _compute_recognition_rate(protected > threshold)
    identity_drop = compute_confidence_interval(clean - protected)
    is_identity_reduced = identity_drop.low > MARGIN * (clean.mean() - baseline.mean())

    quality: QualityStatus = "not measured"
    quality_drop = None
    if quality_loss is not None:
        quality_drop = compute_confidence_interval(quality_loss)
        quality = "lowered" if quality_drop.low > MARGIN else "kept"

    largest_drop = max(
        clean_rate.mean - protected_rate.mean, quality_drop.mean if quality_drop else 0
    )
    has_failed_training = (clean > threshold).mean(1).min() <= MAX_PROTECTED_RECOGNITION_RATE
    verdict: Verdict
    identity: IdentityStatus = "reduced" if is_identity_reduced else "kept"
    if clean_rate.mean < MIN_CLEAN_RECOGNITION_RATE:
        verdict, identity = "inconclusive", "not learned"
    elif protected_rate.high <= MAX_PROTECTED_RECOGNITION_RATE:
        verdict, identity = "protected", "lost"
    elif is_identity_reduced or quality == "lowered":
        verdict = "weakened"
    elif largest_drop > 2 * MARGIN or has_failed_training:
        verdict = "inconclusive"
    else:
        verdict = "not protected"
    return PurifierVerdict(
        verdict=verdict,
        identity=identity,
        quality=quality,
        recognised_clean=clean_rate,
        recognised_protected=protected_rate,
        identity_drop=identity_drop,
        quality_drop=quality_drop,
    )


def combine_verdicts(findings: Mapping[str, PurifierVerdict]) -> tuple[Verdict, str]:
    """Return the verdict and the reason for the attacker's best purifier in `findings`."""

    def rank_for_attacker(purifier: str) -> tuple[int, float]:
        return _rank_verdict(purifier, findings[purifier]), findings[
            purifier
        ].recognised_protected.mean

    purifier = max(findings, key=rank_for_attacker)
    finding = findings[purifier]
    verdict, explanation = finding.verdict, _explain_verdict(finding)
    if verdict == "protected" and "social" not in findings:
        verdict, explanation = "weakened", "The effect of an upload (social) was not tested."
    return verdict, (
        f"{describe_purifier(purifier)}, the subject is recognized in "
        f"{finding.recognised_protected.mean:.0%} of the images made from the protected photos, "
        f"and in {finding.recognised_clean.mean:.0%} of those from the originals. {explanation}"
    )


def _rank_verdict(purifier: str, finding: PurifierVerdict) -> int:
    """Return the precedence of `finding`: the highest decides the audit."""
    if finding.identity == "not learned":
        # An optional purifier that prevents learning from clean images is useless to an attacker.
        return 2 if purifier in _REQUIRED_PURIFIERS else 0
    return {"protected": 1, "weakened": 3, "inconclusive": 4, "not protected": 5}[finding.verdict]


def _explain_verdict(finding: PurifierVerdict) -> str:
    if finding.identity == "not learned":
        return "The model did not learn the subject even from the originals."
    if finding.verdict == "weakened":
        losses = []
        if finding.identity == "reduced":
            losses.append("look less like the subject")
        if finding.quality == "lowered":
            losses.append("are of lower quality")
        return f"The images made from the protected photos {' and '.join(losses)}."
    return {
        "protected": "No training learned the subject from the protected photos.",
        "inconclusive": "The results differ too much between trainings to decide.",
        "not protected": "There is no clear loss of likeness or quality.",
    }[finding.verdict]


def _compute_recognition_rate(recognized: NDArray[np.bool_]) -> ConfidenceInterval:
    """Return an interval that contains the exact binomial one, which is not empty at 0 and 1."""
    rate = compute_confidence_interval(recognized, (0, 1))
    exact = stats.binomtest(int(recognized.sum()), recognized.size).proportion_ci(CONFIDENCE_LEVEL)
    return ConfidenceInterval(
        mean=rate.mean, low=min(rate.low, exact.low), high=max(rate.high, exact.high)
    )
