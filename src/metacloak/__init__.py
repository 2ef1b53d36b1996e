"""Cloak photos so that Stable Diffusion fine-tuned on them gives useless pictures."""

import logging
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from metacloak.auditing.api import audit, iter_audit, score
from metacloak.auditing.results import Audit, AuditForecast, Rating
from metacloak.benchmarking.api import bench, iter_bench
from metacloak.benchmarking.records import Bench
from metacloak.checking.api import check
from metacloak.checking.results import Check
from metacloak.config.methods import METHODS
from metacloak.config.presets import PRESETS
from metacloak.config.settings import Settings
from metacloak.config.victims import VICTIMS
from metacloak.demo import demo
from metacloak.doctor import Diagnosis, diagnose
from metacloak.errors import (
    DeviceError,
    DownloadError,
    InputError,
    MetaCloakError,
    MetricUnavailableError,
    MissingDependencyError,
    ModelError,
    NotFiniteError,
    OutOfMemoryError,
)
from metacloak.imaging.discovery import NoImagesError, Skipped
from metacloak.imaging.reader import UnreadableImageError
from metacloak.metrics.specs import METRICS
from metacloak.plugins import register
from metacloak.progress import Progress
from metacloak.protection.api import (
    dry_run,
    dry_run_subjects,
    find_images,
    iter_protect,
    protect,
    protect_subjects,
)
from metacloak.protection.results import Forecast, Protected, Result
from metacloak.purifiers.specs import PURIFIERS

if TYPE_CHECKING:
    from metacloak.cloak.objectives import Batch
    from metacloak.diffusion.autoencoder import Autoencoder
    from metacloak.diffusion.model import LatentDiffusionModel as Model
    from metacloak.diffusion.model import NoiseSample

logging.getLogger(__name__).addHandler(logging.NullHandler())

_LAZY_EXPORTS = {
    "Autoencoder": "metacloak.diffusion.autoencoder:Autoencoder",
    "Batch": "metacloak.cloak.objectives:Batch",
    "Model": "metacloak.diffusion.model:LatentDiffusionModel",
    "NoiseSample": "metacloak.diffusion.model:NoiseSample",
}
"""The names whose modules import torch, and so are loaded on first use."""

__all__ = [
    "METHODS",
    "METRICS",
    "PRESETS",
    "PURIFIERS",
    "VICTIMS",
    "Audit",
    "AuditForecast",
    "Autoencoder",
    "Batch",
    "Bench",
    "Check",
    "DeviceError",
    "Diagnosis",
    "DownloadError",
    "Forecast",
    "InputError",
    "MetaCloakError",
    "MetricUnavailableError",
    "MissingDependencyError",
    "Model",
    "ModelError",
    "NoImagesError",
    "NoiseSample",
    "NotFiniteError",
    "OutOfMemoryError",
    "Progress",
    "Protected",
    "Rating",
    "Result",
    "Settings",
    "Skipped",
    "UnreadableImageError",
    "audit",
    "bench",
    "check",
    "demo",
    "diagnose",
    "dry_run",
    "dry_run_subjects",
    "find_images",
    "iter_audit",
    "iter_bench",
    "iter_protect",
    "protect",
    "protect_subjects",
    "register",
    "score",
]

if not TYPE_CHECKING:  # a type checker would accept every misspelled name

    def __getattr__(name: str) -> object:
        if name not in _LAZY_EXPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return resolve_name(_LAZY_EXPORTS[name])

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY_EXPORTS})
