"""The results of a benchmark. A `Record` is also the layout of each cell's JSON file."""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from metacloak.cache import compute_digest
from metacloak.config.base import VersionedModel
from metacloak.files import atomic_write
from metacloak.formatting import format_duration

RECORD_DIRECTORY_NAME = "records"
STAGE_DIRECTORY_NAME = "bench-stages-1"
_INLINE_PLOT_NAMES = "strength", "radius", "share", "histogram"
"""The plots that a notebook displays. The others show the subjects, and notebooks get shared."""


class Record(VersionedModel):
    """The result of one cell: one subject, one method, one attacker and one seed."""

    subject: str
    class_name: str
    photos: list[str]
    """The file names of the training images."""
    references: list[str]
    label: str
    method: str | None
    """None for clean images, and for those that another tool protected."""
    radius: int | None
    settings: dict[str, Any] | None
    surrogates: dict[str, str]
    """The revision of each model for which the cloak was optimized."""
    victim: str
    recipe: dict[str, Any]
    """The victim's settings."""
    target: str
    """The victim's model."""
    target_revision: str
    miniature: bool
    transform: bool
    purifier: str
    share: float
    """The fraction of the training images that are protected."""
    seed: int
    prompts: list[str]
    metrics: dict[str, str]
    """The weights of each metric."""
    versions: dict[str, str]
    error: str | None
    """Why the cell failed."""
    traceback: str | None = None
    """The traceback of the stage that failed."""
    scores: dict[str, list[float]]
    """For each metric, the score of each generated image, ordered by prompt."""
    psnr: float | None
    ssim: float | None
    lpips: float | None = None
    seconds: float | None
    """The optimization time, without model loading and class images."""
    work: float | None
    """The optimization cost in PFLOP, computed for a model of Stable Diffusion 1.5's size."""
    device: str | None
    stages: dict[str, str]
    """Directories relative to the output directory. `cloak` has the protected images, `album` the
    purified training images, and `pictures` the generated images."""


@dataclass(frozen=True, repr=False)
class Bench:
    """The result of `bench`. After a dry run, `records`, `table` and `files` are empty.

    Attributes:
        folder: The suite's directory, which contains the records, tables and plots.
        photos: The names of each subject's training images.
        cells: The number of cells.
        stages: The number of stages that were not in the cache.
        estimate: The estimated duration of those stages, in seconds.
        records: The record of each cell.
        table: The result table and its notes, as Markdown.
        files: The paths of the tables and plots.
        notes: The limitations of the run, such as unavailable metrics.
    """

    folder: Path
    photos: dict[str, list[str]]
    cells: int
    stages: int
    estimate: float
    records: list[Record]
    table: str
    files: list[Path]
    notes: list[str]

    @property
    def failed(self) -> list[Record]:
        """The records of the cells that failed."""
        return [record for record in self.records if record.error]

    def format_estimate(self) -> str:
        """Return a sentence with the number of cells and stages, and the estimated duration."""
        duration = f": about {format_duration(self.estimate)}" if self.stages else ""
        return f"{self.cells} cells need {self.stages} stages that are not in the cache{duration}."

    def __repr__(self) -> str:
        counts = f"cells={self.cells}, stages={self.stages}, failed={len(self.failed)}"
        return f"Bench(folder={str(self.folder)!r}, {counts})"

    def _repr_markdown_(self) -> str:
        """Return what a notebook displays: the table, the errors and the plots of the scores."""
        if not self.records:
            return self.format_estimate()
        blocks = [self.table]
        for record in self.failed:
            text = f"Failed: {record.label} on {record.subject}. {record.error}"
            blocks.append("    " + " ".join(text.split()))  # a code block, which needs no escapes
        for path in self.files:
            if path.stem in _INLINE_PLOT_NAMES and path.is_file():
                content = base64.b64encode(path.read_bytes()).decode()
                blocks.append(f"![{path.stem}](data:image/png;base64,{content})")
        return "\n\n".join(blocks)


def write_records(records: Sequence[Record], directory: Path) -> None:
    """Write a file in `directory` for each of `records`, and delete those of an earlier run."""
    filenames = set()
    for record in records:
        slug = re.sub(r"[^A-Za-z0-9]+", "-", f"{record.subject[:40]} {record.label[:40]}")
        fields = record.model_dump(exclude={"error", "traceback", "scores", "stages"})
        filename = f"{slug.strip('-')}-{compute_digest(fields)[:12]}.json"
        filenames.add(filename)
        with atomic_write(directory / filename) as file:
            file.write(record.to_json().encode())
    for path in directory.glob(f"*-{'[0-9a-f]' * 12}.json"):
        if path.name not in filenames:
            path.unlink()
