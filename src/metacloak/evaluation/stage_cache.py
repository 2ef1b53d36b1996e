"""Stages, their outputs, and the directory in which finished outputs are stored."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from metacloak.cache import load_cached_image, save_cached_image
from metacloak.files import atomic_write
from metacloak.progress import Operation, ProgressStage

_METADATA_FILENAME = "facts.json"


class StageOutput(NamedTuple):
    """The result of a stage."""

    images: list[Image.Image]
    metadata: dict[str, Any]
    """JSON values."""


@dataclass(frozen=True)
class Stage:
    """One cacheable computation. Stages with equal keys have equal outputs."""

    key: str
    function: Callable[..., Operation[StageOutput]] = field(compare=False)
    """Takes a `ProgressTracker` and the outputs of `dependencies`. It must be picklable."""
    dependencies: tuple[Stage, ...] = field(default=(), compare=False)
    cost: float = field(default=1.0, compare=False)
    """In TFLOP, at the size of Stable Diffusion 1.5."""
    uses_accelerator: bool = field(default=False, compare=False)
    progress_stage: ProgressStage | None = field(default=None, compare=False)


class StageCache:
    """Stores each output in a subdirectory of `directory`. Its metadata file is written last."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def __contains__(self, stage: Stage) -> bool:
        return self.read_metadata(stage) is not None

    def get_relative_path(self, stage: Stage) -> str:
        """Return the directory of `stage`, relative to the parent of the cache directory."""
        return f"{self.directory.name}/{stage.key}"

    def read_metadata(self, stage: Stage) -> dict[str, Any] | None:
        """Return the metadata of `stage`, or None if it or one of its images is incomplete."""
        try:
            metadata: dict[str, Any] = json.loads(self._get_metadata_path(stage).read_bytes())
            expected_sizes = metadata["lengths"]
            sizes = [path.stat().st_size for path in self._list_images(stage, len(expected_sizes))]
        except OSError, ValueError, KeyError, TypeError:
            return None
        return metadata if sizes == expected_sizes else None

    def discard_if_damaged(self, stage: Stage) -> None:
        """Remove `stage` from the cache if an image fails its checksums. Reads all its images."""
        metadata = self.read_metadata(stage)
        try:
            for path in self._list_images(stage, len(metadata["lengths"]) if metadata else 0):
                with Image.open(path) as image:
                    image.verify()
        except OSError, SyntaxError, ValueError:
            self._get_metadata_path(stage).unlink(missing_ok=True)

    def load_output(self, stage: Stage) -> StageOutput:
        """Return the output of `stage`. If it is damaged, discard it and raise `OSError`."""
        metadata = self.read_metadata(stage)
        paths = self._list_images(stage, len(metadata["lengths"]) if metadata else 0)
        images = [image for image in map(load_cached_image, paths) if image]
        if metadata is None or len(images) < len(paths):
            self._get_metadata_path(stage).unlink(missing_ok=True)
            raise OSError(f"{self.directory / stage.key} is damaged. Rerun to compute it again.")
        return StageOutput(images, metadata)

    def save_output(self, stage: Stage, output: StageOutput) -> None:
        """Store `output` as the result of `stage`."""
        paths = self._list_images(stage, len(output.images))
        for image, path in zip(output.images, paths, strict=True):
            save_cached_image(image, path)
        metadata = output.metadata | {"lengths": [path.stat().st_size for path in paths]}
        with atomic_write(self._get_metadata_path(stage), private=True) as file:
            file.write(json.dumps(metadata).encode())

    def _get_metadata_path(self, stage: Stage) -> Path:
        return self.directory / stage.key / _METADATA_FILENAME

    def _list_images(self, stage: Stage, count: int) -> list[Path]:
        return [self.directory / stage.key / f"{index}.png" for index in range(count)]
