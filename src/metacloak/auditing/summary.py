"""Plain-language text for an audit, shared by the report, the terminal and the web page."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import Literal, NamedTuple

from metacloak.auditing.records import (
    MAX_PROTECTED_RECOGNITION_RATE,
    AuditRecord,
    RatingRecord,
    Verdict,
)
from metacloak.config.subject_class import is_person
from metacloak.config.victims import VICTIMS
from metacloak.metrics.specs import METRICS

NextStep = Literal["post", "strengthen", "hold_back"]

VERDICT_LABELS: Mapping[Verdict, str] = {
    "protected": "Protection held",
    "weakened": "Protection is not enough",
    "not protected": "Protection did not work",
    "inconclusive": "Cannot tell",
}
_HEADLINE_OPENINGS: Mapping[Verdict, str] = {
    "protected": "the protection held",
    "weakened": "the protection had an effect, but not enough to rely on",
    "not protected": "the protection did not work",
    "inconclusive": "this test cannot tell whether the protection works",
}
_FACE_RECOGNITION_METRICS = "vgg-cosine", "ims-vgg"
_STRONG_CLOAK_PSNR = 32
"""In dB. At or below it, the highest visibility level would not make a stronger cloak."""


class AuditSummary(NamedTuple):
    """The opening of a report. Only `hint` names parameters."""

    headline: str
    """One sentence with the verdict and the attacker's best case."""
    next_step: NextStep
    advice: str
    hint: str | None
    """The setting that `advice` refers to."""
    scope: str
    """The conditions for which the result holds."""


def summarize_audit(audit: AuditRecord) -> AuditSummary:
    """Return the result of `audit` and the recommended next step, in plain language."""
    model = "a toy model" if audit.miniature else f"the model {audit.model}"
    scope = (
        f"This result is for {model} and one training method ({audit.victim}). An attacker with "
        "another model or method may do better."
    )
    return AuditSummary(_make_headline(audit), *_choose_next_step(audit), scope)


def describe_purifier(purifier: str) -> str:
    """Return an opening phrase for the results after the purifier chain `purifier`."""
    if purifier == "none":
        return "With the files as they are"
    if purifier == "social":
        return "After a simulated upload to a social network"
    return f"After an attempt to remove the cloak ({purifier})"


def is_weak_identity_metric(metric: str, class_name: str, miniature: bool) -> bool:
    """Return whether the built-in `metric` is a general image model that judges real faces.

    Args:
        metric: The identity metric that decides the verdict.
        class_name: The subject's class.
        miniature: Whether the attacker's model is a miniature.
    """
    has_real_faces = is_person(class_name) and not miniature
    return has_real_faces and metric in METRICS.builtins and metric not in _FACE_RECOGNITION_METRICS


def format_audit(audit: AuditRecord) -> str:
    """Return the summary of `audit` and a line for each purifier, as plain text."""
    summary = summarize_audit(audit)
    lines = [summary.headline, " ".join(filter(None, [summary.advice, summary.hint])), ""]
    lines.append(f"Verdict: {audit.verdict}, against {audit.victim} on {audit.model}.")
    lines.append(audit.reason)
    lines.append("Generated images in which the subject is recognized:")
    for trial in audit.trials:
        lines.append(
            f"  {describe_purifier(trial.purifier)}: "
            f"{trial.finding.recognised_protected.mean:.0%} from the protected photos, "
            f"{trial.finding.recognised_clean.mean:.0%} from the originals"
        )
    return "\n".join(lines)


def format_rating(rating: RatingRecord) -> str:
    """Return a line for each metric of `rating`, as plain text."""
    count = len(rating.pictures)
    lines = [f"Mean of {count} images, with its 90% interval:" if count > 1 else "One image:"]
    for name, score in rating.means.items():
        interval = f"  ({score.low:.3f} to {score.high:.3f})" if count > 1 else ""
        lines.append(f"  {name:<14}{score.mean:7.3f}{interval}")
    lines += [f"  {name:<14}unavailable. {reason}" for name, reason in rating.unavailable.items()]
    return "\n".join(lines)


