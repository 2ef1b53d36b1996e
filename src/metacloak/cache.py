"""The cache directory, the digests that serve as its keys, and cached images."""

import hashlib
import io
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs
from PIL import Image

from metacloak.files import atomic_write

logger = logging.getLogger(__name__)

KEY_VERSION = "0.1.0"
"""Part of every stage key and checkpoint key. Changing it discards all that users have stored."""


def get_cache_directory() -> Path:
    """Return `METACLOAK_CACHE`, or else the platform's cache directory for this package."""
    return Path(os.environ.get("METACLOAK_CACHE") or platformdirs.user_cache_dir("metacloak"))


def compute_digest(*parts: object) -> str:
    """Return a hex digest of `parts`: bytes, images by their pixels, and the `repr` of the rest.

    Stored keys and seeds depend on it, so its result must never change.
    """
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, Image.Image):
            hasher.update(part.tobytes())
            part = part.mode, part.size
        elif isinstance(part, bytes):
            hasher.update(part)
            part = len(part)
        hasher.update(repr(part).encode() + b"\0")
    return hasher.hexdigest()[:32]


def get_file_signatures(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    """Return the real path, size and modification time of each of `paths`, in sorted order."""
    statuses = ((str(path.resolve()), path.stat()) for path in paths)
    return sorted((name, status.st_size, status.st_mtime_ns) for name, status in statuses)


def load_cached_image(path: Path) -> Image.Image | None:
    """Return the RGB image at `path`, or None if it is absent or damaged."""
    with suppress(OSError, SyntaxError):
        return Image.open(io.BytesIO(path.read_bytes())).convert("RGB")
    return None


def save_cached_image(image: Image.Image, path: Path) -> None:
    """Write `image` to `path` as a private PNG. Inside the cache, a failure is only logged."""
    try:
        with atomic_write(path, private=True) as file:
            image.save(file, "PNG", compress_level=3)
    except OSError as error:
        if not path.is_relative_to(get_cache_directory()):
            raise
        logger.warning("Cannot cache %s, so it will be computed again: %s", path, error)
