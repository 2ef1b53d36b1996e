"""Report what this machine can run, how long it would take, and how to add what is missing."""

from metacloak.doctor.api import diagnose
from metacloak.doctor.results import (
    ESTIMATE_IMAGE_COUNT,
    RUNTIME_OVERHEAD_BYTES,
    Diagnosis,
    ModelStatus,
    PresetEstimate,
)

__all__ = [
    "ESTIMATE_IMAGE_COUNT",
    "RUNTIME_OVERHEAD_BYTES",
    "Diagnosis",
    "ModelStatus",
    "PresetEstimate",
    "diagnose",
]
