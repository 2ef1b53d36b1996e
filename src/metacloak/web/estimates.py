"""Estimate each preset's time, and that of the next run. The estimates run in the worker."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import metacloak
from metacloak import Forecast, Progress, advice
from metacloak.progress import ProgressCallback
from metacloak.protection.config import CloakConfig, ProtectOptions
from metacloak.web.batches import Batch
from metacloak.web.downloads import describe_downloads
from metacloak.web.session_options import PRESET_NAMES


@dataclass(frozen=True)
class PresetComparison:
    """Estimates for `image_count` portraits. The keys are the available presets."""

    image_count: int
    seconds: dict[str, float]
    download_notes: dict[str, str | None]

    @property
    def recommended_preset(self) -> str:
        """The result of `recommend_preset` or, if that is unavailable, the fastest preset."""
        name = advice.recommend_preset(self._seconds_with_unavailable)
        return name if name in self.seconds else min(self.seconds, key=self.seconds.__getitem__)

    def describe_alternatives(self) -> str | None:
        """Return the advice of `doctor` if `standard` is impractical."""
        if self.seconds.get("standard", 0) <= advice.MAX_PRACTICAL_SECONDS:
            return None
        if advice.recommend_preset(self._seconds_with_unavailable) not in self.seconds:
            return advice.NOTEBOOK_ADVICE
        return advice.describe_alternatives(self._seconds_with_unavailable)

    @property
    def _seconds_with_unavailable(self) -> dict[str, float]:
        return {name: self.seconds.get(name, math.inf) for name in PRESET_NAMES}


@dataclass(frozen=True)
class RunEstimate:
    """The dry run and the expected time of each batch of a `BatchPlan`."""

    forecasts: list[Forecast]
    batch_seconds: list[float]


def compare_presets(
    configs: Mapping[str, CloakConfig], image_count: int, device: str, on_progress: ProgressCallback
) -> PresetComparison:
    """Estimate each preset without downloading weights.

    Args:
        configs: The config of each available preset.
        image_count: The number of portraits.
        device: As for `protect`.
        on_progress: Called once, at the start.
    """
    on_progress(Progress("loading"))
    diagnosis = metacloak.diagnose(device=device, estimate=False)
    statuses = {status.name: status for status in diagnosis.models}
    return PresetComparison(
        image_count,
        {name: advice.estimate_seconds(config, image_count) for name, config in configs.items()},
        {name: describe_downloads(config, statuses) for name, config in configs.items()},
    )


def estimate_batches(
    batches: Sequence[Batch],
    paths_by_digest: Mapping[str, Path],
    output_directory: Path,
    options: ProtectOptions,
    on_progress: ProgressCallback,
) -> RunEstimate:
    """Return the estimate of a run. An interrupted batch takes the time that it had left.

    Args:
        batches: The `protect` calls of the run.
        paths_by_digest: The originals.
        output_directory: Where the run would write.
        options: The keywords of `protect`.
        on_progress: Called before each batch.
    """
    estimate = RunEstimate([], [])
    for batch in batches:
        on_progress(Progress("reading"))
        paths = [paths_by_digest[digest] for digest in batch.pending_digests]
        forecast = metacloak.dry_run(paths, output_directory, **options)
        seconds_left = batch.seconds_left if batch.device == forecast.device else None
        estimate.forecasts.append(forecast)
        estimate.batch_seconds.append(seconds_left or forecast.seconds)
    return estimate
