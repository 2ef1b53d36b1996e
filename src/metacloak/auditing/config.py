"""The keywords of `audit` and `score`. Imports no torch."""

from functools import cached_property
from typing import Any, Self, TypedDict

from pydantic import Field, SkipValidation, model_validator

from metacloak.config.base import CommandConfig, Overrides
from metacloak.config.fields import (
    ClassName,
    Device,
    NameList,
    Names,
    PathString,
    Precision,
    Upscaler,
)
from metacloak.config.miniature import scale_for_miniature
from metacloak.config.presets import DEFAULT_PRESET, PRESETS
from metacloak.config.victims import VictimConfig, build_victim_config
from metacloak.files import StrPath
from metacloak.imaging.discovery import ImageSources
from metacloak.metrics.specs import METRICS, MetricNames
from metacloak.purifiers.specs import PurifierChain, format_chain, parse_chain
from metacloak.registry import get_by_name


class AuditOptions(TypedDict, total=False):
    """The keyword signature of `audit`, for type checkers. `AuditConfig` documents each."""

    reference: ImageSources | None
    class_name: str
    model: StrPath | None
    device: str
    victim: str
    purify: Names | None
    transform: bool
    share: float
    steps: int | None
    seeds: int
    seed: int
    metrics: Names | None
    judge: str | None
    upscaler: str | None
    precision: str
    settings: Overrides


class AuditConfig(CommandConfig):
    """The keywords of `audit`."""

    reference: SkipValidation[ImageSources | None] = None
    """Other photos of the subject, to score against. Default: the clean photos."""
    class_name: ClassName
    model: PathString = PRESETS[DEFAULT_PRESET].model
    """The attacker's model: sd15, sd21, sdxl, mini, a hub id, a directory or a file."""
    device: Device
    victim: str = "lora"
    """How the attacker fine-tunes the model."""
    purify: NameList = ("social",)
    """Purifiers to try in addition to none, or chains of them such as jpeg+sr."""
    transform: bool = False
    """The attacker blurs and flips each training image."""
    share: float = Field(default=1.0, ge=0, le=1)
    """The fraction of the attacker's photos that are protected."""
    steps: int | None = None
    """The number of training steps. Default: the victim's, which is shorter on a miniature."""
    seeds: int = Field(default=3, ge=2, le=100)
    """The number of trainings on each set of photos."""
    seed: int = 0
    """The seed of the first training."""
    metrics: MetricNames = ()
    """The metrics to report. Default: all that apply, or on a miniature its own."""
    judge: str | None = None
    """The identity metric that decides the verdict. Default: chosen by the model and the class."""
    upscaler: Upscaler
    precision: Precision
    settings: dict[str, Any] = Field(default_factory=dict)
    """Any other setting of the victim, such as training.adam_8bit=true."""

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        if self.judge is not None:
            identity_metrics = {
                name: spec for name, spec in METRICS.items() if spec.kind == "identity"
            }
            get_by_name("identity metric", self.judge, identity_metrics)
        _ = self.chains, self.build_victim(miniature=False)
        return self

    @cached_property
    def chains(self) -> dict[str, PurifierChain]:
        """The purifier chains by name, starting with none."""
        return {format_chain(chain): chain for chain in [(), *map(parse_chain, self.purify)]}

    @property
    def training_seeds(self) -> range:
        """The seed of each training, within the range that `torch.Generator` accepts."""
        first_seed = self.seed % 2**62
        return range(first_seed, first_seed + self.seeds)

    def build_victim(self, miniature: bool) -> VictimConfig:
        """Return the victim's recipe, scaled if `miniature`, and then `steps` and `settings`."""
        victim = build_victim_config(self.victim, None, self.transform, {})
        if miniature:
            victim = scale_for_miniature(victim)
        if self.steps is not None:
            victim = victim.apply_overrides({"steps": self.steps})
        return victim.apply_overrides(self.settings)


class ScoreConfig(CommandConfig):
    """The keywords of `score`."""

    class_name: ClassName
    metrics: MetricNames = ()
    """The metrics to report. Default: all that apply."""
