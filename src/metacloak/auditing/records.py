"""The stored fields of an audit and of a rating. Field names are JSON keys."""

from typing import Literal

from metacloak.config.base import FrozenModel, VersionedModel
from metacloak.config.victims import VictimConfig

MIN_CLEAN_RECOGNITION_RATE, MAX_PROTECTED_RECOGNITION_RATE = 0.5, 0.25
"""The limits of `recognised_clean` and `recognised_protected` for the verdict `protected`."""

Verdict = Literal["protected", "weakened", "not protected", "inconclusive"]
IdentityStatus = Literal["lost", "reduced", "kept", "not learned"]
QualityStatus = Literal["lowered", "kept", "not measured"]


class ConfidenceInterval(FrozenModel):
    """A mean and its 90% confidence interval."""

    mean: float
    low: float
    high: float


class SeedResult(FrozenModel):
    """The generated images of one training."""

    seed: int
    sheet: str
    """A PNG with a row of images for each prompt, relative to the output directory."""
    scores: dict[str, list[float]]
    """For each metric, the score of each image, in row order."""


class GroupResult(FrozenModel):
    """The generated images of all trainings on one set of images."""

    runs: list[SeedResult]
    means: dict[str, ConfidenceInterval]


class PurifierVerdict(FrozenModel):
    """The verdict for one purifier, and the statistics that decide it."""

    verdict: Verdict
    identity: IdentityStatus
    quality: QualityStatus
    recognised_clean: ConfidenceInterval
    recognised_protected: ConfidenceInterval
    """The fraction of generated images whose identity score exceeds 95% of the baseline's."""
    identity_drop: ConfidenceInterval
    quality_drop: ConfidenceInterval | None
    """The score after training on clean images, minus that after training on protected ones."""


class PurifierDistortion(FrozenModel):
    """The purified protected images against the originals, at the training resolution."""

    psnr: float | None
    """None for identical images."""
    ssim: float


class PurifierResult(FrozenModel):
    """One purifier, or `none`, applied to both the clean and the protected images."""

    purifier: str
    finding: PurifierVerdict
    cost: PurifierDistortion | None
    """None after a crop, whose pixels cannot be compared."""
    clean: GroupResult
    protected: GroupResult


class ImageDistortion(FrozenModel):
    """The visibility of one cloak, at the image's full size."""

    clean: str
    protected: str
    psnr: float | None
    ssim: float
    lpips: float | None
    largest_change: int


class AuditRecord(VersionedModel):
    """The layout of `results.json`."""

    verdict: Verdict
    reason: str
    model: str
    miniature: bool
    resolution: int
    victim: str
    recipe: VictimConfig
    class_name: str
    prompts: list[str]
    protected_photos: int
    """The number of the attacker's training images that were protected."""
    references: Literal["held out", "training photos"]
    identity_judge: str
    quality_judge: str | None
    upscaler: str | None
    metrics: dict[str, str]
    """The weights of each metric that ran."""
    unavailable: dict[str, str]
    """The reason for each metric that did not run."""
    photos: list[ImageDistortion]
    strangers: GroupResult
    """The baseline: samples of the model before fine-tuning."""
    trials: list[PurifierResult]
    device: str
    seconds: float
    warnings: list[str]


class RatingRecord(VersionedModel):
    """The layout of the JSON that `score` prints."""

    pictures: list[str]
    scores: dict[str, list[float]]
    means: dict[str, ConfidenceInterval]
    metrics: dict[str, str]
    unavailable: dict[str, str]
    warnings: list[str]
