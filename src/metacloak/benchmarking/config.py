"""The keywords of `bench`. Imports no torch."""

from collections.abc import Iterable
from typing import Any, TypedDict

from pydantic import ConfigDict, Field

from metacloak.config.base import CommandConfig, Overrides
from metacloak.config.fields import (
    ClassName,
    Device,
    Names,
    PathString,
    PathStrings,
    Precision,
    Upscaler,
)
from metacloak.config.presets import PRESETS
from metacloak.files import StrPath
from metacloak.metrics.specs import MetricNames

DEFAULT_SUBJECT_COUNT = 50
DEFAULT_GENERATED_SUBJECT_COUNT = 8


class BenchOptions(TypedDict, total=False):
    """The keyword signature of `bench`, for type checkers. `BenchConfig` documents each."""

    data: StrPath | None
    model: StrPath | None
    count: int | None
    subjects: Iterable[str] | None
    class_name: str
    seed: int
    steps: int | None
    settings: Overrides
    metrics: Names | None
    upscaler: str | None
    device: str
    precision: str
    ray: str | None
    dry_run: bool


class BenchConfig(CommandConfig):
    """The keywords of `bench`."""

    model_config = ConfigDict(coerce_numbers_to_str=True)  # generated subjects are numbered

    data: PathString | None = None
    """A directory with a subdirectory for each subject. A miniature has generated subjects."""
    model: PathString = PRESETS["paper"].model
    """The surrogate and the victim, unless the grid names others."""
    count: int | None = Field(default=None, ge=1)
    """The number of subjects to select. Default: 50, or 8 generated ones."""
    subjects: PathStrings = ()
    """Evaluate only these subjects."""
    class_name: ClassName
    seed: int = 0
    """The seed of the subject selection, the cloaks and the victims."""
    steps: int | None = Field(default=None, ge=1)
    """The optimization steps of every method. Default: each method's own."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """Any setting of every victim, such as steps=500."""
    metrics: MetricNames = ()
    """The metrics to report. Default: the grid's, or the paper's."""
    upscaler: Upscaler
    device: Device
    precision: Precision
    ray: str | None = None
    """Run the stages on Ray: local for this machine, or the address of a cluster."""
    dry_run: bool = False
    """Validate everything and estimate the time, without running a stage."""
