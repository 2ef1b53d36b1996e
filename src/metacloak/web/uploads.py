"""Store one file from the browser, and validate it as `protect` would."""

import hashlib
import io
import ntpath
import re
import secrets
from collections.abc import AsyncIterable
from dataclasses import dataclass
from pathlib import Path

from PIL import Image
from starlette.concurrency import run_in_threadpool

from metacloak import InputError
from metacloak.imaging.discovery import NoImagesError, read_image_set
from metacloak.imaging.reader import InputImage, UnreadableImageError
from metacloak.imaging.writer import ImageFormat
from metacloak.web.temp_directory import remove_directory

MAX_FILE_BYTES = 100 * 10**6
_THUMBNAIL_SIZE = 320
_MAX_STEM_BYTES, _MAX_SUFFIX_BYTES = 200, 20
_FORBIDDEN_CHARACTERS = re.compile(r'[\0-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069/\\<>:"|?*]')


@dataclass(frozen=True)
class UploadedImage:
    """A readable image. Each is stored in its own directory, because two may share a name."""

    name: str
    """As the browser sent it."""
    path: Path
    byte_count: int
    digest: str
    thumbnail: bytes
    is_cloaked: bool

    @property
    def id(self) -> str:
        return get_upload_id(self.path)

    def render_png(self, max_size: int | None, output_format: ImageFormat) -> bytes:
        """Return the pixels that `protect` cloaks for `max_size` and `output_format`.

        A browser may decode the file differently, or not at all.
        """
        image = InputImage(self.path, self.name).prepare_for_output(max_size, output_format)
        return _encode_png(image.load_pixels())


def get_upload_id(path: Path) -> str:
    """Return the id of the upload whose private copy is `path`."""
    return path.parent.name


async def receive_upload(name: str, chunks: AsyncIterable[bytes], directory: Path) -> UploadedImage:
    """Store and validate one file.

    Args:
        name: Its name in the browser.
        chunks: Its content.
        directory: The parent of its own directory.

    Raises:
        InputError: With `name` and the reason, if it cannot be used. Nothing of it is kept.
    """
    path = directory / secrets.token_hex(8) / _sanitize_filename(name)
    checksum, byte_count = hashlib.sha256(), 0
    try:
        path.parent.mkdir(parents=True)
        with path.open("xb") as file:
            async for chunk in chunks:
                byte_count += len(chunk)
                if byte_count > MAX_FILE_BYTES:
                    raise InputError(f"{name} is over the limit of {MAX_FILE_BYTES // 10**6} MB.")
                file.write(chunk)
                checksum.update(chunk)
        image = await run_in_threadpool(_read_image, path, name)
        thumbnail = await run_in_threadpool(_make_thumbnail, image)
    except BaseException as error:
        remove_directory(path.parent)
        if isinstance(error, OSError):
            raise InputError(f"{name} cannot be stored: {error.strerror}.") from error
        if isinstance(error, UnreadableImageError):
            raise InputError(f"{name} cannot be read: {error.reason}.") from error
        raise
    return UploadedImage(name, path, byte_count, checksum.hexdigest(), thumbnail, image.is_cloaked)


def _sanitize_filename(name: str) -> str:
    """Return `name`, changed only as needed to name one visible file on any system."""
    path = Path(_FORBIDDEN_CHARACTERS.sub("_", name).strip(". ") or "photo")
    stem = _truncate_text(path.stem, _MAX_STEM_BYTES)
    if ntpath.isreserved(stem):
        stem = f"_{stem}"
    return stem + _truncate_text(path.suffix, _MAX_SUFFIX_BYTES)


def _truncate_text(text: str, max_bytes: int) -> str:
    return text.encode(errors="ignore")[:max_bytes].decode(errors="ignore")


def _read_image(path: Path, name: str) -> InputImage:
    try:
        return read_image_set(path).images[0]
    except NoImagesError as error:
        if not error.skipped:
            raise InputError(f"{name} is not a photo.") from error
        reason = error.skipped[0].reason
        raise InputError(f"{name} is a {reason}, which cannot be protected.") from error


def _make_thumbnail(image: InputImage) -> bytes:
    pixels = image.load_pixels()
    pixels.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    return _encode_png(pixels)


def _encode_png(image: Image.Image) -> bytes:
    """Return an uncompressed PNG: it is only sent over loopback."""
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=0, icc_profile=None)
    return file.getvalue()