def _is_subject_exposed(audit: AuditRecord) -> bool:
    """Return whether the recognition rate rules out `protected`, however uneven the trainings."""
    return any(
        trial.finding.recognised_protected.low > MAX_PROTECTED_RECOGNITION_RATE
        for trial in audit.trials
    )


def _make_headline(audit: AuditRecord) -> str:
    findings = [trial.finding for trial in audit.trials]
    best_case = max(findings, key=lambda finding: finding.recognised_protected.mean)
    opening = _HEADLINE_OPENINGS[audit.verdict]
    if audit.verdict == "inconclusive" and _is_subject_exposed(audit):
        opening = "the protection had an uneven effect and did not stop the attacker"
    opening = f"On a toy model, {opening}" if audit.miniature else opening.capitalize()
    return (
        f"{opening}: in the attacker's best case, {best_case.recognised_protected.mean:.0%} of the "
        f"images made from the protected photos show the same {audit.class_name} "
        f"({best_case.recognised_clean.mean:.0%} with the originals)."
    )


def _choose_next_step(audit: AuditRecord) -> tuple[NextStep, str, str | None]:
    """Return the `next_step`, `advice` and `hint` of the summary."""
    if audit.miniature:
        advice = (
            "Do not post photos because of this result: the toy model only shows how an audit "
            "works. Protect and audit your photos with a real model first."
        )
        return "hold_back", advice, "For example, use `model='sd15'`."
    limitation = _find_limitation(audit)
    if limitation:
        return "hold_back", f"Hold these photos back for now: {limitation[0]}", limitation[1]
    if audit.verdict == "protected":
        return "post", "Post the protected copies, and keep the originals private.", None
    if audit.protected_photos < len(audit.photos):
        advice = (
            "Hold these photos back while unprotected ones are public: the attacker in this test "
            "also had some originals."
        )
        return "hold_back", advice, "`share=1` tests the protected photos alone."
    if fmean(image.psnr or math.inf for image in audit.photos) > _STRONG_CLOAK_PSNR:
        advice = (
            "Do not post these copies yet. Protect the originals again with a stronger, more "
            "visible cloak, and repeat the audit."
        )
        return "strengthen", advice, "Try `preset='strong'` with `visibility='high'`."
    advice = (
        "Hold these photos back if nobody should be able to train on them: this cloak is already "
        "strong, and it does not stop this attacker."
    )
    return "hold_back", advice, None


def _find_limitation(audit: AuditRecord) -> tuple[str, str] | None:
    """Return the reason and the hint if `audit` must be repeated before it supports any advice."""
    findings = {trial.purifier: trial.finding for trial in audit.trials}
    if _is_subject_exposed(audit):
        return None
    if audit.verdict == "inconclusive":
        if any(
            f.verdict == "inconclusive" and f.identity != "not learned" for f in findings.values()
        ):
            return (
                "the trainings disagree too much. Repeat the audit with more of them.",
                f"Try `seeds={min(2 * len(audit.strangers.runs), 100)}`.",
            )
        return (
            "the attacker failed even with the originals. Repeat the audit with more photos, or "
            "with longer training.",
            f"Try `steps={2 * audit.recipe.steps}`.",
        )
    if any(finding.verdict in ("weakened", "not protected") for finding in findings.values()):
        return None
    if "social" not in findings:
        return "an upload was not tested, and it may remove the cloak.", "Add `purify='social'`."
    if audit.victim in VICTIMS and audit.recipe.steps < VICTIMS[audit.victim].steps:
        return (
            "the attacker trained for less time than a real one would. Repeat the audit in full.",
            "Omit `steps`.",
        )
    if is_weak_identity_metric(audit.identity_judge, audit.class_name, audit.miniature):
        return "likeness was not judged by a face recognizer.", "Omit `judge`."
    return None
