"""Record the inputs of each `protect` call until it completes.

A checkpoint is valid only for the same images, order and settings. These records let the page
repeat an interrupted call exactly, even after images were added or the server was restarted.
"""

import json
import secrets
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import metacloak
from metacloak import Progress, Result
from metacloak.cache import compute_digest, get_cache_directory
from metacloak.files import atomic_write
from metacloak.progress import ProgressCallback
from metacloak.protection.config import ProtectOptions

RECORD_INTERVAL_SECONDS = 2.0
"""The minimum time between updates of a record, which is also that between checkpoints."""
_CHECKPOINTED_STAGES = "pool", "crafting"
_REPEATED_STAGES = "reading", "preparing"
"""A resumed call repeats these. It also repeats `loading`, whose time may include a download."""


class Batch(NamedTuple):
    """The inputs of one `protect` call, as digests. A record stores the fields as a JSON array."""

    options_digest: str
    image_digests: list[str]
    """All inputs in order, including the finished images, which `protect` trains on."""
    pending_digests: list[str]
    """The inputs that have no output yet."""
    seconds_left: float | None = None
    """Of an interrupted call: the estimated time on `device` to prepare again and to finish."""
    device: str | None = None


def hash_options(options: ProtectOptions) -> str:
    """Return a digest of `options` without `device`, on which a checkpoint does not depend."""
    return compute_digest(json.dumps({**options, "device": None}, sort_keys=True, default=str))


def read_interrupted_batches() -> list[Batch]:
    """Return the batches that started optimizing and did not complete, largest first."""
    return sorted(_read_records().values(), key=lambda batch: -len(batch.pending_digests))


def run_batch(
    batch: Batch,
    paths: list[Path],
    output_directory: Path,
    face_map_directory: Path,
    options: ProtectOptions,
    on_progress: ProgressCallback,
) -> Result:
    """Call `protect` in the worker process, and keep a record of `batch` until it completes.

    Args:
        batch: The digests of `options` and `paths`.
        paths: The originals.
        output_directory: Where the protected images are written.
        face_map_directory: Where `Result.face_map` is moved to.
        options: The keywords of `protect`.
        on_progress: Called with each event.
    """
    next_record_time = repeated_seconds = 0.0
    previous_stage, previous_time = "reading", time.monotonic()

    def record_progress(event: Progress) -> None:
        nonlocal next_record_time, repeated_seconds, previous_stage, previous_time
        current_time = time.monotonic()
        if previous_stage in _REPEATED_STAGES:
            repeated_seconds += current_time - previous_time
        previous_stage, previous_time = event.stage, current_time
        if event.stage in _CHECKPOINTED_STAGES and current_time >= next_record_time:
            next_record_time = current_time + RECORD_INTERVAL_SECONDS
            seconds_left = event.seconds_left and event.seconds_left + repeated_seconds
            _write_record(batch._replace(seconds_left=seconds_left, device=event.device))
        on_progress(event)

    result = metacloak.protect(paths, output_directory, on_progress=record_progress, **options)
    _delete_superseded_records(batch)
    return _move_face_map(result, face_map_directory)


def _move_face_map(result: Result, directory: Path) -> Result:
    """Move `result.face_map` out of the cache, where the next call would overwrite it."""
    if not result.face_map:
        return result
    path = directory / f"{secrets.token_hex(8)}.jpg"
    try:
        directory.mkdir(exist_ok=True)
        shutil.move(result.face_map, path)
    except OSError as error:
        warning = f"The detected faces cannot be shown: {error.strerror}."
        return replace(result, face_map=None, warnings=[*result.warnings, warning])
    return replace(result, face_map=path)


def _read_records() -> dict[Path, Batch]:
    batches = {}
    for path in sorted(_get_record_directory().glob("*.json")):
        with suppress(OSError, ValueError, TypeError):  # deleted concurrently, or corrupt
            batches[path] = Batch(*json.loads(path.read_bytes()))
    return batches


def _write_record(batch: Batch) -> None:
    name = compute_digest(batch.options_digest, batch.image_digests, batch.pending_digests)
    with suppress(OSError):  # an unwritable cache holds no checkpoint either
        _get_record_directory().mkdir(0o700, parents=True, exist_ok=True)
        with atomic_write(_get_record_directory() / f"{name}.json") as file:
            file.write(json.dumps(batch).encode())


def _delete_superseded_records(completed: Batch) -> None:
    for path, batch in _read_records().items():
        shared_digests = set(batch.pending_digests) & set(completed.pending_digests)
        if shared_digests and batch.options_digest == completed.options_digest:
            with suppress(OSError):
                path.unlink()


def _get_record_directory() -> Path:
    return get_cache_directory() / "page-batches-1"
