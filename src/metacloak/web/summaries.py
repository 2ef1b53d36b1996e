"""The sentence that opens each result, and what to do next."""

from collections.abc import Sequence
from typing import NamedTuple

from metacloak import Audit, Check
from metacloak.auditing.results import NO_REFERENCE_WARNING
from metacloak.auditing.summary import NextStep, summarize_audit
from metacloak.checking.summary import MIN_SURVIVING_FRACTION
from metacloak.protection.job_warnings import MINIATURE_WARNING
from metacloak.web.runs import Output
from metacloak.web.task_errors import quotes_parameter

_NO_REFERENCE_ADVICE = (
    "The images were compared with the photos that the model trained on, which can make the "
    "protection look better than it is. Add reference photos for a fairer test."
)
_NO_QUALITY_WARNING = "Image quality was not rated, because the model for it could not be loaded."
_STRENGTHEN_ADVICE = "On this page, choose the visibility High and, if there is time, Strong."
_MINIATURE_ADVICE = (
    "Do not rely on these files. For real photos, start MetaCloak with its default model."
)


class Summary(NamedTuple):
    """`headline` is one sentence, `advice` words `next_step`, and `details` follow both."""

    headline: str
    next_step: NextStep
    advice: str
    details: Sequence[str] = ()
    warnings: Sequence[str] = ()


def summarize_outputs(outputs: Sequence[Output]) -> Summary:
    """Return the summary of `outputs`, which no audit has tested."""
    subject = "Your photo is" if len(outputs) == 1 else f"Your {len(outputs)} photos are"
    if _is_made_for_miniature(outputs):
        return Summary(
            f"{subject} cloaked against the miniature, a toy model, and against nothing real.",
            "hold_back",
            _MINIATURE_ADVICE,
        )
    return Summary(
        f"{subject} cloaked, but not yet tested against training.",
        "post",
        "Post these files in place of the originals, without filters or edits. To test them first, "
        "see below.",
    )


def summarize_check_result(check: Check, outputs: Sequence[Output]) -> Summary:
    """Return the summary of `check`, which measured `outputs`."""
    # A sentence with a parameter explains a cloak that was not measured, as the headline says.
    details = [sentence for sentence in check.summary if not quotes_parameter(sentence)]
    fractions = [image.cloak.remaining_after_upload for image in check.photos]
    summary = Summary(check.headline, "post", check.next_step, details, check.warnings)
    if _is_made_for_miniature(outputs):
        return summary._replace(next_step="hold_back", advice=_MINIATURE_ADVICE)
    if any(image.cloak.status != "intact" for image in check.photos):
        advice = "Hold these files back: one has changed since it was saved. Protect them again."
        return summary._replace(next_step="hold_back", advice=advice)
    if any(value is not None and value < MIN_SURVIVING_FRACTION for value in fractions):
        advice = "Choose the visibility High, protect the photos again, and repeat this check."
        return summary._replace(next_step="strengthen", advice=advice)
    return summary


def summarize_audit_result(audit: Audit) -> Summary:
    """Return the summary of `audit`, with the page's wording for the warnings about parameters."""
    summary = summarize_audit(audit)
    warnings = [
        _NO_REFERENCE_ADVICE if warning == NO_REFERENCE_WARNING else warning
        for warning in audit.warnings
    ]
    if audit.quality_judge is None:
        warnings.append(_NO_QUALITY_WARNING)
    advice = summary.advice
    if summary.next_step == "strengthen":
        advice = f"{advice} {_STRENGTHEN_ADVICE}"
    return Summary(summary.headline, summary.next_step, advice, [summary.scope], warnings)


def _is_made_for_miniature(outputs: Sequence[Output]) -> bool:
    return any(
        output.run.result and MINIATURE_WARNING in output.run.result.warnings for output in outputs
    )
