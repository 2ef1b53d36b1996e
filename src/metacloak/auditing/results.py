"""The objects that `audit` and `score` return, and their warnings."""

from typing import Any

from metacloak.auditing.page import render_template
from metacloak.auditing.pairing import PairedImages
from metacloak.auditing.records import AuditRecord, RatingRecord
from metacloak.auditing.summary import format_audit, format_rating, summarize_audit
from metacloak.config.base import VersionedModel
from metacloak.config.victims import VictimConfig

MINIATURE_WARNING = (
    "The attacker used the miniature, a toy model for demonstrations and tests. This result says "
    "nothing about Stable Diffusion or any real threat."
)
NO_REFERENCE_WARNING = (
    "Likeness was scored against the training photos, which can make the protection look better "
    "than it is. Give other photos of the subject as `reference`."
)


class Audit(AuditRecord):
    """A verdict, the conditions for which it holds, and all of its measurements."""

    def _repr_html_(self) -> str:
        return render_template(
            "auditing/notebook_audit.jinja", audit=self, summary=summarize_audit(self)
        )

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(format_audit(self))


class Rating(RatingRecord):
    """The scores of images that were generated elsewhere."""

    def _repr_html_(self) -> str:
        return render_template("auditing/notebook_rating.jinja", rating=self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(format_rating(self))


class AuditForecast(VersionedModel):
    """The work that an audit would do."""

    model: str
    miniature: bool
    victim: str
    recipe: VictimConfig
    device: str
    training_count: int
    """The number of trainings that are not already stored in the output directory."""
    seconds: float
    """The estimated time to train and sample. Downloads, purifiers and metrics are excluded."""
    download_bytes: int | None
    """The approximate size of the model if it must be downloaded and its size is known."""
    warnings: list[str]


def list_input_warnings(images: PairedImages, miniature: bool) -> list[str]:
    """Return the warnings about `images`, and about the model if it is a `miniature`."""
    warnings = [f"Left out: {item.path} ({item.reason})." for item in images.skipped]
    all_images = *images.clean, *images.protected, *images.references
    warnings += dict.fromkeys(notice for image in all_images for notice in image.notices)
    if miniature:
        warnings.append(MINIATURE_WARNING)
    if not images.held_out:
        warnings.append(NO_REFERENCE_WARNING)
    return warnings
