"""What a check measures. `Check` is also the layout of `check.json`."""

from typing import Any, Literal

from metacloak.auditing.page import render_template
from metacloak.config.base import FrozenModel, VersionedModel

CloakStatus = Literal["intact", "detected", "absent", "unknown"]
Independence = Literal["independent", "made the cloak", "unknown"]


class CloakCheck(FrozenModel):
    """How much of the cloak a file has. Fractions are of the written cloak's amplitude."""

    status: CloakStatus
    """`intact` for the file that `protect` wrote, `detected` for a copy that has its cloak."""
    written: str | None = None
    """The file that `protect` wrote, against which the fractions are measured."""
    remaining: float | None = None
    remaining_after_upload: float | None = None
    reason: str | None = None
    """Why the status is `absent` or `unknown`."""


class FaceMatch(FrozenModel):
    """The recognizer's result for one face after one treatment."""

    cosine: float
    matches: bool
    original_cosine: float
    """Of the equally treated original. Unless that matches, a mismatch is not due to the cloak."""
    original_matches: bool


class FaceCheck(FrozenModel):
    """One face. `x`, `y` and `side` are its center and size in the protected file's pixels."""

    x: float
    y: float
    side: float
    compared_with: Literal["references", "original"]
    as_is: FaceMatch
    after_upload: FaceMatch
    reconstruction: FaceMatch | None
    """None if the face is outside the square that was encoded."""

    @property
    def is_identified(self) -> bool:
        """Whether the face matches after any treatment, which is the attacker's best case."""
        results = self.as_is, self.after_upload, self.reconstruction
        return any(result.matches for result in results if result)


class ImageCheck(FrozenModel):
    """One protected file. `psnr`, `ssim` and `latent_shift` are None if it was cropped."""

    clean: str
    protected: str
    cloak: CloakCheck
    psnr: float | None
    """In decibels, against the original at the same size. Also None for identical pixels."""
    ssim: float | None
    latent_shift: float | None
    """The relative distance of the posterior mean from the original's, both after an upload."""
    faces: list[FaceCheck]
    recognizer: Independence | None
    """Whether `Check.face_model` took part in making the cloak. None without faces."""


class Check(VersionedModel):
    """The result of `check`. It has no verdict on fine-tuning."""

    command: Literal["check"] = "check"
    headline: str
    """One sentence on the worst finding."""
    next_step: str
    summary: list[str]
    """Sentences on every finding."""
    photos: list[ImageCheck]
    class_name: str
    vae: str
    face_model: str | None
    face_detector: str | None
    match_threshold: float | None
    device: str
    seconds: float
    warnings: list[str]

    def list_sentences(self) -> list[str]:
        """Return `headline`, `next_step`, and then `summary`."""
        return [self.headline, self.next_step, *self.summary]

    def _repr_html_(self) -> str:
        """Return a table without images, because a notebook may be shared."""
        html = render_template("checking/notebook.jinja", check=self)
        return html.encode(errors="backslashreplace").decode()  # a file name may not be UTF-8

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text("\n".join(self.list_sentences()))
