"""What `diagnose` returns. The field names are the keys of `doctor --json`."""

from dataclasses import dataclass
from typing import Literal

ESTIMATE_IMAGE_COUNT = 4
"""The estimates are for this many portraits, with one face each."""
RUNTIME_OVERHEAD_BYTES = 10**9
"""The memory that is allowed for PyTorch and the driver, in addition to a run's tensors."""


@dataclass(frozen=True)
class SystemInfo:
    """The device that a run would use, its memory, and the host's memory and disk."""

    device: str
    name: str
    precision: str
    torch: str
    free_bytes: int
    total_bytes: int
    host_free_bytes: int
    host_total_bytes: int
    hub_cache: str
    disk_free_bytes: int
    """On the file system of `hub_cache`."""


@dataclass(frozen=True)
class ModelStatus:
    """An alias, or another supported model in the hub's cache."""

    name: str
    state: Literal["bundled", "cached", "incomplete", "absent"]
    """An `incomplete` model has its configs and lacks weights, as after a dry run."""
    download_bytes: int | None
    """The approximate total size. None if the model is cached, or if its size is unknown."""


@dataclass(frozen=True)
class OptionalDependency:
    """One of the package's extras."""

    name: str
    purpose: str
    missing: list[str]
    """The requirements that are absent or too old, according to the installed metadata."""


@dataclass(frozen=True)
class PresetEstimate:
    """The estimated cost of a preset for `ESTIMATE_IMAGE_COUNT` portraits."""

    preset: str
    model: str
    seconds: float
    peak_memory_bytes: int
    fits: bool
    """Whether it fits in the memory that is free now."""
    shortage: str | None
    """Why it does not fit."""
    scaled_from: None = None
    """Always None, since each preset is counted. It remains a key of the JSON format."""


@dataclass(frozen=True)
class Diagnosis:
    """The result of `diagnose`."""

    machine: SystemInfo
    models: list[ModelStatus]
    extras: list[OptionalDependency]
    presets: list[PresetEstimate]
    advice: list[str]
