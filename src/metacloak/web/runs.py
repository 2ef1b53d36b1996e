"""A session's `protect` calls, and the mapping from their results to the uploads."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from metacloak import Forecast, Protected, Result
from metacloak.web.session_options import SessionOptions
from metacloak.web.uploads import get_upload_id
from metacloak.web.worker import Task


@dataclass(frozen=True, eq=False)
class ProtectionRun:
    """One `protect` call."""

    task: Task
    options: SessionOptions
    pending_count: int
    estimated_seconds: float | None
    """None if it was started before its estimate had finished."""

    @property
    def result(self) -> Result | None:
        value = self.task.result.value
        return value if isinstance(value, Result) else None


@dataclass(frozen=True)
class Output:
    """A protected file, and the run that wrote it or else first returned it."""

    path: Path
    image: Protected
    run: ProtectionRun


def collect_outputs(runs: Iterable[ProtectionRun]) -> dict[str, Output]:
    """Return the outputs of `runs` by upload id. A later run wins, unless it kept the file."""
    outputs: dict[str, Output] = {}
    for run in runs:
        if not run.result:
            continue
        for image in run.result.photos:
            if not (image.source and image.path):
                continue
            upload_id = get_upload_id(image.source)
            previous = outputs.get(upload_id)
            if not (image.done_before and previous and previous.path == image.path):
                outputs[upload_id] = Output(image.path, image, run)
    return outputs


def collect_declined_reasons(results: Iterable[Result | Forecast | None]) -> dict[str, str]:
    """Return the reasons in the `not_protected` of each of `results`, by upload id."""
    return {
        get_upload_id(item.path): item.reason
        for result in results
        if result
        for item in result.not_protected
    }
