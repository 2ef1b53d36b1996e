"""The cache's record of each written file, keyed by the digest of that file."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from metacloak.cache import compute_digest, get_cache_directory
from metacloak.files import atomic_write, make_private_directory, remove_partial_files

FORMAT = 1


class OutputRecord(NamedTuple):
    """The field names are the JSON keys. A legacy record ends at `device`."""

    photo: str = ""
    """The digest of the original file."""
    origin: str = ""
    """The digest of `photo` and `ConfigDigests.file_digest`."""
    unfinished: str | None = None
    """The name of the run. It was interrupted while writing if its checkpoint still exists."""
    faces: int | None = None
    resolution: int = 0
    """0 if the record was rebuilt from the file, as are `faces`, `miniature` and `device`."""
    miniature: bool = False
    device: str = ""
    pixel_digest: str | None = None
    """The digest of the original's pixels."""
    pixel_origin: str | None = None
    """The digest of `pixel_digest` and `ConfigDigests.pixel_digest`."""
    cloak_id: str | None = None
    """Shared by the copies and format conversions of one cloak."""
    byte_count: int | None = None
    paths: Sequence[str] = ()
    """The absolute paths at which the file has been seen."""
    recognizer: str | None = None
    """The fingerprint of the recognizer that made the cloak. Empty if none did, None if unknown."""


def read_output_record(content: bytes) -> OutputRecord | None:
    """Return the record of the output file `content`, or None if it is absent or damaged."""
    return _load_record(_get_record_path(content))


def read_output_records() -> dict[str, OutputRecord]:
    """Return every readable record, by the digest of its output file."""
    records = {}
    for path in sorted(get_record_directory().glob("*.json")):
        record = _load_record(path)
        if record:
            records[path.stem] = record
    return records


def write_output_record(content: bytes, path: Path, record: OutputRecord) -> None:
    """Store `record` for the file `content` at `path`. Raise `OSError` if that is impossible."""
    previous = read_output_record(content)
    paths = sorted({*(previous.paths if previous else ()), str(path.resolve())})
    record = record._replace(paths=paths, byte_count=len(content))
    if record != previous:
        make_private_directory(get_record_directory())
        with atomic_write(_get_record_path(content), private=True) as file:
            file.write(json.dumps(record._asdict()).encode())


def remove_partial_records() -> None:
    """Delete the temporary files of writes that were killed."""
    remove_partial_files(get_record_directory())


def get_record_directory() -> Path:
    """Return the directory of the records in the cache. It may not exist."""
    return get_cache_directory() / f"written-{FORMAT}"


def _get_record_path(content: bytes) -> Path:
    return get_record_directory() / f"{compute_digest(content)}.json"


def _load_record(path: Path) -> OutputRecord | None:
    with suppress(OSError, ValueError, TypeError):
        status = path.stat()
        return _parse_record(path, (status.st_ino, status.st_mtime_ns, status.st_size))
    return None


@lru_cache(maxsize=100_000)
def _parse_record(path: Path, file_version: tuple[int, int, int]) -> OutputRecord:
    """`file_version` only invalidates the memoized value."""
    return OutputRecord(**json.loads(path.read_bytes()))
